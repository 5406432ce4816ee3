"""Weight search on a loss that is the same at every step: walks, one after another."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.core import Scored, Trial
from jaxadapt.methods.weights import descent, jumps, population, restarts, rounds, trends
from jaxadapt.methods.weights.covariance import Shape
from jaxadapt.methods.weights.descent import Draw, Walk
from jaxadapt.methods.weights.domain import Domain

_FIRST_EXTENT, _EXTENT = 10.0, 4.0  # Times the first step size, and the longest that has succeeded.
_WANDER, _RUNAWAY = 16.0, 1e15  # Limits of the step size, as multiples of the start's size.
_STRIDES = 1.5  # A wide round tries each average at up to e^1.5 times more or less than its reach.
_ROOT_3 = math.sqrt(3)  # Uniform noise up to this has unit variance.


class State(NamedTuple):
    """Where the search stands."""

    walk: Walk
    course: restarts.Course
    start: Array
    extent: Array
    """How far apart the minima are likely to be."""
    magnitude: Array
    """The size of the start."""

    @property
    def has_run_away(self) -> Array:
        """Whether steps or jumps have grown so large that the loss must have no lower bound."""
        largest = float(jnp.finfo(self.magnitude.dtype).max) * 1e-13
        longest = jnp.maximum(self.walk.step_size, self.walk.jumps.reach * self.extent)
        return longest > jnp.minimum(_RUNAWAY * self.magnitude, largest)


def init(
    point: Array, loss: Array, step_size: Array, domain: Domain, kind: type[Shape], averages: int
) -> State:
    """The first trial moves each coordinate by up to ``step_size``."""
    walk = descent.begin(point, loss, step_size / _ROOT_3, kind, averages)
    magnitude = jnp.maximum(domain.magnitude(point), jnp.maximum(step_size, 1))
    return State(walk, restarts.begin(walk), point, _FIRST_EXTENT * step_size, magnitude)


def ask(
    key: Array,
    state: State,
    domain: Domain,
    offset: Array | None,
    time: Array,
    index: Array | int,
    width: int,
) -> Trial:
    """The ``index``-th trial of a round of ``width``, with a forecaster's ``offset`` added."""
    walk, dtype = state.walk, state.walk.point.dtype
    following, jump = descent.plan(walk, time, index, ~state.course.populous)
    stride: Array | float = 1.0
    if width > (period := descent.tuning(walk).period):
        spread = _STRIDES * noise.uniform(noise.derive(key, 1), (), dtype)
        stride = jnp.exp(jnp.where(index < period, 0, spread))
    random = _ROOT_3 * noise.uniform(key, walk.point.shape, dtype)
    # Without the barriers XLA computes these anew for each use, and may round them differently.
    direction = lax.optimization_barrier(trends.steer(walk.trends, following, random, stride))
    far, length = jumps.draw(noise.derive(key, 0), walk.jumps, walk.point, state.extent, domain)
    step = domain.stretch(jnp.where(jump, far, walk.step_size * walk.shape.apply(direction)))
    point = lax.optimization_barrier(walk.point + (step if offset is None else step + offset))
    return Trial(point, Draw(direction, following, jump, length))


def tell(state: State, trials: Trial, losses: Array, record: Scored, time: Array) -> State:
    """Learn from each trial in turn, and then see whether the walk has stalled."""
    origin, width, widest = state.walk, len(losses), _WANDER * state.magnitude

    def learn(walk: Walk, trial: Trial, loss: Array) -> Walk:
        new, evidence = descent.learn(walk, trial, loss, origin.loss, widest, width)
        if restarts.has_population(walk):
            averaged = population.learn(walk, trial, loss, origin.point, widest, width)
            new, evidence = optax.tree.where(state.course.populous, averaged, (new, evidence))
        return new._replace(shape=walk.shape.widen(trial.memory.direction, evidence))

    walk = rounds.in_turn(learn, origin, trials, losses)
    succeeded = (walk.loss < origin.loss) & (state.course.attempts == 0)
    extent = jnp.maximum(state.extent, jnp.where(succeeded, _EXTENT * origin.step_size, 0))
    course, verdict = restarts.review(state.course, walk, record, time, width)
    walk = restarts.follow(verdict, course, walk, state.start, record, extent)
    return State(walk, course, state.start, extent, state.magnitude)
