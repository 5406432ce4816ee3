"""Forecasts of the next good step from the points that a search has accepted."""

from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxadapt import smoothing
from jaxadapt.arguments import number
from jaxadapt.trees import pytree, static


@runtime_checkable
class Forecaster(Protocol):
    """Anything with these three pure methods can steer a search. Points are flat vectors."""

    def init(self, point: Array) -> Any:
        """The memory at the start: any pytree of arrays."""

    def predict(self, memory: Any, point: Array) -> Array:
        """An offset to add to the next trial."""

    def update(self, memory: Any, point: Array, accepted: Array) -> Any:
        """The memory after a trial. ``point`` is where the search now stands."""


@pytree
class ExponentialForecast:
    """See `exponential_forecast`."""

    rate: Array
    pull: Array
    shrink: Array

    def init(self, point: Array) -> Array:
        """The memory is the average, which starts at the point."""
        return point

    def predict(self, memory: Array, point: Array) -> Array:
        """Away from the average, which lags behind."""
        return jnp.asarray(self.pull, point.dtype) * (point - memory)

    def update(self, memory: Array, point: Array, accepted: Array) -> Array:
        """Average an accepted point. After a failure the average catches up, so the pull fades."""
        rate, shrink = (jnp.asarray(value, point.dtype) for value in (self.rate, self.shrink))
        return smoothing.correct(memory, point, jnp.where(accepted, rate, 1 - shrink))


def exponential_forecast(
    rate: ArrayLike = 0.1, pull: ArrayLike = 0.2, shrink: ArrayLike = 0.9
) -> ExponentialForecast:
    """The 1999 forecast: add ``c (point - S)`` to each trial, S the average of accepted points.

    Args:
        rate: The smoothing parameter, nu.
        pull: The factor c.
        shrink: Each failure multiplies ``point - S`` by this.
    """
    return ExponentialForecast(
        number(rate, "rate", most=1),
        number(pull, "pull", zero=True),
        number(shrink, "shrink", zero=True, most=1),
    )


@pytree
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
