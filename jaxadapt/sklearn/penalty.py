"""Weight decay for a method that has no optimizer to apply it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxadapt.core import Info, Method, Problem


class Penalised(Method):
    """A search of ``loss + strength * sum(weights ** 2)`` on a layered network."""

    search: Method
    strength: Array

    @property
    def name(self) -> str:
        """The search's own name."""
        return self.search.name

    def _penalised(self, problem: Problem) -> Problem:
        def loss(point: Array) -> Array:
            squares = sum(jnp.square(layer["w"]).sum() for layer in problem.params(point))
            return problem.loss(point) + self.strength * squares

        return problem._replace(loss=loss)

    def init(self, point: Array, problem: Problem) -> Any:
        """The search's own state."""
        return self.search.init(point, self._penalised(problem))

    def step(self, key: Array, state: Any, problem: Problem) -> tuple[Any, Info]:
        """The search's own step."""
        return self.search.step(key, state, self._penalised(problem))

    def answer(self, state: Any) -> Array:
        """The search's own answer."""
        return self.search.answer(state)
