"""Local search as a method: trials at each hard piece, and the delta rule through the rest."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.core import Problem
from jaxadapt.engines.jaxpr import dataflow
from jaxadapt.methods import descent, rates, reachability
from jaxadapt.methods.backprop import Backprop
from jaxadapt.methods.descent import Optimizer
from jaxadapt.methods.settings import Scheduled, Setting, setting
from jaxadapt.networks.base import Pattern
from jaxadapt.networks.batch import Batch
from jaxadapt.networks.losses import Loss, LossFunction
from jaxadapt.networks.taps import Tap
from jaxadapt.pieces import opening, primitive
from jaxadapt.trees import Tree


class _MarkingTap(Tap):
    def __call__(self, pre_activation: Array) -> Array:
        return opening.mark(super().__call__(pre_activation))


def _searched_loss(loss: LossFunction, output: Array, target: Array) -> Array:
    """A loss with no derivative is one piece. In any other, pieces hang from the output."""
    if isinstance(loss, Loss) and loss.derivative is not None:
        return loss(output, target)

    def of_output(output: Array) -> Array:
        return jnp.asarray(loss(output, target)).astype(output.dtype)

    [paths] = dataflow.sources(of_output, output)
    if paths.smooth and not paths.refused:
        return opening.opened(lambda: of_output(opening.mark(output)))
    return primitive.apply(of_output, output, 0)


class Hybrid(Backprop):
    """See `hybrid`."""

    learning_rate: Setting | None  # type: ignore[assignment]
    name: ClassVar[str] = "hybrid"

    def chain(self, problem: Problem) -> descent.Chain:
        """The rate may be left to `rates`."""
        chain = super().chain(problem)
        if self.learning_rate is not None:
            return chain
        optimizer, rate = rates.default(self.optimizer, self.decay, problem)
        return chain._replace(optimizer=optimizer, learning_rate=rate)

    def extras(self, batch: Batch, loss: Array, gradient: Tree) -> dict[str, Any]:
        """A line search would follow the true gradient, which is zero."""
        return {"value": loss}

    def loss_and_gradient(self, batch: Batch, point: Tree) -> tuple[Array, Tree]:
        """The batch's mean loss, and its gradient with each piece's slope found by trials."""
        model = batch.model
        model = dataclasses.replace(model, loss=functools.partial(_searched_loss, model.loss))

        def forward(point: Tree, pattern: Pattern) -> Array:
            params, tap = batch.params(point), _MarkingTap(pattern.key)
            return opening.opened(lambda: model.net.forward(params, pattern, tap))

        def loss(point: Tree) -> Array:
            outputs = jax.vmap(forward, (None, 0))(point, batch.rows.patterns)
            return batch._replace(model=model).mean_score(outputs)

        return jax.value_and_grad(reachability.checked_for_hybrid(batch, loss, point))(point)


def hybrid(
    learning_rate: Scheduled | None = None, optimizer: Optimizer = optax.adam, *, decay: bool = True
) -> Hybrid:
    """Search each hard piece, as `searched` does, and carry the error back through the rest.

    It searches the activation that hangs from each tap, and the loss, wherever they jump or have no
    derivative. It is not forward-only, and costs about as much as backpropagation at any depth.

    Args:
        learning_rate: The first rate, or a function of the step number. By default it is 1e-2,
            and with Adam each leaf's lies from 1e-3 to 2e-2, by the size of its first values.
            Where it does not decay, as in `online`, it is 3e-3.
        optimizer: An optax factory that takes the rate.
        decay: Whether, in `fit`, the rate falls to zero along a cosine.

    >>> method = ja.hybrid(1e-2, optax.adamw)
    """
    rate = None if learning_rate is None else setting(learning_rate, "learning_rate", zero=True)
    return Hybrid(rate, descent.check_optimizer(optimizer), bool(decay))
