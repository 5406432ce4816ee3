"""Handing an update, signed like a gradient, to an optax optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.core import Info, Problem
from jaxadapt.engines.jaxpr import dataflow
from jaxadapt.methods.adam import adam
from jaxadapt.methods.rates import adam_by_leaf_size
from jaxadapt.methods.settings import Schedule, Setting, value_at
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree, is_key, working_dtype

Optimizer = Callable[[Any], Any]
"""A function of the learning rate that makes an optax optimizer, such as ``optax.adam``."""

_GROWTH = 2.0  # The most that one sample can raise the running size.
_STALE, _FORGETTING = 1e-3, 0.9  # While updates are this far below the running size, it falls.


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
    """Whether updates are divided by their running size, so that no epsilon matters."""
    headroom: float = 1.0
    """How many times that size an update may be, before the size grows."""

    def init(self, point: Tree, problem: Problem) -> Descent:
        """The state before any update."""
        zero = jnp.zeros((), working_dtype(point))
        with jax.numpy_dtype_promotion("standard"):
            return Descent(self.optimizer(self._rate(problem, zero.dtype)).init(point), zero)

    def descend(
        self, point: Tree, update: Tree, state: Descent, problem: Problem, **extras: Any
    ) -> tuple[Tree, Descent, Array]:
        """Take one step, and give the update's size too. ``extras`` are for a line search."""
        size = largest(update)
        scale, divisor = self._scale(state.scale, size, problem)
        if self.normalises or problem.horizon is None:
            factor = jnp.where(divisor > 0, (1 if self.normalises else scale) / divisor, 0)
            update = jax.tree.map(lambda leaf: leaf * factor, update)
        rate = self._rate(problem, scale.dtype)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its integer counts with floats.
            moments = self._with_rate(state.optimizer, rate, point)
            optimizer = (adam if self.optimizer is optax.adam else self.optimizer)(rate)
            step, new = _update(optimizer, update, moments, point, extras)
        new = jax.tree.map(lambda x, old: x if is_key(old) else x.astype(old.dtype), new, moments)
        return optax.apply_updates(point, step), Descent(new, scale), size

    def _rate(self, problem: Problem, dtype: Any) -> Array:
        return _current_rate(self.learning_rate, self.decay, problem, dtype)

    def _scale(self, scale: Array, size: Array, problem: Problem) -> tuple[Array, Array]:
        """The new running size, and what to divide this update by."""
        scale = jnp.where(scale > 0, scale, size)
        if problem.horizon is not None:
            return (jnp.maximum(scale, size) if self.headroom == 1 else scale,) * 2
        # On a stream an outlier is clipped, and one that came first is soon forgotten.
        divisor = jnp.maximum(scale, size / self.headroom)
        stale = (size > 0) & (size < _STALE * scale)
        return jnp.where(stale, _FORGETTING * scale, jnp.minimum(divisor, _GROWTH * scale)), divisor

    def _with_rate(self, moments: Any, rate: Array, point: Tree) -> Any:
        """Write the rate into an optimizer that stores it, as ``inject_hyperparams`` does.

        That is a leaf which ``init`` makes from the rate, and which no update changes.
        """
        if self.optimizer in (optax.adam, optax.sgd, adam_by_leaf_size):
            return moments

        def fresh(rate: Array) -> Any:
            return self.optimizer(rate).init(point)

        from_rate = [any(found) for found in dataflow.sources(fresh, rate)]
        if not any(from_rate):
            return moments
        leaves, structure = jax.tree.flatten(moments)
        extras = {"value": rate, "grad": point, "value_fn": lambda point: largest(point)}
        after = dataflow.sources(
            lambda both: _update(self.optimizer(rate), both[1], both[0], point, extras)[1],
            (moments, point),
        )
        stored = [
            from_rate[n] and found.smooth | found.stepped == {n} for n, found in enumerate(after)
        ]
        pairs = zip(stored, jax.tree.leaves(fresh(rate)), leaves, strict=True)
        return jax.tree.unflatten(
            structure, [new if is_rate else old for is_rate, new, old in pairs]
        )


def _update(
    optimizer: Any, update: Tree, moments: Any, point: Tree, extras: dict
) -> tuple[Tree, Any]:
    try:
        return optax.with_extra_args_support(optimizer).update(update, moments, point, **extras)
    except TypeError as error:
        if "required keyword" not in str(error):
            raise
        raise TypeError(
            f"optimizer needs more than this method gives it ({error}). A line search, as in "
            "optax.lbfgs, needs ja.backprop; otherwise use one such as optax.adam."
        ) from error


def report(batch: Batch, loss: Array, size: Array, evaluations: int | Array) -> Info:
    """A step's report, from the batch's loss and the size of the update."""
    diverged = ~(jnp.isfinite(loss) & jnp.isfinite(size))
    return Info(loss * jnp.asarray(batch.unit, loss.dtype), size > 0, diverged, evaluations)
