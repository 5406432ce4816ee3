"""One restart's computation as a graph of scalars, which a GPU thread keeps in registers.

An array becomes a NumPy object array of nodes. In the kernel a node that varies is a vector with
an element for each thread, and one that the restarts share is a scalar.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxadapt.trees import is_key


class Scope(NamedTuple):
    """The part of the kernel being emitted. ``spread`` gives each thread a copy of a scalar."""

    values: ChainMap
    spread: Callable[[Any], Array]

    def emit(self, nodes: Sequence[Node]) -> list[Any]:
        """The nodes' values. Depth-first order keeps few registers live, and skips dead code."""
        stack = list(reversed(nodes))
        while stack:
            node = stack.pop()
            if node in self.values:
                continue
            if waiting := [arg for arg in node.args if arg not in self.values]:
                stack += [node, *reversed(waiting)]
            else:
                self.values[node] = node.emit(self, *(self.values[arg] for arg in node.args))
        return [self.values[node] for node in nodes]

    def enter(self, nodes: Sequence[Node], values: Sequence[Any]) -> Scope:
        """The inside of a loop, whose values must not be seen from outside."""
        return self._replace(values=self.values.new_child(dict(zip(nodes, values, strict=True))))


@dataclass(eq=False, repr=False)
class Node:
    """A scalar of one restart. A plain node is an input: the scope must hold its value."""

    args: Sequence[Node]
    varies: bool

    def emit(self, scope: Scope, *args: Any) -> Any:
        """The node's value, from those of its arguments."""
        return scope.values[self]


@dataclass(eq=False, repr=False)
class Table(Node):
    """An input that is no scalar: a shared array, which stays in memory."""

    array: Array


@dataclass(eq=False, repr=False)
class Operation(Node):
    """A function of other nodes."""

    function: Callable

    def emit(self, scope: Scope, *args: Any) -> Any:
        """Call the function."""
        return self.function(*args)


class Spread(Node):
    """A shared scalar where the kernel needs a vector."""

    def emit(self, scope: Scope, *args: Any) -> Any:
        """Copy the scalar to each thread."""
        return scope.spread(*args)


@dataclass(eq=False, repr=False)
class Loop(Node):
    """Replaces ``carry`` by ``after`` while ``test`` holds, and has the last carry as its value.

    Its arguments are the first carry, then whatever must be computed before the loop begins.
    """

    carry: list[Node]
    after: list[Node]
    test: Node

    def emit(self, scope: Scope, *args: Any) -> Any:
        """Run the loop."""
        return lax.while_loop(
            lambda values: scope.enter(self.carry, values).emit([self.test])[0],
            lambda values: scope.enter(self.carry, values).emit(self.after),
            list(args[: len(self.carry)]),
        )


def apply(function: Callable, *args: Node) -> Node:
    """The node for ``function(*args)``."""
    return Operation(args, any(arg.varies for arg in args), function)


def constant(value: Any) -> Node:
    """The node for a number that is known at trace time."""
    return apply(lambda: value)


def spread(node: Node) -> Node:
    """The node as one that varies."""
    return node if node.varies else Spread([node], True)


def pack(nodes: Iterable[Node], shape: Sequence[int]) -> np.ndarray:
    """An array of nodes."""
    return np.array(list(nodes), object).reshape(shape)


def each(make: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
    """Make a node from the elements at each position, with broadcasting."""
    return np.asarray(np.frompyfunc(make, len(arrays), 1)(*arrays), object)


def cast(x: Any, dtype: Any) -> Array:
    """Convert a value in the kernel. Mosaic GPU cannot convert to bool."""
    if dtype == np.bool_ and x.dtype != np.bool_:
        return lax.ne(x, np.zeros((), x.dtype))
    return lax.convert_element_type(x, dtype)


def key_data(x: Any) -> Any:
    """An array with any keys spelt out as words, on a further axis."""
    return jax.random.key_data(x) if is_key(x) else x


class Shared:
    """An array that is the same for all restarts and steps, so that XLA can compute it first."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.known = not isinstance(array, jax.core.Tracer)
        self._table = Table((), False, array)

    def elements(self) -> np.ndarray:
        """Its nodes: numbers in the kernel's code if they are known, otherwise reads of memory."""
        if self.known:
            with jax.ensure_compile_time_eval():
                numbers = np.asarray(key_data(self.array))
            return pack(map(constant, numbers.flat), numbers.shape)
        return self._read(constant(np.int32(0)), word_type(self.array).shape)

    def row(self, index: Node) -> np.ndarray:
        """The nodes of the row that a shared index chooses."""
        return self._read(index, word_type(self.array).shape[1:])

    def _read(self, index: Node, shape: tuple[int, ...]) -> np.ndarray:
        size, dtype = np.prod(shape, dtype=np.int32), word_type(self.array).dtype

        def element(offset: np.int32) -> Node:
            return apply(lambda table, i: cast(table[i * size + offset], dtype), self._table, index)

        return pack(map(element, np.arange(size, dtype=np.int32)), shape)


Value = Shared | np.ndarray


def word_type(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array, or of a type, once threefry keys are spelt out as words."""
    if is_key(x):
        return jax.ShapeDtypeStruct((*x.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def elements(value: Value) -> np.ndarray:
    """The nodes of any value."""
    return value.elements() if isinstance(value, Shared) else value


def tables(nodes: Sequence[Node]) -> Iterator[Table]:
    """The shared arrays that the nodes read."""
    seen, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += node.args
            if isinstance(node, Loop):
                stack += [*node.after, node.test]
            elif isinstance(node, Table):
                yield node
