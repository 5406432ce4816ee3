"""`on_host`: NumPy code, a simulator or a device as part of a model."""

import dataclasses
import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.arguments import whole_number
from jaxadapt.trees import is_floating


@dataclasses.dataclass(frozen=True)
class OnHost:
    """See `on_host`."""

    function: Callable[..., Any]
    shape: tuple[int, ...] | None

    def __call__(self, first: ArrayLike, /, *others: ArrayLike) -> Array:
        """The function's result for one row."""
        given = [x for x in (first, *others) if not isinstance(x, list | tuple)]
        if not jax.tree_util.all_leaves(given):
            raise TypeError(
                "a function in on_host takes arrays, not a dict or another pytree: pass its leaves "
                "as separate arguments. To search a pytree with Python code, use ja.ask_tell."
            )
        _check_count(self.function, 1 + len(others))
        first, *rest = arrays = [jnp.asarray(array) for array in (first, *others)]
        result = jax.ShapeDtypeStruct(
            first.shape if self.shape is None else self.shape,
            first.dtype if is_floating(first) or self.shape is None else jnp.result_type(float),
        )
        batched = _OnRows(self.function, tuple(array.shape for array in arrays), result)
        return jax.pure_callback(batched, result, first, *rest, vmap_method="broadcast_all")


def _check_count(function: Callable[..., Any], count: int) -> None:
    """Refuse a wrong number of arguments now, as in the callback it would be an error of XLA."""
    try:
        signature = inspect.signature(
            function, follow_wrapped=False, annotation_format=Format.STRING
        )
    except ValueError:  # Some functions that are written in C have none.
        return
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise TypeError(
            f"the function in on_host is given {count} argument(s): {error}. For a noisy "
            "objective in NumPy, use ja.ask_tell(noisy=True)."
        ) from None


def on_host(
    function: Callable[..., Any], *, scalar: bool = False, shape: int | Sequence[int] | None = None
) -> OnHost:
    """Wrap a NumPy function that JAX cannot trace, as an activation, a loss or a `searched` piece.

    It is called on whole batches. Every argument has one leading axis of the same length, and the
    result has that axis too. It may be noisy, but JAX may skip or repeat a call.

    Args:
        function: Of NumPy arrays. An argument that the rows share, such as a device's weights,
            comes repeated for each.
        scalar: Whether it gives one number for each row, as a loss does.
        shape: The shape of one row's result. By default it is that of the first argument's row, as
            an activation's is.

    >>> loss = ja.on_host(lambda out, y: np.median(abs(out - y), axis=-1), scalar=True)
    >>> jax.vmap(ja.on_host(lambda rows: rows[:, :2], shape=(2,)))(jnp.ones((5, 3))).shape
    (5, 2)
    """
    if not callable(function):
        raise TypeError(f"on_host takes a function of NumPy arrays; got {function!r}")
    try:
        hash(function)
    except TypeError:  # JAX hashes its callbacks. A bound method's hash is its object's identity.
        function = function.__call__  # type: ignore[operator]
    if shape is None:
        return OnHost(function, () if scalar else None)
    sides = tuple(whole_number(side, "each of shape") for side in np.ravel(shape).tolist())
    if scalar and sides:
        raise ValueError(f"scalar=True means shape=(), not {shape}; give only one of them")
    return OnHost(function, sides)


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
                f"{(len(rows[0]), *self.result.shape)}; it gave {values.shape}. Pass "
                "shape= or scalar=True to on_host if one row's result has another shape."
            )
        return values.reshape(mapped + self.result.shape)
