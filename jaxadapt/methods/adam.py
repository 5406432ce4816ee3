"""``optax.adam``, phrased so that XLA updates its moments in place.

XLA fuses the update of the moments into that of the weights too, which then needs a copy of each
old moment. A barrier prevents that, and the corrections of the bias are applied to scalars.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxadapt.trees import Tree

_FIRST, _SECOND, _EPSILON = 0.9, 0.999, 1e-8  # As in optax.


def adam(rate: Array) -> optax.GradientTransformation:
    """It has the state of ``optax.adam(rate)``, and gives the same steps to rounding."""

    def update(updates: Tree, state: tuple, params: Tree = None) -> tuple[Tree, tuple]:
        count, mu, nu = state[0]
        count = optax.safe_increment(count)
        mu = lax.optimization_barrier(optax.tree.update_moment(updates, mu, _FIRST, 1))
        nu = lax.optimization_barrier(optax.tree.update_moment(updates, nu, _SECOND, 2))
        root = jnp.sqrt(1 - _SECOND ** count.astype(rate.dtype))
        length = -rate * root / (1 - _FIRST ** count.astype(rate.dtype))
        steps = jax.tree.map(lambda m, v: length * m / (jnp.sqrt(v) + _EPSILON * root), mu, nu)
        return steps, (optax.ScaleByAdamState(count, mu, nu), *state[1:])

    return optax.GradientTransformation(optax.adam(rate).init, update)
