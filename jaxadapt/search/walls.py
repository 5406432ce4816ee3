"""A result that is safe to evaluate again.

A search presses against a constraint or a penalty until only rounding keeps it on the good side.
The same function, compiled another way, may round it to the other. So such a result steps back.
"""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxadapt.core import Scored

_STEP = 16  # Roundings of the largest coordinate.
_CLIFF = 1000  # A wall raises the loss this many times as much as the step away from it does.


def step_back(best: Scored, start: Array, score: Callable[[Array], Array]) -> Scored:
    """Try a tiny step each way along the line to the start. If one meets a wall, take the other."""
    rounding, way = float(jnp.finfo(start.dtype).eps), start - best.point
    length = jnp.max(abs(way))
    step = way * (_STEP * rounding * jnp.max(abs(best.point)) / jnp.where(length > 0, length, 1))
    points = jnp.stack([best.point + step, best.point - step])
    losses = lax.map(score, points)
    sides = (Scored(points[side], losses[side]) for side in (0, 1))
    safer = optax.tree.where(losses[0] <= losses[1], *sides)
    cost = jnp.maximum(safer.loss - best.loss, 0) + rounding * abs(best.loss)
    at_wall = (losses.max() - best.loss > _CLIFF * cost) & (
        cost <= _CLIFF * rounding * abs(best.loss)
    )
    return optax.tree.where(at_wall, safer, best)
