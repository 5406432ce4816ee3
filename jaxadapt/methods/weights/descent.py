"""Random search with return on failure: trial = point + gamma A z, kept if it is no worse.

Trials come in cycles: one that follows the average of the slopes, one that follows a slower
average or jumps, and then some random ones. The scores of the random trials feed the averages and
the shape A, and their rate of success sets the step size gamma.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.core import Trial
from jaxadapt.methods.weights import jumps, scores, step_size, trends
from jaxadapt.methods.weights.covariance import Full, Shape
from jaxadapt.methods.weights.scores import Baseline

WALL = 2.0  # The score of an infeasible trial: it narrows the steps across the constraint.
_MEAN_RATE, _DEVIATION_RATE = 0.05, 0.15  # The mean is small beside the deviation, so it is slower.
_SUCCESS = 0.33  # Steps that succeed this often are short, and their rise is mostly slope.
_CURVED_SUCCESS = 0.12  # The rise of longer ones shows the curvature, which a covariance needs.
_SETTLING = 3  # A covariance takes about 3 n^2 trials to learn; until then slopes matter more.

# See `Tuning`. These were fitted on small networks and standard functions of 3 to 100 parameters.
# A full shape has n^2 numbers to learn, so it takes more random trials, and smaller rates.
_RANDOM_TRIALS = 2.5, 5.5
_SCORE, _OVERSHOOT, _VALLEY = 0.15, 0.08, 0.12
_FULL_SCORE, _FULL_FORECAST = 0.11, 0.15


class Tuning(NamedTuple):
    """What differs between the two kinds of shape."""

    period: int
    """The trials in a cycle, of which all but two are random."""
    score: float
    """The evidence against a random direction, for each unit of its score."""
    overshoot: float
    """The evidence against the average of the slopes when it fails: it points across a valley."""
    valley: float
    """The evidence for the average of the accepted directions, which points along one."""


class Walk(NamedTuple):
    """One descent."""

    point: Array
    loss: Array
    step_size: Array
    opening: Array
    """True until the first success."""
    shape: Shape
    rises: Baseline
    trends: trends.Trends
    age: Array
    """How many trials it has made."""
    jumps: jumps.Jumps


class Draw(NamedTuple):
    """How a trial came about."""

    direction: Array
    following: trends.Flags
    jumps: Array
    length: Array
    """How long a jump is, as a share of the longest."""

    @property
    def random(self) -> Array:
        """Whether the direction is noise."""
        return ~functools.reduce(jnp.logical_or, self.following, self.jumps)


def tuning(walk: Walk) -> Tuning:
    """The numbers for the walk's kind of shape and its n parameters."""
    size, full = walk.point.size, isinstance(walk.shape, Full)
    count = round(_RANDOM_TRIALS[full] * size**0.15)
    if full:
        rate = _FULL_FORECAST * count / (size + 2)
        return Tuning(count + 2, _FULL_SCORE / (size + 2) ** (1 / 3), rate, rate)
    part = size / (size + 2)
    return Tuning(count + 2, _SCORE * part, _OVERSHOOT * count * part, _VALLEY * count * part)


def begin(point: Array, loss: Array, size: Array, kind: type[Shape], averages: int) -> Walk:
    """A descent that has learnt nothing yet, with the step size ``size``."""
    zero = jnp.zeros((), point.dtype)
    return Walk(
        point=point,
        loss=loss,
        step_size=size,
        opening=jnp.ones((), bool),
        shape=kind.identity(point),
        rises=Baseline(zero, zero),
        trends=trends.init(point, averages),
        age=jnp.zeros((), jnp.int32),
        jumps=jumps.init(zero),
    )


def plan(walk: Walk, time: Array, index: Array | int, active: Array) -> tuple[trends.Flags, Array]:
    """Which average the ``index``-th trial of a round follows, and whether it jumps.

    Unless the descent is ``active``, it does neither.
    """
    period = tuning(walk).period
    turns = max(len(walk.trends), 3)  # The slower averages and the jump take turns.
    place = (time + index) % (period * turns)
    owed = walk.jumps.owed.astype(jnp.int32) > index
    free = active & ~owed & (walk.age >= period)  # The first cycle has nothing to follow.
    due = [place % period == 0, *(place == k * period + 1 for k in range(turns - 1))]
    following = tuple(flag & free for flag in due[: len(walk.trends)])
    return following, active & (owed | (place == (turns - 1) * period + 1))


def learn(
    walk: Walk, trial: Trial, loss: Array, origin: Array, widest: Array, width: int
) -> tuple[Walk, Array]:
    """Keep a trial or return from it, and give the evidence for its direction.

    ``origin`` is the loss of the point that it came from. Without progress the step size does not
    grow past ``widest``, or level ground would carry the point to infinity.
    """
    draw: Draw = trial.memory
    size, random = walk.point.size, draw.random
    outcome, numbers = scores.judge(origin, loss), tuning(walk)
    # The cycles of one round all see the same state, so each may correct only a part of it.
    share = min(1.0, numbers.period / width)
    scored = origin < unscored(origin)
    rise = jnp.where(random & scored, outcome.rise, jnp.inf)
    rises, score = scores.standardise(walk.rises, rise, _MEAN_RATE, _DEVIATION_RATE)
    score = jnp.where(outcome.level, 0, jnp.where(jnp.isfinite(loss), score, WALL))

    rate: Array | float = _SUCCESS
    if isinstance(walk.shape, Full):
        youth = jnp.exp(walk.age.astype(loss.dtype) / (-_SETTLING * size**2))
        rate = _CURVED_SUCCESS + (_SUCCESS - _CURVED_SUCCESS) * youth
    factor = step_size.by_success(outcome, rate, walk.opening, size)
    factor = factor if share == 1 else factor ** math.sqrt(share)
    factor = jnp.where(random & ~(outcome.level & (walk.step_size > widest)), factor, 1)

    evidence = jnp.where(random, -numbers.score * score, 0)
    if len(walk.trends) > 0:
        evidence -= numbers.overshoot * (draw.following[0] & ~outcome.better).astype(loss.dtype)
    if len(walk.trends) > 1:
        evidence += numbers.valley * draw.following[1].astype(loss.dtype)

    gained = outcome.better & scored
    # Moving on a tie is what crosses a plateau; a jump would only scatter what the loss ignores.
    moves = (loss < walk.loss) | (loss == walk.loss) & jnp.isfinite(loss) & ~draw.jumps
    verdict = trends.Verdict(random, score, gained, gained & moves & ~draw.jumps)
    jumped = jumps.learn(walk.jumps, draw.length, outcome, rises.deviation, size)
    new = Walk(
        point=jnp.where(moves, trial.point, walk.point),
        loss=jnp.minimum(loss, walk.loss),
        step_size=jnp.maximum(factor * walk.step_size, 1e3 * float(jnp.finfo(loss.dtype).tiny)),
        opening=walk.opening & ~(random & gained & ~outcome.level),
        shape=walk.shape,
        # The mean rise is the curvature's part, and the deviation mostly the slope's.
        rises=Baseline(rises.mean * jnp.square(factor), rises.deviation * factor),
        trends=trends.update(walk.trends, draw.following, draw.direction, verdict, share),
        age=walk.age + 1,
        jumps=optax.tree.where(draw.jumps & scored, jumped, walk.jumps),
    )
    return new, jnp.where(outcome.level, 0, math.sqrt(share) * evidence)


def unscored(like: Array) -> Array:
    """The loss of a point that has not been evaluated: any feasible trial replaces it."""
    return jnp.full_like(like, jnp.finfo(like.dtype).max)
