"""Users' data as arrays, and the checks that refuse bad data before training starts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.networks.base import Network
from jaxadapt.networks.losses import Loss, LossFunction, cross_entropy
from jaxadapt.networks.padding import is_ragged, listed
from jaxadapt.trees import canonical, check_integers_fit, is_traced, plain, working_dtype

_MASK_ADVICE = "To leave out labels such as -100 or -1, mask them: np.ma.masked_less(y, 0)."
_RAGGED_ADVICE = (
    " Sequences of unequal lengths need ja.recurrent with ticks=None, or ja.network with "
    "sequence=True."
)


class Checks:
    """Raises on a bad row. Under ``jit``, where values are unknown, it clears ``valid`` instead."""

    def __init__(self) -> None:
        self.valid: Any = np.bool(True)

    def rows(self, array: Any, test: Callable[[Any, Any], Any], message: str) -> None:
        """Require ``test(xp, array)`` everywhere; ``message`` may name the ``{row}``."""
        if is_traced(array):
            self.valid &= jnp.all(test(jnp, array))
            return
        good = test(np, np.asarray(array))
        if not good.all():
            row = int(np.argmin(good.reshape(len(good), -1).all(1)))
            raise ValueError(message.format(row=row))

    def finite(self, array: Any, name: str, advice: str = "") -> None:
        """Require finite values."""
        if jnp.issubdtype(array.dtype, jnp.floating):
            message = (
                f"{name} has NaN or inf in row {{row}}, or a number too large for {array.dtype}; "
                f"drop the row or fill the value in{advice}"
            )
            self.rows(array, lambda xp, values: xp.isfinite(values), message)


def as_array(value: Any, name: str) -> Any:
    """Numbers from an array, a list or a data frame, with missing values as NaN."""
    value = plain(value)
    if isinstance(value, Array):
        array: Any = value
    else:
        try:
            array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
            if array.dtype == object:
                array = array.astype(float) if not hasattr(value, "isna") else _without_na(value)
            array = cast(array, array.dtype.newbyteorder("="))
        except (TypeError, ValueError) as error:
            hint = _RAGGED_ADVICE * is_ragged(listed(value))
            raise TypeError(f"{name} must be a dense array of numbers: {error}{hint}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise TypeError(
            f"{name} must hold real numbers, not {array.dtype}. Encode text as integers, or use "
            "jaxadapt.sklearn, which takes any labels."
        )
    return array


def _without_na(frame: Any) -> np.ndarray:
    return np.where(np.asarray(frame.isna()), np.nan, np.asarray(frame)).astype(float)


def cast(array: Any, dtype: Any) -> Any:
    """The array in a dtype. A float too large for it becomes inf, which the checks then find."""
    if array.dtype == dtype:
        return array
    check_integers_fit(array, dtype, "the data")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def patterns(net: Network, x: Any, name: str) -> Any:
    """Inputs with one leading axis of patterns."""
    x = as_array(x, name)
    if not x.ndim or not x.size:
        raise ValueError(f"{name} has no rows: its shape is {x.shape}")
    shape = net.arrange(x.shape)
    x = x.reshape((1, 1) if x.shape == (1,) and net.ndim == 1 else shape)  # One pattern, one input.
    if x.ndim != net.ndim + 1:
        cure = f"For one pattern pass {name}[None]."
        cure = f"Pass ndim={x.ndim - 1} to ja.network." if x.ndim > net.ndim else cure
        raise ValueError(
            f"{name} has shape {x.shape}, but it needs {net.ndim + 1} axes: one of patterns, then "
            f"the network's ndim={net.ndim}. {cure}"
        )
    return x


def targets(x: Any, y: Any, loss: LossFunction, output: Any, checks: Checks, name: str) -> Any:
    """The targets of the patterns ``x``, as they suit the loss and the network's ``output``."""
    if y.shape[:1] != x.shape[:1]:
        raise ValueError(f"{name} has shape {y.shape}, but there are {len(x)} patterns")
    if jnp.issubdtype(y.dtype, jnp.floating):
        y = cast(y, working_dtype([x, output]))
    checks.finite(y, name, ", or mask it: np.ma.masked_invalid(y)")
    return _targets(y, loss, output, checks, name) if isinstance(loss, Loss) else canonical(y, name)


def _targets(y: Any, loss: Loss, output: Any, checks: Checks, name: str) -> Any:
    classes = output.shape[-1] if output.shape else 1
    if loss == cross_entropy and classes == 1:
        raise ValueError(
            "loss=ja.cross_entropy needs an output for each class, and the network has one; "
            "use two outputs, or ja.binary_cross_entropy"
        )
    by_class = loss.targets == "classes" and classes > 1
    labelled = by_class and squeezed(y.shape[1:]) == squeezed(output.shape[:-1])
    if not labelled and squeezed(y.shape[1:]) != squeezed(output.shape):
        hint = "; for class labels pass loss=ja.cross_entropy" * (loss.targets == "values")
        raise ValueError(
            f"{name} has shape {y.shape}, but the network's outputs have the shape "
            f"{(len(y), *output.shape)}{hint}"
        )
    y = cast(y, jax.dtypes.canonicalize_dtype(float) if labelled else working_dtype([output]))
    y = y.reshape(len(y), *(output.shape[:-1] if labelled else output.shape))
    if labelled:
        checks.rows(
            y,
            lambda xp, labels: (labels >= 0) & (labels < classes) & (labels == xp.floor(labels)),
            f"{name} has a label in row {{row}} that is not one of 0 to {classes - 1}; number the "
            f"{classes} classes from 0. {_MASK_ADVICE}",
        )
        return y.astype(np.int32)
    if loss.targets != "values":
        message = (
            f"{name} has a value outside [0, 1] in row {{row}}; {loss} needs labels 0 and 1. "
            f"{_MASK_ADVICE}"
        )
        checks.rows(y, lambda _, shares: (shares >= 0) & (shares <= 1), message)
    if by_class:
        message = f"{name} is not one-hot in row {{row}}: {loss} needs rows that add up to 1"
        checks.rows(y, lambda _, shares: abs(shares.sum(-1) - 1) < 1e-2, message)
    return y


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape without its axes of length one."""
    return tuple(side for side in shape if side != 1)


def row_weights(weights: Any, counted: Any, count: int, checks: Checks) -> Any:
    """Weights of mean one, which are zero for the rows that are not ``counted``."""
    if weights is None and counted is None:
        return None
    weights = np.ones(count) if weights is None else as_array(weights, "sample_weight")
    if squeezed(weights.shape) != squeezed((count,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {count} patterns")
    weights = (weights if is_traced(weights) else np.asarray(weights)).reshape(count).astype(float)
    checks.finite(weights, "sample_weight")
    checks.rows(weights, lambda _, w: w >= 0, "sample_weight is negative in row {row}")
    weights = weights if counted is None else weights * counted.astype(float)
    checks.rows(weights.sum()[None], lambda _, total: total > 0, "sample_weight is all zeros")
    return canonical(weights / weights.mean())
