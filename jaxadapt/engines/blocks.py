"""The run axis in equal blocks, which host threads send to the devices."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.engines.choice import Engine


class Block(NamedTuple):
    """Restarts that one call advances together."""

    rows: np.ndarray
    """Each slot's place on the run axis, or -1 for padding."""
    state: Any
    running: np.ndarray


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "jaxadapt")


def in_threads[T](engine: Engine, function: Callable[[int], T], items: Iterable[int]) -> list[T]:
    """``map``, on all cores. Ctrl-C cancels the calls that have not begun."""
    items = list(items)
    if engine.threads == 1 or len(items) == 1:
        return [function(item) for item in items]
    x64 = jax.enable_x64.value

    def call(item: int) -> T:
        with jax.enable_x64(x64):  # A thread does not inherit its caller's setting.
            return function(item)

    return list(_pool(engine.threads).map(call, items))


def padded_rows(count: int, width: int) -> np.ndarray:
    """The rows of each block, for ``count`` restarts."""
    rows = np.arange(-(-count // width) * width, dtype=np.int32).reshape(-1, width)
    return np.where(rows < count, rows, -1)


def gather(parts: Iterable[tuple[np.ndarray, Any]], count: int) -> Any:
    """Put each part's slots at their rows of one tree of NumPy arrays, leaving out the padding."""
    whole: list[np.ndarray] = []
    for rows, tree in parts:
        leaves, structure = jax.tree.flatten(tree)
        # One spare row at the end takes the padding.
        whole = whole or [np.empty((count + 1, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        for array, leaf in zip(whole, leaves, strict=True):
            array[rows] = np.asarray(leaf)
    return jax.tree.unflatten(structure, [array[:count] for array in whole])


def deal(rows: np.ndarray, state: Any, running: np.ndarray, width: int) -> list[Block]:
    """Cut NumPy arrays into blocks, running restarts first. Padding repeats a restart."""
    order = np.argsort(~running, kind="stable")
    blocks = []
    for slots in padded_rows(len(rows), width):
        chosen, real = order[slots], slots >= 0
        part = jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], state)
        blocks.append(Block(np.where(real, rows[chosen], -1), part, running[chosen] & real))
    return blocks


def compact(blocks: list[Block], width: int) -> list[Block]:
    """Pack the running restarts into fewer blocks, if that saves a quarter of them."""
    busy = [block for block in blocks if block.running.any()]
    needed = -(-sum(int(block.running.sum()) for block in busy) // width)
    if not busy or needed > 0.75 * len(busy):
        return blocks
    rows, state, running = jax.tree.map(lambda *parts: np.concatenate(parts), *busy)
    idle = [block for block in blocks if not block.running.any()]
    return deal(rows, state, running, width) + idle
