"""Backpropagation, derived by hand: the yardstick for the searches."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.methods import descent
from jaxadapt.methods.base import Info, Method, Problem, Scheduled, Setting, setting
from jaxadapt.methods.batch import Batch
from jaxadapt.methods.descent import Descent, Optimizer
from jaxadapt.methods.reach import check_gradient_exists
from jaxadapt.methods.weight_fit import delta_rule
from jaxadapt.networks.base import BuiltIn
from jaxadapt.trees import Tree, record, static


def loss_and_gradient(batch: Batch, point: Tree) -> tuple[Array, Tree]:
    """The batch's mean loss and its gradient: by hand, unless the model is a user's own."""
    check_gradient_exists(batch, point)
    model, net = batch.model, batch.model.net
    if not isinstance(net, BuiltIn):
        return jax.value_and_grad(lambda p: batch.mean_score(batch.outputs(batch.params(p))))(point)
    params = batch.params(point)
    trace = batch.trace(params)
    errors = jax.vmap(model.error)(trace.output, batch.rows.targets)
    deltas = jax.vmap(lambda *one: net.backward(params, *one))(trace, errors)
    return batch.mean_score(trace.output), delta_rule(batch, point, trace, deltas)


class State(NamedTuple):
    """The weights and their optimizer."""

    point: Tree
    descent: Descent


@record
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
        return loss_and_gradient(batch, point)

    def init(self, point: Tree, problem: Problem) -> State:
        """Start the optimizer."""
        return State(point, descent.init(self.optimizer, point))

    def step(self, key: Array, state: State, problem: Problem) -> tuple[State, Info]:
        """One gradient step on the batch."""
        loss, gradient = self.loss_and_gradient(problem.patterns(), state.point)
        size = descent.largest(gradient)
        # Adam ignores a constant scale; any other optimizer is owed the gradient itself.
        scale = jnp.maximum(state.descent.scale, size) if self.optimizer is optax.adam else None
        rate = descent.current_rate(self.learning_rate, self.decay, problem, size.dtype)
        new = descent.descend(self.optimizer, rate, state.point, gradient, state.descent, scale)
        diverged = ~(jnp.isfinite(loss) & jnp.isfinite(size))
        return State(*new), Info(loss, size > 0, diverged, 2 * problem.cost)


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
