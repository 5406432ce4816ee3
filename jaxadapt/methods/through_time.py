"""Neuron search on the recurrent network: its trials, and the size of its steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods import descent
from jaxadapt.methods.batch import Batch
from jaxadapt.methods.trials import Findings, compare
from jaxadapt.networks.base import BuiltIn, Trace
from jaxadapt.trees import Tree


class Defaults(NamedTuple):
    """The ridge rule's settings."""

    rate: float
    """How far a step moves the pre-activations."""
    ridge: float
    memory: float
    """How slowly the running size of the steps may fall."""


FIT, STREAM = Defaults(0.03, 0.1, 0.9), Defaults(0.01, 1.0, 0.999)


def search(
    key: Array, batch: Batch, params: Tree, step_sizes: Array, discount: Array
) -> tuple[Trace, list[Findings], Array]:
    """Run a recurrent network twice, with opposite offsets at every neuron and tick.

    A neuron is credited with the change of the loss at its own tick and, discounted, at later ones.
    Returns the mean of the two runs, which stands in for a third with no offsets; the findings at
    each site; and the mean loss.
    """
    model, rows, dtype = batch.model, batch.rows, step_sizes.dtype
    sites, structure = jax.tree.flatten(jax.eval_shape(batch.trace, params).pre_activations)
    signs = [noise.signs(noise.derive(key, n), site.shape, dtype) for n, site in enumerate(sites)]

    def run(sign: Array) -> tuple[Trace, Array]:
        offsets = jax.tree.unflatten(
            structure, [sign * s * x for s, x in zip(step_sizes, signs, strict=True)]
        )
        trace = jax.vmap(lambda *one: model.net.trace(params, *one))(rows.patterns, offsets)
        return trace, jax.vmap(model.tick_losses)(trace.output, rows.targets)

    traces, (up, down) = jax.vmap(run)(jnp.array([1, -1], dtype))
    changes, informative = compare(up, down, jnp.ones((), dtype))

    def accumulate(later: Array, change: Array) -> tuple[Array, Array]:
        return (change + discount * later,) * 2

    _, credit = lax.scan(accumulate, jnp.zeros(rows.size, dtype), changes.T, reverse=True)
    findings = [
        # The readout feeds no later tick. A held pattern has one loss, which all its ticks share.
        Findings(x * share.reshape(*share.shape, *(1,) * (x.ndim - 2)) / step_size, informative)
        for x, share, step_size in zip(signs, (credit.T, changes), step_sizes, strict=False)
    ]
    loss = rows.weigh((up + down).sum(1) / 2).mean()
    return jax.tree.map(lambda both: both.mean(0), traces), findings, loss


def movement(batch: Batch, trace: Trace, update: Tree) -> Array:
    """The root mean square change of the batch's pre-activations that an update would make."""
    assert isinstance(batch.model.net, BuiltIn)
    inputs = jax.vmap(batch.model.net.layer_inputs)(batch.rows.patterns, trace)
    # Dividing first keeps the squares of tiny or huge losses in range.
    peak = descent.largest(update)
    unit = jnp.where(peak > 0, peak, 1)
    moves = []
    for z, layer in zip(inputs, update, strict=True):
        z = z.reshape(-1, z.shape[-1])
        parts = [z @ layer["w"]] if layer["w"] is not None else []
        parts += [layer["b"][None]] if layer["b"] is not None else []
        moves += [jnp.square(sum(parts) / unit).mean(0)] if parts else []
    return unit * jnp.sqrt(jnp.concatenate(moves).mean())
