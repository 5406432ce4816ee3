"""The second method of 1999 as it was written, one pattern after another.

    1. Save the pre-activations rho and the loss H.
    2. Try rho + gamma xi, returning on failure, until H falls.
    3. w += psi (rho - rho0) alpha.

A trial is an offset injected at the taps and propagated, or hidden neurons would get no signal.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods.base import Info, Method, Problem, Setting, value_at
from jaxadapt.methods.batch import Batch, Rows
from jaxadapt.methods.descent import largest
from jaxadapt.methods.forecast import Forecaster
from jaxadapt.methods.weight_fit import Rule, fit_weights
from jaxadapt.methods.weight_search import comparable
from jaxadapt.networks.base import BuiltIn, Layer, affine
from jaxadapt.trees import Tree, ravel, record, static, unravel


class State(NamedTuple):
    """The weights, and the forecaster's memory of them."""

    point: Tree
    memory: Any


class Visit(NamedTuple):
    """The search on one pattern, so far."""

    trials: Array
    found: Array
    responded: Array
    offsets: list[Array]


@record
class ThreeStages(Method):
    """See `classic.neuron_search`."""

    step_size: Setting
    learning_rate: Setting | None
    tolerance: Array
    forecast: Forecaster | None
    trials: int = static()
    law: noise.Law = static()
    weight_fit: Rule = static()
    ridge: float = static()
    feasible: Callable[[list[Array]], Array] | None = static()
    varying_cost: ClassVar[bool] = True

    @property
    def standardises(self) -> bool:
        """The data are taken as given."""
        return False

    def init(self, point: Tree, problem: Problem) -> State:
        """Refuse a network that the paper does not describe."""
        if not isinstance(problem.patterns().model.net, BuiltIn):
            raise ValueError(
                "classic.neuron_search needs ja.mlp or ja.recurrent; use ja.neuron_search()"
            )
        return State(point, None if self.forecast is None else self.forecast.init(ravel(point)))

    def step(self, key: Array, state: State, problem: Problem) -> tuple[State, Info]:
        """Visit the batch's patterns in turn; least squares fits them all at once."""
        batch = problem.patterns()
        group = batch.rows.size if self.weight_fit == "least_squares" else 1
        numbered = batch.rows, jnp.arange(batch.rows.size, dtype=jnp.int32)
        groups = jax.tree.map(lambda x: x.reshape(-1, group, *x.shape[1:]), numbered)
        state, (losses, visits) = lax.scan(
            lambda state, group: self._learn(key, problem, state, group), state, groups
        )
        loss = batch.rows.weigh(losses.ravel()).mean()
        diverged = ~(jnp.isfinite(loss) & jnp.isfinite(largest(state.point)))
        return state, Info(loss, visits.responded.any(), diverged, (visits.trials + 1).sum())

    def _learn(
        self, key: Array, problem: Problem, state: State, group: tuple[Rows, Array]
    ) -> tuple[State, tuple[Array, Visit]]:
        batch = problem.patterns()._replace(rows=group[0])
        keys = jax.vmap(noise.derive, (None, 0))(key, group[1])
        search = functools.partial(self._search, batch, state, problem.time)
        losses, inputs, visits = jax.vmap(search)(keys, batch.rows)
        changes = [
            self._fit(z, batch.rows.weigh(offset), problem.time)
            for z, offset in zip(inputs, visits.offsets, strict=True)
        ]
        point = jax.tree.map(jnp.add, state.point, batch.model.partition.split(changes)[0])
        memory = state.memory
        if self.forecast is not None:
            memory = self.forecast.update(memory, ravel(point), visits.found.any())
        return State(point, memory), (losses, visits._replace(offsets=[]))

    def _search(
        self, batch: Batch, state: State, time: Array, key: Array, row: Rows
    ) -> tuple[Array, list[Array], Visit]:
        """Stages 1 and 2: the pattern's loss, each layer's inputs, and an offset that lowers it."""
        model, net, params = batch.model, batch.model.net, batch.params(state.point)
        assert isinstance(net, BuiltIn)
        trace = net.trace(params, row.patterns)
        loss = model.score(trace.output, row.targets)
        sites, structure = jax.tree.flatten(trace.pre_activations)
        # An offset is held over the ticks, so it answers to their mean input.
        inputs = [z.reshape(-1, z.shape[-1]).mean(0) for z in net.layer_inputs(row.patterns, trace)]
        step_size = value_at(self.step_size, time, sites[0].dtype)
        expected = self._expected_offsets(batch, state, inputs)

        def attempt(visit: Visit) -> Visit:
            trial_key = noise.derive(key, visit.trials)
            offsets = [
                guess + step_size * self.law(noise.derive(trial_key, n), guess.shape, guess.dtype)
                for n, guess in enumerate(expected)
            ]
            held = [jnp.broadcast_to(o, site.shape) for o, site in zip(offsets, sites, strict=True)]
            trial = net.trace(params, row.patterns, jax.tree.unflatten(structure, held))
            trial_loss = comparable(model.score(trial.output, row.targets))
            found = trial_loss < loss
            if self.feasible is not None:
                found &= jnp.all(self.feasible(jax.tree.leaves(trial.pre_activations)))
            offsets = [jnp.where(found, offset, 0) for offset in offsets]
            return Visit(visit.trials + 1, found, visit.responded | (trial_loss != loss), offsets)

        solved = loss <= jnp.asarray(self.tolerance, loss.dtype)
        start = Visit(jnp.int32(0), jnp.bool(False), solved, list(map(jnp.zeros_like, expected)))
        visit = lax.while_loop(
            lambda visit: ~(solved | visit.found) & (visit.trials < self.trials), attempt, start
        )
        return loss, inputs, visit

    def _expected_offsets(self, batch: Batch, state: State, inputs: list[Array]) -> list[Array]:
        """The forecast change of this pattern's pre-activations.

        An average of rho would belong to one pattern. But rho is linear in the weights, so one
        average of the weights gives the average of rho for every pattern.
        """
        flat = ravel(state.point)
        ahead = jnp.zeros_like(flat)
        if self.forecast is not None:
            ahead = self.forecast.predict(state.memory, flat)
        frozen = jax.tree.map(jnp.zeros_like, batch.fixed)
        layers = batch.model.partition.merge(unravel(ahead, state.point), frozen)
        return list(map(affine, layers, inputs))

    def _fit(self, inputs: Array, offsets: Array, time: Array) -> Layer:
        """Stage 3. The plain rule is stable only for psi < 2 / |alpha|^2."""
        rate: Array | float = 1 / (inputs.shape[-1] + 1) if self.weight_fit == "delta" else 1.0
        if self.learning_rate is not None:
            rate = value_at(self.learning_rate, time, inputs.dtype)
        return fit_weights(inputs, rate * offsets, self.weight_fit, self.ridge)
