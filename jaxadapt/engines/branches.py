"""Work that only some steps need. A CPU skips it; an accelerator would wait for its host to ask."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxadapt.engines import memory
from jaxadapt.trees import Tree


def when(due: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """``compute() if due else otherwise``, where all restarts share ``due``."""
    if jax.default_backend() != "cpu":
        return optax.tree.where(due, compute(), otherwise)
    return lax.cond(due, compute, lambda: otherwise)


def both(due: Array, test: Callable[[], Array]) -> Array:
    """``due and test()``, where each restart has its own ``due``."""
    if jax.default_backend() != "cpu":
        return due & test()
    # Mapped over restarts, a cond would always run; this loop runs only if one of them is due.
    no = jnp.bool(False)
    return lax.while_loop(lambda carry: carry[0], lambda _: (no, test()), (due, no))[1]


def all_at_once(numbers: int) -> bool:
    """Whether to make every attempt that a loop might, if they hold so many ``numbers`` in all."""
    return jax.default_backend() != "cpu" and numbers <= memory.budget()
