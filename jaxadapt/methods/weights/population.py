"""A search that sees past small minima: an evolution strategy, taken one trial at a time.

No trial is kept. Each moves the centre against its score u, so the centre descends the loss as
averaged over the spread of the trials, as it would with a population of about 1 / eta:

    centre <- centre - eta u gamma A z

The step size gamma follows the agreement of the slopes -u z, and A narrows where u is high.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxadapt.core import Trial
from jaxadapt.methods.weights import scores, step_size
from jaxadapt.methods.weights.descent import WALL, Walk, unscored

_RATE = 0.14  # eta n^0.3: like CMA-ES's usual population, which grows slowly with n.
_MEAN_RATE, _DEVIATION_RATE = 0.15, 0.05  # The mean must keep up with a falling loss.
# The rates of the average slope, of gamma and of A, each times eta. Cooling ends a random walk.
_PATH, _AGREEMENT, _COOLING, _SHAPE = 2.3, 0.7, 0.05, 1.25


def learn(
    walk: Walk, trial: Trial, loss: Array, origin: Array, widest: Array, width: int
) -> tuple[Walk, Array]:
    """Move the centre, and give the evidence for a trial that came from ``origin``.

    The walk's loss is the lowest that it has seen, and its first average is that of the slopes.
    """
    size = walk.point.size
    rate = min(_RATE / size**0.3, 1 / width)
    losses = walk.rises.begun(walk.loss >= unscored(loss), loss)
    losses, score = scores.standardise(losses, loss, _MEAN_RATE, _DEVIATION_RATE)
    score = jnp.where(jnp.isfinite(loss), score, WALL)

    path, slope = walk.trends[0].average, -score * trial.memory.direction
    growth = _AGREEMENT / math.sqrt(size) * step_size.agreement(path, slope) - _COOLING / size
    path = path + rate * _PATH / size * (slope - path)
    new = walk._replace(
        point=walk.point - rate * score * (trial.point - origin),
        loss=jnp.minimum(loss, walk.loss),
        step_size=jnp.minimum(walk.step_size * jnp.exp(rate * growth), widest),
        rises=losses,
        trends=(walk.trends[0]._replace(average=path), *walk.trends[1:]),
        age=walk.age + 1,
    )
    return new, -rate * _SHAPE / (size + 2) ** (1 / 3) * score
