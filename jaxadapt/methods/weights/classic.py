"""The first method of 1999: trial = point + gamma xi, kept only if the loss strictly falls."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.core import BlackBox, BlackBoxState, Problem, Trial
from jaxadapt.methods.forecast import Forecaster
from jaxadapt.methods.settings import Setting, value_at
from jaxadapt.trees import Tree, static


class ReturnOnFailure(BlackBox):
    """See `classic.weight_search`. Its memory is the forecaster's."""

    step_size: Setting
    forecast: Forecaster | None
    law: noise.Law = static()
    feasible: Callable[[Tree], Array] | None = static()
    greedy: ClassVar[bool] = True
    standardises: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The factory that made it."""
        return "classic.weight_search"

    def init(self, point: Tree, problem: Problem) -> BlackBoxState:
        """Score the start."""
        state = super().init(point, problem)
        return state._replace(memory=self.forecast and self.forecast.init(state.point))

    def ask(self, key: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """trial = point + gamma xi, plus the forecast."""
        point = state.point
        xi = self.law(key, point.shape, point.dtype)
        gamma = value_at(self.step_size, problem.time, point.dtype)
        step = gamma * (xi if problem.scale is None else problem.scale * xi)
        if self.forecast is not None:
            step = step + self.forecast.predict(state.memory, point)
        return Trial(point + step)

    def tell(
        self, state: BlackBoxState, trial: Trial, loss: Array, problem: Problem
    ) -> BlackBoxState:
        """Keep the trial, or return from it."""
        accepted = loss < state.loss
        point, loss = optax.tree.where(accepted, (trial.point, loss), (state.point, state.loss))
        memory = self.forecast and self.forecast.update(state.memory, point, accepted)
        return BlackBoxState(point, loss, None, memory)

    def ask_many(self, keys: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """Each trial has its own step number, for a schedule."""
        times = problem.time + lax.iota(jnp.int32, len(keys))
        return jax.vmap(lambda key, t: self.ask(key, state, problem._replace(time=t)))(keys, times)

    def constraints(self, problem: Problem) -> list[Callable[[Array], Array]]:
        """The set Q comes with the method."""
        own, given = self.feasible, super().constraints(problem)
        return given if own is None else [*given, lambda x: jnp.all(own(problem.params(x)))]
