"""What a Python callable holds: its code, and the values that it closes over or keeps."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_DEPTH = 8
_LIBRARIES = ("jax", "jaxlib", "numpy", "optax", "builtins")


def is_ours_or_a_librarys(value: Any) -> bool:
    """Whether a function or an object's class comes from jaxadapt or from what it stands on."""
    function = isinstance(value, types.FunctionType)
    module = value.__globals__.get("__name__", "") if function else type(value).__module__
    return module.partition(".")[0] in ("jaxadapt", *_LIBRARIES)


def contents(value: Any, *, code: bool) -> Iterator[Any]:
    """Each array, float and constant within a value; with ``code``, its code and globals too.

    What usually changes as a callable runs is left out: lists, variables that it assigns, and the
    integers in a dict or an object.
    """
    seen: set[int] = set()

    def within(value: Any, depth: int, mutable: bool = False) -> Iterator[Any]:
        if isinstance(value, np.ndarray | np.generic | jax.Array | float | str | bytes):
            yield value
        elif isinstance(value, int):
            yield from [] if mutable else [value]
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_names)
            yield from within(
                value.co_consts[isinstance(value.co_consts[:1] and value.co_consts[0], str) :],
                depth,
            )
        elif isinstance(value, tuple):
            for part in value:
                yield from within(part, depth, mutable)
        elif depth and id(value) not in seen and not isinstance(value, type | types.ModuleType):
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                yield from within(_of_function(value, code), depth - 1)
            else:
                yield from [getattr(value, "__name__", type(value).__name__)] * code
                yield from within(
                    _of_object(value, code), depth - 1, not isinstance(value, functools.partial)
                )

    return within(value, _DEPTH)


def _of_function(function: types.FunctionType, code: bool) -> tuple:
    stores = (
        i for i in dis.get_instructions(function) if i.opname in ("STORE_DEREF", "STORE_GLOBAL")
    )
    assigned = {instruction.argval for instruction in stores}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    read = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    if code and not is_ours_or_a_librarys(function):
        scope = function.__globals__
        read |= {name: scope[name] for name in function.__code__.co_names if name in scope}
    values = tuple(value for name, value in read.items() if name not in assigned)
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
    own_code = code and not is_ours_or_a_librarys(function)
    return function.__code__ if own_code else function.__name__ * code, values, defaults


def _of_object(value: Any, code: bool) -> tuple:
    if isinstance(value, dict):
        return tuple(value.values())
    if isinstance(value, list):  # Layers, but not a log of calls.
        return () if code else tuple(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.values())
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    call = type(value).__call__ if callable(value) else None
    names = [name for kind in ("__dict__", "__slots__") for name in getattr(value, kind, ()) or ()]
    return call, tuple(getattr(value, name, None) for name in names)
