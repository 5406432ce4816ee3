"""The trials of neuron search: how each pattern's loss answers offsets to its pre-activations.

Every trial is one of a mirrored pair, and the difference of the pair's losses, over twice the step
size gamma, is the slope along its direction. Nothing is differentiated.
"""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.chunks import in_chunks, map_in_chunks
from jaxadapt.engines.scalars import scalarised
from jaxadapt.methods.batch import Batch, Rows
from jaxadapt.methods.tick_trials import discounted
from jaxadapt.networks.base import Network, Trace
from jaxadapt.networks.layered import Layered
from jaxadapt.trees import Tree

Kind = Literal["auto", "neurons", "directions"]

_WORTH = 3  # One neuron at a time is exact, and worth this many times the work of directions.
_ACTIVATION_WORK = 40  # An activation costs about as much as this many multiply-adds.
_FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 32, 1024
_NEURONS_A_DIRECTION = 16  # With many more, the noise of an update undoes what its signal gains.
_LARGE_STEP = 2.0
_WIDEST_SWEEP = 2**25
_ONE_SIDED = 256  # The batch size from which one side of a pair will do.
_SURVEYED = 64  # Patterns that the step size goes by.


class Findings(NamedTuple):
    """What the trials at one site found."""

    slopes: Array
    """For each pattern and neuron, the estimated slope of the loss."""
    informative: Array
    """The share of pairs whose two losses differed."""
    evaluations: int
    """The losses that each pattern took."""


def findings(differences: Array, step_size: Array, evaluations: int) -> Findings:
    """From the differences of pairs' losses, a row for each pattern. NaN or inf tells nothing."""
    differences = jnp.where(jnp.isfinite(differences), differences, 0).astype(step_size.dtype)
    differences = lax.optimization_barrier(differences)  # Or XLA runs the trials for each use.
    informative = jnp.mean((differences[:_SURVEYED] != 0).astype(step_size.dtype))
    return Findings(differences * (0.5 / step_size), informative, evaluations)


def _work(net: Layered, first: int) -> int:
    """The multiply-adds that take a pre-activation of the site ``first`` to the output."""
    widths = net.sizes[first + 1 :]
    return sum(n * (m + _ACTIVATION_WORK) for n, m in zip(widths, (*widths[1:], 0), strict=True))


def direction_count(neurons: int) -> int:
    """How many directions a site of this width needs: a power of two."""
    enough = 2 ** math.ceil(math.log2(neurons / _NEURONS_A_DIRECTION))
    return int(min(max(enough, _FEWEST_DIRECTIONS), _MOST_DIRECTIONS))


def sweeps(
    net: Network, site: int, neurons: int, kind: Kind, directions: int, stepped: bool = False
) -> bool:
    """Whether to try a site's neurons one at a time, rather than along random directions."""
    if kind != "auto":
        return kind == "neurons"
    if not isinstance(net, Layered):
        # With no whitening to help them, directions lose more here, unless through a step.
        return neurons <= _WORTH * directions * (1 if stepped else 2)
    if neurons <= _WORTH * directions:
        return True
    if not net.has_shortcut(site):
        return False
    affordable = neurons * _work(net, site + 1) <= _WORTH * directions * _work(net, site)
    return affordable and neurons * max(net.sizes[site + 2 :]) <= _WIDEST_SWEEP


def one_at_a_time(
    batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array
) -> Findings:
    """Move each neuron of a site in turn, up and down, and run the rest of the network."""
    model, net = batch.model, batch.model.net
    shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
    neurons = math.prod(shape)
    offsets = step_size * jnp.eye(neurons, dtype=step_size.dtype).reshape(neurons, *shape)

    def trial(offset: Array, row: Rows, trace: Trace) -> Array:
        def loss(offset: Array) -> Array:
            return model.score(net.respond(params, row.patterns, trace, site, offset), row.targets)

        return scalarised(loss)(offset) if isinstance(net, Layered) else loss(offset)

    def differences(chunk: tuple[Rows, Trace]) -> Array:
        # Such a site is narrow, so the patterns are the better axis to vectorise: put them inside.
        columns = lax.optimization_barrier(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), chunk))
        losses = jax.vmap(lambda offset: jax.vmap(trial, (None, -1, -1))(offset, *columns))
        return lax.optimization_barrier(losses(offsets) - losses(-offsets)).T

    width = max(net.sizes[site + 1 :]) if isinstance(net, Layered) else model.width
    found = in_chunks(differences, (batch.rows, trace), 2 * neurons * width)
    return findings(found.reshape(-1, *shape), step_size, 2 * neurons)


def by_rank_one(
    key: Array, batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array
) -> Findings:
    """The same for a hidden layer that has the rank-one shortcut.

    Both trials of a pair change one activity, so in a large batch the loss at either side tells
    almost all. Then only one is run: the side that changes the activity, or else a random one. For
    a step activation this is exact; otherwise it adds noise of the order of the step size.
    """
    model, net = batch.model, batch.model.net
    assert isinstance(net, Layered)
    neurons, one_sided = net.sizes[site + 1], batch.rows.size >= _ONE_SIDED

    def differences(item: tuple[Rows, Trace, Array]) -> Array:
        row, trace, coin = item

        def losses(changes: Array) -> Array:
            return net.score_each(
                params, trace, site, changes, lambda o: model.score(o, row.targets)
            )

        up, down = (net.changes(trace, site, step) for step in (step_size, -step_size))
        if not one_sided:
            return losses(up) - losses(down)
        # The much smaller change of a kink would magnify the rounding of the loss.
        tried = jnp.where(
            abs(up) * jnp.where(coin > 0, 2, 0.5).astype(up.dtype) > abs(down), up, down
        )
        rise = losses(tried) - model.score(trace.output, row.targets)
        return jnp.where(tried != 0, rise * ((up - down) / tried), 0)

    coins = noise.signs(key, (batch.rows.size, neurons), step_size.dtype)
    count = neurons * (1 if one_sided else 2)
    found = map_in_chunks(
        differences, (batch.rows, trace, coins), count * max(net.sizes[site + 2 :])
    )
    return findings(found, step_size, count)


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
        reached = (abs(run(middle * _LARGE_STEP / step_size)) > 0).any((0, 1))
        credit = _credit(found.slopes.reshape(-1, ticks), reached, discount)
        found = Findings(credit.reshape(-1, count, ticks), found.informative, 2 * count + 2)
    slopes = (
        jnp.einsum("pkt,kn->ptn", found.slopes, directions) / jnp.square(directions[:, 0]).sum()
    )
    return found._replace(slopes=(jax.vmap(signs)(patterns) * slopes).reshape(-1, *shape))


def _credit(changes: Array, reached: Array, discount: Array) -> Array:
    """Each tick's share of the changes of the loss, given which ticks the middle one reaches."""
    middle = len(reached) // 2
    onward = discounted(changes, jnp.where(reached[middle + 1 :].any(), discount, 0))
    return jnp.where(reached[:middle].any(), changes.sum(1, keepdims=True), onward)
