"""How weight search learns the size of its steps, and when a failed step is worth mirroring."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxadapt.core import is_level

_SUCCESS_RATE, _SPEED = 0.37, 0.75
_AUDIT = 0.56  # The step would hold under pure noise at (1/2 - 0.37) / (1/4) = 0.52.
_OPENING_GROWTH, _OPENING_SHRINK = 2.0, 0.7
_WANDER, _RUNAWAY = 16.0, 1e15  # Limits of the step, as multiples of the start's size.
_STRETCH_RATE, _RECOVERY, _LEAST_STRETCH = 0.45, 0.04, 1e-10
_CURVATURE_RATE, _CURVATURE_DECAY = 0.2, 0.95


class Outcome(NamedTuple):
    """How a trial compared with the current point."""

    rise: Array
    better: Array
    level: Array
    """Whether the two losses are equal to within rounding."""


def judge(loss: Array, trial_loss: Array) -> Outcome:
    """Compare two losses, neither of which is NaN. Nothing here depends on their units."""
    return Outcome(trial_loss - loss, trial_loss < loss, is_level(loss, trial_loss))


class Control(NamedTuple):
    """The size of the steps."""

    step_size: Array
    stretch: Array
    """Each coordinate's share of the step size, at most one."""
    extent: Array
    """The size of the start."""
    opening: Array
    """True until the first success, while the step size is only a guess."""


def init_control(step_size: Array, point: Array) -> Control:
    """The control at the start; ``point`` is in units of its natural scale."""
    extent = jnp.maximum(jnp.max(abs(point)), jnp.maximum(step_size, 1))
    return Control(step_size, jnp.ones_like(point), extent, jnp.ones((), bool))


def _speed(control: Control) -> float:
    return _SPEED / (1 + math.sqrt(control.stretch.size))


def has_run_away(control: Control) -> Array:
    """Whether steps have grown so large that the loss must have no lower bound."""
    largest = float(jnp.finfo(control.step_size.dtype).max) * 1e-13
    return control.step_size > jnp.minimum(_RUNAWAY * control.extent, largest)


def adapt(control: Control, outcome: Outcome, draw: Array, mirrored: Array) -> Control:
    """Learn from a random trial whose uniform noise was ``draw``.

    The step size seeks a fixed rate of success, and grows on level ground. A coordinate's stretch
    grows if large draws succeed, and shrinks if they fail in both directions.
    """
    size = control.step_size
    speed = _speed(control)
    grown = jnp.where(
        control.opening & outcome.level,
        size * _OPENING_GROWTH,
        size * math.exp(speed * (1 - _SUCCESS_RATE)),
    )
    shrunk = jnp.where(
        control.opening, size * _OPENING_SHRINK, size * math.exp(-speed * _SUCCESS_RATE)
    )
    # Without progress the step stays moderate, or a plateau would carry the point to infinity.
    wandering = jnp.minimum(grown, jnp.maximum(size, _WANDER * control.extent))
    size = jnp.where(outcome.better, grown, jnp.where(outcome.level, wandering, shrunk))

    rate = jnp.asarray(_STRETCH_RATE / (draw.size + 2), draw.dtype)
    rate = jnp.where(
        outcome.level, 0, jnp.where(outcome.better, rate, -rate * mirrored.astype(rate.dtype))
    )
    # On level ground the stretches recover, or a coordinate would stay stuck on its terrace.
    recovery = jnp.where(outcome.level & ~control.opening, _RECOVERY * jnp.sqrt(control.stretch), 0)
    stretch = control.stretch * (1 + rate * (3 * jnp.square(draw) - 1) + recovery)
    return Control(
        jnp.maximum(size, float(jnp.finfo(size.dtype).tiny) * 1e3),
        jnp.clip(stretch, _LEAST_STRETCH, 1),
        control.extent,
        control.opening & (outcome.level | ~outcome.better),
    )


class Audit(NamedTuple):
    """Under noise, the point that the search has just left, to be compared again on fresh noise.

    Noise alone makes half of all trials succeed, so the rate of success would inflate the step and
    send the point on a random walk. A move that is lost at its audit is undone and shrinks the
    step, which so falls as the signal fades, with no schedule and whatever the noise's size.
    """

    point: Array
    successes: Array
    """How many await the audit; it is due if any do."""


def overturn(control: Control, audit: Audit) -> Control:
    """Take back the growth that lucky successes caused.

    Under pure noise half the trials succeed and half of those are overturned. With this penalty
    the step then shrinks slightly, and it holds where moves really gain.
    """
    penalty = _AUDIT * _speed(control) * audit.successes
    return control._replace(step_size=control.step_size * jnp.exp(-jnp.minimum(penalty, 1)))


class Mirror(NamedTuple):
    """The memory of the last trial."""

    due: Array
    """Whether the next trial is its mirror image."""
    key: Array
    """The words of its key, from which its direction is drawn again."""
    rise: Array
    curvature: Array
    """The running mean of the rise that a trial and its mirror image share."""


def init_mirror(loss: Array) -> Mirror:
    """No trial has failed yet."""
    zero = jnp.zeros_like(loss)
    return Mirror(jnp.zeros((), bool), jnp.zeros(2, jnp.uint32), zero, zero)


def reflect(mirror: Mirror, outcome: Outcome, key: Array, mirrored: Array, random: Array) -> Mirror:
    """Decide whether to try the mirror image.

    Opposite trials raise the loss by ``curvature + slope`` and ``curvature - slope``, so the second
    can succeed only if the first rose by over twice the curvature. Skipping the rest saves a tenth
    of the evaluations.
    """
    shared = (mirror.rise + outcome.rise) / 2
    curvature = jnp.where(
        mirrored & jnp.isfinite(shared),
        mirror.curvature + _CURVATURE_RATE * (shared - mirror.curvature),
        mirror.curvature * _CURVATURE_DECAY,
    )
    promising = outcome.rise > jnp.maximum(2 * mirror.curvature, 0)
    rise = jnp.where(jnp.isfinite(outcome.rise), outcome.rise, 0)
    return Mirror(promising & random & ~mirrored, key, rise, curvature)
