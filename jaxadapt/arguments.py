"""Checks of users' arguments. Each names the argument that it refuses."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxadapt.trees import Partition, is_traced

MAX_PARAMETERS = 2 * 10**9


def whole_number(value: Any, argument: str, least: int = 1, most: int | None = None) -> int:
    """An integer argument within its limits. ``1e5`` counts as one."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be a Python integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{argument} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{argument} must be at most {most:,}, got {number:,}")
    return number


def number(value: Any, argument: str, *, zero: bool = False, most: float = np.inf) -> Any:
    """A numeric setting as an array: one positive number, or one for each restart."""
    if is_traced(value):
        value = jnp.asarray(value, float)  # What cannot be refused becomes NaN, and so INVALID.
        return jnp.where(value >= 0, value, jnp.nan)
    try:
        array = np.asarray(value, np.float64)
    except TypeError, ValueError:
        raise TypeError(f"{argument} must be a number, got {value!r}") from None
    low_enough = np.isfinite(array) & (array <= most)
    if array.ndim > 1:
        raise ValueError(f"{argument} must be one number, or one for each restart; got {value!r}")
    if not np.all(low_enough & (array >= 0 if zero else array > 0)):
        limit = "finite" if most == np.inf else f"at most {most:g}"
        sign = "non-negative" if zero else "positive"
        raise ValueError(f"{argument} must be {sign} and {limit}; got {value!r}")
    return array


def choice(value: Any, argument: str, options: Any) -> Any:
    """A setting that must be one of a few names."""
    if not isinstance(value, str) or value not in options:
        names = ", ".join(map(repr, options))
        raise ValueError(f"{argument} must be one of the strings {names}; got {value!r}")
    return value


def check_partition(partition: Partition, argument: str) -> None:
    """Refuse a tree with nothing to search, or with too much."""
    size = sum(leaf.size for leaf in partition.free_shapes)
    if not size:
        raise ValueError(
            f"{argument} has no floating-point leaf to search; write 1.0 for 1, or cast it with "
            "astype(float)"
        )
    if size > MAX_PARAMETERS:
        raise ValueError(f"{argument} has {size:,} parameters; the limit is {MAX_PARAMETERS:,}")
