"""Pytrees: our frozen dataclasses, and a user's tree as what is trained and the rest."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree = Any
"""Any pytree."""

Parts = tuple[Tree, Tree]
"""The user's parameters, as the free and the frozen part of a `Partition`."""


def static(**options: Any) -> Any:
    """A field of a `pytree` that is structure: changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    plain = cls.__repr__ is object.__repr__
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, repr=plain)(cls))


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array of numbers, or stands for one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUTMm"  # Objects, text and times.
    return isinstance(leaf, Array | jax.ShapeDtypeStruct)


def is_floating(array: Any) -> bool:
    """Whether an array, or its type, holds floats."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def is_key(x: Any) -> bool:
    """Whether an array, or its type, holds PRNG keys."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_traced(tree: Tree) -> bool:
    """Whether any value in the tree is unknown, because the caller is inside a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_integers_fit(array: Any, dtype: Any, name: str) -> None:
    """Refuse known integers that a cast to ``dtype`` would wrap round."""
    if isinstance(array, np.ndarray) and array.size and jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise ValueError(
                f"an integer in {name} is too large for {limits.dtype}; use jax.enable_x64, or "
                "cast it to float"
            )


def plain(value: Any) -> Any:
    """The value with anything masked as NaN, and on the host if it lies on a mesh of devices."""
    if isinstance(value, jax.core.Tracer):
        return value
    if (
        isinstance(value, Array)
        and getattr(value.sharding, "mesh", None)
        and value.sharding.num_devices > 1
    ):
        if is_key(value):
            return jax.random.wrap_key_data(
                plain(jax.random.key_data(value)), impl=jax.random.key_impl(value)
            )
        return np.asarray(value)
    if isinstance(value, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in value):
        return [plain(row) for row in value]
    if np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    return value


def canonical(leaf: Any, name: str = "the arguments") -> Any:
    """A number or an array with the dtype that JAX would give it, without going to a device."""
    leaf = plain(leaf)
    if isinstance(leaf, Array):
        return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
    leaf = np.asarray(leaf)
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if dtype == leaf.dtype:
        return leaf
    check_integers_fit(leaf, dtype, name)
    with np.errstate(over="ignore"):
        return leaf.astype(dtype)


def shapes(tree: Tree) -> Tree:
    """The tree with each array replaced by its shape and dtype."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def size_in_bytes(tree: Tree) -> int:
    """The memory that a tree of arrays, or of their shapes, takes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def working_dtype(tree: Tree) -> np.dtype:
    """The dtype to search in. Half precision would round small steps away."""
    wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(tree))
    return np.dtype(np.float64 if wide else np.float32)


def ravel(tree: Tree) -> Array:
    """All leaves as one vector of the working dtype."""
    dtype = working_dtype(tree)
    return jnp.concatenate([jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)])


def unravel(vector: Array, like: Tree) -> Tree:
    """Cut a vector into the shapes of ``like``. The leaves keep the vector's dtype."""
    leaves: list[Any] = jax.tree.leaves(like)
    structure: Any = jax.tree.structure(like)
    if len(leaves) == 1:  # Tracing a slice would take a tenth of a small call.
        return structure.unflatten([vector.reshape(vector.shape[:-1] + leaves[0].shape)])
    pieces: list[Any] = []
    end, lead = 0, vector.shape[:-1]
    for shape, alike in itertools.groupby(leaf.shape for leaf in leaves):
        count, size = len(list(alike)), math.prod(shape)
        start, end = end, end + count * size
        if count > 1 and isinstance(vector, Array):  # One equation, however many leaves.
            stacked = vector[..., start:end].reshape(*lead, count, *shape)
            pieces += jnp.unstack(stacked, axis=len(lead))
        else:
            cuts = (slice(start + n * size, start + (n + 1) * size) for n in range(count))
            pieces += [vector[..., cut].reshape(lead + shape) for cut in cuts]
    return structure.unflatten(pieces)


def spread(prefix: Tree, structure: Any, argument: str) -> list[Any]:
    """One value for each leaf of ``structure``, from a whole tree or from a prefix of it."""
    try:
        return structure.flatten_up_to(prefix)
    except ValueError:
        outline: Any
        values, outline = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    try:
        subtrees = outline.flatten_up_to(structure.unflatten([0] * structure.num_leaves))
    except ValueError as error:
        raise ValueError(
            f"{argument} must be one value, or a pytree shaped like the parameters: {error}"
        ) from None
    return [
        value for value, tree in zip(values, subtrees, strict=True) for _ in jax.tree.leaves(tree)
    ]


class Role(enum.Enum):
    """What a search does with a leaf."""

    FREE = "searched"
    FROZEN = "an array that is carried along"
    STATIC = "any other object"


@dataclasses.dataclass(frozen=True)
class Partition:
    """How a user's tree splits into free and frozen arrays, and how to put it together again.

    Each part is the whole tree with ``None`` in place of the other leaves.
    """

    structure: Any
    roles: tuple[Role, ...]
    objects: tuple[Any, ...]
    names: tuple[str, ...]
    """The path of each free leaf."""
    free_shapes: tuple[jax.ShapeDtypeStruct, ...]
    generators: tuple[str | None, ...] = ()
    """For each frozen leaf that is a key, its generator. The part holds the key's data."""

    @classmethod
    def of(
        cls, tree: Tree, wanted: Sequence[bool] | None = None, integers: bool = False
    ) -> Partition:
        """Free the floating leaves, and perhaps the ``integers``, or those that are ``wanted``."""
        items, structure = jax.tree.flatten_with_path(tree)
        roles = [
            _role(leaf, wanted is None or wanted[index], integers)
            for index, (_, leaf) in enumerate(items)
        ]
        free = [item for item, role in zip(items, roles, strict=True) if role is Role.FREE]
        return cls(
            structure,
            tuple(roles),
            tuple(x for (_, x), role in zip(items, roles, strict=True) if role is Role.STATIC),
            tuple(jax.tree_util.keystr(path) for path, _ in free),
            tuple(shapes([canonical(leaf) for _, leaf in free])),
            tuple(
                str(jax.random.key_impl(leaf)) if is_key(leaf) else None
                for (_, leaf), role in zip(items, roles, strict=True)
                if role is Role.FROZEN
            ),
        )

    @property
    def like(self) -> Tree:
        """The shapes and dtypes of the free part."""
        return self.fill(self.free_shapes)

    def without_objects(self) -> Partition:
        """The same, with ``None`` for each leaf that is not an array, so that it can be hashed."""
        return dataclasses.replace(self, objects=(None,) * len(self.objects))

    def fill(self, leaves: Sequence[Any], role: Role = Role.FREE) -> Tree:
        """The part that holds these leaves."""
        supply = iter(leaves)
        return self.structure.unflatten(next(supply) if r is role else None for r in self.roles)

    def pick(self, leaves: Sequence[Any], role: Role = Role.FREE) -> list[Any]:
        """From one value for each leaf of the whole tree, those of one part."""
        return [leaf for leaf, r in zip(leaves, self.roles, strict=True) if r is role]

    def split(self, tree: Tree) -> tuple[Tree, Tree]:
        """The free part and the frozen part."""
        leaves = self.structure.flatten_up_to(tree)
        free, frozen = (
            self.fill([canonical(_without_key(leaf)) for leaf in self.pick(leaves, role)], role)
            for role in (Role.FREE, Role.FROZEN)
        )
        return free, frozen

    def merge(self, free: Tree, frozen: Tree) -> Tree:
        """The whole tree."""
        supply = {
            Role.FREE: iter(jax.tree.leaves(free)),
            Role.FROZEN: map(_as_key, jax.tree.leaves(frozen), self.generators, strict=True),
            Role.STATIC: iter(self.objects),
        }
        return self.structure.unflatten(next(supply[role]) for role in self.roles)

    @property
    def has_frozen(self) -> bool:
        """Whether the frozen part has any leaves."""
        return Role.FROZEN in self.roles

    def cut(self, vectors: Any) -> Tree:
        """The free part, from the last axis of ``vectors``."""
        pieces = zip(unravel(vectors, self.free_shapes), self.free_shapes, strict=True)
        return self.fill([piece.astype(like.dtype, copy=False) for piece, like in pieces])

    def from_vectors(self, vectors: Any, frozen: Tree) -> Tree:
        """The whole tree, with the free part `cut` from ``vectors``."""
        return self.merge(self.cut(vectors), frozen)


def _without_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if isinstance(leaf, Array) and is_key(leaf) else leaf


def _as_key(leaf: Any, generator: str | None) -> Any:
    if generator is None or isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    return jax.random.wrap_key_data(leaf, impl=generator)


def kind_of(leaf: Any) -> str:
    """NumPy's letter for the kind of a leaf's numbers, with "f" for all floats; else "O"."""
    if not is_array(leaf):  # A pandas Series, for one, converts.
        convertible = isinstance(leaf, int | float | complex) or hasattr(leaf, "__array__")
        return np.asarray(leaf).dtype.kind if convertible else "O"
    return "f" if jnp.issubdtype(leaf.dtype, jnp.floating) else getattr(leaf.dtype, "kind", "O")


def _role(leaf: Any, wanted: bool, integers: bool) -> Role:
    if wanted and kind_of(leaf) in ("fiu" if integers else "f"):
        return Role.FREE
    return Role.FROZEN if is_array(leaf) else Role.STATIC
