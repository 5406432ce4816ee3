"""Learning from several trials that were made at once."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def in_turn[T](learn: Callable[..., T], state: T, *told: Any) -> T:
    """Apply ``learn(state, *row)`` to each row of ``told``. One row takes no loop."""
    if len(jax.tree.leaves(told)[0]) == 1:
        return learn(state, *jax.tree.map(lambda leaf: leaf[0], told))
    return lax.scan(lambda state, row: (learn(state, *row), None), state, told)[0]
