"""A rough count of the work in a program."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr.interpreter import inner_programs

_WHILE_TURNS = 100  # A guess, since the length of such a loop is not known.


def operations(program: Any) -> int:
    """The numbers that its equations compute, counting each term of a matrix product."""
    return sum(map(of_equation, getattr(program, "jaxpr", program).eqns))


def of_equation(equation: JaxprEqn) -> int:
    """The same for one equation."""
    name, params = equation.primitive.name, equation.params
    if inner := [operations(one) for value in params.values() for one in inner_programs(value)]:
        return sum(inner) * (_WHILE_TURNS if name == "while" else params.get("length", 1))
    size = sum(getattr(result.aval, "size", 0) for result in equation.outvars)
    if name != "dot_general":
        return size
    (summed, _), _ = params["dimension_numbers"]
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    return size * math.prod(shape[axis] for axis in summed)
