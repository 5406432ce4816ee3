"""Which inputs of a function reach which outputs, and whether a derivative survives the way."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxadapt.engines.jaxpr.interpreter import equations, inner_programs, split_scan, types, walk
from jaxadapt.engines.jaxpr.primitives import (
    CHECKPOINTS,
    CONTINUOUS,
    ELEMENTWISE,
    FLAT,
    OPAQUE,
    TAME,
)
from jaxadapt.engines.jaxpr.snapshot import trace
from jaxadapt.trees import Tree


class Sources(NamedTuple):
    """The input leaves, by number, that a value depends on."""

    smooth: frozenset[int] = frozenset()
    """Along a path that has a derivative."""
    stepped: frozenset[int] = frozenset()
    """Along a path through a step, a comparison or a callback."""
    refused: frozenset[int] = frozenset()
    """Along a path on which ``jax.grad`` would raise, at one of the `OPAQUE` primitives."""


def join(*many: Sources) -> Sources:
    """The union of sources."""
    return Sources(*(frozenset().union(*field) for field in zip(*many, strict=True)))


def sources(function: Callable, argument: Tree) -> list[Sources]:
    """For each leaf of ``function(argument)``, the leaves of ``argument`` that it depends on."""
    return follow(trace(function, argument)[0])


def follow(program: Any, *, searched: bool = True) -> list[Sources]:
    """For each result of a jaxpr, the inputs that it depends on.

    With ``searched=False``, a derivative that is found by trials does not count as one.
    """
    inputs = [Sources(smooth=frozenset([leaf])) for leaf in range(len(program.in_avals))]
    return _follow(program, inputs, searched)


def has_derivative(function: Callable, argument: Tree) -> bool:
    """Whether the function's derivative can be anything but zero."""
    return bool(join(*sources(function, argument)).smooth)


def _follow(program: Any, inputs: Sequence[Sources], searched: bool) -> list[Sources]:
    rule = functools.partial(_through, searched=searched)
    return walk(program, inputs, rule, lambda _: Sources(), derivatives=True)


def _through(equation: JaxprEqn, operands: list[Sources], searched: bool) -> list[Sources]:
    name = equation.primitive.name
    if name == "stop_gradient":
        return [Sources()]
    if name in CHECKPOINTS or (name == "searched" and not searched):
        return _follow(equation.params["jaxpr"], operands, searched)
    if name == "cond":
        choice, *arguments = operands
        branches = [_follow(branch, arguments, searched) for branch in equation.params["branches"]]
        return [join(choice, *results) for results in zip(*branches, strict=True)]
    if name == "scan":
        constants, carry, rows = split_scan(equation, operands)
        while True:
            results = _follow(equation.params["jaxpr"], [*constants, *carry, *rows], searched)
            grown = list(map(join, carry, results[: len(carry)], strict=True))
            if grown == carry:
                return [*carry, *results[len(carry) :]]
            carry = grown
    # Anything else mixes all its operands. That takes a custom derivative at its author's word.
    mixed = join(*operands)
    mixed = mixed._replace(refused=mixed.refused | mixed.smooth) if name in OPAQUE else mixed
    broken = Sources(stepped=mixed.smooth | mixed.stepped, refused=mixed.refused)
    return [
        mixed if name not in FLAT and jnp.issubdtype(kind.dtype, jnp.floating) else broken
        for kind in types(equation.outvars)
    ]


def inputs_read(program: Any) -> list[bool]:
    """For each input of a jaxpr, whether any result may depend on it."""

    def rule(equation: JaxprEqn, found: list[frozenset[int]]) -> list[frozenset[int]]:
        return [frozenset().union(*found)] * len(equation.outvars)

    inputs = [frozenset([n]) for n in range(len(program.in_avals))]
    read = frozenset().union(*walk(program, inputs, rule, lambda _: frozenset()))
    return [n in read for n in range(len(inputs))]


def widest(program: Any, first: int) -> int:
    """The size of the largest value computed from the program's inputs from ``first`` on."""
    sizes = [1]

    def rule(equation: JaxprEqn, dependent: list[bool]) -> list[bool]:
        sizes.extend(kind.size for kind in types(equation.outvars) if any(dependent))
        return [any(dependent)] * len(equation.outvars)

    walk(program, [n >= first for n in range(len(program.in_avals))], rule, lambda _: False)
    return max(sizes)


def placement(program: Any, place: int) -> tuple[int, ...] | None:
    """The results' axis that each axis of one input becomes, if that input is only broadcast and
    used elementwise; otherwise ``None``. An axis of length one has no place, and gets -1."""
    mixed: Any = object()

    def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name, found = equation.primitive.name, set(operands) - {None}
        axes = mixed if len(found) > 1 else next(iter(found), None)
        if axes is None or axes is mixed or name in ELEMENTWISE:
            return [axes] * len(equation.outvars)
        before, after = (types(atoms)[0].shape for atoms in (equation.invars, equation.outvars))
        long = [[n for n, side in enumerate(shape) if side != 1] for shape in (before, after)]
        if name == "broadcast_in_dim":
            moves = dict(enumerate(equation.params["broadcast_dimensions"]))
        elif name in ("reshape", "squeeze") and [before[n] for n in long[0]] == [
            after[n] for n in long[1]
        ]:
            moves = dict(zip(*long, strict=True))
        else:
            return [mixed] * len(equation.outvars)
        return [tuple(moves.get(axis, -1) for axis in axes)]

    own = tuple(n if side != 1 else -1 for n, side in enumerate(program.in_avals[place].shape))
    inputs = [own if n == place else None for n in range(len(program.in_avals))]
    results = set(walk(program, inputs, rule, lambda _: None)) - {None}
    axes: Any = results.pop() if len(results) == 1 else mixed
    in_order = axes is not mixed and sorted(set(axes) - {-1}) == [n for n in axes if n >= 0]
    return axes if in_order else None


def stays_finite(program: Any) -> bool:
    """Whether a jaxpr provably gives finite results, short of overflow, if its first input is."""

    def rule(equation: JaxprEqn, finite: list[bool]) -> list[bool]:
        tame = equation.primitive.name in TAME | {"broadcast_in_dim"}
        return [tame and all(finite)] * len(equation.outvars)

    inputs = [place == 0 for place in range(len(program.in_avals))]
    return all(walk(program, inputs, rule, lambda c: not np.ndim(c) and bool(np.isfinite(c))))


def is_continuous(program: Any) -> bool:
    """Whether a jaxpr provably has no jump, and no edge beyond which it is not defined."""

    def is_safe(equation: JaxprEqn) -> bool:
        name, params = equation.primitive.name, equation.params
        if name == "integer_pow":
            return params["y"] >= 0
        if name == "div":
            return isinstance(equation.invars[1], Literal)
        if name == "convert_element_type":
            return params["new_dtype"] == types(equation.invars)[0].dtype
        return name in CONTINUOUS

    return all(map(is_safe, equations(program)))


def is_elementwise(function: Callable, vector: Any) -> bool:
    """Whether each element of the function's result provably depends on its own input alone."""
    return placement(trace(function, vector)[0], 0) is not None


def host_work(program: Any) -> int:
    """How many numbers a jaxpr gets from the host, if each ``while`` loop runs once."""
    total = 0
    for equation in getattr(program, "jaxpr", program).eqns:
        inner = sum(
            host_work(p) for value in equation.params.values() for p in inner_programs(value)
        )
        total += inner * equation.params.get("length", 1)
        total += sum(kind.size for kind in types(equation.outvars)) * (
            "callback" in equation.params
        )
    return total
