"""The second method of 1999 as it was written, one pattern after another.

    1. Save the pre-activations rho and the loss H.
    2. Try rho + gamma xi, returning on failure, until H falls.
    3. w += psi (rho - rho0) alpha.

A trial is an offset injected at the taps and propagated, or hidden neurons would get no signal.

The forecaster sees the running sum of the accepted offsets, its path. Which way a pattern wants its
neurons to move depends on the sign of its error, so a plain average of the offsets cancels. Trials
therefore follow the forecast and its mirror image in turn, and a mirrored success joins the path
mirrored back.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise, smoothing
from jaxadapt.core import Info, Method, Problem, comparable
from jaxadapt.engines import branches
from jaxadapt.methods.descent import largest
from jaxadapt.methods.forecast import Forecaster
from jaxadapt.methods.settings import Setting, value_at
from jaxadapt.networks.base import Layer
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.networks.delta_rule import Rule, fit_weights
from jaxadapt.trees import Tree, ravel, static, unravel, working_dtype

# By default mu is this share of the usual loss. Steps on easy patterns would mostly add noise.
_EASY, _USUAL_RATE = 0.3, 0.01


class ThreeStagesState(NamedTuple):
    """The weights, the sum of the accepted offsets, and the forecaster's memory of that."""

    point: Tree
    path: Array
    memory: Any
    usual_loss: Array
    """The running mean of the patterns' losses."""


class Visit(NamedTuple):
    """The search on one pattern, so far."""

    trials: Array
    found: Array
    responded: Array
    offsets: Array
    """The accepted offset of each neuron, or zeros."""


def _side(trial: Array, dtype: Any) -> Array:
    """1 for a trial that follows the forecast, and -1 for one that mirrors it."""
    return (1 - 2 * (trial % 2)).astype(dtype)


def _neurons(batch: Batch, point: Tree) -> list[Array]:
    """For each layer, a vector with an entry for each neuron."""
    return [layer["b"] for layer in batch.params(point)]


class ThreeStages(Method):
    """See `classic.neuron_search`."""

    step_size: Setting
    learning_rate: Setting | None
    tolerance: Array | None
    forecast: Forecaster | None
    trials: int = static()
    law: noise.Law = static()
    weight_fit: Rule = static()
    ridge: float = static()
    feasible: Callable[[list[Array]], Array] | None = static()
    name: ClassVar[str] = "classic.neuron_search"
    varying_cost: ClassVar[bool] = True
    standardises: ClassVar[bool] = False

    def init(self, point: Tree, problem: Problem) -> ThreeStagesState:
        """Refuse a network that the paper does not describe."""
        batch = problem.batch()
        net, pattern = batch.model.net, batch.first_row.patterns
        jax.eval_shape(lambda: net.layer_inputs(pattern, net.trace(batch.params(point), pattern)))
        path = jnp.zeros_like(ravel(_neurons(batch, point)), working_dtype(point))
        memory = None if self.forecast is None else self.forecast.init(path)
        return ThreeStagesState(point, path, memory, jnp.zeros((), path.dtype))

    def step(
        self, key: Array, state: ThreeStagesState, problem: Problem
    ) -> tuple[ThreeStagesState, Info]:
        """Visit the batch's patterns in turn; least squares fits them all at once."""
        batch = problem.batch()
        group = batch.rows.size if self.weight_fit == "least_squares" else 1
        numbered = batch.rows, jnp.arange(batch.rows.size, dtype=jnp.int32)
        groups = jax.tree.map(lambda x: x.reshape(-1, group, *x.shape[1:]), numbered)
        learn: Callable = functools.partial(self._learn, key, problem)
        state, (losses, visits) = lax.scan(learn, state, groups)
        loss = batch.rows.weigh(losses.ravel()).mean()
        diverged = ~(jnp.isfinite(loss) & jnp.isfinite(largest(state.point)))
        return state, Info(loss, visits.responded.any(), diverged, (visits.trials + 1).sum())

    def _learn(
        self, key: Array, problem: Problem, state: ThreeStagesState, group: tuple[Rows, Array]
    ) -> tuple[ThreeStagesState, tuple[Array, Visit]]:
        batch = problem.batch()._replace(rows=group[0])
        keys = jax.vmap(noise.derive, (None, 0))(key, group[1])
        search = functools.partial(self._search, batch, state, problem.time)
        losses, inputs, visits = jax.vmap(search)(keys, batch.rows)
        offsets = unravel(batch.rows.weigh(visits.offsets), _neurons(batch, state.point))
        changes = [self._fit(*layer, problem.time) for layer in zip(inputs, offsets, strict=True)]
        point = jax.tree.map(jnp.add, state.point, batch.model.partition.split(changes)[0])
        path, memory = state.path, state.memory
        if self.forecast is not None:
            path += (_side(visits.trials - 1, path.dtype)[:, None] * visits.offsets).mean(0)
            memory = self.forecast.update(memory, path, visits.found.any())
        loss = batch.rows.weigh(losses).mean().astype(path.dtype)
        usual_loss = smoothing.correct(state.usual_loss, loss, _USUAL_RATE)
        return ThreeStagesState(point, path, memory, usual_loss), (losses, visits)

    def _search(
        self, batch: Batch, state: ThreeStagesState, time: Array, key: Array, row: Rows
    ) -> tuple[Array, list[Array], Visit]:
        """Stages 1 and 2: the pattern's loss, each layer's inputs, and an offset that lowers it."""
        model, net, params = batch.model, batch.model.net, batch.params(state.point)
        trace = net.trace(params, row.patterns)
        loss = model.score(trace.output, row.targets)
        sites, structure = jax.tree.flatten(trace.pre_activations)
        # An offset is held over the ticks, so it answers to their mean input after the warm-up.
        inputs = [
            row.weigh_ticks(z.reshape(-1, z.shape[-1])[net.warm_up :], site > 0).mean(0)
            for site, z in enumerate(net.layer_inputs(row.patterns, trace))
        ]
        dtype, none = state.path.dtype, jnp.zeros_like(state.path)
        step_size = value_at(self.step_size, time, dtype)
        ahead = none if self.forecast is None else self.forecast.predict(state.memory, state.path)

        def attempt(visit: Visit) -> Visit:
            draw = self.law(noise.derive(key, visit.trials), none.shape, dtype)
            offsets = _side(visit.trials, dtype) * ahead + step_size * draw
            layers = unravel(offsets, _neurons(batch, state.point))
            held = [jnp.broadcast_to(o, site.shape) for o, site in zip(layers, sites, strict=True)]
            trial = net.trace(params, row.patterns, jax.tree.unflatten(structure, held))
            trial_loss = comparable(model.score(trial.output, row.targets))
            found = trial_loss < loss
            if self.feasible is not None:
                found &= jnp.all(self.feasible(jax.tree.leaves(trial.pre_activations)))
            offsets = jnp.where(found, offsets, 0)
            return Visit(visit.trials + 1, found, visit.responded | (trial_loss != loss), offsets)

        if self.tolerance is None:
            solved = (loss >= 0) & (loss <= _EASY * state.usual_loss.astype(loss.dtype))
        else:
            solved = loss <= jnp.asarray(self.tolerance, loss.dtype)
        start = Visit(jnp.int32(0), jnp.bool(False), solved, none)

        def goes_on(visit: Visit) -> Array:
            return ~(solved | visit.found) & (visit.trials < self.trials)

        numbers = self.trials * batch.rows.size * model.width
        if model.calls_python or not branches.all_at_once(numbers):
            return loss, inputs, lax.while_loop(goes_on, attempt, start)
        counts = jnp.arange(self.trials, dtype=jnp.int32)
        made = jax.vmap(lambda count: attempt(start._replace(trials=count)))(counts)
        visits = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), start, made)
        visits = visits._replace(responded=jnp.cumsum(visits.responded) > 0)
        return loss, inputs, jax.tree.map(lambda leaf: leaf[goes_on(visits).argmin()], visits)

    def _fit(self, inputs: Array, offsets: Array, time: Array) -> Layer:
        """Stage 3. The plain rule is stable only for psi < 2 / |alpha|^2."""
        rate: Array | float = 1 / (inputs.shape[-1] + 1) if self.weight_fit == "delta" else 1.0
        if self.learning_rate is not None:
            rate = value_at(self.learning_rate, time, offsets.dtype)
        return fit_weights(
            inputs.astype(offsets.dtype), rate * offsets, self.weight_fit, self.ridge
        )
