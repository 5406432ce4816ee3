"""Forecasts of the next good step from the points that a search has accepted."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxadapt import smoothing
from jaxadapt.methods.base import number
from jaxadapt.trees import record, static


@runtime_checkable
class Forecaster(Protocol):
    """Anything with these three pure methods can steer a search. Points are flat vectors."""

    def init(self, point: Array) -> Any:
        """The memory at the start: any pytree of arrays."""

    def predict(self, memory: Any, point: Array) -> Array:
        """An offset to add to the next trial."""

    def update(self, memory: Any, point: Array, accepted: Array) -> Any:
        """The memory after a trial. ``point`` is where the search now stands."""


class Memory(NamedTuple):
    """The state of `ExponentialForecast`."""

    average: Array
    confidence: Array


@record
class ExponentialForecast:
    """See `exponential_forecast`."""

    rate: Array
    pull: Array
    shrink: Array

    def init(self, point: Array) -> Memory:
        """The average starts at the point."""
        return Memory(point, jnp.ones((), point.dtype))

    def predict(self, memory: Memory, point: Array) -> Array:
        """Away from the average, which lags behind."""
        return jnp.asarray(self.pull, point.dtype) * memory.confidence * (point - memory.average)

    def update(self, memory: Memory, point: Array, accepted: Array) -> Memory:
        """Average an accepted point; trust the forecast less after a failure."""
        rate, shrink = (jnp.asarray(value, point.dtype) for value in (self.rate, self.shrink))
        return Memory(
            jnp.where(accepted, smoothing.correct(memory.average, point, rate), memory.average),
            jnp.where(accepted, 1, shrink * memory.confidence),
        )


def exponential_forecast(
    rate: ArrayLike = 0.1, pull: ArrayLike = 0.2, shrink: ArrayLike = 0.9
) -> ExponentialForecast:
    """The 1999 forecast: add ``c (point - S)`` to each trial, S the average of accepted points.

    Args:
        rate: The smoothing parameter, nu.
        pull: The factor c.
        shrink: Each failure in a row multiplies the pull by this.
    """
    return ExponentialForecast(
        number(rate, "rate", most=1),
        number(pull, "pull", zero=True),
        number(shrink, "shrink", zero=True, most=1),
    )


@record
class _Plugged:
    """A user's forecaster, held as structure so that it need not be a pytree."""

    forecaster: Forecaster = static()

    def init(self, point: Array) -> Any:
        return self.forecaster.init(point)

    def predict(self, memory: Any, point: Array) -> Array:
        return self.forecaster.predict(memory, point)

    def update(self, memory: Any, point: Array, accepted: Array) -> Any:
        return self.forecaster.update(memory, point, accepted)


def forecaster(value: bool | Forecaster | None) -> Forecaster | None:
    """The meaning of a ``forecast=`` argument."""
    if value is None or isinstance(value, bool):
        return exponential_forecast() if value else None
    if not isinstance(value, Forecaster):
        raise TypeError(
            f"forecast must be True, False, or an object with init, predict and update: {value!r}"
        )
    return value if isinstance(value, ExponentialForecast) else _Plugged(value)
