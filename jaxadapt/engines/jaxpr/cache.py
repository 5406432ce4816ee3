"""The one cache policy: our own objects are known by their values, and users' code never is.

A user's function may read a global that has changed, so whatever holds one is traced anew. Its
compiled code can still be reused, by the digest of what it now computes; see `snapshot`.
"""

import dataclasses
import enum
import functools
import numbers
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxadapt.engines.jaxpr.snapshot import Snapshot

_TRUSTED = ("jaxadapt", "jax", "optax")
_DATA = (
    *(types.NoneType, numbers.Number, str, bytes, enum.Enum, np.dtype, np.generic, np.ndarray),
    *(jax.Array, jax.ShapeDtypeStruct, jax.tree_util.PyTreeDef, Snapshot),
)


def holds_user_code(value: Any) -> bool:
    """Whether a value holds anything but data, our own objects and plain library functions."""
    if isinstance(value, _DATA):
        return False
    if isinstance(value, list | tuple | dict):
        return any(map(holds_user_code, value.values() if isinstance(value, dict) else value))
    if isinstance(value, types.FunctionType):  # `functools.wraps` changes __module__, but not this.
        package = value.__globals__.get("__name__", "").partition(".")[0]
        return package not in _TRUSTED or bool(value.__closure__)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxadapt."):
        return any(holds_user_code(getattr(value, f.name)) for f in dataclasses.fields(value))
    return True


def configuration() -> tuple:
    """The settings of JAX that change what a trace computes."""
    partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    precision = jax.default_matmul_precision.value
    return jax.enable_x64.value, precision, partitionable, jax.default_backend()


def reused[T](build: Callable[..., T]) -> Callable[..., T]:
    """Remember ``build(*arguments)``, unless the arguments hold users' code."""
    remembered = functools.lru_cache(maxsize=64)(lambda _, *arguments: build(*arguments))

    @functools.wraps(build)
    def call(*arguments: Any) -> T:
        if holds_user_code(arguments):
            return build(*arguments)
        return remembered(configuration(), *arguments)

    return call


def jitted[T](function: Callable[..., T]) -> Callable[..., T]:
    """``jax.jit`` with a static first argument; if that holds users' code, the plain function."""
    compiled = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def call(structure: Any, *arguments: Any) -> T:
        return (function if holds_user_code(structure) else compiled)(structure, *arguments)

    return call
