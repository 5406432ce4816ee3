"""Hand-derived gradients, and the test of a stationary point."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt.engines.compiler import full_precision
from jaxadapt.engines.jaxpr import cache
from jaxadapt.methods.reachability import check_gradient_exists
from jaxadapt.networks.base import Network
from jaxadapt.networks.batch import Batch, Model, Rows
from jaxadapt.networks.losses import LossFunction, squared_error
from jaxadapt.tasks import data, models, samples
from jaxadapt.trees import Partition, Parts, Tree, ravel, unravel

MAX_HESSIAN = 5000


@cache.jitted
def _gradients(model: Model, parts: Parts, rows: Rows, valid: Array) -> Tree:
    batch, point = Batch(model, parts[1], rows), model.encode(parts[0])
    check_gradient_exists(batch, point)
    _, gradient = model.net.loss_and_gradient(batch, point)
    return optax.tree.cast_like(
        jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), gradient), parts[0]
    )


@full_precision()
def gradients(
    net: Network, params: Tree, x: Any, y: Any, loss: LossFunction = squared_error
) -> Tree:
    """The gradient of the mean loss by the delta rule, shaped like ``params``.

    With built-in networks, activations and losses, no automatic differentiation takes part.

    >>> net = ja.mlp([1, 1])
    >>> ja.gradients(net, [{"w": jnp.ones((1, 1)), "b": jnp.zeros(1)}], [[3.0]], [1.0])
    [{'b': Array([2.], dtype=float32), 'w': Array([[6.]], dtype=float32)}]
    """
    models.check_network(net, loss)
    given, checks = samples.read(net, x, y), data.Checks()
    shaped = models.read_model(net, loss, params, None, given.x)
    rows = models.checked_rows(shaped, params, given, checks)
    return _gradients(shaped.model, shaped.model.partition.split(params), rows, checks.valid)


class Stationarity(NamedTuple):
    """The first and second derivatives at a point."""

    gradient_norm: Array
    diagonal: Tree
    """The second derivative along each parameter."""
    least_eigenvalue: Array
    """Of the Hessian. Where the gradient vanishes, above zero is a minimum and below it is not."""


@full_precision()
def stationarity(objective: Any, params: Tree, *args: Any, **options: Any) -> Stationarity:
    """Check a point: ``stationarity(f, params)``, or ``stationarity(net, params, x, y, loss)``.

    A zero gradient and a positive diagonal do not prove a minimum. Here both hold at a saddle:

    >>> check = ja.stationarity(lambda p: p[0] ** 2 + p[1] ** 2 - 3 * p[0] * p[1], jnp.zeros(2))
    >>> check.diagonal.tolist(), round(float(check.least_eigenvalue), 3)
    ([2.0, 2.0], -1.0)
    """
    partition = Partition.of(params)
    free, frozen = partition.split(params)
    size = sum(leaf.size for leaf in partition.free_shapes)
    if not 0 < size <= MAX_HESSIAN:
        raise ValueError(f"params must hold 1 to {MAX_HESSIAN:,} floating numbers, not {size:,}")

    def whole(vector: Array) -> Tree:
        return partition.merge(optax.tree.cast_like(unravel(vector, free), free), frozen)

    def by_hand(vector: Array) -> Array:
        return ravel(gradients(objective, whole(vector), *args, **options))

    automatic = jax.grad(lambda vector: objective(whole(vector), *args, **options))
    gradient, column = jax.linearize(
        by_hand if isinstance(objective, Network) else automatic, ravel(free)
    )
    basis = functools.partial(jax.nn.one_hot, num_classes=size, dtype=gradient.dtype)
    hessian = jax.lax.map(lambda index: column(basis(index)), np.arange(size), batch_size=32)
    return Stationarity(
        jnp.linalg.norm(gradient), unravel(jnp.diag(hessian), free), jnp.linalg.eigvalsh(hessian)[0]
    )
