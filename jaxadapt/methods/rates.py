"""The default learning rates, for a model whose leaves may be of any size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt.core import Problem
from jaxadapt.methods.adam import adam
from jaxadapt.trees import Tree

STEADY = np.array(3e-3)
"""A rate that is low enough to end on, and suits a layer of any usual width."""

_FALLING = np.array(1e-2)
_USUAL_SIZE, _SHARES = 0.15, (0.1, 2.0)  # A fan-in of about 50 gets the full rate.
_NOISY_SHARE = 0.15  # It takes the highest rate of a leaf back to the steady one.


def default(optimizer: Callable, decay: bool, problem: Problem) -> tuple[Callable, np.ndarray]:
    """The optimizer and its first rate. Only a rate that will fall can afford to start high."""
    if not decay or problem.horizon is None:
        return optimizer, STEADY
    return adam_by_leaf_size if optimizer is optax.adam else optimizer, _FALLING


def adam_by_leaf_size(rate: Array) -> optax.GradientTransformation:
    """Adam, with a rate for each leaf that follows the size of its first values.

    Weights with a small fan-in start large and have far to go, and those of a wide layer would be
    swamped by the same rate. A matrix that starts unusually small is judged by its shape.
    """

    def share(leaf: Array) -> Array:
        if leaf.ndim < 2 or not leaf.size:
            return jnp.ones((), leaf.dtype)
        usual = (leaf.size / min(leaf.shape[0], leaf.shape[-1])) ** -0.5
        size = jnp.maximum(jnp.sqrt(jnp.square(leaf).mean()), usual)
        return jnp.clip(size / _USUAL_SIZE, *_SHARES)

    by_size = optax.GradientTransformation(
        lambda params: jax.tree.map(share, params),
        lambda updates, shares, params=None: (jax.tree.map(jnp.multiply, updates, shares), shares),
    )
    return optax.chain(adam(rate), by_size)


def shortened(before: Tree, after: Tree, noisy: frozenset[int]) -> Tree:
    """A step that is shorter for the ``noisy`` leaves, which a high rate would only scatter."""
    pairs = enumerate(zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True))
    leaves = [old + _NOISY_SHARE * (new - old) if n in noisy else new for n, (old, new) in pairs]
    return jax.tree.unflatten(jax.tree.structure(after), leaves)
