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
    """Map a function of one row over the leading axis; see `in_chunks`."""
    return in_chunks(jax.vmap(function), rows, width)


def in_chunks(function: Callable, rows: Tree, width: int) -> Tree:
    """Apply a function of many rows to a few at a time, if each row needs ``width`` numbers.

    The last chunk overlaps the one before it. Unlike ``lax.map``, this neither copies the rows nor
    compiles the function again for a remainder.
    """
    count = len(jax.tree.leaves(rows)[0])
    chunks = min(count, -(-count * width // budget()))
    if chunks <= 1:
        return function(rows)
    size = -(-count // chunks)

    def fill(chunk: Any, results: Tree) -> Tree:
        start = jnp.minimum(chunk * size, count - size)
        some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            function(some),
        )

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rows))
    return lax.fori_loop(0, -(-count // size), fill, empty)
