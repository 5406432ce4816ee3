"""Weight search under noise: average mirrored trials, instead of judging each.

A pair of trials at centre +- sigma s z shares one key. Half the difference of their losses, as a
score u, gives the slope -u z, and the centre follows it:

    centre <- centre - eta s u z

A tie moves nothing. The steps stay long enough to leave shallow minima, and the result is an
exponential average of the centres whose memory grows with the run, so no horizon is needed.
The rate eta follows the agreement of the slopes, and so does each coordinate's scale s. The radius
sigma widens until its width shows in the losses, which lifts the differences out of the noise.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxadapt import noise
from jaxadapt.methods.weights import scores, step_size
from jaxadapt.methods.weights.domain import Domain
from jaxadapt.methods.weights.scores import Baseline

_RATE, _HALVING_SIZE = 1.7, 130  # eta is about 1.7 sigma / (1 + n / 130): slopes err more with n.
_OUTLIER = 6.0  # The largest score. Rare large differences often point out of a shallow minimum.
_DIFFERENCE_RATE, _LEVEL_RATE = 0.05, 0.03  # Both baselines remember a few dozen pairs.
_AGREEMENT = 0.09  # Over (n + 30)^0.3: with many parameters, agreement is mostly noise.
_AGREEMENT_AGE, _FADING_AGE = 100, 1500  # After these, that and eta fall as 1 / sqrt(age).
_COOL = 0.4  # eta warms up from this share, since a short run cannot recover from long steps.
_SCALE_AGREEMENT, _SCALE_LEVEL = 0.01, 0.028  # Over sqrt(n + 2); faster scales follow the noise.
_DITHER, _SHOWING, _WIDENING = 0.25, 0.25, 0.025  # See `_widening`.
_WIDEST = 6.0  # Far from a minimum the loss may saturate, and then no width shows.
_MEMORY = 7  # The result averages about the last seventh of the run.
_OLDEST = 8000  # Rates stop falling at this age, so that a loss that drifts is still followed.
_OPENING, _WANDER, _SWEEP = 1.05, 16.0, 1e3  # See `_sweep`.
_LEAST, RUNAWAY = 1e-10, 1e15  # Limits that keep the gain and the scales finite.


class State(NamedTuple):
    """Where the search stands."""

    centre: Array
    average: Array
    """Of the centres."""
    path: Array
    """The average of the slopes."""
    scales: Array
    step_size: Array
    gain: Array
    """The factor by which agreement has changed eta."""
    widening: Array
    differences: Baseline
    levels: Baseline
    """Of the mean loss of a pair."""
    failures: Array
    """The recent share of pairs with an infeasible trial."""
    opening: Array
    """True until a pair's losses have differed."""
    age: Array


class Draw(NamedTuple):
    """How a pair came about."""

    direction: Array
    side: Array
    """1 if the radius was dithered up, -1 if down."""


def init(point: Array, size: Array) -> State:
    """The state before the first pair, with the step size ``size``."""
    zero, one = jnp.zeros((), point.dtype), jnp.ones((), point.dtype)
    path, scales, none = jnp.zeros_like(point), jnp.ones_like(point), Baseline(zero, zero)
    return State(point, point, path, scales, size, one, one, none, none, zero, one > 0, zero)


def ask(key: Array, state: State, domain: Domain) -> tuple[tuple[Array, Array], Draw]:
    """The next pair. In the opening its second trial may be the centre, in case f(-x) = f(x)."""
    dtype = state.centre.dtype
    direction = math.sqrt(3) * noise.uniform(key, state.centre.shape, dtype)
    side = noise.signs(noise.derive(key, 0), (), dtype)
    radii = _radius(state) * state.widening * jnp.exp(_DITHER * side) * state.scales
    if domain.spacing is not None:  # Or the two trials would round to the same integer.
        radii = jnp.maximum(radii, domain.spacing / 2)
    step = domain.stretch(radii * direction)
    behind = state.centre - jnp.where(state.opening & (side > 0), 0, step)
    return (state.centre + step, behind), Draw(direction, side)


def tell(
    state: State,
    draw: Draw,
    ahead: Array,
    behind: Array,
    domain: Domain,
    magnitude: Array,
    share: float,
) -> State:
    """Learn from a pair's losses, with this ``share`` of the usual rates."""
    size, age = state.centre.size, state.age
    failed_ahead, failed_behind = ((loss == jnp.inf).astype(age.dtype) for loss in (ahead, behind))
    failed = jnp.maximum(failed_ahead, failed_behind)

    # A failed trial loses to its mirror image by a typical difference, and changes no baseline.
    rate, limit = jnp.maximum(1 / (age + 1), _DIFFERENCE_RATE), min(_OUTLIER, 1 + math.sqrt(size))
    differences, score = scores.standardise(state.differences, (ahead - behind) / 2, 0, rate, limit)
    slope = (failed_behind - failed_ahead - score) * draw.direction
    rate, mean = jnp.maximum(1 / (age + 1), _LEVEL_RATE), (ahead + behind) / 2
    levels = state.levels.begun(state.opening, mean)
    levels, level = scores.standardise(levels, mean, rate, rate)
    level += failed

    speed = share * _AGREEMENT / (size + 30) ** 0.3 / jnp.sqrt(1 + age / _AGREEMENT_AGE)
    gain = state.gain * jnp.exp(speed * step_size.agreement(state.path, slope))
    agreeing = math.sqrt(size) * step_size.unit(state.path) * slope
    change = _SCALE_AGREEMENT * agreeing - _SCALE_LEVEL * level * (jnp.square(draw.direction) - 1)
    scales = state.scales * (1 + jnp.clip(share / math.sqrt(size + 2) * change, -0.5, 0.5))

    eta = share * _RATE / (1 + size / _HALVING_SIZE) * state.step_size * gain
    eta *= jnp.minimum(_COOL + age / _FADING_AGE, 1) / jnp.sqrt(1 + age / _FADING_AGE)
    centre = state.centre + domain.stretch(eta * state.scales * slope)
    # If both trials are infeasible the centre probably is, and the average less likely so.
    centre += failed_ahead * failed_behind / 2 * (state.average - centre)
    opening = state.opening & (ahead == behind)
    memory = 6 + 3 * math.sqrt(size) + age / 30  # Pairs; the signal fades as the run goes on.
    return State(
        centre=centre,
        average=state.average + _MEMORY / (age + _MEMORY) * (centre - state.average),
        path=state.path + (slope - state.path) / memory,
        scales=jnp.clip(scales, _LEAST, 1 / _LEAST),
        step_size=jnp.where(opening, _sweep(state.step_size, magnitude), state.step_size),
        gain=jnp.clip(gain, _LEAST, RUNAWAY),
        widening=_widening(state, draw.side * level + failed, magnitude, share),
        differences=differences,
        levels=levels,
        failures=state.failures + _LEVEL_RATE * (failed - state.failures),
        opening=opening,
        age=jnp.minimum(age + 1, _OLDEST),
    )


def _radius(state: State) -> Array:
    """Sigma before widening.

    As eta falls, sigma falls by its fourth root, since a slope's bias is of the order of sigma^2.
    At a constraint it falls as eta does, since the centre keeps about sigma away.
    """
    power = jnp.where(state.gain < 1, jnp.minimum(0.25 + 3 * state.failures, 1), 1)
    return state.step_size * jnp.exp(power * jnp.log(state.gain))


def _widening(state: State, cost: Array, magnitude: Array, share: float) -> Array:
    """Widen until a radius 25% wider costs a quarter of a deviation, or trials begin to fail.

    A large start allows a radius of up to a quarter of its size.
    """
    widest = jnp.maximum(_WIDEST, magnitude / (4 * _radius(state)))
    return jnp.clip(state.widening * jnp.exp(share * _WIDENING * (_SHOWING - cost)), 1, widest)


def _sweep(size: Array, magnitude: Array) -> Array:
    """While every pair ties, the step size sweeps up through three decades, again and again."""
    return jnp.where(size < _WANDER * jnp.maximum(magnitude, 1), _OPENING * size, size / _SWEEP)
