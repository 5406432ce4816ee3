"""Neuron search on the recurrent network: the ridge rule.

1. `tick_trials` estimate the slope d of the loss at every pre-activation.
2. Each layer, with inputs z, takes the damped least-squares fit (mean(z z) + ridge)^-1 mean(z d).
3. That is scaled to move the layer's pre-activations by a set distance.

As the output's error falls, so do the offsets, the ridge and the distance. Exact data are then
fitted finely, while on noisy data the offsets and the ridge stay large and hold overfitting back.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods import descent, reach, tick_trials
from jaxadapt.methods.base import Info, Method, Problem, Setting
from jaxadapt.methods.batch import Batch, Rows
from jaxadapt.methods.descent import Descent, Optimizer
from jaxadapt.methods.weight_fit import Rule, fit_weights, solve_damped
from jaxadapt.networks.base import Layer
from jaxadapt.networks.recurrent import Recurrent
from jaxadapt.trees import Tree, cast_like, record, static, working_dtype


class Tuning(NamedTuple):
    """A layer's defaults, each with the power of the remaining error that multiplies it."""

    pace: float
    """The distance that a step moves its pre-activations, in units of the learning rate."""
    pace_power: float
    ridge: float
    ridge_power: float
    offset: float
    """In units of the step size."""


# The neurons' slopes are far noisier than the readout's, so they get more damping.
_NEURONS, _READOUT = Tuning(1.0, 0.5, 0.2, 1.25, 0.7), Tuning(2.0, 0.8, 0.02, 2.0, 0.15)
_RATE, _OPTIMIZER_RATE = 0.025, 3e-3
_USUAL_PATTERNS, _USUAL_NEURONS, _LARGEST_GROUP = 16, 16, 32
# How many patterns each running average remembers.
_GRAM_MEMORY, _MOVEMENT_MEMORY, _ERROR_MEMORY = 150, 70, 300
_USUAL_DISCOUNT, _MOST_DISCOUNT = 0.9, 0.97
_LEAST_REMAINING, _OUTLIER = 3e-3, 10.0
_INFORMATIVE, _ADAPTATION, _LEAST_STEP_THROUGH_STEPS, _MOST_STEP = 0.3, 0.2, 0.3, 2.0


class Averages(NamedTuple):
    """A layer's running averages."""

    gram: Array
    """Of z z, with z its inputs and a 1."""
    movement: Array
    """Of how far its unscaled fit would move its pre-activations."""


class State(NamedTuple):
    """The weights, and what sets the size of the trials and of the steps."""

    point: Tree
    descent: Descent
    layers: list[Averages]
    error: Array
    """The running size of the loss's slope at the output."""
    peak: Array
    """The largest that ``error`` has been."""
    widening: Array
    """A factor on the offsets, which grows while they change no loss."""
    seen: Array
    """The number of patterns so far."""

    @property
    def remaining(self) -> Array:
        """The share of the error that is left. It has no units, so the loss may have any."""
        return jnp.where(self.peak > 0, jnp.maximum(self.error / self.peak, _LEAST_REMAINING), 1)

    def share(self, patterns: int, memory: int) -> Array:
        """The weight of new patterns in a running average, which begins as a plain mean."""
        return jnp.maximum(patterns / (self.seen + patterns), 1 - math.exp(-patterns / memory))


@record
class ThroughTime(Method):
    """What `neuron_search` does on a `recurrent` network."""

    learning_rate: Setting | None
    step_size: Array
    discount: Array
    optimizer: Optimizer | None = static()
    decay: bool = static()
    weight_fit: Rule | None = static()
    ridge: float | None = static()

    def init(self, point: Tree, problem: Problem) -> State:
        """Nothing has been seen yet."""
        zero = jnp.zeros((), working_dtype(point))
        widths = [len(layer["w"]) + 1 for layer in problem.patterns().params(point)]
        layers = [Averages(jnp.zeros((width, width), zero.dtype), zero) for width in widths]
        optimizer = descent.init(self.optimizer or optax.sgd, point)
        return State(point, optimizer, layers, zero, zero, zero + 1, zero)

    def step(self, key: Array, state: State, problem: Problem) -> tuple[State, Info]:
        """Learn from the batch, a group of patterns at a time.

        A step may move the neurons only so far, so one step would waste a large batch.
        """
        batch = problem.patterns()
        count = -(-batch.rows.size // _LARGEST_GROUP) if self.optimizer is None else 1
        if count == 1:
            state, loss = self._learn(key, state, batch, problem)
        else:

            def learn(state: State, group: tuple[Array, Rows]) -> tuple[State, Array]:
                some = batch._replace(rows=group[1])
                return self._learn(noise.derive(key, group[0]), state, some, problem)

            groups = _deal(noise.derive(key, count), batch.rows, count)
            state, losses = lax.scan(learn, state, (jnp.arange(count), groups))
            loss = losses.mean() * (groups.targets.shape[1] * count / batch.rows.size)
        diverged = ~(jnp.isfinite(loss) & jnp.isfinite(descent.largest(state.point)))
        return state, Info(loss, state.peak > 0, diverged, 2 * problem.cost)

    def _learn(
        self, key: Array, state: State, batch: Batch, problem: Problem
    ) -> tuple[State, Array]:
        net, rows, dtype = batch.model.net, batch.rows, state.error.dtype
        assert isinstance(net, Recurrent)
        params = batch.params(state.point)
        discount = jnp.asarray(self.discount, dtype)
        pair = tick_trials.search(key, batch, params, self._step_sizes(state, batch), discount)
        inputs = jax.vmap(net.layer_inputs)(rows.patterns, pair.trace)
        updates, layers = [], []
        for site, (z, slopes) in enumerate(zip(inputs, pair.slopes, strict=True)):
            if site and net.warm_up:  # The readout plays no part in the warm-up.
                z, slopes = z[:, net.warm_up :], slopes[:, net.warm_up :]
            update, averages = self._fit(state, site, rows, z.astype(dtype), slopes)
            updates.append(update)
            layers.append(averages)
        if (
            net.sequential
        ):  # Longer credit is noisier, and a long memory is easily walked away from.
            caution = (1 - jnp.clip(discount, _USUAL_DISCOUNT, _MOST_DISCOUNT)) / (
                1 - _USUAL_DISCOUNT
            )
            updates[0] = jax.tree.map(lambda leaf: caution * leaf, updates[0])
        first_rate = self.learning_rate
        if first_rate is None:
            first_rate = np.array(self._default_rate(rows.size, net.neurons))
        rate = descent.current_rate(first_rate, self.decay, problem, dtype)
        update = cast_like(batch.model.partition.split(updates)[0], state.point)
        optimizer = self.optimizer or optax.sgd
        moved = descent.descend(optimizer, rate, state.point, update, state.descent, None)

        error = _size(pair.errors, lambda errors: jnp.square(errors).mean())
        # One wild sample must not make every later error look small.
        error = jnp.where(state.error > 0, jnp.minimum(error, _OUTLIER * state.peak), error)
        error = state.error + state.share(rows.size, _ERROR_MEMORY) * (error - state.error)
        widening = state.widening * jnp.exp(_ADAPTATION * (_INFORMATIVE - pair.informative))
        widest = _MOST_STEP / (jnp.asarray(self.step_size, dtype) * state.remaining)
        widening = jnp.maximum(jnp.minimum(widening, widest), 1)
        peak, seen = jnp.maximum(state.peak, error), state.seen + rows.size
        new = State(*moved, layers, error, peak, widening, seen)
        return new, batch.mean_score(pair.trace.output)

    def _default_rate(self, patterns: int, neurons: int) -> float:
        """The noise of a step grows with the neurons and falls with the patterns."""
        if self.optimizer is not None:
            return _OPTIMIZER_RATE
        neurons = max(neurons, _USUAL_NEURONS)
        return _RATE * math.sqrt(patterns / _USUAL_PATTERNS * _USUAL_NEURONS / neurons)

    def _step_sizes(self, state: State, batch: Batch) -> Array:
        """The size of the offsets at each site."""
        size = jnp.asarray(self.step_size, state.error.dtype) * state.remaining * state.widening
        trained = reach.trained_sites(batch, state.point)
        if not trained[0]:
            return jnp.stack([0 * size, size])
        neurons = _NEURONS.offset * size
        if reach.is_stepped(batch, batch.params(state.point), 0):
            neurons = jnp.maximum(neurons, _LEAST_STEP_THROUGH_STEPS)
        return jnp.stack([neurons, *(_READOUT.offset * size * float(on) for on in trained[1:])])

    def _fit(
        self, state: State, site: int, rows: Rows, inputs: Array, slopes: Array
    ) -> tuple[Layer, Averages]:
        """A layer's update, for a learning rate of one."""
        tuning, before = (_NEURONS, _READOUT)[site], state.layers[site]
        # Hiding the inputs of frozen weights fits the others as well as they can do alone.
        w, b = (float(state.point[site][name] is not None) for name in "wb")
        z = jnp.concatenate([w * inputs, jnp.full_like(inputs[..., :1], b)], -1)
        gram = _mean_outer(rows.weigh(z), z)
        gram = before.gram + state.share(rows.size, _GRAM_MEMORY) * (gram - before.gram)
        if self.weight_fit in (None, "least_squares"):
            ridge = tuning.ridge * state.remaining**tuning.ridge_power
            fit = solve_damped(
                gram, ridge if self.ridge is None else self.ridge, _mean_outer(z, slopes)
            )
        else:
            layer = fit_weights(z[..., :-1], slopes, self.weight_fit)
            fit = jnp.concatenate([layer["w"], b * layer["b"][None]])

        movement = _size(fit, lambda fit: abs((fit * (gram @ fit)).sum(0)).mean())
        share = state.share(rows.size, _MOVEMENT_MEMORY)
        movement = jnp.hypot(jnp.sqrt(1 - share) * before.movement, jnp.sqrt(share) * movement)
        fit = jnp.where(movement > 0, fit / movement, 0)
        fit *= tuning.pace * state.remaining**tuning.pace_power
        return {"w": fit[:-1], "b": fit[-1]}, Averages(gram, movement)


def _mean_outer(left: Array, right: Array) -> Array:
    left, right = (values.reshape(-1, values.shape[-1]) for values in (left, right))
    return left.T @ right / len(left)


def _size(values: Array, mean_square: Callable[[Array], Array]) -> Array:
    """The root of a mean square. Dividing first keeps the squares of tiny losses in range."""
    unit = descent.largest(values)
    return jnp.where(unit > 0, unit * jnp.sqrt(mean_square(values / unit)), unit)


def _deal(key: Array, rows: Rows, count: int) -> Rows:
    """Shuffle the rows into ``count`` equal groups, filled up with rows of no weight."""
    places = np.arange(-(-rows.size // count) * count).reshape(-1, count).T
    chosen = jnp.argsort(noise.bits(key, (rows.size,)))[places % rows.size]
    groups = jax.tree.map(lambda leaf: leaf[chosen], rows)
    return groups._replace(
        weights=jnp.where(places < rows.size, 1.0 if rows.weights is None else groups.weights, 0)
    )
