"""Trials for a wide site: along orthogonal directions, and shared between a sequence's ticks."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxadapt import noise
from jaxadapt.engines.memory import map_in_chunks
from jaxadapt.methods.neurons import offsets as control
from jaxadapt.methods.neurons.offsets import Findings, findings
from jaxadapt.methods.neurons.through_time import discounted
from jaxadapt.networks.base import Trace
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.trees import Tree

FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 32, 1024
_NEURONS_A_DIRECTION = 16  # With many more, the noise of an update undoes what its signal gains.


def direction_count(neurons: int) -> int:
    """How many directions a site of this width needs: a power of two."""
    enough = 2 ** math.ceil(math.log2(neurons / _NEURONS_A_DIRECTION))
    return int(min(max(enough, FEWEST_DIRECTIONS), _MOST_DIRECTIONS))


def along_directions(
    key: Array,
    batch: Batch,
    params: Tree,
    trace: Trace,
    site: int,
    step_size: Array,
    directions: Array,
    discount: Array | None = None,
) -> Findings:
    """Move the neurons of a site along orthogonal ``directions``, under random signs.

    With a ``discount`` the site's first axis is time. A direction is then that of one tick, each
    trial moves every tick, and each tick is judged by the losses that it can reach.
    """
    model, net, dtype = batch.model, batch.model.net, step_size.dtype
    shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
    count, ticks = len(directions), 1 if discount is None else shape[0]

    def signs(pattern: Array) -> Array:
        return noise.signs(noise.derive(key, pattern), (ticks, directions.shape[1]), dtype)

    def differences(item: tuple[Rows, Trace, Array], moves: Array) -> Array:
        row, trace, pattern = item
        scaled = step_size * signs(pattern)

        def losses(move: Array) -> Array:
            output = net.respond(params, row.patterns, trace, site, (scaled * move).reshape(shape))
            parts = model.tick_losses(output, row.targets)
            return parts.sum(keepdims=True) if discount is None else parts

        both = map_in_chunks(losses, jnp.concatenate([moves, -moves]), model.width)
        return both[: len(moves)] - both[len(moves) :]

    patterns = jnp.arange(batch.rows.size, dtype=jnp.int32)

    def run(moves: Array) -> Array:
        """For each pattern, move and tick, the difference of a pair's losses."""
        items, width = (batch.rows, trace, patterns), 2 * len(moves) * model.width
        return map_in_chunks(lambda item: differences(item, moves), items, width)

    found = findings(run(directions[:, None]), step_size, 2 * count)
    if discount is not None:
        middle = (jnp.arange(ticks) == ticks // 2).astype(dtype)[None, :, None]
        reached = (abs(run(middle * control.LARGEST / step_size)) > 0).any((0, 1))
        credit = _credit(found.slopes.reshape(-1, ticks), reached, discount)
        found = Findings(credit.reshape(-1, count, ticks), found.informative, 2 * count + 2)
    slopes = (
        jnp.einsum("pkt,kn->ptn", found.slopes, directions) / jnp.square(directions[:, 0]).sum()
    )
    return found._replace(slopes=(jax.vmap(signs)(patterns) * slopes).reshape(-1, *shape))


def _credit(changes: Array, reached: Array, discount: Array) -> Array:
    """Each tick's share of the changes of the loss, given which ticks the middle one reaches."""
    middle = len(reached) // 2
    lasts = reached[middle + 1 :].any() | ~reached.any()  # In padding, it reaches none.
    onward = discounted(changes, jnp.where(lasts, discount, 0))
    return jnp.where(reached[:middle].any(), changes.sum(1, keepdims=True), onward)
