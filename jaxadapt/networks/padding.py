"""Sequences of unequal lengths, padded to one array by repeating the last tick of each."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxadapt.trees import is_traced


def listed(value: Any) -> Any:
    """An array or a column whose items are themselves arrays, as a list; anything else as it is."""
    holds_objects = getattr(value, "dtype", None) == np.dtype(object) and np.ndim(value) == 1
    return list(value) if holds_objects and any(map(np.ndim, value)) else value


def is_ragged(value: Any) -> bool:
    """Whether this is a list of sequences that differ in length."""
    try:
        return isinstance(value, list | tuple) and len(set(map(len, value))) > 1
    except TypeError:  # It holds a single number.
        return False


def pad(sequences: Any, name: str) -> tuple[Any, np.ndarray]:
    """One array, masked wherever a sequence is, and the length of each."""
    lengths = np.array(list(map(len, sequences)), np.int32)
    if not lengths.all():
        raise ValueError(f"{name} has no ticks in sequence {lengths.argmin()}; drop that sequence")
    try:
        if is_traced(sequences):
            joined: Any = jnp.concatenate(list(map(jnp.asarray, sequences)))
        else:
            joined = np.ma.concatenate(list(map(np.asanyarray, sequences)))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the sequences of {name} may differ only in their first axis, which is time: {error}"
        ) from None
    starts = np.cumsum(lengths) - lengths
    return joined[starts[:, None] + _sources(lengths, int(lengths.max()))], lengths


def repeat_last(values: Any, lengths: Any, ticks: int) -> Any:
    """Sequences of so many ``ticks``, each padded anew from its length on."""
    values = jnp.asarray(values) if is_traced((values, lengths)) else np.asanyarray(values)
    return values[np.arange(len(values))[:, None], _sources(lengths, ticks)]


def within(lengths: Any, ticks: int) -> Any:
    """For each of so many ticks, along a new last axis, whether it is not padding."""
    return _numbers(lengths, ticks) < lengths[..., None]


def _sources(lengths: Any, ticks: int) -> Any:
    xp: Any = np if isinstance(lengths, np.ndarray) else jnp
    return xp.minimum(_numbers(lengths, ticks), lengths[..., None] - 1)


def _numbers(lengths: Any, ticks: int) -> np.ndarray:
    return np.arange(ticks, dtype=np.int32).reshape(*(1,) * lengths.ndim, ticks)
