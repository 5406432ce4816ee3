"""The trials of neuron search on the recurrent network: one mirrored pair for each pattern.

Both runs have an offset at every neuron and tick, which shrinks with the output's error. Nothing is
differentiated, and nothing passes backwards through the weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods import descent, reachability
from jaxadapt.methods.neurons.offsets import INFORMATIVE, LARGEST, LEAST_TOGETHER, Estimate, Offsets
from jaxadapt.networks.base import Trace
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.trees import Tree, working_dtype

_SECANT_DAMPING = 0.01  # Of the mean squared change of the output.
# In units of the step size. The readout needs little, as the neurons' offsets move the output too.
_NEURONS, _READOUT = 0.7, 0.15


class ThroughTime(NamedTuple):
    """The estimator, with the settings of `neuron_search` that it reads."""

    step_size: Array
    discount: Array

    def init(self, batch: Batch, point: Tree) -> Offsets:
        """The one size is a factor on all offsets, which grows while they change no loss."""
        zero = jnp.zeros((), working_dtype(point))
        return Offsets(zero, zero, zero + 1, zero)

    def estimate(self, key: Array, batch: Batch, point: Tree, offsets: Offsets) -> Estimate:
        """Run each pattern twice."""
        dtype, params = offsets.sizes.dtype, batch.params(point)
        base = jnp.asarray(self.step_size, dtype) * offsets.remaining
        size = base * offsets.sizes
        trained = [bool(jax.tree.leaves(layer)) for layer in point]
        if trained[0]:
            least = LEAST_TOGETHER if reachability.is_stepped(batch, params, 0) else 0
            readout = (_READOUT * size * float(on) for on in trained[1:])
            sizes = jnp.stack([jnp.maximum(_NEURONS * size, least), *readout])
        else:
            sizes = jnp.stack([0 * size, size])
        pair = search(key, batch, params, sizes, jnp.asarray(self.discount, dtype))
        error = descent.root(
            pair.errors,
            lambda errors: batch.rows.weigh_ticks(jnp.square(errors), at_output=True).mean(),
        )
        shortfall = INFORMATIVE - pair.informative
        return Estimate(pair.trace, pair.slopes, 2, shortfall, (1.0, LARGEST / base), error)


class Pair(NamedTuple):
    """What the two runs found."""

    trace: Trace
    """Their mean, which stands in for a third run with no offsets."""
    slopes: list[Array]
    """The estimated slope of the loss at the neurons, and at the readout if there is one."""
    errors: Array
    """The same at the output, for each pattern, tick and output."""
    informative: Array
    """The share of patterns whose two runs differed in loss."""


def search(key: Array, batch: Batch, params: Tree, step_sizes: Array, discount: Array) -> Pair:
    """Run every pattern twice, with offsets of plus and minus each site's step size."""
    model, rows, dtype = batch.model, batch.rows, step_sizes.dtype
    sites, structure = jax.tree.flatten(jax.eval_shape(batch.trace, params).pre_activations)
    signs = [noise.signs(noise.derive(key, n), site.shape, dtype) for n, site in enumerate(sites)]
    offsets = [step_size * sign for step_size, sign in zip(step_sizes, signs, strict=True)]

    def run(side: Array) -> tuple[Trace, Array]:
        mirrored = jax.tree.unflatten(structure, [side * offset for offset in offsets])
        trace = jax.vmap(lambda *one: model.net.trace(params, *one))(rows.patterns, mirrored)
        return trace, jax.vmap(model.tick_losses)(trace.output, rows.targets)

    traces, losses = jax.vmap(run)(jnp.array([1, -1], dtype))
    changes = rows.weigh((losses[0] - losses[1]).astype(dtype) / 2)
    changes = jnp.where(jnp.isfinite(changes), changes, 0)
    moves = (traces.output[0] - traces.output[1]).astype(dtype).reshape(*changes.shape, -1) / 2
    errors = _secant(changes, moves, rows)
    informative = (changes != 0).any(1).astype(dtype).mean()

    readout = [errors.reshape(site.shape) for site in sites[1:]]
    for offset in offsets[1:]:  # The neurons get no credit for what the readout's own offsets did.
        changes -= (errors * offset.reshape(errors.shape)).sum(-1)
    # A held pattern has one loss, which all its ticks share.
    credit = discounted(changes, discount)[..., None] * _inverse(step_sizes[0])
    trace = jax.tree.map(lambda both: (both[0] + both[1]) / 2, traces)
    return Pair(trace, [signs[0] * credit, *readout], errors, informative)


def _inverse(value: Array) -> Array:
    return jnp.where(value > 0, 1 / value, 0)


def _secant(changes: Array, moves: Array, rows: Rows) -> Array:
    """The loss's slope along the move that the output was seen to make, whatever caused it.

    So the neurons' offsets, which would be noise to the readout, are its trial too.
    """
    squares = jnp.square(moves).sum(-1)
    usual = rows.weigh_ticks(squares[..., None], at_output=True).mean()
    return moves * (changes * _inverse(squares + _SECANT_DAMPING * usual))[..., None]


def discounted(changes: Array, discount: Array) -> Array:
    """For each pattern and tick, the change of the loss at that tick and, fading, at later ones."""

    def add(later: Array, change: Array) -> tuple[Array, Array]:
        total = change + discount * later
        return total, total

    return lax.scan(add, jnp.zeros_like(changes[:, 0]), changes.T, reverse=True)[1].T
