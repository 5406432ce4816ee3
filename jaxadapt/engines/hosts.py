"""The run axis across the processes of ``jax.distributed``, which meet only to pool results."""

from typing import Any

import jax
import numpy as np


def share(count: int) -> np.ndarray:
    """The restarts that this process runs. All shares are equal: the last may repeat a restart."""
    each = -(-count // jax.process_count())
    return np.minimum(jax.process_index() * each + np.arange(each, dtype=np.int32), count - 1)


def pool(tree: Any, count: int) -> Any:
    """Every process's share of NumPy arrays, joined along the run axis."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    return jax.tree.map(
        lambda leaf: np.asarray(leaf)[:count], multihost_utils.process_allgather(tree, tiled=True)
    )


def own_path(path: str) -> str:
    """A file name that no other process uses."""
    return path if jax.process_count() == 1 else f"{path}.{jax.process_index()}"


def check_same(fingerprint: dict[str, str]) -> None:
    """Raise in every process unless all have the same hexadecimal digests."""
    mine = np.array([[int(value[:7], 16) for value in fingerprint.values()]], np.int32)
    for name, same in zip(
        fingerprint, (pool(mine, jax.process_count()) == mine).all(0), strict=True
    ):
        if not same:
            raise ValueError(
                f"another process of jax.distributed runs with {name}. They share out the restarts "
                "of one call, so all must make the same call."
            )
