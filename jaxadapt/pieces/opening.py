"""Finding the hard pieces that hang from a model's taps, so that `primitive` can search them.

A value *hangs* from a tap until it is multiplied by a matrix. A piece begins where a hanging value
meets a step, a comparison or a callback, and ends where its result is a float again. It reaches
back as far as it must to have one input, and through any fixed elementwise work before that, as in
``round(clip(x))``. Everything else keeps its exact derivative.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr import dataflow, snapshot
from jaxadapt.engines.jaxpr.interpreter import bind, equations, split_scan, types, walk
from jaxadapt.engines.jaxpr.primitives import ELEMENTWISE, FLAT, OPAQUE, PRODUCTS
from jaxadapt.pieces import primitive, probes
from jaxadapt.trees import is_floating, is_traced

_MARK = "jaxadapt.tap"
_ENDS = PRODUCTS | {"stop_gradient", "is_finite"}
_clock = itertools.count()


def mark(x: Array) -> Array:
    """The same array, as a tap that `opened` will find."""
    return checkpoint_name(x, _MARK)


@dataclasses.dataclass(eq=False)
class _Value:
    """A value of the program, and how it came about if it hangs from a tap."""

    array: Any
    """``None`` inside a piece that is still growing."""
    tap: int | None = None
    constant: bool = False
    equation: JaxprEqn | None = None
    operands: Sequence[_Value] = ()
    place: int = 0
    """Which of the equation's results it is."""
    time: int = dataclasses.field(default_factory=_clock.__next__)

    @property
    def is_floating(self) -> bool:
        return self.equation is None or is_floating(types(self.equation.outvars)[self.place])


def _tapped(array: Array) -> _Value:
    return _Value(array, next(_clock) if is_floating(jax.typeof(array)) else None)


def opened(function: Callable[[], Array]) -> Array:
    """The function's result, with a derivative by search after each `mark`."""
    return _array(_run(snapshot.trace(function)[0], [])[0])


def _run(program: Any, args: Sequence[_Value]) -> list[_Value]:
    def given(array: Any) -> _Value:
        return _Value(array, constant=not is_traced(array))

    return walk(program, args, _evaluate, given, derivatives=True)


def _is_mark(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == _MARK


def _evaluate(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    name, hanging = equation.primitive.name, [x for x in operands if x.tap is not None]
    if _is_mark(equation):
        return [_tapped(_array(operands[0]))]
    if name == "scan" and (hanging or any(map(_is_mark, equations(equation.params["jaxpr"])))):
        return _scan(equation, operands)
    unfinished = [x for x in hanging if x.array is None and not x.is_floating]
    if not unfinished and (not hanging or name in _ENDS):
        arrays = bind(equation, *map(_array, operands))
        if not all(x.constant for x in operands):
            return list(map(_Value, arrays))
        return [_Value(z, None, True, equation, operands, n) for n, z in enumerate(arrays)]
    tap = unfinished[0].tap if unfinished else max(x.tap or 0 for x in hanging)
    breaks = name in FLAT | OPAQUE or not all(map(is_floating, types(equation.outvars)))
    if unfinished or breaks:
        return [
            _Value(None, tap, False, equation, operands, n) for n in range(len(equation.outvars))
        ]
    arrays = bind(equation, *map(_array, operands))
    return [_Value(z, tap, False, equation, operands, n) for n, z in enumerate(arrays)]


def _scan(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    """What a tick hands to the next, or to the rest of the model, may hang from a tap."""
    params, (constants, start, scanned) = equation.params, split_scan(equation, operands)

    def tick(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        pairs = zip(row, scanned, strict=True)
        inputs = [_Value(array) if x.tap is None else _tapped(array) for array, x in pairs]
        results = list(map(_array, _run(params["jaxpr"], [*shared, *map(_tapped, carry), *inputs])))
        return results[: len(carry)], results[len(carry) :]

    shared = [x if x.tap is None else _tapped(_array(x)) for x in constants]
    first, rows = (list(map(_array, part)) for part in (start, scanned))
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    end, stacked = lax.scan(tick, first, rows, **options)
    return list(map(_tapped, end + stacked))


def _array(value: _Value) -> Array:
    """The value, which ends the piece that it belongs to."""
    if value.array is None:
        source = _source(value)
        f = functools.partial(_replay, value, source)
        value.array = _search(f, source.array) if value.is_floating else f(source.array)
        value.equation = None  # No later piece reaches back through this one.
    return value.array


def _source(end: _Value) -> _Value:
    """The latest value through which the whole piece depends on its tap."""

    def parents(value: _Value) -> set[_Value]:
        return {x for x in value.operands if x.tap == end.tap} if value.equation else set()

    def is_fixed_and_elementwise(value: _Value) -> bool:
        others = [x for x in value.operands if x.tap != end.tap]
        elementwise = value.equation is not None and value.equation.primitive.name in ELEMENTWISE
        return elementwise and len(parents(value)) == 1 and all(x.constant for x in others)

    frontier = {end}
    while movable := [x for x in frontier if parents(x)]:
        latest = max(movable, key=lambda x: (x.array is None, x.time))
        if latest.array is not None and len(frontier) == 1 and not is_fixed_and_elementwise(latest):
            break
        frontier = frontier - {latest} | parents(latest)
    return min(frontier, key=lambda x: x.time)


def _replay(end: _Value, source: _Value, x: Array) -> Array:
    """The piece's result, with ``x`` in place of its source."""

    @functools.cache
    def compute(value: _Value) -> Array:
        if value is source:
            return x
        # A constant is made anew inside the piece, where a probe can see its value.
        inside = value.constant or (value.tap == end.tap and value.time > source.time)
        if value.equation is None or (value.array is not None and not inside):
            return value.array
        return bind(value.equation, *map(compute, value.operands))[value.place]

    return compute(end)


def _search(f: Callable[[Array], Array], x: Array) -> Array:
    """Search the piece in the smallest blocks that it keeps apart, unless it is continuous."""
    program, constants = snapshot.closure_convert(snapshot.trace(f, x)[0], x)
    operands = [x, *constants]
    lead = next(n for n in range(x.ndim, -1, -1) if probes.keeps_apart(program, operands, n))
    [paths] = dataflow.follow(program)
    has_slope = 0 in paths.smooth and not paths.refused
    elementwise = lead == x.ndim and program.out_avals[0].shape == x.shape
    if has_slope and elementwise and not probes.jumps(program, operands):
        return f(x)  # Such as a leaky ReLU that is written with `where`.
    return primitive.apply(f, x, lead)
