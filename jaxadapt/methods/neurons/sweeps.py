"""The usual estimator of neuron search: trials at one site after another.

Every trial is one of a mirrored pair, and the difference of the pair's losses, over twice the step
size gamma, is the slope along its direction. Nothing is differentiated.
"""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.engines.jaxpr.dataflow import has_derivative
from jaxadapt.engines.memory import in_chunks, map_in_chunks
from jaxadapt.methods import reachability
from jaxadapt.methods.neurons import offsets as control
from jaxadapt.methods.neurons.directions import FEWEST_DIRECTIONS, along_directions, direction_count
from jaxadapt.methods.neurons.offsets import Estimate, Findings, Offsets, findings
from jaxadapt.networks.base import Trace
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.trees import Tree, working_dtype

Kind = Literal["auto", "neurons", "directions"]

_WORTH = 3  # One neuron at a time is exact, and worth this many times the work of directions.
_WIDEST_SWEEP = 2**25  # Numbers that one pattern's sweep may hold.
_REACHES = (1, 1, 1, 1, 1, 2, 4, 8)
_ONE_SIDED = 256  # From this batch size on, the noise of running one side of a pair averages out.


class Sweeps(NamedTuple):
    """The estimator, with the settings of `neuron_search` that it reads."""

    step_size: Array
    discount: Array
    kind: Kind
    directions: int | None

    def init(self, batch: Batch, point: Tree) -> Offsets:
        """Each site has a step size of its own."""
        sites = len(reachability.feeding_leaves(batch, point))
        return Offsets(None, None, jnp.full(sites, self.step_size, working_dtype(point)), None)

    def estimate(self, key: Array, batch: Batch, point: Tree, offsets: Offsets) -> Estimate:
        """Search each site that a trained leaf feeds."""
        params, dtype = batch.params(point), offsets.sizes.dtype
        trace, target = batch.trace(params), batch.first_row.targets
        smooth_loss = has_derivative(lambda o: batch.model.score(o, target), trace.output[0])
        found, wanted, least, hard = [], [], [], []
        fed: dict[bool, frozenset[int]] = dict.fromkeys((False, True), frozenset())
        for site, trained in enumerate(reachability.feeding_leaves(batch, point)):
            stepped, together = (
                bool(trained) and reachability.is_stepped(batch, params, site),
                False,
            )
            if trained:
                trial = batch, params, trace, site, offsets.sizes[site]
                one, together = self._search(noise.derive(key, site), *trial, stepped, smooth_loss)
            else:
                zeros = jnp.zeros_like(jax.tree.leaves(trace.pre_activations)[site], dtype)
                one = Findings(zeros, jnp.ones((), dtype), 0)
            found.append(one)
            smooth = smooth_loss and not stepped
            hard += [site] * bool(trained and not smooth)
            wanted.append(control.INFORMATIVE_IF_SMOOTH if smooth else control.INFORMATIVE)
            fed[together and stepped] |= trained
            least.append(control.LEAST_TOGETHER if together and stepped else control.LEAST)
        slopes, informative, evaluations = zip(*found, strict=True)
        shortfall = jnp.array(wanted, dtype) - jnp.stack(informative)
        limits = jnp.array(least, dtype), control.LARGEST
        cost, noisy = 1 + sum(evaluations), fed[True] - fed[False]
        return Estimate(trace, list(slopes), cost, shortfall, limits, None, tuple(hard), noisy)

    def _search(
        self,
        key: Array,
        batch: Batch,
        params: Tree,
        trace: Trace,
        site: int,
        step_size: Array,
        stepped: bool,
        smooth_loss: bool,
    ) -> tuple[Findings, bool]:
        """Search one site in the cheapest good way. Says too whether its neurons moved together."""
        net, trial, dtype = (
            batch.model.net,
            (batch, params, trace, site, step_size),
            step_size.dtype,
        )
        shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
        neurons, ticks, discount = math.prod(shape), 1, None

        first = jax.tree.map(lambda leaf: leaf[0], trace)
        shortcut = net.shortcut(params, batch.first_row.patterns, first, site)

        def is_swept(neurons: int) -> bool:
            work = net.sweep_work(site, neurons, stepped)
            if shortcut is not None and neurons * shortcut.width <= _WIDEST_SWEEP:
                work = min(work, shortcut.work)
            if self.kind != "auto":
                return self.kind == "neurons"
            return work <= _WORTH * (self.directions or FEWEST_DIRECTIONS)

        if is_swept(neurons):
            if shortcut is not None:
                return by_rank_one(key, *trial, shortcut.width), False
            reaches = jnp.ones(batch.rows.size, dtype)
            if not smooth_loss:  # Or a class whose logit lies far below the rest is never tried.
                reaches = jnp.asarray(_REACHES, dtype)[
                    noise.bits(key, reaches.shape) % len(_REACHES)
                ]
            return one_at_a_time(*trial, None if smooth_loss else reaches), False
        if net.sequential and len(shape) > 1 and shape[0] == trace.output.shape[1]:
            ticks, discount = shape[0], jnp.asarray(self.discount, dtype)
        width = neurons // ticks
        if together := not is_swept(width):
            directions = noise.hadamard(self.directions or direction_count(width), width, dtype)
        else:
            directions = jnp.eye(width, dtype=dtype)
        # Ticks that reach one another disturb one another's trials, so the whole width counts too.
        repeats = (self.directions or direction_count(neurons)) // len(directions)
        if repeats < 2:
            return along_directions(key, *trial, directions, discount), together
        costs = []

        def repeat(number: Array) -> tuple[Array, Array]:
            found = along_directions(noise.derive(key, number), *trial, directions, discount)
            costs.append(repeats * found.evaluations)
            return found[:2]

        slopes, informative = lax.map(repeat, jnp.arange(repeats))
        return Findings(slopes.mean(0), informative.mean(), costs[0]), together


def one_at_a_time(
    batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array, reaches: Array | None
) -> Findings:
    """Move each neuron of a site in turn, up and down, and run the rest of the network.

    ``reaches`` multiplies the step size, for each pattern.
    """
    model, net = batch.model, batch.model.net
    shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
    neurons = math.prod(shape)
    offsets = step_size * jnp.eye(neurons, dtype=step_size.dtype).reshape(neurons, *shape)
    offsets = jnp.concatenate([offsets, -offsets])  # So that one loss is compiled, and not two.

    def trial(offset: Array, row: Rows, trace: Trace, reach: Array | None) -> Array:
        def loss(offset: Array) -> Array:
            return model.score(net.respond(params, row.patterns, trace, site, offset), row.targets)

        if reach is None:
            return net.trial_loss(loss)(offset)
        return net.trial_loss(loss)(reach * offset) / reach

    def differences(chunk: tuple[Rows, Trace, Array | None]) -> Array:
        # Such a site is narrow, so the patterns are the better axis to vectorise: put them inside.
        columns = lax.optimization_barrier(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), chunk))
        losses = jax.vmap(lambda offset: jax.vmap(trial, (None, -1, -1, -1))(offset, *columns))
        up, down = jnp.split(lax.optimization_barrier(losses(offsets)), 2)
        return (up - down).T

    width = net.trial_width(site) or model.width
    found = in_chunks(differences, (batch.rows, trace, reaches), 2 * neurons * width)
    return findings(found.reshape(-1, *shape), step_size, 2 * neurons)


def by_rank_one(
    key: Array, batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array, width: int
) -> Findings:
    """The same for a hidden layer that has the rank-one shortcut.

    Both trials of a pair change one activity, so in a large batch the loss at either side tells
    almost all. Then only one is run: the side that changes the activity, or else a random one. For
    a step activation this is exact; otherwise it adds noise of the order of the step size.
    """
    model, net = batch.model, batch.model.net
    neurons = jax.tree.leaves(trace.pre_activations)[site].shape[-1]
    one_sided = batch.rows.size >= _ONE_SIDED

    def differences(item: tuple[Rows, Trace, Array]) -> Array:
        row, trace, coin = item
        shortcut = net.shortcut(params, row.patterns, trace, site)
        assert shortcut is not None

        def losses(changes: Array) -> Array:
            return shortcut.score_each(changes, lambda output: model.score(output, row.targets))

        up, down = shortcut.changes(step_size), shortcut.changes(-step_size)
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
    found = map_in_chunks(differences, (batch.rows, trace, coins), count * width)
    return findings(found, step_size, count)
