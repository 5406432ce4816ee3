"""Jumps: trials that move one coordinate far, whatever the step size has shrunk to.

The step size fits the coordinates that the loss is most sensitive to. A rounded coordinate then
never reaches its next value, and none crosses into the next valley. Jumps do both. They are rare
until they pay: a success earns as many more as random trials would have needed for its gain.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods.weights.domain import Domain
from jaxadapt.methods.weights.scores import Outcome

_LONGEST = 1.5  # Of the extent of the search.
_MOST_OWED = 40  # For each coordinate: enough to hit a valley a few percent of the extent wide.
_AMBITION, _RETREAT, _MOST_REACH = 3.0, 0.995, 1e30  # See `learn`.


class Jumps(NamedTuple):
    """What the jumps have earned."""

    owed: Array
    """How many are due before any other trial."""
    reach: Array
    """A factor on their lengths, at least one."""


def init(like: Array) -> Jumps:
    """None are owed."""
    return Jumps(jnp.zeros_like(like), jnp.ones_like(like))


def sweep(jumps: Jumps, size: int) -> Jumps:
    """Owe enough jumps to try every coordinate at many lengths."""
    return jumps._replace(owed=jnp.full_like(jumps.owed, _MOST_OWED * size))


def draw(
    key: Array, jumps: Jumps, point: Array, extent: Array, domain: Domain
) -> tuple[Array, Array]:
    """A step along one coordinate, and its share U^2 of the longest, for uniform U.

    An integer coordinate moves by at least its spacing.
    """
    place, signed = noise.uniform(key, (2,), point.dtype)
    chosen = ((place + 1) * (point.size / 2)).astype(jnp.int32)
    share = jnp.square(signed)
    length = _LONGEST * extent * jumps.reach * share
    length = length if domain.spacing is None else jnp.maximum(length, domain.spacing)
    step = jnp.where(signed > 0, length, -length)
    return jnp.where(lax.iota(jnp.int32, point.size) == chosen, step, 0), share


def learn(jumps: Jumps, share: Array, outcome: Outcome, typical_rise: Array, size: int) -> Jumps:
    """After a success jumps reach three times as far as it went, until failures undo that."""
    gained = outcome.better & ~outcome.level
    earned = jnp.where(gained, -outcome.rise / typical_rise, 0)
    reach = jumps.reach * jnp.where(gained, jnp.maximum(_AMBITION * share, 1), _RETREAT)
    return Jumps(
        jnp.minimum(jnp.maximum(jumps.owed - 1, 0) + earned, _MOST_OWED * size),
        jnp.clip(reach, 1, _MOST_REACH),
    )
