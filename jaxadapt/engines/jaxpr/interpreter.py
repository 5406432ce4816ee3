"""The one walker of jaxprs, and what its users have in common.

An engine traces a function for one restart, then evaluates the equations again by its own rules, on
values that stand for many restarts. An analysis does the same on values that stand for facts.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxadapt.engines.jaxpr.primitives import CALLS, CUSTOM_CALLS

Program = Any
"""A jaxpr with its constants, as ``jax.make_jaxpr`` returns. Its class depends on JAX's version."""


def trace(f: Callable, args: tuple, axis: int) -> tuple[Program, list[Array], Any]:
    """Trace ``f`` for one restart, from arguments that hold the restarts on ``axis``.

    Returns the program, the arguments' leaves with the restarts last, and the outputs' tree.
    """
    if axis not in (0, -1):
        raise ValueError(f"axis must be 0 or -1, got {axis}")
    leaves, tree = jax.tree.flatten(args)
    shapes = [np.shape(leaf) for leaf in leaves]
    if not all(shapes) or len({shape[axis] for shape in shapes}) != 1:
        raise ValueError(f"every argument needs axis {axis}, of one length; got shapes {shapes}")
    leaves = [jax.numpy.moveaxis(leaf, axis, -1) for leaf in leaves]
    one = [
        jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype, weak_type=jax.typeof(leaf).weak_type)
        for leaf in leaves
    ]
    # JAX caches traces by function; a fresh one sees what f closes over now.
    traced = jax.make_jaxpr(functools.partial(f), return_shape=True)
    program, outputs = traced(*jax.tree.unflatten(tree, one))
    return program, leaves, jax.tree.structure(outputs)


def walk[Value](
    program: Program,
    args: Sequence[Value],
    rule: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any], Value],
    derivatives: bool = False,
) -> list[Value]:
    """Evaluate ``program`` with ``rule(equation, operands)``, inlining calls.

    ``constant`` makes a value of each literal and constant. If the results will be differentiated,
    ``derivatives`` leaves the calls that carry their own to the rule.
    """
    jaxpr: Any = getattr(program, "jaxpr", program)
    consts = [constant(const) for const in getattr(program, "consts", ())]
    calls = CALLS if derivatives else CALLS | CUSTOM_CALLS
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return constant(np.asarray(atom.val, types([atom])[0].dtype))
        return values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        results: Sequence[Value]
        if callee := calls.get(equation.primitive.name):
            results = walk(equation.params[callee], operands, rule, constant, derivatives)
        else:
            results = rule(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def inner_programs(value: Any) -> list[Any]:
    """The jaxprs in one parameter of an equation."""
    values = value if isinstance(value, tuple) else (value,)
    return [v for v in values if isinstance(getattr(v, "jaxpr", v), Jaxpr)]


def equations(program: Any) -> Iterator[JaxprEqn]:
    """Every equation of a jaxpr, at any depth."""
    for equation in getattr(program, "jaxpr", program).eqns:
        yield equation
        for value in equation.params.values():
            for inner in inner_programs(value):
                yield from equations(inner)


def bind(equation: JaxprEqn, *operands: Any) -> list[Array]:
    """Apply the equation's primitive to other operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def types(atoms: Sequence[Any]) -> list[Any]:
    """The shapes and dtypes of an equation's operands or results, for one restart."""
    return [atom.aval for atom in atoms]


def is_threefry(x: Any) -> bool:
    """Whether an array, or its type, holds keys of JAX's default generator."""
    return str(x.dtype) == "key<fry>"


def split_scan[Value](equation: JaxprEqn, operands: list[Value]) -> tuple[list[Value], ...]:
    """A scan's operands as its constants, its carry and the arrays that it scans."""
    consts, carries, _ = (len(group) for group in equation.params["ft_in"].unpack())
    return operands[:consts], operands[consts : consts + carries], operands[consts + carries :]


def split_while[Value](equation: JaxprEqn, operands: list[Value]) -> tuple[list[Value], ...]:
    """A while loop's operands as the constants of its test, those of its body, and its carry."""
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]
    return operands[:first], operands[first:second], operands[second:]


def dot_places(equation: JaxprEqn) -> list[list[int]]:
    """For each operand of a dot, the output axis that each of its uncontracted axes becomes."""
    contracted, batch = equation.params["dimension_numbers"]
    free = itertools.count(len(batch[0]))
    return [
        [
            list(batch[side]).index(axis) if axis in batch[side] else next(free)
            for axis in range(operand.ndim)
            if axis not in contracted[side]
        ]
        for side, operand in enumerate(types(equation.invars))
    ]


# Which values vary between restarts, given a flag for each operand that does. Control flow needs
# to know in advance, so that what can be shared, such as a loop's counter, stays shared.


def scan_flags(equation: JaxprEqn, flags: list[bool]) -> list[bool]:
    """Which results of a scan vary."""
    consts, carry, scanned = split_scan(equation, flags)
    return _settle(equation.params["jaxpr"], consts, carry, scanned)


def while_flags(equation: JaxprEqn, flags: list[bool]) -> list[bool] | None:
    """Which results of a while loop vary, or None if the restarts may stop at different times."""
    test_consts, consts, carry = split_while(equation, flags)
    carry = _settle(equation.params["body_jaxpr"], consts, carry, [])
    return None if _varying(equation.params["cond_jaxpr"], test_consts + carry)[0] else carry


def cond_flags(equation: JaxprEqn, flags: list[bool]) -> list[bool] | None:
    """Which results of a cond vary, or None unless all restarts take one branch when it runs."""
    if flags[0] or equation.params.get("branches_platforms"):
        return None
    branches = [_varying(branch, flags[1:]) for branch in equation.params["branches"]]
    return [any(result) for result in zip(*branches, strict=True)]


def _varying(program: Program, flags: list[bool]) -> list[bool]:
    control = {"scan": scan_flags, "while": while_flags, "cond": cond_flags}

    def rule(equation: JaxprEqn, flags: list[bool]) -> list[bool]:
        name = equation.primitive.name
        known = control[name](equation, flags) if name in control else None
        return known or [any(flags)] * len(equation.outvars)

    return walk(program, flags, rule, lambda _: False)


def _settle(body: Program, consts: list[bool], carry: list[bool], rows: list[bool]) -> list[bool]:
    """Which results of a loop's body vary, once that has spread through the carry."""
    results = _varying(body, consts + carry + rows)
    grown = [old or new for old, new in zip(carry, results, strict=False)]
    return carry + results[len(carry) :] if grown == carry else _settle(body, consts, grown, rows)
