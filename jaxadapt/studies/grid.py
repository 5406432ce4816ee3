"""`grid`: a method at every combination of some settings."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.core import Method

MAX_CELLS = 100_000

Settings = dict[str, bool | int | float | str | None]
"""A cell's settings as plain data. Anything else, such as a function, is known by its name."""


class Grid(NamedTuple):
    """What `grid` returns."""

    methods: list[Method]
    settings: list[Settings]
    varied: list[str]
    """The settings that have more than one value."""


def grid(factory: Callable[..., Method], /, **settings: Any) -> Grid:
    """A method at every combination of some settings, for `study`.

    Args:
        factory: Any function that makes a method, such as ``ja.weight_search``.
        **settings: Its arguments. A list, tuple, range or vector gives the values to try, and
            anything else is held fixed. To hold a sequence fixed, put it in a list.

    >>> ja.grid(ja.weight_search, step_size=[0.1, 1.0], averages=0).settings
    [{'step_size': 0.1, 'averages': 0}, {'step_size': 1.0, 'averages': 0}]
    """
    if not callable(factory):
        raise TypeError(
            f"factory must be a function that makes a method: write ja.grid(ja.weight_search, "
            f"...), with no brackets after its name; got {factory!r}"
        )
    axes = {name: _values(name, given) for name, given in settings.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise ValueError(f"the settings have {count:,} combinations; the limit is {MAX_CELLS:,}")

    def combinations(values: dict[str, Sequence]) -> list[dict[str, Any]]:
        return [dict(zip(values, one, strict=True)) for one in itertools.product(*values.values())]

    return Grid(
        [factory(**arguments) for arguments in combinations(axes)],
        combinations({name: _as_data(name, values) for name, values in axes.items()}),
        [name for name, values in axes.items() if len(values) > 1],
    )


def _values(name: str, given: Any) -> Sequence:
    if isinstance(given, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order; give a list")
    is_vector = hasattr(given, "__array__") and np.ndim(given) > 0
    # A NamedTuple is one value, not a list of its fields.
    if not is_vector and type(given) not in (list, tuple, range):
        return [_number(given)]
    if not 0 < len(given) <= MAX_CELLS:
        raise ValueError(f"{name} needs from 1 to {MAX_CELLS:,} values, got {len(given):,}")
    return [_number(value) for value in (np.asarray(given) if is_vector else given)]


def _number(value: Any) -> Any:
    """An array's scalar as Python's, by its shortest digits: float32's 0.1 stays 0.1."""
    if not isinstance(value, np.generic | np.ndarray | jax.Array) or value.shape:
        return value
    scalar = np.asarray(value)[()]
    return float(str(scalar)) if scalar.dtype.kind == "f" else scalar.item()


def _as_data(name: str, values: Sequence) -> list:
    """The values as a table shows them, all distinct."""
    plain = [value for value in values if _is_plain(value)]
    if len(set(plain)) < len(plain):
        raise ValueError(f"{name} repeats a value; give each once")
    shown = [value if _is_plain(value) else _name_of(value) for value in values]
    if len(set(shown)) == len(shown):
        return shown
    return [
        text if _is_plain(value) else f"{text} #{place}"
        for place, (value, text) in enumerate(zip(values, shown, strict=True))
    ]


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _name_of(value: Any) -> str:
    if isinstance(value, list | tuple | float | int | str) and not hasattr(value, "_fields"):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
