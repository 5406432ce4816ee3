"""Which leaves of a model's parameters are trained."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from jaxadapt.arguments import check_partition
from jaxadapt.trees import Partition, Tree, is_array, spread

Trainable = Tree | Callable[[str], bool]

BATCH_NORM_ADVICE = (
    "A model sees one pattern at a time, so train it in your own loop with ja.searched; or use "
    "layer norm or group norm; or run batch norm in inference mode, with its statistics frozen by "
    "trainable=."
)

_STATISTICS_PATH = re.compile(r"batch_stats|(running|moving)_(mean|var)")
_STATISTICS_TYPE = re.compile(r"flax\..*\.BatchStat|equinox\..*\.State(Index)?")


def partition_of(params: Tree, trainable: Trainable) -> Partition:
    """Free the leaves that are to be trained."""
    items, structure = jax.tree.flatten_with_path(params)
    if callable(trainable) and jax.tree_util.all_leaves([trainable]):
        flags = [trainable(keystr(path)) for path, _ in items]
    else:
        flags = spread(True if trainable is None else trainable, structure, "trainable")
    if not all(isinstance(flag, bool | np.bool) for flag in flags):
        raise TypeError("trainable must give one True or False for each whole leaf")
    wanted = [flag and not _is_setting(*item) for flag, item in zip(flags, items, strict=True)]
    for (path, leaf), flag in zip(items, wanted, strict=True):
        if flag and jnp.issubdtype(
            leaf.dtype if is_array(leaf) else complex if isinstance(leaf, complex) else bool,
            jnp.complexfloating,
        ):
            raise ValueError(
                f"params{keystr(path)} is complex, and only real numbers are trained; hold its "
                "real and imaginary parts apart, or freeze it with trainable="
            )
    partition = Partition.of(params, wanted)
    check_partition(partition, "params" if trainable is None else "the trainable part")
    _refuse_statistics(params, partition)
    return partition


def _is_setting(path: tuple, leaf: Any) -> bool:
    """A Python float in an object, such as a dropout rate, is a setting and not a weight."""
    return bool(path) and isinstance(path[-1], GetAttrKey) and not is_array(leaf)


def _holds_statistics(node: Any) -> bool:
    return bool(_STATISTICS_TYPE.fullmatch(f"{type(node).__module__}.{type(node).__name__}"))


def statistics(params: Tree) -> list[bool]:
    """For each leaf, whether it is a running statistic, as of batch norm."""
    nodes = jax.tree.leaves_with_path(params, is_leaf=_holds_statistics)
    holders = tuple(keystr(path) for path, node in nodes if _holds_statistics(node))
    names = (keystr(path) for path, _ in jax.tree.leaves_with_path(params))
    return [name.startswith(holders) or bool(_STATISTICS_PATH.search(name)) for name in names]


def _refuse_statistics(params: Tree, partition: Partition) -> None:
    trained = itertools.compress(partition.names, partition.pick(statistics(params)))
    found = [f"params{name}" for name in trained]
    if found:
        raise ValueError(
            f"{', '.join(found)} are running statistics, as of batch norm, which training must "
            f"not move. {BATCH_NORM_ADVICE}"
        )
