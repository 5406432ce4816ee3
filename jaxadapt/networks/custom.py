"""Users' own models, and the pieces that they may need."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.networks.base import Network, Pattern, whole_number
from jaxadapt.networks.taps import Tap
from jaxadapt.trees import Tree


@dataclasses.dataclass(frozen=True)
class Custom(Network):
    """See `network`."""

    initialise: Callable[[Array], Tree]
    function: Callable[[Tree, Array, Tap], Array]
    ndim: int
    sequential: bool

    def init(self, key: Array) -> Tree:
        """Draw fresh parameters."""
        return self.initialise(key)

    def forward(self, params: Tree, pattern: Pattern, tap: Tap) -> Array:
        """The output for one pattern."""
        return self.function(params, pattern.x, tap)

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
    """Your own model, for any of the three methods.

    Args:
        init: ``init(key) -> params``, any pytree.
        apply: ``apply(params, x, tap) -> output`` for one pattern. For neuron search, call
            ``rho = tap(rho)`` just before each activation and on the output, and loop with
            ``tap.scan``, which is called like ``jax.lax.scan``. ``tap.key`` is a key for dropout
            during training, and ``None`` otherwise.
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


def quantise(weights: Array, levels: int = 3) -> Array:
    """Round weights to ``levels`` evenly spaced values, symmetric about zero.

    Three levels are ternary weights, and two are binary. The spacing follows the weights' mean
    size. Call this in ``apply``: the delta rule then moves the real-valued weights behind the
    rounded ones, until they cross a threshold.

    >>> ja.quantise(jnp.array([-1.2, 0.1, 0.8, 0.9]))
    Array([-1.,  0.,  1.,  1.], dtype=float32)
    """
    levels = whole_number(levels, "levels", 2)
    held = jax.lax.stop_gradient(weights)
    spacing = 4 * jnp.mean(jnp.abs(held)) / levels
    middle = (levels - 1) / 2
    rank = jnp.round(held / jnp.where(spacing > 0, spacing, 1) + middle)
    return spacing * (jnp.clip(rank, 0, levels - 1) - middle) + (weights - held)


def on_host(function: Callable[..., Any], *, scalar: bool = False) -> Callable[..., Array]:
    """Wrap a NumPy function that JAX cannot trace, for use as an activation or a loss.

    It is called on whole batches. Every argument has one leading axis of the same length, and the
    result has that axis too.

    Args:
        function: Of NumPy arrays.
        scalar: Whether it gives one number for each row, as a loss does. Otherwise the result is
            shaped like the first argument, as an activation's is.

    >>> loss = ja.on_host(lambda out, y: np.median(abs(out - y), axis=-1), scalar=True)
    """
    if not callable(function):
        raise TypeError(f"on_host takes a function of NumPy arrays; got {function!r}")

    def wrapped(*arrays: Array) -> Array:
        first = arrays[0]
        result = jax.ShapeDtypeStruct(() if scalar else first.shape, first.dtype)
        batched = _OnRows(function, tuple(jnp.shape(array) for array in arrays), result)
        return jax.pure_callback(batched, result, *arrays, vmap_method="broadcast_all")

    return wrapped


@dataclasses.dataclass(frozen=True)
class _OnRows:
    """Calls a function with all mapped axes folded into one."""

    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    result: jax.ShapeDtypeStruct

    def __call__(self, *arrays: Any) -> np.ndarray:
        mapped = arrays[0].shape[: arrays[0].ndim - len(self.shapes[0])]
        rows = [np.asarray(a).reshape(-1, *s) for a, s in zip(arrays, self.shapes, strict=True)]
        values = np.asarray(self.function(*rows), self.result.dtype)
        if values.size != len(rows[0]) * self.result.size:
            raise ValueError(
                f"the function in on_host must keep the leading axis, and give the shape "
                f"{(len(rows[0]), *self.result.shape)}; it gave {values.shape}"
            )
        return values.reshape(mapped + self.result.shape)
