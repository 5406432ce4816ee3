"""Short vectors as separate scalars, for a function that is mapped over very many trials.

XLA vectorises the innermost axis, so ten outputs there waste most of a processor. Once every
operation on them works on scalars, that axis never exists, and a whole sweep of trials compiles to
one loop over the trials.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxadapt.engines.jaxpr.interpreter import bind, types, walk
from jaxadapt.engines.jaxpr.primitives import ELEMENTWISE, LOOPS, PRODUCTS, REDUCTIONS

_FEW = 32

Value = Any
"""An array, or the list of its elements."""


def scalarised(function: Callable[..., Array]) -> Callable[..., Array]:
    """The same function of arrays, element by element unless it multiplies matrices.

    It drops custom derivatives, so it is not for a function that will be differentiated.
    """

    def rewritten(*args: Array) -> Array:
        program = jax.make_jaxpr(lambda *args: function(*args))(*args)
        args = tuple(jax.tree.leaves(args))
        if any(e.primitive.name in PRODUCTS | LOOPS for e in program.jaxpr.eqns):
            return jax.core.eval_jaxpr(program.jaxpr, program.consts, *args)[0]
        [result] = walk(program, args, _evaluate, lambda constant: constant)
        return _whole(result, program.out_avals[0])

    return rewritten


def _whole(value: Value, kind: Any) -> Array:
    return jnp.stack(value).reshape(kind.shape) if isinstance(value, list) else value


def _elements(value: Value) -> list[Array]:
    if isinstance(value, list):
        return value
    flat = jnp.ravel(value)
    return [flat[k] for k in range(flat.size)]


def _evaluate(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, kinds = equation.primitive.name, types(equation.invars)
    size = types(equation.outvars)[0].size if len(equation.outvars) == 1 else 0
    if 0 < size <= _FEW and kinds and all(0 < kind.size <= _FEW for kind in kinds):
        same = all(kind.size in (1, size) for kind in kinds)
        order = (
            equation.params.get("broadcast_dimensions") or equation.params.get("dimensions") or ()
        )
        moves = name in ("broadcast_in_dim", "squeeze", "reshape") and list(order) == sorted(order)
        if same and (name in ELEMENTWISE or moves):
            columns = [
                _elements(x) * (size // kind.size) for x, kind in zip(operands, kinds, strict=True)
            ]
            return [
                columns[0]
                if moves
                else [bind(equation, *row)[0] for row in zip(*columns, strict=True)]
            ]
        if name in REDUCTIONS and size == 1:
            return [[functools.reduce(getattr(lax, REDUCTIONS[name]), _elements(operands[0]))]]
        if name == "dynamic_slice" and size == 1 and kinds[0].ndim == 1:  # As in logits[label].
            elements, [index] = map(_elements, operands)
            return [
                [lax.select_n(jnp.clip(index, 0, len(elements) - 1).astype("int32"), *elements)]
            ]
    return bind(equation, *map(_whole, operands, kinds, strict=True))
