"""A network, a loss and some patterns: what the methods that train networks work on."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt import noise
from jaxadapt.engines.memory import map_in_chunks
from jaxadapt.engines.scalars import scalarised
from jaxadapt.networks import padding
from jaxadapt.networks.base import Network, Pattern, Trace
from jaxadapt.networks.losses import LossFunction, output_error
from jaxadapt.networks.taps import Tap
from jaxadapt.trees import Partition, Tree, is_array, unravel, working_dtype

# A network this many times narrower than its patterns needs less memory than the data, and copying
# them out in chunks would only take time.
_NARROWING = 4

Layout = Literal["arrays", "scalars", "rows"]
"""How a loss is phrased: plainly; with a few outputs as separate scalars, which runs faster over
many restarts but compiles more slowly; or also as a loop over the rows, for the fused kernel."""


class Ticks(NamedTuple):
    """The targets of a sequence in which only some ticks count. The others hold any valid one."""

    values: Array
    counted: Array


class Rows(NamedTuple):
    """Patterns with their targets, along a leading axis."""

    patterns: Pattern
    targets: Any
    """An array, or `Ticks`."""
    weights: Array | None = None
    """Of mean one over the whole data."""

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.patterns.x)

    @property
    def target_values(self) -> Array:
        """The targets as one array."""
        return self.targets.values if isinstance(self.targets, Ticks) else self.targets

    def weigh(self, values: Array) -> Array:
        """Multiply each row's values by its weight. A row of no weight counts for nothing."""
        if self.weights is None:
            return values
        weights = self.weights.astype(values.dtype).reshape(-1, *(1,) * (values.ndim - 1))
        return jnp.where(weights > 0, values * weights, 0)

    def ticks_in_use(self, at_output: bool) -> Array | None:
        """Which ticks have a target, or else which are not padding; ``None`` if that is all."""
        if not isinstance(self.targets, Ticks):
            return None
        if at_output or self.patterns.length is None:
            return self.targets.counted if at_output else None
        return padding.within(self.patterns.length, self.targets.counted.shape[-1])

    def weigh_ticks(self, values: Array, at_output: bool) -> Array:
        """Scale a vector for each of the last ticks, so that their mean is over those in use."""
        if (used := self.ticks_in_use(at_output)) is None:
            return values
        ticks = values.shape[-2]
        return values * (ticks * _shares(used[..., -ticks:], values.dtype))[..., None]


def _shares(flags: Array, dtype: Any) -> Array:
    """Equal shares of one, among the true flags along the last axis."""
    ones = jnp.asarray(flags, dtype)
    return ones / jnp.maximum(ones.sum(-1, keepdims=True), 1)


@dataclasses.dataclass(frozen=True)
class Model:
    """The structure of a training problem."""

    net: Network
    loss: LossFunction
    partition: Partition
    width: int
    """Roughly how many numbers the forward pass of one pattern holds, beside the pattern."""
    stochastic: bool
    """Whether the network reads ``tap.key``."""
    calls_python: bool
    """Whether it runs a function on the host, which may be a device."""

    def _loss(self, output: Array, target: Array) -> Array:
        return jnp.asarray(self.loss(output, target)).reshape(()).astype(_wide(output))

    def _at_each_tick(self, function: LossFunction, output: Array, target: Any) -> Array:
        """A function of each tick's output and target, times that tick's share of the loss."""
        if isinstance(target, Ticks):
            target, shares = target.values, _shares(target.counted, _wide(output))
        else:
            counted = (jnp.arange(len(output)) >= self.net.warm_up).astype(_wide(output))
            shares = counted / (len(output) - self.net.warm_up)
        values = jax.vmap(function)(output, target)
        return jax.vmap(jnp.multiply)(values, shares.astype(values.dtype))

    def tick_losses(self, output: Array, target: Any) -> Array:
        """Each tick's part of a pattern's loss. A pattern that is not a sequence has one."""
        if not self.net.sequential:
            return self._loss(output, target)[None]
        return self._at_each_tick(self._loss, output, target)

    def score(self, output: Array, target: Any) -> Array:
        """The loss of one pattern."""
        if not self.net.sequential:
            return self._loss(output, target)
        return self.tick_losses(output, target).sum()

    def error(self, output: Array, target: Any) -> Array:
        """The derivative of `score` by the output."""
        if not self.net.sequential:
            return output_error(self.loss, output, target)
        return self._at_each_tick(functools.partial(output_error, self.loss), output, target)

    def mean_loss(self, params: Tree, rows: Rows, layout: Layout = "arrays") -> Array:
        """The mean loss of the rows, in bounded memory."""
        score = self.score if layout == "arrays" else scalarised(self.score)

        def loss(row: Rows) -> Array:
            output = self.net.forward(params, row.patterns, Tap(row.patterns.key))
            return row.weigh(score(output, row.targets)[None])[0]

        inputs = math.prod(rows.patterns.x.shape[1:])
        if layout != "rows" and inputs >= _NARROWING * self.width:
            return jax.vmap(loss)(rows).mean()
        if layout != "rows":
            return map_in_chunks(loss, rows, max(inputs, self.width)).mean()
        zero = jnp.zeros((), jax.eval_shape(jax.vmap(loss), rows).dtype)
        total, _ = jax.lax.scan(lambda total, row: (total + loss(row), None), zero, rows)
        return total / rows.size

    def with_keys(self, rows: Rows, key: Array) -> Rows:
        """Give each pattern a key of its own, if the network reads one."""
        if not self.stochastic:
            return rows
        keys = jax.vmap(noise.derive, (None, 0))(key, jnp.arange(rows.size))
        return rows._replace(patterns=rows.patterns._replace(key=keys))

    def encode(self, free: Tree) -> Tree:
        """The trained leaves as a method's point, in the working dtype."""
        dtype = working_dtype(free)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), free)

    def decode(self, point: Tree) -> Tree:
        """The trained leaves at a point, which may be one vector, still in the working dtype."""
        return unravel(point.ravel(), self.partition.like) if is_array(point) else point


def _wide(output: Array) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if output.dtype == jnp.float64 else jnp.float32)


class Batch(NamedTuple):
    """A model with one restart's untrained arrays, and rows of data."""

    model: Model
    frozen: Tree
    rows: Rows
    unit: Array | float = 1.0
    """The raw loss for a loss of 1 on these rows, whose targets may be standardised."""

    def params(self, free: Tree) -> Tree:
        """The network's whole parameters, from the trained part."""
        partition = self.model.partition
        return partition.merge(optax.tree.cast_like(free, partition.like), self.frozen)

    @property
    def first_row(self) -> Rows:
        """One pattern and its target, to read shapes and structure from."""
        return jax.tree.map(lambda leaf: leaf[0], self.rows)

    def outputs(self, params: Tree) -> Array:
        """Every pattern's output."""
        forward = self.model.net.forward
        return jax.vmap(lambda one: forward(params, one, Tap(one.key)))(self.rows.patterns)

    def loss_at(self, point: Tree) -> Array:
        """The mean loss, for the trained leaves at a point."""
        return self.mean_score(self.outputs(self.params(point)))

    def trace(self, params: Tree) -> Trace:
        """Run every pattern."""
        return jax.vmap(lambda pattern: self.model.net.trace(params, pattern))(self.rows.patterns)

    def mean_score(self, outputs: Array) -> Array:
        """The mean loss of the patterns' outputs."""
        return self.rows.weigh(jax.vmap(self.model.score)(outputs, self.rows.targets)).mean()
