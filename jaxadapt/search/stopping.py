"""When one restart stops, and what its end is called."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.core import is_level
from jaxadapt.search.status import RUNNING, Status

_FEWEST_IDLE_STEPS = 100
_WORD = 2**30


class Count(NamedTuple):
    """A number too large for 32 bits: ``high * 2**30 + low``."""

    high: Array
    low: Array

    @classmethod
    def of(cls, number: int) -> Count:
        """From a Python integer."""
        return cls(*map(np.int32, divmod(number, _WORD)))  # type: ignore[arg-type]

    def plus(self, number: Array) -> Count:
        """Add a small number."""
        low = self.low + number.astype(jnp.int32)
        return Count(self.high + low // _WORD, low % _WORD)

    def exceeds(self, other: Count) -> Array:
        """Whether this is the larger."""
        return (self.high > other.high) | (self.high == other.high) & (self.low > other.low)

    def total(self, dtype: np.dtype) -> Array:
        """As one number."""
        return self.high.astype(dtype) * _WORD + self.low.astype(dtype)


class StopState(NamedTuple):
    """The course of one restart."""

    status: Array
    steps: Array
    responded: Array
    """Whether any trial has changed the loss."""
    best: Array
    improved_at: Array
    blocked: Array | None = None
    """Whether no trial has been feasible; ``None`` if there are no constraints."""

    @property
    def running(self) -> Array:
        """Whether no rule has stopped the restart."""
        return self.status == RUNNING

    def stop(self, condition: Array, status: Status) -> StopState:
        """End a running restart if ``condition`` holds."""
        ended = jnp.where(self.running & condition, np.int32(status), self.status)
        return self._replace(status=ended)

    @property
    def _is_open(self) -> Array:
        """Whether the restart has neither reached the target nor broken down."""
        ran_out = self.status == np.int32(Status.BUDGET)
        return self.running | ran_out | (self.status == np.int32(Status.STALLED))

    def _rename(self, condition: Array, status: Status) -> StopState:
        renamed = jnp.where(self._is_open & condition, np.int32(status), self.status)
        return self._replace(status=renamed)

    def succeed(self, met: Array) -> StopState:
        """The final loss may meet the target though another rule stopped the restart."""
        return self._rename(met, Status.TARGET)

    def note(self, loss: Array) -> StopState:
        """Record progress, if the loss has fallen by more than rounding."""
        improved = (loss < self.best) & ~is_level(self.best, loss)
        return self._replace(
            best=jnp.where(improved, loss, self.best),
            improved_at=jnp.where(improved, self.steps, self.improved_at),
        )

    def lose_patience(self, patience: Array) -> StopState:
        """Stop after ``patience`` steps with no progress."""
        return self.stop(self.steps - self.improved_at >= patience, Status.STALLED)

    @property
    def is_flat(self) -> Array:
        """Whether nothing has had any effect, so that the start is as good as any point."""
        return ~self.responded & (self.improved_at == 0)

    def label(self, loss: Array, exact: bool) -> Array:
        """The status at the end. Only an ``exact`` loss, known at every step, can show a stall."""
        idle = self.steps - self.improved_at >= jnp.maximum(self.steps // 4, _FEWEST_IDLE_STEPS)
        stop_state = self.stop(idle & exact, Status.STALLED).stop(jnp.bool(True), Status.BUDGET)
        stop_state = stop_state._rename(~jnp.isfinite(loss), Status.DIVERGED)
        if self.blocked is not None:
            tried = self.steps >= _FEWEST_IDLE_STEPS
            stop_state = stop_state._rename(self.blocked & tried, Status.INFEASIBLE)
        return stop_state._rename(self.is_flat & (self.steps > 0), Status.FLAT).status


def begin(loss: Array, constrained: bool = False) -> StopState:
    """The state before the first step."""
    zero = jnp.zeros((), jnp.int32)
    blocked = jnp.ones((), bool) if constrained else None
    return StopState(zero + RUNNING, zero, jnp.zeros((), bool), loss, zero, blocked)
