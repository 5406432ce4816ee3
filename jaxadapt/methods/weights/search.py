"""The default weight search, which is one of two searches.

On a fixed loss (`fixed`), a `descent` keeps each trial that is no worse. It learns its `step_size`,
its `covariance` and a forecast from `trends`, and makes `jumps`. When it stalls, `restarts` begins
another, by way of a `population` where that is affordable.

Under noise (`noisy`), no single trial can be judged, so `averaging` follows the slopes of mirrored
pairs, and an `audit` guards the start.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.arguments import number, whole_number
from jaxadapt.core import BlackBox, BlackBoxState, Problem, Scored, Trial
from jaxadapt.methods.forecast import Forecaster, forecaster
from jaxadapt.methods.weights import covariance, fixed, noisy
from jaxadapt.methods.weights.domain import Domain
from jaxadapt.trees import Tree, static


class Memory(NamedTuple):
    """What the search has learnt."""

    search: Any
    """The state of `fixed` or of `noisy`."""
    forecast: Any
    """The memory of a forecaster of the user's."""


class WeightSearch(BlackBox):
    """See `weight_search`. The state's point is the answer so far; the search may be elsewhere."""

    step_size: Array
    forecast: Forecaster | None
    averages: int = static()
    greedy: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """The factory that made it."""
        return "weight_search"

    def init(self, point: Tree, problem: Problem) -> BlackBoxState:
        """Nothing has been learnt yet."""
        state, domain = super().init(point, problem), Domain.of(problem)
        point, step_size = state.point, jnp.asarray(self.step_size).astype(state.point.dtype)
        search: Any
        if problem.noisy:
            search = noisy.init(point, step_size, domain)
        else:
            kind = covariance.choose(point.size, problem.costly, problem.feasible is not None)
            search = fixed.init(point, state.loss, step_size, domain, kind, self.averages)
        return state._replace(memory=Memory(search, self.forecast and self.forecast.init(point)))

    def ask(self, key: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """One trial; under noise, with its mirror image as the baseline."""
        return self._ask(key, state, problem, 0, 1)

    def ask_many(self, keys: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """The trials of so many steps, all from where the search stands now."""
        indices = jnp.arange(len(keys), dtype=jnp.int32)
        return jax.vmap(lambda key, i: self._ask(key, state, problem, i, len(keys)))(keys, indices)

    def _ask(
        self, key: Array, state: BlackBoxState, problem: Problem, index: Array | int, width: int
    ) -> Trial:
        (search, memory), domain = state.memory, Domain.of(problem)
        offset = None if self.forecast is None else self.forecast.predict(memory, _position(search))
        if problem.noisy:
            return noisy.ask(key, search, domain, offset, index)
        return fixed.ask(key, search, domain, offset, problem.time, index, width)

    def tell(
        self, state: BlackBoxState, trial: Trial, loss: Array, problem: Problem
    ) -> BlackBoxState:
        """A round of one trial."""
        trials, losses, baselines = jax.tree.map(lambda x: x[None], (trial, loss, state.loss))
        return self.tell_many(state, trials, losses, baselines, problem)

    def tell_many(
        self, state: BlackBoxState, trials: Trial, losses: Array, baselines: Array, problem: Problem
    ) -> BlackBoxState:
        """Learn from a round of trials, and update the answer."""
        before, memory = state.memory
        search: Any
        if problem.noisy:
            search = noisy.tell(before, trials, losses, baselines, Domain.of(problem))
            point = noisy.answer(search, averaged=self.averages > 0)
            if problem.feasible is not None:  # An average of feasible points need not be feasible.
                point = jnp.where(problem.feasible(point), point, state.point)
            answer, moved = Scored(point, losses[-1]), (losses != baselines).any()
        else:
            lowest = 0 if len(losses) == 1 else losses.argmin()
            tried, held = Scored(trials.point[lowest], losses[lowest]), Scored(*state[:2])
            answer = optax.tree.where(tried.loss < held.loss, tried, held)
            search = fixed.tell(before, trials, losses, answer, problem.time)
            moved = tried.loss < before.walk.loss
        memory = self.forecast and self.forecast.update(memory, _position(search), moved)
        return BlackBoxState(*answer, None, Memory(search, memory))

    def has_diverged(self, state: BlackBoxState) -> Array:
        """The steps may run away before the loss does."""
        return super().has_diverged(state) | state.memory.search.has_run_away


def _position(search: fixed.State | noisy.State) -> Array:
    return search.walk.point if isinstance(search, fixed.State) else search.search.centre


def weight_search(
    step_size: ArrayLike = 0.1, averages: int = 3, *, forecast: Forecaster | None = None
) -> WeightSearch:
    """Random search on the parameters, which needs nothing but the loss.

    On a fixed loss a step is one trial. The step size adapts, and so does each parameter's scale,
    or a full covariance if the parameters are few. Exponential averages of past trials forecast the
    next one. After a stall it searches afresh, and the result is the best point that it has seen.

    With minibatches or noise, a step scores two mirrored trials on one batch or key, and moves
    towards the better. The result is an average of the recent points. It suits up to a few thousand
    parameters.

    Args:
        step_size: About how far the first trials move each parameter, in units of its scale.
        averages: How many averages to keep, each on a longer time scale; 0 turns the forecast off.
            Under noise there is one, and 0 makes the result the last point instead.
        forecast: A `Forecaster` of your own, whose prediction is added to every trial.

    >>> method = ja.weight_search(averages=1)
    >>> run = ja.minimize(jax.random.key(0), lambda w: w @ w, jnp.ones(5), steps=500, method=method)
    >>> bool(run.best_loss < 1e-6)
    True
    """
    return WeightSearch(
        number(step_size, "step_size"),  # type: ignore[arg-type]
        forecaster(forecast),
        whole_number(averages, "averages", 0, 8),
    )
