"""Training in standardised coordinates, folded into the first and last layers.

The network that comes out takes raw data and gives raw outputs, and losses are in raw units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.losses import squared_error
from jaxadapt.methods.batch import Model, Rows
from jaxadapt.networks.base import BuiltIn, Layer
from jaxadapt.trees import is_traced

_SAMPLE = 64


class Columns(NamedTuple):
    """The mean and deviation of each column. They are finite only if all the data are."""

    mean: Any
    deviation: Any


@jax.jit
def _measure(values: Array, weights: Array | None) -> Columns:
    """One pass over the data, about a rough centre and size that keep the squares accurate."""
    count, width = len(values), values.shape[-1]
    table = values.reshape(count, -1, width)
    weights = jnp.ones(count, values.dtype) if weights is None else weights.astype(values.dtype)
    rows = np.linspace(0, count - 1, min(count, _SAMPLE)).astype(np.int32)
    centre = table[jnp.argmax(weights), 0]
    size = jnp.max(
        abs(table[rows] - centre[None, None])
        * (weights[rows, None, None] > 0).astype(values.dtype),
        (0, 1),
    )
    size = jnp.where(size > 0, size, jnp.maximum(size.max(), jnp.where(size.max() > 0, 0, 1)))

    def add(totals: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        offset = (row[0] - centre[None]) / size[None]
        return totals + jnp.stack([offset, offset * offset]).mean(1) * row[1], None

    first, second = (
        jax.lax.scan(add, jnp.zeros((2, width), values.dtype), (table, weights))[0] / count
    )
    return Columns(centre + size * first, size * jnp.sqrt(jnp.maximum(second - first * first, 0)))


def measure(values: Any, weights: Any) -> Columns:
    """The statistics of the last axis, as NumPy arrays if the values are known."""
    with jax.ensure_compile_time_eval():
        columns = _measure(values, weights)
    return columns if is_traced(columns) else Columns(*map(np.asarray, columns))


class Affine(NamedTuple):
    """``standardised = (raw - shift) / scale``."""

    shift: Array
    scale: Array

    def standardise(self, raw: Array) -> Array:
        """Apply it along the last axis."""
        shift, scale = (jnp.broadcast_to(value, raw.shape) for value in self)
        return (raw - shift) / scale


def _affine(columns: Columns, *, one_scale: bool, centred: bool) -> Affine | None:
    """``None`` if the data are known to be fine as they are."""
    xp: Any = jnp if is_traced(columns) else np
    mean, deviation = columns
    varies = deviation > 4 * np.finfo(mean.dtype).eps * abs(mean)
    largest = xp.where(varies, deviation, 0).max()
    largest = xp.where(largest > 0, largest, 1)
    overall = largest * xp.sqrt(xp.mean(xp.square(deviation / largest)))
    fine = (overall >= 0.5) & (overall <= 2) & (abs(mean).max() <= 1)
    if xp is np and fine:
        return None
    if one_scale:
        size = xp.where(abs(mean).max() > 0, abs(mean).max(), 1)
        scale = xp.where(varies.any(), overall, size)
    else:  # A constant column teaches nothing, so its weights should stay small in raw units too.
        scale = xp.where(varies, deviation, xp.maximum(abs(mean), largest))
        scale = scale if centred else xp.hypot(scale, mean)
    shift = mean if centred else xp.zeros_like(mean)
    return Affine(*(xp.where(fine, a, b).astype(mean.dtype) for a, b in ((0, shift), (1, scale))))


class Scaling(NamedTuple):
    """The coordinates of the inputs and of the targets; ``None`` leaves them raw."""

    x: Affine | None = None
    y: Affine | None = None

    @property
    def changes_nothing(self) -> bool:
        """Whether both are raw."""
        return self.x is None and self.y is None

    def standardise(self, rows: Rows) -> Rows:
        """Rows in the coordinates of training."""
        if self.x is not None:
            rows = rows._replace(
                patterns=rows.patterns._replace(x=self.x.standardise(rows.patterns.x))
            )
        return rows if self.y is None else rows._replace(targets=self.y.standardise(rows.targets))

    def fold(self, net: Any, params: list[Layer]) -> list[Layer]:
        """The same network, for raw data."""
        return self._convert(net, params, self.x, self.y)

    def unfold(self, net: Any, params: list[Layer]) -> list[Layer]:
        """The same network, for standardised data."""
        x, y = (a and Affine(-a.shift / a.scale, 1 / a.scale) for a in self)
        return self._convert(net, params, x, y)

    @staticmethod
    def _convert(net: Any, params: list[Layer], x: Affine | None, y: Affine | None) -> list[Layer]:
        params = list(params) if x or y else params
        if x is not None:
            w, b = (params[0][name].astype(x.scale.dtype) for name in "wb")
            others, own = w[: net.first_input_row], w[net.first_input_row :] / x.scale[:, None]
            params[0] = {"w": jnp.concatenate([others, own]), "b": b - x.shift @ own}
        if y is not None:
            w, b = (params[-1][name].astype(y.scale.dtype) for name in "wb")
            params[-1] = {"w": w * y.scale, "b": b * y.scale + y.shift}
        return params


def choose_scaling(model: Model, rows: Rows, inputs: Columns) -> Scaling:
    """Standardise what needs it, where the network can take the change into its weights."""
    net = model.net
    if not isinstance(net, BuiltIn):
        return Scaling()
    x = y = None
    if net.first_input_row is not None:
        # Centring is folded into the first bias, so that must be free to change.
        x = _affine(inputs, one_scale=False, centred=model.partition.like[0]["b"] is not None)
    if model.loss == squared_error and net.has_linear_output:
        y = _affine(measure(rows.targets, rows.weights), one_scale=True, centred=True)
    return Scaling(x, y)


def check_resolution(raw: Any, columns: Columns, name: str) -> None:
    """Refuse a column whose variation rounding to the working precision has wiped out."""
    if is_traced(columns) or raw.dtype == columns.mean.dtype:
        return
    blurred = columns.deviation < 64 * np.finfo(columns.mean.dtype).eps * abs(columns.mean)
    for column in np.flatnonzero(blurred):
        if np.asarray(raw[..., column], float).std() > 1e-13 * abs(columns.mean[column]):
            raise ValueError(
                f"{name} varies too little about its mean of {columns.mean[column]:.3g} in column "
                f"{column} for {columns.mean.dtype}; subtract the mean, or use jax.enable_x64"
            )
