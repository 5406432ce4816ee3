"""The delta rule as the fit of neuron search, with a cheap preconditioner for a wide first layer.

The delta rule moves the weights mostly along the few directions in which the inputs vary most.
Multiplying the update by the inverse square root of the inputs' covariance evens that out. Nearly
all of the effect comes from the leading directions, so only they are damped, at the cost of two
thin matrix products.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods.neurons.offsets import Estimate, Offsets
from jaxadapt.networks.batch import Batch
from jaxadapt.networks.delta_rule import Rule, fit_layers
from jaxadapt.trees import Tree

_RIDGE, _STREAM_RIDGE = 0.1, 1.0  # A stream's small batches need more damping.
_DIRECTIONS = 16  # More cost time, and gain no accuracy.
_FEWEST_INPUTS, _FEWEST_ROWS, _MOST_ROWS = 128, 256, 1024  # Enough to estimate them from.
_ITERATIONS = 3  # Of the power method; the directions need only be rough.
_LEAST_RATIO = 1e-3  # On data of low rank, the rest is rounding error and must not be amplified.


class Whitening(NamedTuple):
    """The inputs' leading directions, and the share of an update to take away along each."""

    directions: Array
    damping: Array


class DeltaFit(NamedTuple):
    """The settings of `neuron_search` that it reads."""

    rule: Rule | None
    ridge: float | None
    whiten: bool
    on_stream: bool
    usual_rule: Rule = "delta"

    def init(self, batch: Batch, point: Tree) -> Whitening | None:
        """A stream has no batch yet to find the leading directions from."""
        whitens = self.whiten and self.rule is None and not self.on_stream
        return _leading_directions(batch, point) if whitens else None

    def update(
        self, memory: Whitening | None, batch: Batch, point: Tree, found: Estimate, offsets: Offsets
    ) -> tuple[Tree, Whitening | None]:
        """The update, signed like a gradient."""
        deltas = jax.tree.unflatten(jax.tree.structure(found.trace.pre_activations), found.slopes)
        if self.rule in (None, "delta"):
            update = batch.model.net.update_weights(batch, point, found.trace, deltas)
            return _whitened(memory, update), memory
        usual = _STREAM_RIDGE if self.on_stream else _RIDGE
        ridge = usual if self.ridge is None else self.ridge
        return fit_layers(batch, found.trace, deltas, self.rule, ridge), memory


def _leading_directions(batch: Batch, point: Tree) -> Whitening | None:
    """Estimate the directions from one batch, where that is possible and worth it."""
    net, rows = batch.model.net, batch.rows
    if net.first_input_row != 0 or point[0]["w"] is None:
        return None
    inputs = rows.patterns.x.shape[-1]
    if inputs < _FEWEST_INPUTS or rows.size < _FEWEST_ROWS:
        return None
    x = rows.weigh(rows.patterns.x)[:: -(-rows.size // _MOST_ROWS)]
    x = x / jnp.maximum(abs(x).max(), float(jnp.finfo(x.dtype).tiny))
    basis = noise.signs(noise.wrap(np.zeros(2, np.uint32)), (inputs, _DIRECTIONS), x.dtype)
    basis = lax.fori_loop(0, _ITERATIONS, lambda _, old: _orthonormal(x.T @ (x @ old)), basis)
    variances, rotation = jnp.linalg.eigh((x @ basis).T @ (x @ basis))
    level = jnp.maximum(variances[0], _LEAST_RATIO * variances[-1])
    ratios = jnp.where(variances > level, level / variances, 1)
    return Whitening(basis @ rotation, 1 - jnp.sqrt(ratios))


def _orthonormal(columns: Array) -> Array:
    """Gram-Schmidt, twice for each column. LAPACK's QR would leave its threads spinning for 0.1 s.

    A column that depends on the earlier ones becomes zero.
    """

    def add(done: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        index, vector = column
        once = vector - (done @ vector) @ done
        twice = once - (done @ once) @ done
        square = twice @ twice
        is_new = square > (once @ once) / 2
        return done.at[index].set(jnp.where(is_new, twice * lax.rsqrt(square), 0)), None

    numbered = jnp.arange(columns.shape[1]), columns.T
    return lax.scan(add, jnp.zeros_like(columns.T), numbered)[0].T


def _whitened(whitening: Whitening | None, update: Tree) -> Tree:
    """Precondition the first layer's update."""
    if whitening is None:
        return update
    (directions, damping), (first, *rest) = whitening, update
    excess = directions @ (damping[:, None] * (directions.T @ first["w"]))
    return [{**first, "w": first["w"] - excess}, *rest]
