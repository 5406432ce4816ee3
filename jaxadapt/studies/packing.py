"""A study's cells as a few arrays, so that a file's nodes do not grow with their number."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt import storage
from jaxadapt.studies.cell import Cell
from jaxadapt.trees import is_array, is_key


class Stack(NamedTuple):
    """Cells whose results have the same structure and shapes."""

    places: np.ndarray
    """Where each stands in the study."""
    descriptions: np.ndarray
    """The UTF-8 of a JSON list, with each cell's label, method, settings and budget."""
    result: Any
    metrics: dict[str, np.ndarray]


storage.register(Stack, "Study.stack")


def stack(cells: list[Cell]) -> list[Stack]:
    """Join the cells' arrays along a new first axis."""
    groups: dict[Any, list[int]] = {}
    for place, cell in enumerate(cells):
        leaves, structure = jax.tree.flatten((cell.result, cell.metrics))
        kinds = tuple((leaf.shape, leaf.dtype) if is_array(leaf) else None for leaf in leaves)
        groups.setdefault((structure, kinds), []).append(place)

    def join(first: Any, *rest: Any) -> Any:
        if not is_array(first):
            return first
        return (jnp if is_key(first) else np).stack([first, *rest])

    stacks = []
    for places in groups.values():
        some = [cells[place] for place in places]
        text = json.dumps([[cell.label, cell.method, cell.settings, cell.budget] for cell in some])
        result = jax.tree.map(join, *(cell.result for cell in some))
        metrics = {name: join(*(cell.metrics[name] for cell in some)) for name in some[0].metrics}
        stacks.append(
            Stack(np.array(places), np.frombuffer(text.encode(), np.uint8), result, metrics)
        )
    return stacks


def unstack(stacks: list) -> list[Cell]:
    """The cells that `stack` was given. Format 1 holds them unstacked."""
    if all(isinstance(one, Cell) for one in stacks):
        return list(stacks)
    cells = {}
    for places, descriptions, result, metrics in stacks:
        described = zip(places.tolist(), json.loads(descriptions.tobytes()), strict=True)
        for row, (place, (label, method, settings, budget)) in enumerate(described):
            one = jax.tree.map(lambda leaf, row=row: leaf[row] if is_array(leaf) else leaf, result)
            scores = {name: values[row] for name, values in metrics.items()}
            cells[place] = Cell(label, method, settings, one, scores, budget)
    return [cells[place] for place in range(len(cells))]
