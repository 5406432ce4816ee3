"""A stand-in for ``jax.vmap`` that keeps the restarts on the last axis.

``jax.vmap`` turns a small network into many tiny matrix products, which waste a processor's vector
lanes. Here each lane is a restart: small products and sums become elementwise arithmetic over the
last axis, which XLA fuses and vectorises. A primitive with no rule here goes through ``jax.vmap``.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr import interpreter
from jaxadapt.engines.jaxpr.interpreter import (
    Program,
    bind,
    is_threefry,
    split_scan,
    split_while,
    types,
)
from jaxadapt.engines.jaxpr.primitives import ELEMENTWISE, REDUCTIONS
from jaxadapt.trees import is_key

_LOG = logging.getLogger("jaxadapt")
_MAX_TERMS = 32  # A longer sum is not written out, to bound the time to compile.


class _Value(NamedTuple):
    """An array with a last axis of restarts if it ``varies``; otherwise one that they share."""

    array: Any
    varies: bool = False


def vmap(f: Callable, axis: int = 0) -> Callable:
    """``jax.vmap(f, in_axes=axis, out_axes=axis)`` for small problems, with ``axis`` 0 or -1.

    Random draws have the same bits as under ``jax.vmap``, and sums agree to rounding. Take
    derivatives inside ``f``: one taken through the result ignores custom derivative rules.
    """

    def mapped(*args: Any) -> Any:
        program, leaves, tree = interpreter.trace(f, args, axis)
        count = leaves[0].shape[-1]
        try:
            _check_known(program)
            results = _run(count, program, [_Value(leaf, True) for leaf in leaves])
        except Exception:  # f has traced, so the fault lies in a rule here, as after an upgrade.
            _LOG.debug("lanes cannot read this jaxpr, so vmap runs it", exc_info=True)
            return jax.vmap(f, axis, axis)(*args)
        return tree.unflatten(jnp.moveaxis(_spread(count, value), -1, axis) for value in results)

    return mapped


def _check_known(program: Program) -> None:
    """Refuse mutable references, and keys whose bits depend on how they are batched."""
    for equation in interpreter.equations(program):
        for kind in types(equation.invars):
            if not isinstance(kind, jax.core.ShapedArray) or (
                is_key(kind) and not is_threefry(kind)
            ):
                raise NotImplementedError(f"'{equation.primitive.name}' on {kind}")


def _run(count: int, program: Program, args: Sequence[_Value]) -> list[_Value]:
    return interpreter.walk(program, args, functools.partial(_evaluate, count), _Value)


def _evaluate(count: int, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    """One equation. A rule returns None to leave it to ``jax.vmap``."""
    if not any(_flags(operands)):
        return [_Value(result) for result in bind(equation, *_arrays(operands))]
    name = equation.primitive.name
    values = _CONTROL_RULES[name](count, equation, operands) if name in _CONTROL_RULES else None
    if values is not None:
        return values
    array = _ARRAY_RULES[name](count, equation, operands) if name in _ARRAY_RULES else None
    if array is not None:
        return [_Value(array, True)]
    axes = [-1 if varies else None for varies in _flags(operands)]
    results = jax.vmap(functools.partial(bind, equation), axes, -1)(*_arrays(operands))
    return [_Value(result, True) for result in results]


def _arrays(values: Sequence[_Value]) -> list[Array]:
    return [value.array for value in values]


def _flags(values: Sequence[_Value]) -> list[bool]:
    return [value.varies for value in values]


def _spread(count: int, value: _Value, shape: tuple[int, ...] | None = None) -> Array:
    """The value with a last axis of restarts, broadcast to ``shape`` for each if that is given."""
    rank = value.array.ndim - value.varies
    shape = value.array.shape[:rank] if shape is None else shape
    axes = (*range(rank), len(shape)) if value.varies else range(rank)
    return _repeat(value, (*shape, count), tuple(axes))


def _repeat(value: _Value, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Broadcast a value, computing it first: XLA would otherwise compute every copy anew."""
    grows = value.varies and math.prod(shape) > value.array.size
    array = lax.optimization_barrier(value.array) if grows else value.array
    return lax.broadcast_in_dim(array, shape, axes)


# Rules for arrays. The restarts come last, so every axis keeps its number.


def _elementwise(count: int, equation: JaxprEqn, operands: list[_Value]) -> Array:
    shape = types(equation.outvars)[0].shape
    return bind(equation, *(_spread(count, operand, shape) for operand in operands))[0]


def _unchanged(count: int, equation: JaxprEqn, operands: list[_Value]) -> Array:
    return bind(equation, *(_spread(count, operand) for operand in operands))[0]


def _reshape(count: int, equation: JaxprEqn, operands: list[_Value]) -> Array | None:
    if equation.params["dimensions"] is not None:
        return None
    return lax.reshape(operands[0].array, (*equation.params["new_sizes"], count))


def _broadcast(count: int, equation: JaxprEqn, operands: list[_Value]) -> Array:
    shape, axes = equation.params["shape"], equation.params["broadcast_dimensions"]
    return _repeat(operands[0], (*shape, count), (*axes, len(shape)))


def _reduce(combine: Callable, count: int, equation: JaxprEqn, operands: list[_Value]) -> Array:
    array, axes = operands[0].array, equation.params["axes"]
    if _can_write_out(equation, math.prod(array.shape[axis] for axis in axes)):
        return functools.reduce(combine, _terms(array, axes))
    # A long reduction is a library call, which is slower still if it absorbs its operand's work.
    return bind(equation, lax.optimization_barrier(array))[0]


def _dot(count: int, equation: JaxprEqn, operands: list[_Value]) -> Array | None:
    contracted, _ = equation.params["dimension_numbers"]
    if not _can_write_out(equation, math.prod(operands[0].array.shape[i] for i in contracted[0])):
        return None
    shape = (*types(equation.outvars)[0].shape, count)

    def factors(operand: _Value, summed: Sequence[int], places: list[int]) -> list[Array]:
        places = places + [len(shape) - 1] * operand.varies
        order = np.argsort(places)
        return [
            lax.broadcast_in_dim(term.transpose(*order), shape, sorted(places))
            for term in _terms(operand.array, summed)
        ]

    left, right = map(factors, operands, contracted, interpreter.dot_places(equation), strict=True)
    # XLA takes multiply-adds for cheap, and would repeat them all for each use of the result.
    return lax.optimization_barrier(
        functools.reduce(lax.add, map(lax.mul, left, right, strict=True))
    )


def _can_write_out(equation: JaxprEqn, terms: int) -> bool:
    """Whether a sum is short, and loses nothing by accumulating in the dtype of its terms."""
    operands = types([*equation.invars, *equation.outvars])
    dtype = operands[0].dtype
    regular = all(operand.dtype == dtype and operand.size > 0 for operand in operands)
    return regular and dtype.itemsize >= 4 and terms <= _MAX_TERMS


def _terms(array: Array, axes: Sequence[int]) -> list[Array]:
    """The slices of ``array`` at every position along ``axes``."""
    terms = [array]
    for axis in axes:
        positions = range(array.shape[axis])
        terms = [lax.index_in_dim(term, i, axis) for term in terms for i in positions]
    return [lax.squeeze(term, axes) for term in terms]


_ARRAY_RULES: dict[str, Callable[[int, JaxprEqn, list[_Value]], Array | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(["concatenate", "stack", "squeeze", "rev"], _unchanged),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    **{name: functools.partial(_reduce, getattr(lax, f)) for name, f in REDUCTIONS.items()},
    "reshape": _reshape,
}


# Rules for control flow.


def _lower(count: int, values: Sequence[_Value], flags: Sequence[bool]) -> list[Array]:
    """Plain arrays for JAX's control flow, with an axis of restarts wherever ``flags`` asks."""
    pairs = zip(values, flags, strict=True)
    return [_spread(count, value) if varies else value.array for value, varies in pairs]


def _lift(arrays: Sequence[Array], flags: Sequence[bool]) -> list[_Value]:
    return [_Value(*pair) for pair in zip(arrays, flags, strict=True)]


def _scan(count: int, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    params, (consts, start, scanned) = equation.params, split_scan(equation, operands)
    all_flags = interpreter.scan_flags(equation, _flags(operands))
    flags = all_flags[: len(start)]

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        args = consts + _lift(carry, flags) + _lift(row, _flags(scanned))
        results = _lower(count, _run(count, params["jaxpr"], args), all_flags)
        return results[: len(flags)], results[len(flags) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    end, stacked = lax.scan(step, _lower(count, start, flags), _arrays(scanned), **options)
    return _lift(end + stacked, all_flags)


def _while(count: int, equation: JaxprEqn, operands: list[_Value]) -> list[_Value] | None:
    if (flags := interpreter.while_flags(equation, _flags(operands))) is None:
        return None
    test_consts, consts, start = split_while(equation, operands)

    def test(carry: list[Array]) -> Array:
        args = test_consts + _lift(carry, flags)
        return _run(count, equation.params["cond_jaxpr"], args)[0].array

    def step(carry: list[Array]) -> list[Array]:
        args = consts + _lift(carry, flags)
        return _lower(count, _run(count, equation.params["body_jaxpr"], args), flags)

    return _lift(lax.while_loop(test, step, _lower(count, start, flags)), flags)


def _cond(count: int, equation: JaxprEqn, operands: list[_Value]) -> list[_Value] | None:
    if (flags := interpreter.cond_flags(equation, _flags(operands))) is None:
        return None
    index, *args = operands

    def branch(program: Program) -> list[Array]:
        return _lower(count, _run(count, program, args), flags)

    branches = [functools.partial(branch, program) for program in equation.params["branches"]]
    return _lift(lax.switch(index.array, branches), flags)


_CONTROL_RULES: dict[str, Callable[[int, JaxprEqn, list[_Value]], list[_Value] | None]] = {
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
