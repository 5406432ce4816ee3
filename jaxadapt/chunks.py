"""``jax.vmap`` over patterns in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxadapt.trees import Tree


def budget() -> int:
    """How many numbers one temporary array should hold: a CPU's cache, or an accelerator's fill."""
    return 2**21 if jax.default_backend() == "cpu" else 2**26


def map_in_chunks(function: Callable, rows: Tree, width: int) -> Tree:
    """Map over the leading axis, a few rows at a time if each needs ``width`` numbers.

    The last chunk overlaps the one before it. Unlike ``lax.map``, this neither copies the rows nor
    compiles the function again for a remainder.
    """
    count = len(jax.tree.leaves(rows)[0])
    chunks = min(count, -(-count * width // budget()))
    if chunks <= 1:
        return jax.vmap(function)(rows)
    size = -(-count // chunks)

    def fill(chunk: Any, results: Tree) -> Tree:
        start = jnp.minimum(chunk * size, count - size)
        some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            jax.vmap(function)(some),
        )

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(function), rows))
    return lax.fori_loop(0, -(-count // size), fill, empty)
