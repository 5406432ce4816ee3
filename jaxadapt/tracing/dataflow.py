"""Which inputs of a function reach which outputs, and whether a derivative survives the way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxadapt.engines.interpreter import ELEMENTWISE, split_scan, types
from jaxadapt.tracing.snapshot import trace
from jaxadapt.trees import Tree

_FLAT = {"sign", "floor", "ceil", "round", "pure_callback", "io_callback"}


class Sources(NamedTuple):
    """The input leaves, by number, that a value depends on."""

    smooth: frozenset[int] = frozenset()
    """Along a path that has a derivative."""
    stepped: frozenset[int] = frozenset()
    """Along a path through a step, a comparison or a callback."""


def join(*many: Sources) -> Sources:
    """The union of sources."""
    return Sources(
        frozenset().union(*(one.smooth for one in many)),
        frozenset().union(*(one.stepped for one in many)),
    )


def sources(function: Callable, argument: Tree) -> list[Sources]:
    """For each leaf of ``function(argument)``, the leaves of ``argument`` that it depends on."""
    program, _ = trace(function, argument)
    count = len(jax.tree.leaves(argument))
    return _follow(program, [Sources(smooth=frozenset([leaf])) for leaf in range(count)])


def has_derivative(function: Callable, argument: Tree) -> bool:
    """Whether the function's derivative can be anything but zero."""
    return bool(join(*sources(function, argument)).smooth)


def _follow(program: Any, inputs: Sequence[Sources]) -> list[Sources]:
    jaxpr = getattr(program, "jaxpr", program)
    found = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Sources:
        return Sources() if isinstance(atom, Literal) else found.get(atom, Sources())

    for equation in jaxpr.eqns:
        results = _through(equation, [read(atom) for atom in equation.invars])
        found.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _through(equation: JaxprEqn, operands: list[Sources]) -> list[Sources]:
    name = equation.primitive.name
    if name == "stop_gradient":
        return [Sources()]
    if name in ("jit", "remat2", "checkpoint"):
        return _follow(equation.params["jaxpr"], operands)
    if name == "cond":
        choice, *arguments = operands
        branches = [_follow(branch, arguments) for branch in equation.params["branches"]]
        return [join(choice, *results) for results in zip(*branches, strict=True)]
    if name == "scan":
        constants, carry, rows = split_scan(equation, operands)
        while True:
            results = _follow(equation.params["jaxpr"], [*constants, *carry, *rows])
            grown = list(map(join, carry, results))
            if grown == carry:
                return [*carry, *results[len(carry) :]]
            carry = grown
    # Anything else mixes all its operands. That takes a custom derivative at its author's word.
    mixed = join(*operands)
    broken = Sources(stepped=mixed.smooth | mixed.stepped)
    return [
        mixed if name not in _FLAT and jnp.issubdtype(kind.dtype, jnp.floating) else broken
        for kind in types(equation.outvars)
    ]


def widest(program: Any, first: int) -> int:
    """The size of the largest value that depends on the program's inputs from ``first`` on."""
    dependent = set(program.jaxpr.invars[first:])
    for equation in program.jaxpr.eqns:
        if any(not isinstance(atom, Literal) and atom in dependent for atom in equation.invars):
            dependent.update(equation.outvars)
    return max(var.aval.size for var in dependent)


def is_elementwise(function: Callable, vector: Any) -> bool:
    """Whether the function provably applies one scalar function to each element."""
    program, _ = trace(function, vector)
    return _acts_alike(program)


def _acts_alike(program: Any) -> bool:
    uniform = not any(jnp.ndim(constant) for constant in getattr(program, "consts", ()))
    return uniform and all(map(_keeps_elements, getattr(program, "jaxpr", program).eqns))


def _keeps_elements(equation: JaxprEqn) -> bool:
    if inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
        return equation.primitive.name != "scan" and _acts_alike(inner)
    if equation.primitive.name == "broadcast_in_dim":
        return not types(equation.invars)[0].shape
    return equation.primitive.name in ELEMENTWISE
