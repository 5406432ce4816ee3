"""A rough count of the work in a program."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr.interpreter import inner_programs

_WHILE_TURNS = 100  # A guess, since the length of such a loop is not known.


def operations(program: Any, loops: bool = True) -> int:
    """The numbers that its equations compute, counting each term of a matrix product.

    Without ``loops``, each counts for one turn, which measures the length of the code.
    """
    return sum(of_equation(one, loops) for one in getattr(program, "jaxpr", program).eqns)


def of_equation(equation: JaxprEqn, loops: bool = True) -> int:
    """The same for one equation."""
    name, params = equation.primitive.name, equation.params
    if inner := [operations(p, loops) for value in params.values() for p in inner_programs(value)]:
        turns = _WHILE_TURNS if name == "while" else params.get("length", 1)
        return sum(inner) * (turns if loops else 1)
    size = sum(getattr(result.aval, "size", 0) for result in equation.outvars)
    if name != "dot_general":
        return size
    (summed, _), _ = params["dimension_numbers"]
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    return size * math.prod(shape[axis] for axis in summed)
