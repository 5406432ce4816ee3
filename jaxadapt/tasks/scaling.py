"""Supervised in standardised coordinates, folded into the first and last layers.

The network that comes out takes raw data and gives raw outputs, and losses are in raw units.
"""

import dataclasses
import functools
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt.networks.base import Network
from jaxadapt.networks.batch import Batch, Model, Rows, Ticks
from jaxadapt.networks.losses import Loss, squared_error
from jaxadapt.tasks.data import Checks, cast
from jaxadapt.trees import Tree, is_traced

_SAMPLE = 64
_NARROWEST, _WIDEST = 0.2, 4.0  # The deviations with which a column learns as a standard one does.
_SELDOM, _LEAST_EXTENT = 10.0, 0.02
_MOST_ON_HOST = 2**22  # Numbers. For fewer, NumPy is done long before XLA has compiled.
_BLOCK = 2**18  # Numbers that stay in the cache between their two sums.


class Columns(NamedTuple):
    """The mean and deviation of each column. They are finite only if all the data are."""

    mean: Any
    deviation: Any
    extent: Any
    """The largest distance of a value from the first row's."""

    @property
    def varies(self) -> Any:
        """For each column, whether it varies by more than rounding."""
        return self.deviation > 4 * np.finfo(self.mean.dtype).eps * abs(self.mean)


def _measure(xp: Any, values: Any, weights: Any) -> Columns:
    """One pass over the data, about a rough centre and size that keep the squares accurate."""
    table = values.reshape(-1, values.shape[-1])
    count, width = table.shape
    weights = xp.ones(len(values), values.dtype) if weights is None else weights
    roots = xp.repeat(xp.sqrt(weights).astype(values.dtype).ravel(), count // weights.size)
    centre = table[xp.argmax(roots)]
    sample = np.linspace(0, count - 1, min(count, _SAMPLE)).astype(np.int32)
    size = xp.where(roots[sample, None] > 0, abs(table[sample] - centre[None]), 0).max(0)
    size = xp.where(size > 0, size, xp.where(size.max() > 0, size.max(), 1))
    length = min(count, max(1, _BLOCK // width))

    def sums(rows: Any, root: Any) -> Any:
        offsets = (rows - centre[None]) * root[:, None] * (1 / size)[None]
        # With `@`, NumPy would leave its threads spinning while the training begins.
        total = functools.partial(xp.einsum, "i,ij->j")
        squares = total(xp.ones_like(root), xp.square(offsets))
        return xp.stack([total(root, offsets), squares, abs(offsets).max(0)])

    def block(first: Array) -> Array:
        start = jnp.minimum(first, count - length)  # The last block overlaps the one before it.
        rows, root = (lax.dynamic_slice_in_dim(x, start, length) for x in (table, roots))
        return sums(rows, jnp.where(start + jnp.arange(length, dtype=np.int32) >= first, root, 0))

    starts = np.arange(0, count, length, dtype=np.int32)
    if xp is np:
        totals = np.stack([sums(table[n : n + length], roots[n : n + length]) for n in starts])
    else:
        totals = lax.map(block, starts)
    first, second = totals[:, :2].sum(0) / count
    deviation = size * xp.sqrt(xp.maximum(second - first * first, 0))
    return Columns(centre + size * first, deviation, size * totals[:, 2].max(0))


_measured: dict[int, Columns] = {}
_measure_on_device = jax.jit(functools.partial(_measure, jnp))


def measure(values: Any, weights: Any) -> Columns:
    """The statistics of the last axis, for leading weights of mean one; NumPy unless traced."""
    if is_traced((values, weights)):
        return _measure_on_device(values, weights)
    is_wide = isinstance(values, np.ndarray) and values.dtype == np.float64  # JAX might narrow it.
    if is_wide or values.size <= _MOST_ON_HOST:
        with np.errstate(all="ignore"):
            return _measure(np, *jax.device_get((values, weights)))
    if weights is None and id(values) in _measured:
        return _measured[id(values)]
    with jax.core.eval_context():
        columns = jax.device_get(_measure_on_device(values, weights))
    if weights is None and isinstance(values, Array):  # It can never change.
        _measured[id(values)] = columns
        weakref.finalize(values, _measured.pop, id(values), None)
    return columns


def _examine(raw: Any, values: Any, weights: Any, checks: Checks, name: str) -> Columns:
    """Measure ``values``, and refuse them if casting them from ``raw`` has lost what they say."""
    columns = measure(values, weights)
    if is_traced(columns):
        checks.finite(values, name)
    elif not np.isfinite(columns).all():  # Only then look at each row.
        checks.finite(values, name)
        raise ValueError(
            f"{name} has values too far apart for {values.dtype} in column "
            f"{np.isfinite(columns).all(0).argmin()}; look for a marker of missing values"
        )
    else:
        _check_resolution(raw, weights, columns, name)
    return columns


def _check_resolution(raw: Any, weights: Any, columns: Columns, name: str) -> None:
    """Refuse a column whose variation is lost in the rounding of its mean."""
    dtype = columns.mean.dtype
    if raw.dtype == dtype and columns.varies.any():  # Then the others are constants with noise.
        return
    blurred = columns.deviation < 64 * np.finfo(dtype).eps * abs(columns.mean)
    counted = np.ones(len(raw), bool) if weights is None else np.asarray(weights).ravel() > 0
    for column in np.flatnonzero(blurred):
        exact = np.asarray(raw).reshape(len(counted), -1, len(blurred))[counted, :, column]
        if np.ptp(exact.astype(float)) > 1e-13 * abs(columns.mean[column]):
            raise ValueError(
                f"{name} varies too little about its mean of {columns.mean[column]:.3g} in column "
                f"{column} for {dtype}; subtract the mean, or use jax.enable_x64"
            )


class Affine(NamedTuple):
    """``standardised = (raw - shift) / scale``."""

    shift: Array
    scale: Array

    def standardise(self, raw: Array) -> Array:
        """Apply it along the last axis."""
        shift, scale = (
            value.reshape((1,) * (raw.ndim - value.ndim) + value.shape) for value in self
        )
        return (raw - shift) / scale


def affine(
    columns: Columns, *, one_scale: bool = False, centred: bool = True, always: bool = False
) -> Affine | None:
    """``None`` if the data are known to be fine as they are, unless ``always``."""
    xp: Any = jnp if is_traced(columns) else np
    mean, varies = columns.mean, columns.varies
    deviation = xp.where(varies, columns.deviation, 0)
    largest = xp.where(varies.any(), deviation.max(), 1)
    overall = largest * xp.sqrt(xp.mean(xp.square(deviation / largest)))
    # An image's edge has a small deviation because it is seldom used, and not by its units.
    seldom_used = (columns.extent > _SELDOM * deviation) & (columns.extent > _LEAST_EXTENT)
    usual = (deviation <= _WIDEST) & ((deviation >= _NARROWEST) | seldom_used | ~varies)
    fine = usual.all() & (overall >= 0.5) & (overall <= 2) & (abs(mean).max() <= 1) & (not always)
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

    def batch(self, model: Model, frozen: Tree, rows: Rows) -> Batch:
        """The model and its rows in the coordinates of training."""
        if self.x is not None:
            x = self.x.standardise(rows.patterns.x)
            rows = rows._replace(patterns=rows.patterns._replace(x=x))
        if self.y is None:
            return Batch(model, frozen, rows)
        if model.loss == squared_error:
            y = self.y.standardise(rows.target_values)
            ticks = isinstance(rows.targets, Ticks)
            rows = rows._replace(targets=rows.targets._replace(values=y) if ticks else y)
            return Batch(model, frozen, rows, jnp.square(self.y.scale))
        loss, (shift, scale) = model.loss, self.y  # A user's loss is given raw outputs.
        model = dataclasses.replace(model, loss=lambda o, target: loss(o * scale + shift, target))
        return Batch(model, frozen, rows)

    def fold(self, net: Network, params: Tree) -> Tree:
        """The same network, for raw data."""
        return net.rescale(params, self.x, self.y)

    def unfold(self, net: Network, params: Tree) -> Tree:
        """The same network, for standardised data."""
        return net.rescale(params, *(a and Affine(-a.shift / a.scale, 1 / a.scale) for a in self))


def _aims_at_targets(model: Model, targets: Any, units: Affine) -> Any:
    """Whether a user's loss is least where the output is the target, as it is not for a logit."""
    sample = targets.reshape(-1, *targets.shape[1 + model.net.sequential :])
    sample = sample[np.linspace(0, len(sample) - 1, min(len(sample), _SAMPLE)).astype(np.int32)]
    with jax.ensure_compile_time_eval():
        outputs = jnp.asarray(sample, units.shift.dtype).reshape(len(sample), -1)
        at, above, below = (
            jax.vmap(model.loss)(outputs + side * units.scale, sample) for side in (0, 1, -1)
        )
        return ((at < above) & (at < below)).astype(np.float32).mean() > 0.9


def _weights(rows: Rows, at_output: bool) -> Any:
    """The weight of each row, or of each tick if only some are in use."""
    if (used := rows.ticks_in_use(at_output)) is None or rows.weights is None:
        return rows.weights
    weights = rows.weights[:, None] * used.astype(rows.weights.dtype)
    return weights / weights.mean()


def choose_scaling(
    model: Model, outputs: int, rows: Rows, raw_x: Any, raw_y: Any, checks: Checks
) -> Scaling:
    """Standardise what needs it, where the network can take the change into its weights.

    The same pass over the inputs checks that they are finite.
    """
    net, x, y = model.net, None, None
    if net.first_input_row is not None:
        columns = _examine(raw_x, rows.patterns.x, _weights(rows, at_output=False), checks, "x")
        # Centring is folded into the first bias, so that must be free to change.
        x = affine(columns, one_scale=False, centred=model.partition.like[0]["b"] is not None)
    else:
        checks.finite(rows.patterns.x, "x")
    own = not isinstance(model.loss, Loss)
    if net.has_linear_output and (model.loss == squared_error or own):
        targets = rows.target_values.reshape(*rows.target_values.shape[: 1 + net.sequential], -1)
        if targets.shape[-1] != outputs:
            return Scaling(x)
        values = cast(targets, rows.patterns.x.dtype)
        columns = _examine(raw_y, values, _weights(rows, at_output=True), checks, "y")
        y = affine(columns, one_scale=True)
        aims = y is None or not own or _aims_at_targets(model, rows.target_values, y)
        if is_traced(aims) and y is not None:
            y = Affine(jnp.where(aims, y.shift, 0), jnp.where(aims, y.scale, 1))
        elif not aims:
            y = None
    return Scaling(x, y)
