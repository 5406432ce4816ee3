"""Backpropagation, derived by hand: the baseline for the searches."""

from typing import ClassVar, NamedTuple

import optax
from jax import Array

from jaxadapt.core import Info, Method, Problem
from jaxadapt.methods import descent
from jaxadapt.methods.descent import Descent, Optimizer
from jaxadapt.methods.reachability import check_gradient_exists
from jaxadapt.methods.settings import Scheduled, Setting, setting
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree, static


class BackpropState(NamedTuple):
    """The weights and their optimizer."""

    point: Tree
    descent: Descent


class Backprop(Method):
    """See `backprop`."""

    learning_rate: Setting
    optimizer: Optimizer = static()
    decay: bool = static()
    name: ClassVar[str] = "backprop"

    @property
    def uses_horizon(self) -> bool:
        """Whether the rate decays over the run."""
        return descent.decays(self.learning_rate, self.decay)

    def loss_and_gradient(self, batch: Batch, point: Tree) -> tuple[Array, Tree]:
        """The batch's mean loss and its gradient."""
        check_gradient_exists(batch, point)
        return batch.model.net.loss_and_gradient(batch, point)

    def init(self, point: Tree, problem: Problem) -> BackpropState:
        """Start the optimizer."""
        return BackpropState(point, descent.init(self.optimizer, point))

    def step(
        self, key: Array, state: BackpropState, problem: Problem
    ) -> tuple[BackpropState, Info]:
        """One gradient step on the batch."""
        batch = problem.batch()
        loss, gradient = self.loss_and_gradient(batch, state.point)
        # Adam ignores a constant scale; any other optimizer must get the gradient itself.
        normalises = self.optimizer is optax.adam
        chain = descent.Chain(self.optimizer, self.learning_rate, self.decay, normalises)
        point, moments, size = chain.descend(state.point, gradient, state.descent, problem)
        return BackpropState(point, moments), descent.report(batch, loss, size, 2 * problem.cost)


def backprop(
    learning_rate: Scheduled = 3e-3, optimizer: Optimizer = optax.adam, *, decay: bool = True
) -> Backprop:
    """The delta rule with hand-written derivatives, through time on a recurrent network.

    Args:
        learning_rate: The first rate, or a function of the step number.
        optimizer: An optax factory that takes the rate.
        decay: Whether, in `fit`, the rate falls to zero along a cosine.

    >>> method = ja.backprop(0.1, optax.sgd, decay=False)
    """
    rate = setting(learning_rate, "learning_rate", zero=True)
    return Backprop(rate, descent.check_optimizer(optimizer), bool(decay))
