"""Which leaves of the start of `minimize` or `ask_tell` are searched."""

import math
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxadapt.trees import Partition, Tree, is_array, is_traced, kind_of, spread

_MODULE_LIBRARIES = ("equinox", "flax")
_CURES = {
    "an integer without bounds": "give it bounds, write 1.0 for 1, or leave it out of the start",
    "complex": "search its real and imaginary parts as two leaves",
    "boolean": "search an integer with the bounds 0 and 1, or leave it out of the start",
}


def searched_part(start: Tree, bounds: tuple[Tree, Tree] | None) -> Partition:
    """Floats, and integers that have a bound. Any other number is refused, or it would be ignored.

    In a module only floating arrays are searched: the rest are its settings, counters and keys.
    """
    items, structure = jax.tree.flatten_with_path(start)
    nodes = jax.tree.leaves(start, is_leaf=_is_module)
    in_module = [_is_module(node) for node in nodes for _ in jax.tree.leaves(node)]
    sides = zip(
        *(spread(side, structure, "bounds") for side in bounds or (None, None)), strict=True
    )
    wanted = []
    for (path, leaf), inside, ends in zip(items, in_module, sides, strict=True):
        kind = kind_of(leaf)
        wanted.append(not inside or (is_array(leaf) and kind == "f"))
        unbounded = kind in "iu" and not any(map(_is_bound, ends))
        if not inside and (unbounded or kind in "cb"):
            what = {"c": "complex", "b": "boolean"}.get(kind, "an integer without bounds")
            raise ValueError(
                f"start{keystr(path)} is {what}, which cannot be searched: {_CURES[what]}"
            )
        if not inside and isinstance(leaf, int) and any(map(_is_fraction, ends)):
            raise ValueError(
                f"start{keystr(path)} is an integer, but a bound of it is not; write {leaf}.0 to "
                "search a real number, or give it whole bounds"
            )
    return Partition.of(start, wanted, integers=True)


def _is_module(node: Any) -> bool:
    """Whether this is a model or a part of one, and not a plain container."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(node).__mro__}
    return callable(node) or not libraries.isdisjoint(_MODULE_LIBRARIES)


def _is_fraction(end: Any) -> bool:
    return isinstance(end, float) and math.isfinite(end) and not end.is_integer()


def _is_bound(end: Any) -> bool:
    if end is None or is_traced(end):
        return end is not None
    try:
        return not np.isinf(np.asarray(end, float)).all()
    except TypeError, ValueError:
        return True  # It is refused by name when the box is built.
