"""A cheap least-squares preconditioner for a wide first layer.

The delta rule moves the weights mostly along the few directions in which the inputs vary most.
Multiplying the update by the inverse square root of the inputs' covariance evens that out. Nearly
all of the effect comes from the leading directions, so only they are damped, at the cost of two
thin matrix products.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise
from jaxadapt.methods.batch import Batch
from jaxadapt.networks.layered import Layered
from jaxadapt.trees import Tree

_DIRECTIONS = 16
_FEWEST_INPUTS, _FEWEST_ROWS, _MOST_ROWS = 128, 256, 1024  # Enough to estimate them from.
_ITERATIONS = 3
_LEAST_RATIO = 1e-3  # On data of low rank, the rest is rounding error and must not be amplified.


class Whitening(NamedTuple):
    """The inputs' leading directions, and the share of an update to take away along each."""

    directions: Array
    damping: Array


def init(batch: Batch, point: Tree) -> Whitening | None:
    """Estimate the directions from one batch, where that is possible and worth it."""
    net, rows = batch.model.net, batch.rows
    if not isinstance(net, Layered) or point[0]["w"] is None:
        return None
    if net.sizes[0] < _FEWEST_INPUTS or rows.size < _FEWEST_ROWS:
        return None
    x = rows.weigh(rows.patterns.x)[:: -(-rows.size // _MOST_ROWS)]
    x = x / jnp.maximum(abs(x).max(), float(jnp.finfo(x.dtype).tiny))
    basis = noise.signs(noise.wrap(np.zeros(2, np.uint32)), (net.sizes[0], _DIRECTIONS), x.dtype)
    for _ in range(_ITERATIONS):
        basis = jnp.linalg.qr(x.T @ (x @ basis))[0]
    variances, rotation = jnp.linalg.eigh((x @ basis).T @ (x @ basis))
    level = jnp.maximum(variances[0], _LEAST_RATIO * variances[-1])
    ratios = jnp.where(variances > level, level / variances, 1)
    return Whitening(basis @ rotation, 1 - jnp.sqrt(ratios))


def apply(whitening: Whitening | None, update: Tree) -> Tree:
    """Precondition the first layer's update."""
    if whitening is None:
        return update
    (directions, damping), (first, *rest) = whitening, update
    excess = directions @ (damping[:, None] * (directions.T @ first["w"]))
    return [{**first, "w": first["w"] - excess}, *rest]
