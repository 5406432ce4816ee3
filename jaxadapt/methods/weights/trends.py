"""The forecast: exponential averages of past trials, which some trials follow in place of noise.

The first average is of the slopes. Every random trial, failed or not, adds its direction z weighted
by its score u, so the sum of -u z estimates the way downhill. The others average the accepted
directions on longer and longer time scales, and so point along a valley. A forecast added to every
trial overshoots, so each average gets trials of its own, and a reach that their success adapts.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_KEPT_SLOPE = 0.4  # The share of the slopes that outlasts a trial along them.
_TAKEN = 0.75  # An accepted trial has already gone this much of a score's way.
_FASTEST, _RATIO = 1.6, 8.0  # With n parameters, the k-th slow average has the rate 1.6 / (8^k n).
_FEEDBACK = 0.2  # A followed average adds little to the averages, or they would run away.
_SLOPE_SUCCESS, _VALLEY_SUCCESS, _REACH_SPEED = 0.65, 0.45, 0.15  # The reaches seek these rates.
_LEAST_REACH, _MOST_REACH, _LONGEST = 0.1, 100.0, 1e3


class Trend(NamedTuple):
    """One average, and how far a trial follows it."""

    average: Array
    reach: Array


Trends = tuple[Trend, ...]
Flags = tuple[Array, ...]
"""For each average, whether a trial follows it."""


class Verdict(NamedTuple):
    """What became of a trial."""

    random: Array
    score: Array
    better: Array
    taken: Array
    """Whether the point moved along its direction, to a lower loss."""


def init(point: Array, count: int) -> Trends:
    """Averages that know nothing yet."""
    return (Trend(jnp.zeros_like(point), jnp.ones((), point.dtype)),) * count


def steer(trends: Trends, following: Flags, draw: Array, stride: Array | float) -> Array:
    """The average that a trial follows, or else the random ``draw``."""
    for trend, followed in zip(trends, following, strict=True):
        draw = jnp.where(followed, (stride * trend.reach) * trend.average, draw)
    return jnp.clip(draw, -_LONGEST, _LONGEST)


def update(
    trends: Trends, following: Flags, direction: Array, verdict: Verdict, share: float
) -> Trends:
    """Learn from a trial, which counts as this ``share`` of one in the average of the slopes."""
    if not trends:
        return trends
    dtype, size = direction.dtype, direction.size
    random, score, better, taken = verdict
    won = taken.astype(dtype)

    def adapted(k: int, average: Array) -> Trend:
        success = _VALLEY_SUCCESS if k else _SLOPE_SUCCESS
        up, down = math.exp(_REACH_SPEED * (1 - success)), math.exp(-_REACH_SPEED * success)
        reach = trends[k].reach
        moved = jnp.clip(jnp.where(better, up * reach, down * reach), _LEAST_REACH, _MOST_REACH)
        return Trend(average, jnp.where(following[k], moved, reach))

    kept = jnp.where(following[0], _KEPT_SLOPE**share, 1).astype(dtype)
    slope = jnp.where(random, share * (score + _TAKEN * won), 0)
    averages = [kept * trends[0].average - slope * direction]
    weight = jnp.where(random | following[0], won, _FEEDBACK * won)
    for k, trend in enumerate(trends[1:]):
        rate = _FASTEST / (_RATIO**k * (size + 3))
        # This gain gives the average of uncorrelated directions the variance of one direction.
        gain = math.sqrt(rate * (2 - rate))
        averages.append((1 - rate * won) * trend.average + (gain * weight) * direction)
    return tuple(adapted(k, average) for k, average in enumerate(averages))
