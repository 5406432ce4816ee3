"""What the stopping rules, the history and the Result need of a task, beyond its steps."""

import abc
from typing import Any

from jax import Array

from jaxadapt.core import Task
from jaxadapt.trees import Parts, Tree


class ScoredTask(Task):
    """A task whose parameters can be scored apart from its steps."""

    @property
    @abc.abstractmethod
    def shapes(self) -> Parts:
        """The shapes of one restart's parameters."""

    @property
    @abc.abstractmethod
    def score_period(self) -> int:
        """How many steps cost about as much as one `score`."""

    @property
    def score_cost(self) -> int:
        """The evaluations in one `score`, at two for each step of its period."""
        return 2 * self.score_period

    @property
    def validation_cost(self) -> int:
        """The evaluations in one `validate`."""
        return self.score_cost

    @abc.abstractmethod
    def parts(self, context: Tree, point: Tree) -> Parts:
        """The user's parameters at a point."""

    @abc.abstractmethod
    def score(self, parts: Parts, key: Array) -> Array:
        """The true loss: on all the data, or on many fresh keys."""

    def cautious_score(self, parts: Parts, key: Array) -> Array:
        """What must meet the target: the score, plus a margin if luck has a part in it."""
        return self.score(parts, key)

    def estimate(self, parts: Parts, key: Array) -> Array:
        """The loss for the history: the score, or a cheaper estimate of it."""
        return self.score(parts, key)

    def trace_user_code(self) -> Any:
        """A small jaxpr of every way in which a run calls the user's code, if there is one."""
        return None

    def may_have_walls(self, constrained: bool) -> bool:
        """Whether to check that the result is not within rounding of a jump of the loss."""
        return False

    @property
    def validation_period(self) -> int | None:
        """How many steps lie between calls of `validate`; ``None`` if nothing is held out."""
        return None

    def validate(self, parts: Parts, key: Array) -> Array | None:
        """The loss that picks the winner, where the score would be a biased judge."""
        return None

    @abc.abstractmethod
    def for_engine(self, engine: str, restarts: int) -> ScoredTask:
        """The task as an engine compiles it. Raises if it has starts for other ``restarts``."""
