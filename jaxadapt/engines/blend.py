"""A choice between a loop's new state and its old one, without masked stores."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt.trees import Tree, is_floating


def blend(condition: Array, new: Tree, old: Tree) -> Tree:
    """``optax.tree.where``, for a state that is updated in place.

    LLVM compiles a select that may leave memory as it is to a masked store, which on AMD processors
    before Zen 4 takes several times as long as the arithmetic. A factor of one prevents that.
    """
    one = lax.optimization_barrier(jnp.ones((), jnp.float32))

    def choose(new: Array, old: Array) -> Array:
        is_vector = is_floating(old) and old.ndim > 0
        return jnp.where(condition, new, one.astype(old.dtype) * old if is_vector else old)

    return jax.tree.map(choose, new, old)
