"""The part of a function that depends on its argument. The rest is computed once, beforehand."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr import cost, interpreter, snapshot
from jaxadapt.engines.jaxpr.interpreter import bind, types
from jaxadapt.engines.jaxpr.primitives import ELEMENTWISE


class Slot:
    """A value that depends on the argument."""


class Step(NamedTuple):
    """An equation with at least one `Slot` among its operands."""

    equation: JaxprEqn
    operands: list[Any]
    results: list[Slot]

    def reads(self, slots: set[Slot]) -> bool:
        """Whether any operand is one of these."""
        return any(isinstance(operand, Slot) and operand in slots for operand in self.operands)


@dataclasses.dataclass(frozen=True)
class Downstream:
    """A function of one array. It drops custom derivatives, so it is not to be differentiated."""

    argument: Slot
    steps: list[Step]
    result: Any

    @classmethod
    def of(cls, function: Callable[[Array], Array], like: Array) -> Downstream:
        """Trace a function, and evaluate all that does not depend on its argument."""
        argument, steps = Slot(), []

        def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            if not any(isinstance(operand, Slot) for operand in operands):
                return bind(equation, *operands)
            steps.append(Step(equation, operands, [Slot() for _ in equation.outvars]))
            return steps[-1].results

        program, _ = snapshot.trace(function, like)
        [result] = interpreter.walk(program, [argument], rule, lambda constant: constant)
        return cls(argument, steps, result)

    def __call__(self, value: Array) -> Array:
        """The function's result."""
        values = {self.argument: value}

        def read(operand: Any) -> Any:
            return values[operand] if isinstance(operand, Slot) else operand

        for equation, operands, results in self.steps:
            values.update(zip(results, bind(equation, *map(read, operands)), strict=True))
        return read(self.result)

    @property
    def operations(self) -> int:
        """See `cost.operations`."""
        return sum(cost.of_equation(step.equation) for step in self.steps)

    @property
    def widest(self) -> int:
        """The size of its largest value."""
        return max((k.size for s in self.steps for k in types(s.equation.outvars)), default=1)

    def around_a_matrix(self, size: int) -> tuple[Downstream, Array, Downstream] | None:
        """``(h, w, g)`` if the function of a vector is ``g(h(x) @ w)`` with h elementwise."""
        own, before, after = {self.argument}, [], []
        for step in self.steps:
            slots = {operand for operand in step.operands if isinstance(operand, Slot)}
            alike = [kind.shape for kind in types(step.equation.outvars)] == [(size,)]
            if step.equation.primitive.name in ELEMENTWISE and alike and slots <= own:
                own.update(step.results)
                before.append(step)
            else:
                after.append(step)
        if not after or any(step.reads(own) for step in after[1:]):
            return None
        equation, operands, results = after[0]
        if equation.primitive.name != "dot_general" or not isinstance(self.result, Slot):
            return None
        side = isinstance(operands[1], Slot)
        summed, batch = equation.params["dimension_numbers"]
        kinds, matrix = types([*equation.invars, *equation.outvars]), operands[not side]
        plain = len({kind.dtype for kind in kinds}) == 1 and kinds[0].dtype.itemsize >= 4
        if isinstance(matrix, Slot) or batch[0] or not summed[0] or not plain or self.result in own:
            return None
        return (
            Downstream(self.argument, before, operands[side]),
            jnp.moveaxis(matrix, summed[not side][0], 0),
            Downstream(results[0], after[1:], self.result),
        )
