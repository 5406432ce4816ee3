"""The trials of neuron search: how each pattern's loss answers offsets to its pre-activations.

Every trial is one of a mirrored pair, and the difference of the pair's losses, over twice the step
size gamma, is the slope along its direction. Nothing is differentiated.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise
from jaxadapt.chunks import map_in_chunks
from jaxadapt.methods.batch import Batch, Rows
from jaxadapt.networks.base import Network, Trace
from jaxadapt.networks.layered import Layered
from jaxadapt.trees import Tree

Kind = Literal["auto", "neurons", "directions"]

_WORTH = 3  # One neuron at a time is exact, and worth this many times the work of directions.
_ACTIVATION_WORK = 40  # An activation costs about as much as this many multiply-adds.
_WIDEST_SWEEP = 2**25


class Findings(NamedTuple):
    """What the trials at one site found."""

    slopes: Array
    """For each pattern and neuron, the estimated slope of the loss."""
    informative: Array
    """The share of pairs whose two losses differed."""


def compare(up: Array, down: Array, step_size: Array) -> Findings:
    """A pair with a loss that is not finite tells nothing."""
    difference = up - down
    difference = jnp.where(jnp.isfinite(difference), difference, 0)
    informative = jnp.mean((difference != 0).astype(step_size.dtype))
    return Findings(difference.astype(step_size.dtype) / (2 * step_size), informative)


def _work(net: Layered, first: int) -> int:
    """The multiply-adds that take a pre-activation of the site ``first`` to the output."""
    widths = net.sizes[first + 1 :]
    return sum(n * (m + _ACTIVATION_WORK) for n, m in zip(widths, (*widths[1:], 0), strict=True))


def sweeps(net: Network, site: int, neurons: int, kind: Kind, directions: int) -> bool:
    """Whether to try a site's neurons one at a time, rather than along random directions."""
    if kind != "auto":
        return kind == "neurons"
    if neurons <= _WORTH * directions:
        return True
    if not (isinstance(net, Layered) and net.has_shortcut(site)):
        return False
    affordable = neurons * _work(net, site + 1) <= _WORTH * directions * _work(net, site)
    return affordable and neurons * max(net.sizes[site + 2 :]) <= _WIDEST_SWEEP


def _for_each_pattern(
    find: Callable[[Rows, Trace, Array], Findings], batch: Batch, trace: Trace, width: int
) -> Findings:
    rows = batch.rows, trace, jnp.arange(batch.rows.size, dtype=jnp.int32)
    slopes, informative = map_in_chunks(lambda row: find(*row), rows, width)
    return Findings(slopes, informative.mean())


def one_at_a_time(
    batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array
) -> Findings:
    """Move each neuron of a site in turn, up and down."""
    model, net = batch.model, batch.model.net
    shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
    neurons = math.prod(shape)
    shortcut = isinstance(net, Layered) and net.has_shortcut(site)

    def find(row: Rows, trace: Trace, _: Array) -> Findings:
        def losses(step: Array) -> Array:
            if isinstance(net, Layered) and shortcut:
                outputs = net.respond_to_each(params, trace, site, step)
            else:
                offsets = step * jnp.eye(neurons, dtype=step.dtype).reshape(neurons, *shape)
                outputs = jax.vmap(lambda o: net.respond(params, row.patterns, trace, site, o))(
                    offsets
                )
            return jax.vmap(model.score, (0, None))(outputs, row.targets).reshape(shape)

        return compare(losses(step_size), losses(-step_size), step_size)

    width = max(net.sizes[site + 1 + shortcut :]) if isinstance(net, Layered) else model.width
    return _for_each_pattern(find, batch, trace, 2 * neurons * width)


def _hadamard(order: int) -> np.ndarray:
    index = np.arange(order)
    return 1.0 - 2.0 * (np.bitwise_count(index[:, None] & index[None]) % 2)


def random_directions(
    key: Array, batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array, count: int
) -> Findings:
    """Move all neurons of a site at once, along rows of a Hadamard matrix under random signs."""
    model, net, dtype = batch.model, batch.model.net, step_size.dtype
    shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
    neurons = math.prod(shape)
    hadamard = jnp.asarray(_hadamard(count), dtype)

    def repeated(values: Array) -> Array:
        """Neuron i takes column i modulo ``count``."""
        tiled = jnp.tile(values, (*(1,) * (values.ndim - 1), -(-neurons // count)))
        return tiled[..., :neurons].reshape(*values.shape[:-1], *shape)

    def find(row: Rows, trace: Trace, index: Array) -> Findings:
        signs = noise.signs(noise.derive(key, index), shape, dtype)

        def loss(direction: Array) -> Array:
            output = net.respond(params, row.patterns, trace, site, step_size * signs * direction)
            return model.score(output, row.targets)

        losses = jax.vmap(loss)(repeated(jnp.concatenate([hadamard, -hadamard])))
        slopes, informative = compare(losses[:count], losses[count:], step_size)
        return Findings(signs * repeated(slopes @ hadamard / count), informative)

    return _for_each_pattern(find, batch, trace, 2 * count * model.width)
