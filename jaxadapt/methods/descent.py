"""Handing an update, signed like a gradient, to an optax optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.core import Info, Problem
from jaxadapt.methods.settings import Schedule, Setting, value_at
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree, working_dtype

Optimizer = Callable[[Any], Any]
"""A function of the learning rate that makes an optax optimizer, such as ``optax.adam``."""


class Descent(NamedTuple):
    """The optimizer's state, and the running size of the updates."""

    optimizer: Any
    scale: Array


def check_optimizer(optimizer: Any) -> Optimizer:
    """Refuse a made optimizer, which has its rate built in."""
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the learning rate: pass optax.adam, not "
            "optax.adam(1e-3), or lambda rate: optax.sgd(rate, momentum=0.9)"
        )
    return optimizer


def init(optimizer: Optimizer, point: Tree) -> Descent:
    """The state before any update."""
    return Descent(optimizer(1.0).init(point), jnp.zeros((), working_dtype(point)))


def decays(learning_rate: Setting | None, decay: bool) -> bool:
    """Whether the rate follows the cosine; a schedule of the user's replaces that."""
    return decay and not isinstance(learning_rate, Schedule)


def _current_rate(learning_rate: Setting, decay: bool, problem: Problem, dtype: Any) -> Array:
    """The rate at this step: it falls to zero along a cosine, if the run has an end."""
    rate = value_at(learning_rate, problem.time, dtype)
    if problem.horizon is None or not decays(learning_rate, decay):
        return rate
    progress = problem.time.astype(dtype) / problem.horizon.astype(dtype)
    return rate * (1 + jnp.cos(jnp.pi * progress)) / 2


def largest(tree: Tree) -> Array:
    """The largest of the leaves' mean sizes. Unlike a norm, it has no squares to overflow."""
    return jnp.stack([jnp.mean(abs(leaf)) for leaf in jax.tree.leaves(tree) if leaf.size]).max()


def root(values: Array, mean_square: Callable[[Array], Array]) -> Array:
    """The root of a mean square. Dividing first keeps the squares of tiny losses in range."""
    unit = largest(values)
    return jnp.where(unit > 0, unit * jnp.sqrt(mean_square(values / unit)), unit)


class Chain(NamedTuple):
    """How an update becomes a step."""

    optimizer: Optimizer
    learning_rate: Setting
    decay: bool
    normalises: bool
    """Whether updates are divided by the largest so far, so that no epsilon matters."""

    def descend(
        self, point: Tree, update: Tree, state: Descent, problem: Problem
    ) -> tuple[Tree, Descent, Array]:
        """Take one step. Gives the update's size too."""
        size, scale = largest(update), state.scale
        if self.normalises:
            scale = jnp.maximum(scale, size)
            factor = jnp.where(scale > 0, 1 / scale, 0)
            update = jax.tree.map(lambda leaf: leaf * factor, update)
        rate = _current_rate(self.learning_rate, self.decay, problem, scale.dtype)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its integer counts with floats.
            step, new = self.optimizer(rate).update(update, state.optimizer, point)
        new = Descent(optax.tree.cast_like(new, state.optimizer), scale)
        return optax.apply_updates(point, step), new, size


def report(batch: Batch, loss: Array, size: Array, evaluations: int | Array) -> Info:
    """A step's report, from the batch's loss and the size of the update."""
    diverged = ~(jnp.isfinite(loss) & jnp.isfinite(size))
    return Info(loss * jnp.asarray(batch.unit, loss.dtype), size > 0, diverged, evaluations)
