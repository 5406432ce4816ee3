"""Turn a program for one restart into a graph of scalars, an equation at a time."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxadapt.engines.fused import graph
from jaxadapt.engines.fused.graph import Node, Shared, Value, apply, each, elements, word_type
from jaxadapt.engines.fused.rewrites import REWRITES
from jaxadapt.engines.jaxpr import interpreter
from jaxadapt.engines.jaxpr.interpreter import Program, bind, is_threefry, types
from jaxadapt.engines.jaxpr.primitives import ELEMENTWISE, NOT_IN_KERNEL, REDUCTIONS, SHUFFLES
from jaxadapt.trees import is_key

# Every element is a line of the kernel. These bound the time to find that it is too long.
_MAX_ELEMENTS = 4096
_MAX_UNROLL = 64

_DTYPES = np.bool_, np.int32, np.uint32, np.float32


def run(program: Program, args: Sequence[Value]) -> list[Value]:
    """The values of the program's outputs."""
    return interpreter.walk(program, args, _evaluate, Shared)


def check_types(what: str, kinds: Sequence[Any]) -> None:
    """Refuse arrays that a thread cannot hold."""
    for kind in kinds:
        if not (is_threefry(kind) if is_key(kind) else kind.dtype in _DTYPES):
            raise _lacks(f"{what} with dtype {kind.dtype}")
        if kind.size > _MAX_ELEMENTS:
            raise _lacks(f"{what} with shape {kind.shape}, of over {_MAX_ELEMENTS} elements")


def _lacks(what: str) -> NotImplementedError:
    return NotImplementedError(f"the fused kernel does not support {what}; choose another engine")


def _evaluate(equation: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
    name = equation.primitive.name
    if equation.effects:
        raise _lacks(f"'{name}' with side effects")
    if all(isinstance(operand, Shared) for operand in operands):
        arrays = [operand.array for operand in operands]
        known = all(operand.known for operand in operands)
        return [Shared(x) for x in (_now if known else bind)(equation, *arrays)]
    if name not in _RULES:
        raise _lacks(f"'{name}'")
    # Indices and scanned arrays never enter registers whole, so their types do not matter.
    if name not in _MOVES and name != "scan":
        check_types(f"'{name}'", types(equation.invars))
    check_types(f"'{name}'", types(equation.outvars))
    return _RULES[name](equation, operands)


def _now(equation: JaxprEqn, *arrays: Any) -> list[jax.Array]:
    """Evaluate an equation at trace time."""
    with jax.ensure_compile_time_eval():
        return bind(equation, *arrays)


def _rewrite(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    function = functools.partial(REWRITES[equation.primitive.name], **equation.params)
    program = jax.make_jaxpr(function)(*map(word_type, types(equation.invars)))
    keyed = [isinstance(x, Shared) and is_key(x.array) for x in operands]
    return run(program, [elements(x) if key else x for x, key in zip(operands, keyed, strict=True)])


# Arrays.


def _map(function: Callable, *values: Value) -> np.ndarray:
    return each(functools.partial(apply, function), *map(elements, values))


def _elementwise(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    if equation.primitive.name == "rem" and types(equation.invars)[0].dtype == np.float32:
        raise _lacks("'rem' with dtype float32")
    return [_map(functools.partial(equation.primitive.bind, **equation.params), *operands)]


def _convert(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    return [_map(functools.partial(graph.cast, dtype=equation.params["new_dtype"]), *operands)]


def _bitcast(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    # Between integers Mosaic GPU's bitcast keeps the old signedness; its conversion is right.
    integers = all(kind.dtype.kind in "iu" for kind in types([*equation.invars, *equation.outvars]))
    return (_convert if integers else _elementwise)(equation, operands)


def _select(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    which, *cases = operands
    return [_choose(elements(which), types(equation.invars)[0].dtype, cases)]


def _choose(which: np.ndarray, dtype: Any, cases: Sequence[Value]) -> np.ndarray:
    """``lax.select_n``, from selects between two vectors or two scalars, as Mosaic GPU needs."""

    def select(*nodes: Node) -> Node:
        varies = any(node.varies for node in nodes)
        return apply(lax.select_n, *(map(graph.spread, nodes) if varies else nodes))

    chosen = elements(cases[0])
    which = which.reshape(which.shape + (1,) * (chosen.ndim - which.ndim))
    for index, case in enumerate(cases[1:], 1):
        taken = which if dtype == np.bool_ else _map(lambda x, i=index: x == i, which)
        chosen = each(select, taken, chosen, elements(case))
    return chosen


def _move(equation: JaxprEqn, operands: list[Any]) -> list[Value]:
    """Let the primitive itself move the elements' positions, so that one rule serves them all."""
    name = equation.primitive.name
    tail = (2,) if is_key(types(equation.outvars)[0]) else ()
    moved = range(len(operands))[_MOVES[name]]
    pool, arrays = np.empty((0, *tail), object), []
    for i, (operand, kind) in enumerate(zip(operands, types(equation.invars), strict=True)):
        if i in moved:
            arrays.append(len(pool) + np.arange(kind.size, dtype=np.int32).reshape(kind.shape))
            pool = np.concatenate([pool, elements(operand).reshape(-1, *tail)])
        elif isinstance(operand, Shared) and operand.known:
            arrays.append(operand.array)
        else:
            raise _lacks(f"'{name}' with indices that are not known at trace time")
    if name == "gather":  # Mark the positions that it would fill.
        equation = equation.replace(params={**equation.params, "fill_value": -1})
    positions = [np.asarray(x) for x in _now(equation, *arrays)]
    if any((x < 0).any() for x in positions):
        raise _lacks(f"'{name}' out of bounds")
    return [pool[x, ...] for x in positions]


def _fold(combine: Callable, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    array = np.moveaxis(array, axes, range(len(axes)))
    terms = [array[(*index, ...)] for index in np.ndindex(array.shape[: len(axes)])]
    if not terms:
        raise _lacks("a reduction or 'dot_general' over an empty axis")
    return functools.reduce(functools.partial(_map, combine), terms)


def _reduce(combine: Callable, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    return [_fold(combine, elements(operands[0]), equation.params["axes"])]


def _dot(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    (result,), (contracted, _) = types(equation.outvars), equation.params["dimension_numbers"]
    if any(kind.dtype != result.dtype for kind in types(equation.invars)):
        raise _lacks("'dot_general' with mixed dtypes")
    summed = range(result.ndim, result.ndim + len(contracted[0]))

    def factor(operand: Value, axes: Sequence[int], places: list[int]) -> np.ndarray:
        """The operand on the result's axes, followed by those that are summed."""
        array = elements(operand)
        kept = [axis for axis in range(array.ndim) if axis not in axes]
        array = array.reshape(array.shape + (1,) * (result.ndim - len(kept)))
        return np.moveaxis(array, [*kept, *axes], [*places, *summed])

    factors = map(factor, operands, contracted, interpreter.dot_places(equation), strict=True)
    return [_fold(lax.add, _map(lax.mul, *factors), summed)]


# Control flow.


def _flags(values: Sequence[Value]) -> list[bool]:
    return [not isinstance(x, Shared) and any(node.varies for node in x.flat) for x in values]


def _loop(
    start: list[Value], flags: list[bool], consts: list[Value], test: Callable, step: Callable
) -> list[Value]:
    """A loop in the kernel, whose carry varies where ``flags`` says. It reads ``consts``."""
    shapes = [elements(value).shape for value in start]
    varies = [flag for flag, shape in zip(flags, shapes, strict=True) for _ in np.ndindex(shape)]

    def flatten(values: list[Value]) -> list[Node]:
        nodes = zip((node for x in values for node in elements(x).flat), varies, strict=True)
        return [graph.spread(node) if flag else node for node, flag in nodes]

    def unflatten(nodes: list[Node]) -> list[Value]:
        rest = iter(nodes)
        return [graph.pack(itertools.islice(rest, math.prod(shape)), shape) for shape in shapes]

    carry = [Node((), flag) for flag in varies]
    before = [node for x in consts if not isinstance(x, Shared) for node in x.flat]
    after, going = flatten(step(unflatten(carry))), elements(test(unflatten(carry))).item()
    loop = graph.Loop(flatten(start) + before, any(flags), carry, after, going)
    return unflatten(
        [graph.Operation([loop], flag, operator.itemgetter(i)) for i, flag in enumerate(varies)]
    )


def _while(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    if (flags := interpreter.while_flags(equation, _flags(operands))) is None:
        raise _lacks("'while' with a test that differs between restarts")
    test_consts, consts, start = interpreter.split_while(equation, operands)
    return _loop(
        start,
        flags,
        test_consts + consts,
        lambda carry: run(equation.params["cond_jaxpr"], test_consts + carry)[0],
        lambda carry: run(equation.params["body_jaxpr"], consts + carry),
    )


def _scan(equation: JaxprEqn, operands: list[Any]) -> list[Value]:
    consts, start, scanned = interpreter.split_scan(equation, operands)
    length, reverse = equation.params["length"], equation.params["reverse"]
    if not length:
        raise _lacks("a 'scan' of no steps")
    # Registers cannot be indexed, so a loop can only read rows that are in memory.
    if len(equation.outvars) > len(start) or not all(isinstance(x, Shared) for x in scanned):
        return _unroll(equation, consts, start, scanned)
    check_types("'scan'", [jax.ShapeDtypeStruct(x.array.shape[1:], x.array.dtype) for x in scanned])

    def step(carry: list[Value]) -> list[Value]:
        count, *carry = carry
        index = _map(lambda i: length - 1 - i, count) if reverse else elements(count)
        rows = [table.row(index.item()) for table in scanned]
        return [_map(lambda i: i + 1, count), *run(equation.params["jaxpr"], consts + carry + rows)]

    def test(carry: list[Value]) -> Value:
        return _map(lambda i: i < length, carry[0])

    flags = interpreter.scan_flags(equation, _flags(operands))
    return _loop([Shared(np.int32(0)), *start], [False, *flags], consts, test, step)[1:]


def _unroll(
    equation: JaxprEqn, consts: list[Value], carry: list[Value], scanned: list[Value]
) -> list[Value]:
    length, order = equation.params["length"], -1 if equation.params["reverse"] else 1
    if length > _MAX_UNROLL:
        raise _lacks(f"a 'scan' of {length} steps that stacks outputs or scans unshared arrays")
    arrays, stacked = [elements(x) for x in scanned], []
    for i in range(length)[::order]:
        results = run(equation.params["jaxpr"], [*consts, *carry, *(x[i, ...] for x in arrays)])
        carry = results[: len(carry)]
        stacked.append(map(elements, results[len(carry) :]))
    return [*carry, *map(np.stack, zip(*stacked[::order], strict=True))]


def _cond(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Compute every branch and select, as ``jax.vmap`` does."""
    index, *args = operands
    branches = [run(branch, args) for branch in equation.params["branches"]]
    return [_choose(elements(index), np.int32, cases) for cases in zip(*branches, strict=True)]


# Primitives that only move elements, and the operands that they move. The rest are indices.
_MOVES = {
    **dict.fromkeys(SHUFFLES, slice(None)),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "scatter": slice(0, 3, 2),
}
_RULES: dict[str, Callable[[JaxprEqn, list[Value]], list[Value]]] = {
    **dict.fromkeys(ELEMENTWISE - NOT_IN_KERNEL, _elementwise),
    **dict.fromkeys(_MOVES, _move),
    **dict.fromkeys(REWRITES, _rewrite),
    "bitcast_convert_type": _bitcast,
    "cond": _cond,
    "convert_element_type": _convert,
    "dot_general": _dot,
    **{name: functools.partial(_reduce, getattr(lax, f)) for name, f in REDUCTIONS.items()},
    "scan": _scan,
    "select_n": _select,
    "while": _while,
}
