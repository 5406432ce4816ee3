"""Keeping a stream's pre-activations within reach of the trials.

A 0/1 loss or a sign ignores the scale of the layer before it, so on a stream that layer's weights
grow without end. No offset then changes a loss, and learning stops. Such a layer is shrunk, which
changes no loss either.
"""

import jax
import jax.numpy as jnp

from jaxadapt.methods import reachability
from jaxadapt.methods.neurons.offsets import LARGEST, Estimate, Offsets
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree

_SHRINK = 0.995  # For each step. It outpaces the growth, which is about the learning rate.


def within_reach(batch: Batch, point: Tree, found: Estimate, offsets: Offsets) -> Tree:
    """Shrink the leaves that feed each site which is too large, and which can be halved unseen."""
    if not found.stepped:
        return point
    model, params, trace = batch.model, batch.params(point), found.trace
    losses = jax.vmap(model.score)(trace.output, batch.rows.targets)
    leaves, structure = jax.tree.flatten(point)
    feeding = reachability.feeding_leaves(batch, point)
    for site in found.stepped:
        here = jax.tree.leaves(trace.pre_activations)[site]
        respond = jax.vmap(
            lambda one, t, offset, site=site: model.net.respond(params, one, t, site, offset)
        )
        halved = jax.vmap(model.score)(
            respond(batch.rows.patterns, trace, -here / 2), batch.rows.targets
        )
        too_large = (abs(here).mean() > LARGEST) & (offsets.sizes[site] > 0.9 * LARGEST)
        shrinks = too_large & jnp.isclose(halved, losses, 1e-2, 0).all()
        for leaf in feeding[site]:
            leaves[leaf] = jnp.where(shrinks, _SHRINK * leaves[leaf], leaves[leaf])
    return jax.tree.unflatten(structure, leaves)
