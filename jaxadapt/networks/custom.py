"""Users' own models."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxadapt.arguments import whole_number
from jaxadapt.engines.jaxpr.guards import Guarded
from jaxadapt.networks.base import Network, Pattern
from jaxadapt.networks.taps import Tap
from jaxadapt.trees import Tree


@dataclasses.dataclass(frozen=True)
class Custom(Network):
    """See `network`."""

    initialise: Callable[[Array], Tree]
    function: Callable[[Tree, Array, Tap], Array]
    ndim: int
    sequential: bool
    guarded: bool = False
    """Whether the model is known to have a loop under a ``cond``; see `guards`."""

    def init(self, key: Array) -> Tree:
        """Draw fresh parameters."""
        return self.initialise(key)

    def forward(self, params: Tree, pattern: Pattern, tap: Tap) -> Array:
        """The output for one pattern."""
        if self.guarded:
            return tap.through(Guarded, lambda: self.function(params, pattern.x, tap))
        return self.function(params, pattern.x, tap)

    def with_guards(self) -> Custom:
        """Finding the loops takes a trace of every pass, so other models are spared it."""
        return dataclasses.replace(self, guarded=True)

    def arrange(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape as given, if it has the axes of a pattern."""
        if len(shape) < self.ndim:
            raise ValueError(f"x has shape {shape}, but a pattern has ndim={self.ndim} axes")
        return shape

    def input_dtype(self, params: Tree, dtype: Any) -> Any:
        """Signed integers stay, since they may be tokens; the rest are read as floats."""
        if jnp.issubdtype(dtype, jnp.signedinteger):
            return jax.dtypes.canonicalize_dtype(dtype)
        return super().input_dtype(params, dtype)


def network(
    init: Callable[[Array], Tree],
    apply: Callable[[Tree, Array, Tap], Array],
    ndim: int = 1,
    *,
    sequence: bool = False,
) -> Custom:
    """Your own model, for any method.

    Args:
        init: ``init(key) -> params``, any pytree.
        apply: ``apply(params, x, tap) -> output`` for one pattern. Call ``rho = tap(rho)`` just
            before each hard activation, or wrap that in `searched`. For neuron search, tap every
            activation and the output, and loop with ``tap.scan``, which is called like
            ``jax.lax.scan``. ``tap.key`` is a key for dropout in training, and otherwise ``None``.
        ndim: The rank of one pattern: 1 for vectors, 3 for images.
        sequence: Whether the output's first axis is time, so that the loss is applied at each tick
            and averaged.

    >>> def init(key):
    ...     return {"w": jax.random.normal(key, (4, 8)), "v": jnp.zeros((8, 3))}
    >>> def apply(params, x, tap):
    ...     return tap(ja.sign(tap(x @ params["w"])) @ params["v"])
    >>> net = ja.network(init, apply)
    """
    if not callable(init) or not callable(apply):
        raise TypeError("network takes two functions: init(key) and apply(params, x, tap)")
    return Custom(init, apply, whole_number(ndim, "ndim", 0), bool(sequence))
