"""What `fit` and `minimize` tell the driver about the thing to improve."""

import abc
from typing import NamedTuple

from jax import Array

from jaxadapt.methods.base import Problem
from jaxadapt.trees import Tree

Parts = tuple[Tree, Tree]
"""The user's parameters, as the free and the fixed part of a `Partition`."""


class Start(NamedTuple):
    """Where one restart begins."""

    parts: Parts
    point: Tree
    """The free part in the method's coordinates."""
    context: Tree
    """The restart's constants."""
    faults: Array
    """For each of the task's ``fault_messages``, whether it applies."""


class Task(abc.ABC):
    """A pytree of what all restarts share. Its methods are written for one restart."""

    @property
    @abc.abstractmethod
    def fixed(self) -> bool:
        """Whether every step sees the same loss, and that is the `score`."""

    @property
    @abc.abstractmethod
    def score_period(self) -> int:
        """How many steps cost about as much as one `score`."""

    @property
    @abc.abstractmethod
    def fault_messages(self) -> tuple[str, ...]:
        """What can be wrong with a start."""

    @abc.abstractmethod
    def start(self, key: Array, restart: Array) -> Start:
        """Begin a restart."""

    @abc.abstractmethod
    def problem(self, context: Tree, key: Array, time: Array, horizon: Array) -> Problem:
        """The problem at one step. ``key`` is the same at every step."""

    @abc.abstractmethod
    def parts(self, context: Tree, point: Tree) -> Parts:
        """The user's parameters at a point."""

    @abc.abstractmethod
    def score(self, parts: Parts, key: Array) -> Array:
        """The true loss: on all the data, or on many fresh keys."""

    def cautious_score(self, parts: Parts, key: Array) -> Array:
        """What must meet the target: the score, plus a margin if luck has a part in it."""
        return self.score(parts, key)

    def glance(self, parts: Parts, key: Array) -> Array:
        """The loss for the history: the score, or a cheaper estimate of it."""
        return self.score(parts, key)

    def in_score_units(self, loss: Array) -> Array:
        """A loss that a method reports, in the units of the score."""
        return loss

    @property
    def validation_period(self) -> int | None:
        """How many steps lie between calls of `validate`; ``None`` if nothing is held out."""
        return None

    def validate(self, parts: Parts, key: Array) -> Array | None:
        """The loss that picks the winner, where the score would be a biased judge."""
        return None

    def for_kernel(self) -> "Task":
        """The same task, phrased as the fused kernel prefers."""
        return self
