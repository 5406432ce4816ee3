"""The types that a file may name, and how a node of a tree is taken apart."""

import dataclasses
import enum
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

Children = dict[Any, Any] | list[Any]

ROOT = "tree"
"""What messages and tensor names call the whole tree."""


class Registration(NamedTuple):
    """A type that files may name."""

    cls: type
    name: str
    fields: tuple[str, ...]
    as_saved: frozenset[str]
    conversions: dict[str, tuple[Callable, Callable]]
    """For a field that is stored in another form, the functions to and from that form."""
    whole: bool
    """Whether it is of no use without its functions, so that none may be left to ``like``."""


class Branch(NamedTuple):
    """An inner node: its children by name or position, and how to rebuild it from others."""

    children: Children
    rebuild: Callable[[list[Any]], Any]


BY_NAME: dict[str, Registration] = {}
BY_CLASS: dict[type, Registration] = {}
CONSTANTS: dict[str, Any] = {}
"""Our own functions, which a file may name."""


def register[Class: type](
    cls: Class,
    name: str,
    *,
    as_saved: Iterable[str] = (),
    conversions: dict[str, tuple[Callable, Callable]] | None = None,
    whole: bool = False,
) -> Class:
    """Let a dataclass, NamedTuple or Enum load as itself, with no ``like``. Returns ``cls``.

    Args:
        cls: Its fields are stored by name (an Enum by value), so a field added later needs only
            a default for older files to load.
        name: What files call the type. It must never change.
        as_saved: Fields that ``load(like=...)`` takes from the file without looking at ``like``,
            such as a history, whose length a user cannot know beforehand.
        conversions: For a field to store in another form, the functions to and from that form.
        whole: Whether to refuse an object that holds a function which a file cannot name.
    """
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        fields = tuple(field.name for field in dataclasses.fields(cls) if field.init)
    elif isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        fields = cls._fields
    elif isinstance(cls, enum.EnumType):
        fields = ()
    else:
        raise TypeError(f"cls must be a dataclass, NamedTuple or Enum, got {cls!r}.")
    entry = Registration(cls, name, fields, frozenset(as_saved), conversions or {}, whole)
    if not entry.as_saved <= set(fields):
        raise ValueError(f"as_saved must name fields of {cls.__name__}, which has {fields}.")
    # Compared by name, because reloading a module or a notebook cell defines the class anew.
    holder = BY_NAME.get(name, entry).cls
    if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"name {name!r} is taken by {holder.__qualname__}. Choose another.")
    BY_NAME[name] = BY_CLASS[cls] = entry
    return cls


def branch(node: Any) -> Branch | None:
    """One level of a container, a registered type or any other pytree; None for a leaf."""
    cls = type(node)
    if cls in (list, tuple):
        return Branch(list(node), cls)
    if cls is dict:  # JAX would sort the keys.
        return Branch(node, lambda values: dict(zip(node, values, strict=True)))
    if node is None or isinstance(node, enum.Enum):
        return None
    if cls in BY_CLASS:
        fields = BY_CLASS[cls].fields
        return Branch(
            {field: getattr(node, field) for field in fields},
            lambda values: cls(**dict(zip(fields, values, strict=True))),
        )
    structure: Any
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if structure.node_data() is None:
        return None
    named = {_label(path[0]): child for path, child in pairs}
    by_position = any(isinstance(path[0], _POSITIONS) for path, _ in pairs)
    if by_position or len(named) < len(pairs):
        return Branch([child for _, child in pairs], structure.unflatten)
    return Branch(named, structure.unflatten)


def items(children: Children) -> Iterable[tuple[Any, Any]]:
    """Each child with its name or position."""
    return children.items() if isinstance(children, dict) else enumerate(children)


def below(where: str, label: Any) -> str:
    """The place of a child, as messages and tensor names spell it."""
    if isinstance(label, int) and label.bit_length() > 64:  # Python refuses to print a huge int.
        return f"{where}[...]"
    return f"{where}[{reprlib.repr(label)}]"


_POSITIONS = (jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey)


def _label(key: Any) -> Any:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name
    return key.key if isinstance(key, jax.tree_util.DictKey) else str(key)
