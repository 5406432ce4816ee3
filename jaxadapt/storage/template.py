"""Pouring loaded data into the types of a template, the ``like`` of `load`."""

import numbers
from typing import Any

from jaxadapt.storage import nodes


def restore(saved: Any, like: Any, where: str = nodes.ROOT) -> Any:
    """The leaves of ``saved`` in the containers of ``like``, with the functions of ``like``."""
    wanted = nodes.branch(like)
    if wanted is None and callable(like) and (saved is None or callable(saved)):
        return like if saved is None else saved
    if (is_saved := _describe(saved)) != (is_wanted := _describe(like)):
        hint = ""
        if type(saved) in nodes.BY_CLASS:
            hint = f" Pass a {type(saved).__name__} as like."
        raise ValueError(f"{where} is {is_saved} in the file, but {is_wanted} in like.{hint}")
    found = nodes.branch(saved)
    if wanted is None or found is None:
        return saved
    if isinstance(found.children, dict):
        for side, has, lacks in (
            ("like", wanted.children, found.children),
            ("the file", found.children, wanted.children),
        ):
            for label in has:
                if label not in lacks:
                    raise ValueError(f"{nodes.below(where, label)} is only in {side}.")
    as_saved = nodes.BY_CLASS[type(like)].as_saved if type(like) in nodes.BY_CLASS else frozenset()
    values = {
        label: found.children[label]
        if label in as_saved
        else restore(found.children[label], child, nodes.below(where, label))
        for label, child in nodes.items(wanted.children)
    }
    if type(like) is dict:
        return {label: values[label] for label in found.children}
    return wanted.rebuild(list(values.values()))


def _describe(node: Any) -> str:
    """What must agree between a saved node and its template, in words."""
    if type(node) in nodes.BY_CLASS:
        return f"a {nodes.BY_CLASS[type(node)].name}"
    if (branch := nodes.branch(node)) is not None:
        if isinstance(branch.children, list):
            return f"a sequence of {len(branch.children)}"
        return "a node with named fields"
    if isinstance(node, numbers.Number) or hasattr(node, "shape"):
        return f"an array of shape {tuple(getattr(node, 'shape', ()))}"
    if callable(node):
        return "a function"
    return "None" if node is None else f"a {type(node).__name__}"
