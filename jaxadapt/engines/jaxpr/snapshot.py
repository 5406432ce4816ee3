"""Snapshots of users' functions, so that compiled code is reused exactly when it is still right.

Caching on a function's identity fails both ways: the code goes stale when a global that the
function reads changes, and every fresh lambda compiles anew. So a function is traced on each call,
and is known by a digest of what it computes.
"""

import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxadapt.engines.jaxpr.interpreter import bind, equations, inner_programs, types
from jaxadapt.engines.jaxpr.primitives import CALLS
from jaxadapt.trees import Tree, canonical, is_floating, plain, pytree, shapes, static

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]+")
_SAMPLE = 1024
_REPEATED: set[str] = set()
_DESCRIBED: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
"""What JAX raises when a function needs the value of its argument."""


def trace(function: Callable, *examples: Tree) -> tuple[Any, Tree]:
    """The function's jaxpr as of now, and the shapes of its result."""
    # JAX caches traces by function, so wrap it in a fresh one.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)


def trace_repeatable(name: str, function: Callable, *examples: Tree) -> tuple[Any, Tree]:
    """`trace`, for a user's function. One draw of ``np.random`` would stand for all its calls.

    A function whose numbers have not been seen before is traced twice, to find that out.
    """
    program, result = trace(function, *examples)
    if (numbers := digest(*_numbers(program))) not in _REPEATED:
        if numbers != digest(*_numbers(trace(function, *examples)[0])):
            raise ValueError(
                f"{name} gives other numbers each time that Python runs it, as np.random does, but "
                "JAX runs it only once. Draw with jax.random from a key (see noisy=True and "
                "tap.key), wrap the code in ja.on_host, or drive it from Python with ja.ask_tell."
            )
        _REPEATED.add(numbers)
    return program, result


def _numbers(program: Any) -> Iterator[np.ndarray]:
    """The literals of a jaxpr and a sample of each NumPy constant, at any depth."""
    jaxpr = getattr(program, "jaxpr", program)
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    for value in *getattr(program, "consts", ()), *(a.val for a in atoms if isinstance(a, Literal)):
        if not isinstance(value, jax.Array):
            yield (array := np.asarray(value)).flat[:: 1 + array.size // _SAMPLE]
    for value in (value for equation in jaxpr.eqns for value in equation.params.values()):
        for inner in inner_programs(value):
            yield from _numbers(inner)


def closure_convert(program: Any, x: Any) -> tuple[Any, list[Any]]:
    """From a jaxpr of x, one of x and of the arrays that it reads, and those."""
    constants = list(program.consts)
    if constants:
        program, _ = trace(lambda x, c: jax.core.eval_jaxpr(program.jaxpr, c, x), x, constants)
    return program, constants


def callbacks(program: Any) -> tuple[Any, ...]:
    """The Python functions that a jaxpr calls when it runs."""
    return tuple(e.params["callback"] for e in equations(program) if "callback" in e.params)


def custom_derivatives(program: Any) -> Iterator[Any]:
    """A jaxpr of the backward pass of each custom derivative, which `describe` cannot see."""

    def backward(equation: JaxprEqn, *operands: Any) -> Any:
        def forward(*operands: Any) -> list:
            return list(filter(is_floating, bind(equation, *operands)))

        results, pull_back = jax.vjp(forward, *operands)
        return list(filter(is_floating, pull_back(results)))

    for equation in equations(program):
        if equation.primitive.name.startswith("custom_"):
            yield trace(functools.partial(backward, equation), *shapes(types(equation.invars)))[0]


def digest(*values: Any) -> str:
    """A hash of arrays and of other objects' text that is the same in every process."""
    state = hashlib.sha256()
    for value in values:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, jax.Array | np.ndarray):
            array = np.ascontiguousarray(value)
            state.update(f"{array.dtype.str}{array.shape}".encode())
            state.update(array.reshape(-1).view(np.uint8).data)
        else:
            state.update(_ADDRESS.sub("", repr(value)).encode())
    return state.hexdigest()


def describe(program: Any, *, constants: bool = True) -> str:
    """A digest of what a jaxpr computes; with ``constants=False``, for any values of those."""
    jaxpr = getattr(program, "jaxpr", program)
    numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    arrays = list(getattr(program, "consts", ())) if constants else []
    text: list[Any] = [str(var.aval) for var in numbers]

    def name(atom: Any) -> int:
        if isinstance(atom, Literal):
            arrays.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            return -1
        return numbers[atom]

    for equation in jaxpr.eqns:
        text += [equation.primitive.name, [name(atom) for atom in equation.invars]]
        for key, value in equation.params.items():
            if key == "name" and equation.primitive.name in CALLS:  # It changes no result.
                continue
            text += [_describe_inner(inner) for inner in inner_programs(value)] or [value]
        numbers.update({var: len(numbers) + n for n, var in enumerate(equation.outvars)})
    text.append([name(atom) for atom in jaxpr.outvars])
    return digest(text, *arrays)


def _describe_inner(program: Any) -> str:
    """JAX gives each call of a jitted function the same jaxpr, so its digest is kept."""
    if getattr(program, "consts", ()):  # A NumPy array may have been written to since.
        return describe(program)
    if program not in _DESCRIBED:
        _DESCRIBED[program] = describe(program)
    return _DESCRIBED[program]


@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that compares by what it computes, for any values of its constants."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    digest: str
    callbacks: tuple[Any, ...] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, program: Any) -> Code:
        """Take the digest of a jaxpr."""
        return cls(program, describe(program, constants=False), callbacks(program))

    @functools.cached_property
    def jitted(self) -> Callable[..., list]:
        """A jaxpr without constants as a function, which is one equation in its caller's trace."""
        return jax.jit(functools.partial(jax.core.eval_jaxpr, self.jaxpr, []))


@pytree
class Snapshot:
    """A function as it stood when traced: a pytree of the arrays that it read."""

    constants: list[Any]
    bound: list[Any]
    code: Code = static()
    result: Any = static()

    def __call__(self, *args: Tree) -> Tree:
        """Evaluate the function on arguments shaped like the examples."""
        leaves = jax.tree.leaves(args)
        results = self.code.jitted(*self.constants, *self.bound, *leaves)
        return self.result.unflatten(results)


def snapshot(
    function: Callable, *examples: Tree, name: str, bound: list[Any] | None = None
) -> Snapshot:
    """Trace ``function(*examples)``, or ``function(bound, *examples)``.

    The values in ``bound`` stay arguments, so that new ones do not compile anew.
    """
    program, result = trace_repeatable(
        name, function, *(examples if bound is None else (bound, *examples))
    )
    constants = [np.asarray(c) if isinstance(c, np.ndarray) else plain(c) for c in program.consts]
    bound = [canonical(leaf, "args") for leaf in bound or []]
    # The code is cached, so it takes the constants as arguments and holds none of them.
    jaxpr = program.jaxpr
    jaxpr = Jaxpr(
        [],
        [*jaxpr.constvars, *jaxpr.invars],
        jaxpr.outvars,
        jaxpr.eqns,
        jaxpr.effects,
        jaxpr.debug_info._replace(arg_names=None),
    )
    return Snapshot(constants, bound, Code.of(jaxpr), jax.tree.structure(result))
