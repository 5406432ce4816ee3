"""A tree of arrays as one vector of words. Each array in a compiled call costs microseconds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.trees import Tree, shapes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """What `unpack` needs to know of a tree."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


def pack(tree: Tree) -> tuple[Array, Layout]:
    """The leaves' bits, end to end, as 32-bit words. A shorter element takes a whole word."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    words = [leaf.ravel().astype(_wide(leaf.dtype)).view(np.uint32) for leaf in leaves]
    return jnp.concatenate(words), Layout(structure, tuple(shapes(leaves)))


def unpack(words: Array, layout: Layout) -> Tree:
    """The tree that `pack` was given."""
    leaves, end = [], 0
    for like in layout.leaves:
        wide = _wide(like.dtype)
        start, end = end, end + like.size * wide.itemsize // 4
        leaves.append(words[start:end].view(wide).astype(like.dtype).reshape(like.shape))
    return layout.structure.unflatten(leaves)


def _wide(dtype: np.dtype) -> np.dtype:
    """A dtype of whole words that holds every value of this one."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
