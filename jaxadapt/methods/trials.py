"""The trials of neuron search: how each pattern's loss answers offsets to its pre-activations.

Every trial is one of a mirrored pair, and the difference of the pair's losses, over twice the step
size gamma, is the slope along its direction. Nothing is differentiated.
"""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxadapt import noise
from jaxadapt.chunks import in_chunks, map_in_chunks
from jaxadapt.engines.scalars import scalarised
from jaxadapt.methods.batch import Batch, Rows
from jaxadapt.networks.base import Network, Trace
from jaxadapt.networks.layered import Layered
from jaxadapt.trees import Tree

Kind = Literal["auto", "neurons", "directions"]

_WORTH = 3  # One neuron at a time is exact, and worth this many times the work of directions.
_ACTIVATION_WORK = 40  # An activation costs about as much as this many multiply-adds.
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


def _hadamard(count: int, length: int, dtype: DTypeLike) -> Array:
    """``count`` orthogonal rows of -1 and 1, repeated or cut to ``length``."""
    index = np.arange(count)
    square = 1.0 - 2.0 * (np.bitwise_count(index[:, None] & index[None]) % 2)
    return jnp.tile(jnp.asarray(square, dtype), (1, -(-length // count)))[:, :length]


def random_directions(
    key: Array, batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array, count: int
) -> Findings:
    """Move all neurons of a site at once, along rows of a Hadamard matrix under random signs."""
    model, net, dtype = batch.model, batch.model.net, step_size.dtype
    shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
    neurons = math.prod(shape)
    rows = _hadamard(count, neurons, dtype)

    def signs(pattern: Array) -> Array:
        return noise.signs(noise.derive(key, pattern), shape, dtype)

    def losses(item: tuple[Rows, Trace, Array]) -> Array:
        row, trace, pattern = item
        scaled = step_size * signs(pattern)

        def loss(direction: Array) -> Array:
            output = net.respond(params, row.patterns, trace, site, scaled * direction)
            return model.score(output, row.targets)

        return jax.vmap(loss)(jnp.concatenate([rows, -rows]).reshape(-1, *shape))

    patterns = jnp.arange(batch.rows.size, dtype=jnp.int32)
    both = map_in_chunks(losses, (batch.rows, trace, patterns), 2 * count * model.width)
    found = findings(both[:, :count] - both[:, count:], step_size, 2 * count)
    return found._replace(
        slopes=jax.vmap(signs)(patterns) * (found.slopes @ rows / count).reshape(-1, *shape)
    )
