"""Trees of arrays to and from disk, as one safetensors file with a JSON skeleton.

`skeleton` splits a tree into structure and tensors, `container` writes and checks the file, and
`template` gives back the types that a file does not hold.
"""

import os
from pathlib import Path
from typing import Any

from jaxadapt.storage import container, skeleton, template
from jaxadapt.storage.container import FORMAT_VERSION, MAX_HEADER_BYTES
from jaxadapt.storage.nodes import register
from jaxadapt.storage.skeleton import MAX_DEPTH, MAX_NODES

__all__ = [
    "FORMAT_VERSION",
    "MAX_DEPTH",
    "MAX_HEADER_BYTES",
    "MAX_NODES",
    "load",
    "register",
    "save",
]


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write ``tree`` to ``path``. Whatever goes wrong, an older file there stays whole.

    Args:
        path: The file to write. Its folder must exist.
        tree: Weights, a Result, a Study, or any pytree of arrays, keys, numbers and strings.
            A built-in network is stored whole. Any other function within the tree is stored as
            None, and `load` takes it from ``like``; one that holds arrays is refused.

    Raises:
        TypeError: A leaf cannot be stored.
        ValueError: The tree is past `MAX_DEPTH`, `MAX_NODES` or `MAX_HEADER_BYTES`.
        OSError: The file could not be written, for instance on a full disk.
    """
    container.write(_as_path(path), *skeleton.split(tree))


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a tree that `save` wrote. A file holds only data, so this runs no code from it.

    A 64-bit JAX array comes back as a NumPy array when x64 is off, so that it loses no bits.

    Args:
        path: The file to read.
        like: A tree of the same structure and shapes. It supplies the types of other libraries
            (NamedTuples, optax states, Flax and Equinox models), and functions. Without it,
            those types load as dicts or lists of their fields, and functions as None.

    Raises:
        ValueError: The file is cut off, damaged, foreign or newer, or does not match ``like``.
        OSError: The file could not be opened.
    """
    path = _as_path(path)
    try:
        tree = skeleton.join(*container.read(path))
        return tree if like is None else template.restore(tree, like)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error.__cause__


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path comes first and must be a str or Path, got {type(path).__name__}.")
    return Path(path).expanduser()
