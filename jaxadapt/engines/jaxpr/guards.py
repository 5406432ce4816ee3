"""Loops that end only because a ``cond`` guards them.

``vmap`` runs every branch of a ``cond`` for every row, so such a loop would also run on the rows
that it was guarded against, and might never end. Here the guard becomes part of the loop's test.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr import interpreter, snapshot
from jaxadapt.engines.jaxpr.interpreter import Program, equations, inner_programs


def guards_a_loop(program: Program) -> bool:
    """Whether a ``cond`` holds a ``while``."""
    return any(e.primitive.name == "cond" and _holds_a_loop(e) for e in equations(program))


@dataclasses.dataclass(frozen=True)
class Guarded:
    """A function of arrays, in a form that is safe to ``vmap``."""

    function: Callable[..., Any]

    def __call__(self, *arrays: Any) -> Any:
        """The function's values."""
        program, shapes = snapshot.trace(self.function, *arrays)
        leaves = jax.tree.leaves(arrays)
        if guards_a_loop(program):
            results = _run(program, True, *leaves)
        else:
            results = jax.core.eval_jaxpr(program.jaxpr, program.consts, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _holds_a_loop(equation: JaxprEqn) -> bool:
    inner = (p for value in equation.params.values() for p in inner_programs(value))
    return any(e.primitive.name == "while" for program in inner for e in equations(program))


def _run(program: Program, taken: Array | bool, *operands: Any) -> list[Array]:
    """Evaluate a program whose while loops make no pass unless its branch is ``taken``."""

    def rule(equation: JaxprEqn, operands: list[Any]) -> list[Array]:
        name, params = equation.primitive.name, equation.params
        if name == "while":
            test, fixed, carry = interpreter.split_while(equation, operands)
            return lax.while_loop(
                lambda carry: taken & _run(params["cond_jaxpr"], taken, *test, *carry)[0],
                lambda carry: _run(params["body_jaxpr"], taken, *fixed, *carry),
                carry,
            )
        if name == "cond" and _holds_a_loop(equation) and not params.get("branches_platforms"):
            index, *rest = operands
            branches = [
                functools.partial(_run, branch, taken & (index == n))
                for n, branch in enumerate(params["branches"])
            ]
            return lax.switch(index, branches, *rest)
        if name == "scan" and _holds_a_loop(equation):
            fixed, carry, rows = interpreter.split_scan(equation, operands)

            def tick(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
                results = _run(params["jaxpr"], taken, *fixed, *carry, *row)
                return results[: len(carry)], results[len(carry) :]

            carry, stacked = lax.scan(tick, carry, rows, params["length"], params["reverse"])
            return [*carry, *stacked]
        return interpreter.bind(equation, *operands)

    return interpreter.walk(program, operands, rule, lambda value: value, derivatives=True)
