"""Backpropagation, derived by hand: the baseline for the searches."""

from typing import Any, ClassVar, NamedTuple

import optax
from jax import Array

from jaxadapt.core import Info, Method, Problem
from jaxadapt.engines.jaxpr import dataflow, snapshot
from jaxadapt.methods import descent
from jaxadapt.methods.descent import Descent, Optimizer
from jaxadapt.methods.reachability import check_gradient_exists
from jaxadapt.methods.settings import Scheduled, Setting, setting
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree, static

_HEADROOM = 30.0  # So that on a stream only an outlier is clipped.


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

    def chain(self, problem: Problem) -> descent.Chain:
        """Adam ignores a constant scale; any other optimizer must get the gradient itself."""
        normalises = self.optimizer is optax.adam
        return descent.Chain(self.optimizer, self.learning_rate, self.decay, normalises, _HEADROOM)

    def extras(self, batch: Batch, loss: Array, gradient: Tree) -> dict[str, Any]:
        """What an optimizer with a line search, such as ``optax.lbfgs``, asks for."""
        return {"value": loss, "grad": gradient, "value_fn": lambda point: batch.loss_at(point)}

    def loss_and_gradient(self, batch: Batch, point: Tree) -> tuple[Array, Tree]:
        """The batch's mean loss and its gradient."""
        check_gradient_exists(batch, point)
        return batch.model.net.loss_and_gradient(batch, point)

    def evaluations(self, batch: Batch, point: Tree) -> int:
        """For each pattern: a pass each way, or if a device is searched, the passes it makes."""
        if not batch.model.calls_python:
            return 2
        forward, _ = snapshot.trace(batch.loss_at, point)
        both, _ = snapshot.trace(lambda point: self.loss_and_gradient(batch, point), point)
        return max(2, -(-dataflow.host_work(both) // dataflow.host_work(forward)))

    def init(self, point: Tree, problem: Problem) -> BackpropState:
        """Start the optimizer."""
        return BackpropState(point, self.chain(problem).init(point, problem))

    def step(
        self, key: Array, state: BackpropState, problem: Problem
    ) -> tuple[BackpropState, Info]:
        """One gradient step on the batch."""
        batch = problem.batch()
        loss, gradient = self.loss_and_gradient(batch, state.point)
        extras = self.extras(batch, loss, gradient)
        point, moments, size = self.chain(problem).descend(
            state.point, gradient, state.descent, problem, **extras
        )
        return BackpropState(point, moments), descent.report(
            batch, loss, size, self.evaluations(batch, state.point) * problem.cost
        )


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
