"""Taps: the marks at which a network shows its pre-activations and takes trial offsets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import get_opaque_trace_state

from jaxadapt.trees import Tree, is_array


class Tap:
    """What a model's ``apply(params, x, tap)`` receives. This plain one changes nothing."""

    def __init__(self, key: Array | None = None) -> None:
        self._key = key
        self.key_was_read = False

    @property
    def key(self) -> Array | None:
        """A key for dropout that all of a pattern's trials share; ``None`` outside training."""
        self.key_was_read = True
        return self._key

    def __call__(self, pre_activation: Array) -> Array:
        """Mark a pre-activation, or the output. Use the value that comes back."""
        if not (is_array(pre_activation) and jnp.issubdtype(pre_activation.dtype, jnp.floating)):
            raise TypeError(f"tap takes one floating-point array at a time; got {pre_activation}")
        return pre_activation

    def scan(
        self,
        body: Callable,
        carry: Tree,
        xs: Tree = None,
        length: int | None = None,
        reverse: bool = False,
    ) -> tuple[Tree, Tree]:
        """``jax.lax.scan`` for a ``body(carry, x)`` that calls this tap."""
        # JAX caches a body's trace by its identity, which would hide a read of the key.
        return lax.scan(lambda *args: body(*args), carry, xs, length, reverse)

    def through(self, transform: Callable, forward: Callable[[], Array]) -> Array:
        """``transform(forward)()``, for a whole forward pass that calls this tap."""
        return transform(forward)()


class NamingTap(Tap):
    """Shows in a jaxpr where the taps are, and changes no value."""

    def __call__(self, pre_activation: Array) -> Array:
        """Name the pre-activation."""
        return checkpoint_name(super().__call__(pre_activation), "tap")


class Known(NamedTuple):
    """In place of an offset: the pre-activation itself, so that nothing before it need run."""

    value: Array


class RecordingTap(Tap):
    """Records each pre-activation, and adds an offset to it.

    ``records`` has an entry for each call: an array, or for a scan the list of its body's entries,
    stacked over time. ``offsets`` has the same structure, with ``None`` for no offset.

    With ``cut``, no derivative passes a tap. The derivative of a record by the parameters is then
    that of the one linear map that made it, which is the delta rule.
    """

    def __init__(self, offsets: Tree = None, key: Array | None = None, cut: bool = False) -> None:
        super().__init__(key)
        self._cut = cut
        self._enter(offsets)

    def _enter(self, offsets: Tree) -> None:
        self.records: list[Any] = []
        self._offsets = offsets
        self._level = get_opaque_trace_state()

    def _next_offset(self) -> Tree:
        if get_opaque_trace_state() != self._level:
            raise ValueError(
                "apply calls tap inside jit, vmap, scan, cond or checkpoint, where trials cannot "
                "reach it. Loop with tap.scan, and tap whole arrays outside the others."
            )
        return None if self._offsets is None else self._offsets[len(self.records)]

    def __call__(self, pre_activation: Array) -> Array:
        """Record the pre-activation, and return it moved by its offset."""
        pre_activation, offset = super().__call__(pre_activation), self._next_offset()
        if isinstance(offset, Known):
            pre_activation = offset.value
        elif offset is not None:
            pre_activation = pre_activation + offset.astype(pre_activation.dtype)
        self.records.append(pre_activation)
        return lax.stop_gradient(pre_activation) if self._cut else pre_activation

    def scan(
        self,
        body: Callable,
        carry: Tree,
        xs: Tree = None,
        length: int | None = None,
        reverse: bool = False,
    ) -> tuple[Tree, Tree]:
        """Scan with the offsets as further inputs, and the records as further outputs."""
        offsets = self._next_offset()
        outside = self.records, self._offsets, self._level

        def tick(carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
            x, tick_offsets = inputs
            self._enter(tick_offsets)
            carry, y = body(carry, x)
            return carry, (y, self.records)

        carry, (ys, records) = lax.scan(tick, carry, (xs, offsets), length, reverse)
        self.records, self._offsets, self._level = outside
        self.records.append(records)
        return carry, ys

    def through(self, transform: Callable, forward: Callable[[], Array]) -> Array:
        """The records pass through the transform as further outputs."""

        def recorded() -> tuple[Array, list[Any]]:
            self._enter(self._offsets)
            return forward(), self.records

        output, self.records = transform(recorded)()
        return output
