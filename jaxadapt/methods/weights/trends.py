"""Weight search's forecast: exponential averages of the accepted steps, on several time scales.

Adding an average to every trial as a plain bias overshoots. So each average enters a trial with a
random sign and size, which stretches the noise along it, and now and then a trial follows one
average alone.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxadapt import noise

_FASTEST, _RATIO = 2.5, 4.0  # With n parameters, average k has the rate 2.5 / (4^k n).
_BLEND = 0.15
_PERIOD = 5  # Every fifth trial follows an average.
_FEEDBACK = 0.4  # A followed step adds to the averages less than a new one, or they would run away.
_GROW, _SHRINK, _LEAST_REACH, _MOST_REACH = 1.33, 0.77, 0.25, 100.0
_LONGEST = 1e3


class Trend(NamedTuple):
    """One average, and how far a trial follows it."""

    average: Array
    reach: Array


Trends = tuple[Trend, ...]


def init(point: Array, count: int) -> Trends:
    """Averages that know nothing yet."""
    return (Trend(jnp.zeros_like(point), jnp.ones((), point.dtype)),) * count


def due(trends: Trends, time: Array, free: Array) -> tuple[Array, ...]:
    """For each average, whether this trial follows it."""
    cycle = _PERIOD * len(trends)
    return tuple(free & (time % cycle == _PERIOD * (k + 1) - 1) for k in range(len(trends)))


def steer(key: Array, trends: Trends, following: tuple[Array, ...], direction: Array) -> Array:
    """Blend the averages into a random direction, or replace it by the one that is followed."""
    if not trends:
        return direction
    blend = _BLEND * noise.uniform(noise.derive(key, 0), (len(trends),), direction.dtype)
    alone = any_of(following)
    direction = jnp.where(alone, 0, direction)
    for k, (trend, followed) in enumerate(zip(trends, following, strict=True)):
        weight = jnp.where(alone, jnp.where(followed, trend.reach, 0), blend[k])
        direction = direction + weight * trend.average
    return jnp.clip(direction, -_LONGEST, _LONGEST)


def update(trends: Trends, following: tuple[Array, ...], direction: Array, better: Array) -> Trends:
    """Average a step that lowered the loss, and adapt the reach of a followed average."""
    step = jnp.where(any_of(following), _FEEDBACK * direction, direction)

    def one(k: int, trend: Trend, followed: Array) -> Trend:
        rate = min(_FASTEST / (_RATIO**k * direction.size), 0.9)
        # This weight gives the average of uncorrelated steps the variance of one step.
        average = (1 - rate) * trend.average + math.sqrt(rate * (2 - rate)) * step
        reach = jnp.where(better, _GROW * trend.reach, _SHRINK * trend.reach)
        return Trend(
            jnp.where(better, average, trend.average),
            jnp.where(followed, jnp.clip(reach, _LEAST_REACH, _MOST_REACH), trend.reach),
        )

    return tuple(map(one, range(len(trends)), trends, following))


def any_of(following: tuple[Array, ...]) -> Array:
    """Whether the trial follows any average."""
    result = jnp.zeros((), bool)
    for followed in following:
        result = result | followed
    return result
