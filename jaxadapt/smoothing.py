"""Exponential smoothing, the forecaster of the self-adapting networks.

With ``rate`` for the paper's nu, the average S of a series x has three equal forms::

    recursive           S_t = rate x_t + (1 - rate) S_(t-1)
    error-correction    S_t = S_(t-1) + rate (x_t - S_(t-1))
    unrolled            S_t = rate sum_(i<t) (1 - rate)^i x_(t-i) + (1 - rate)^t S_0

The average of white noise keeps its mean, and has ``rate / (2 - rate)`` times its variance.

Time is the leading axis of a series. ``rate`` lies in [0, 1], and is one number or one for each
element of a value. Every function works under ``jit``, ``vmap`` and ``grad``.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

__all__ = ["correct", "forecast", "smooth", "unrolled", "update"]


def update(average: ArrayLike, value: ArrayLike, rate: ArrayLike) -> Array:
    """One step of the recursive form: mix ``value`` into ``average``.

    >>> float(update(2.0, 6.0, rate=0.25))
    3.0
    """
    average, value, rate = _step_operands(average, value, rate)
    return rate * value + (1 - rate) * average


def correct(average: ArrayLike, value: ArrayLike, rate: ArrayLike) -> Array:
    """One step of the error-correction form: move a forecast by a share of its error.

    >>> float(correct(2.0, 6.0, rate=0.25))
    3.0
    """
    average, value, rate = _step_operands(average, value, rate)
    return average + rate * (value - average)


def smooth(series: ArrayLike, rate: ArrayLike, initial: ArrayLike | None = None) -> Array:
    """Every average S_1 ... S_T, shaped like ``series``. ``initial`` is S_0, by default x_1.

    >>> smooth([4, 8, 2], rate=0.5).tolist()
    [4.0, 6.0, 4.0]
    """
    series, initial, rate = _series_operands(series, rate, initial)

    def step(average: Array, value: Array) -> tuple[Array, Array]:
        average = update(average, value, rate)
        return average, average

    return lax.scan(step, initial, series)[1]


def unrolled(series: ArrayLike, rate: ArrayLike, initial: ArrayLike | None = None) -> Array:
    """The averages of `smooth`, each as a weighted sum of the past. Takes time of order T^2.

    >>> unrolled([4, 8, 2], rate=0.5).tolist()
    [4.0, 6.0, 4.0]
    """
    series, initial, rate = _series_operands(series, rate, initial)
    times = lax.broadcasted_iota(np.int32, series.shape, 0)

    def weighted_sum(now: Array) -> Array:
        ages = now - times
        past = jnp.where(ages >= 0, series, 0)  # Not a zero weight: a later NaN would leak back.
        weights = lax.pow(jnp.broadcast_to(1 - rate, series.shape), jnp.maximum(ages, 0))
        return rate * jnp.sum(weights * past, axis=0) + lax.pow(1 - rate, now + 1) * initial

    return lax.map(weighted_sum, jnp.arange(len(series), dtype=np.int32))


def forecast(
    series: ArrayLike, rate: ArrayLike, horizon: int = 1, initial: ArrayLike | None = None
) -> Array:
    """The next ``horizon`` values, along a leading axis.

    The model is a slowly moving level plus noise, so each of them is the last average.

    >>> forecast([4, 8, 2], rate=0.5, horizon=2).tolist()
    [4.0, 4.0]
    """
    if not isinstance(horizon, int | np.integer) or horizon < 1:
        raise ValueError(f"horizon must be an integer of at least 1, got {horizon!r}.")
    return jnp.repeat(smooth(series, rate, initial)[-1:], horizon, axis=0)


def _step_operands(
    average: ArrayLike, value: ArrayLike, rate: ArrayLike
) -> tuple[Array, Array, Array]:
    """The three as floating arrays of one shape and dtype."""
    if not isinstance(rate, jax.core.Tracer):
        rates = np.asarray(rate, float)
        if not np.all((rates >= 0) & (rates <= 1)):
            raise ValueError(f"rate must lie between 0 and 1, got {rate}.")
    average, value = jnp.asarray(average), jnp.asarray(value)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(average, value, float)
    shape = value.shape or average.shape

    def spread(name: str, operand: ArrayLike) -> Array:
        operand = jnp.asarray(operand, dtype)
        if operand.shape != shape[len(shape) - operand.ndim :]:
            raise ValueError(
                f"{name} has shape {operand.shape}, but a value has shape {shape}. "
                "Give one number, or one for each element of a value."
            )
        return jnp.broadcast_to(operand, shape)

    return spread("average", average), spread("value", value), spread("rate", rate)


def _series_operands(
    series: ArrayLike, rate: ArrayLike, initial: ArrayLike | None
) -> tuple[Array, Array, Array]:
    """The series, S_0 and the rate, in one floating dtype."""
    series = jnp.asarray(series)
    if series.ndim == 0 or len(series) == 0:
        raise ValueError(
            f"series needs a leading time axis with at least one value, got shape {series.shape}."
        )
    first = series[0]
    if initial is not None and jnp.shape(jnp.asarray(initial)) not in ((), first.shape):
        raise ValueError(f"initial must be one number, or have a value's shape {first.shape}.")
    initial, _, rate = _step_operands(first if initial is None else initial, first, rate)
    return series.astype(initial.dtype), initial, rate
