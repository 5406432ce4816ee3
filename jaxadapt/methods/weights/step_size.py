"""Two rules for the size of the steps: by the rate of success, and by the agreement of slopes."""

import math

import jax.numpy as jnp
from jax import Array

from jaxadapt.methods.weights.scores import Outcome

_SPEED = 0.85  # Over 1 + sqrt(n).
_OPENING_LEVEL, _OPENING_SUCCESS, _OPENING_FAILURE = 2.0, 1.2, 0.7


def by_success(outcome: Outcome, rate: Array | float, opening: Array, size: int) -> Array:
    """The factor on the step size that makes trials succeed at this rate (Rechenberg 1973).

    Level ground counts as a success, so the step grows until it meets a change. Until the first
    success, in the ``opening``, the step size is only a guess, and changes much faster.
    """
    dtype = outcome.rise.dtype
    success = (outcome.better | outcome.level).astype(dtype)
    usual = jnp.exp(_SPEED / (1 + math.sqrt(size)) * (success - rate))
    fast = jnp.where(outcome.better, _OPENING_SUCCESS, _OPENING_FAILURE)
    return jnp.where(opening, jnp.where(outcome.level, _OPENING_LEVEL, fast).astype(dtype), usual)


def unit(path: Array) -> Array:
    """The direction of an average of past slopes; zero if there are none."""
    return path / jnp.sqrt(jnp.sum(jnp.square(path)) + 1e-20)


def agreement(path: Array, slope: Array) -> Array:
    """The part of a new slope that lies along the average of the earlier ones.

    It is positive while the steps are too short, and negative when they overshoot. Unrelated
    slopes give zero on average, so noise alone neither shrinks the step nor inflates it.
    """
    return jnp.sum(unit(path) * slope)
