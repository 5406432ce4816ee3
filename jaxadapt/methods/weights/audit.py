"""Return on failure under noise: now and then a pair compares the result with the start.

Averaging accepts every step, so steps that are far too long can throw away a good start, and land
where the loss is flat. If the result is clearly the worse, the search begins again with shorter
steps. Clearly means by a t statistic of the differences, with old ones fading.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_OFTEN, _SELDOM = 8, 64  # Pairs between audits, before and after the result is clearly the better.
_CLEARLY = 2.7  # It takes nine losses in a row to get this far.
_DECAY = 0.97  # About 30 audits count, so that an early lead does not hide a later collapse.
SHORTER = 0.25  # The factor on the step size after a failure.


class Audit(NamedTuple):
    """The evidence so far."""

    start: Array
    total: Array
    """Of the result's loss less the start's."""
    spread: Array
    """The root of the sum of the squares of those differences."""
    time: Array


def init(start: Array) -> Audit:
    """No evidence."""
    zero = jnp.zeros((), start.dtype)
    return Audit(start, zero, zero, jnp.zeros((), jnp.int32))


def is_due(audit: Audit, index: Array | int) -> Array:
    """Whether the ``index``-th pair of a round is an audit."""
    time, unsure = audit.time + index + 1, audit.total >= -_CLEARLY * audit.spread
    due = (time % _SELDOM == 0) | (time % _OFTEN == 0) & unsure
    return due & (index < _OFTEN)  # A second audit in one round would repeat the first.


def hear(audit: Audit, due: Array, result: Array, start: Array) -> tuple[Audit, Array]:
    """Count a pair, and say whether the result has now failed. A NaN loses by a typical amount."""
    typical = jnp.where(audit.spread > 0, audit.spread / 4, 1e-15)
    walled = jnp.where(result == start, 0, jnp.where(result > start, typical, -typical))
    difference = jnp.where(jnp.isfinite(result - start), result - start, walled)
    total = _DECAY * audit.total + difference
    spread = jnp.hypot(_DECAY * audit.spread, difference)
    failed = due & (total > _CLEARLY * spread)
    total, spread = (
        jnp.where(failed, 0, jnp.where(due, new, old))
        for new, old in ((total, audit.total), (spread, audit.spread))
    )
    return Audit(audit.start, total, spread, (audit.time + 1) % _SELDOM), failed
