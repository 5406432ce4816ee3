"""Weighted rows in float64: their standardisation, their splits and their batches."""

from typing import Any, NamedTuple

import numpy as np

from jaxadapt.tasks.scaling import Affine, Scaling, affine, measure

Arrays = list[np.ndarray]


class Table(NamedTuple):
    """Rows of features, their targets (labels, flags or values), and positive weights."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.x)

    @property
    def has_labels(self) -> bool:
        """Whether the targets are class numbers."""
        return self.y.ndim == 1

    @property
    def has_flags(self) -> bool:
        """Whether a target is a row that says which of several labels apply."""
        return self.y.dtype == bool

    def take(self, chosen: np.ndarray) -> Table:
        """Some of the rows."""
        return Table(*(column[chosen] for column in self))

    def join(self, other: Table) -> Table:
        """These rows, then the other's."""
        return Table(*map(np.concatenate, zip(self, other, strict=True)))

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        """``count`` row numbers in random order, each row as often as its weight says, within one.

        This is systematic resampling. Unlike weights on the loss, it keeps the batches full of
        the rows that matter, however uneven the weights are.
        """
        edges = np.cumsum(self.weights)
        marks = (np.arange(count) + random.random()) * (edges[-1] / count)
        return random.permutation(np.searchsorted(edges[:-1], marks, side="right"))

    def split(self, random: np.random.Generator, fraction: float) -> tuple[Table, Table]:
        """Rows to train on, and a ``fraction`` held out from each class alike."""
        order = random.permutation(self.size)
        if self.has_labels:
            order = order[np.argsort(self.y[order], kind="stable")]
            order = np.delete(order, np.unique(self.y[order], return_index=True)[1])  # Keep one.
        count = round(fraction * self.size)
        if not 2 <= count <= min(len(order), self.size - 1):
            raise ValueError(
                f"validation_fraction={fraction} of {self.size} sample(s) must hold out two rows "
                "or more and leave some to train on; change it, or set early_stopping=False"
            )
        held = np.zeros(self.size, bool)
        held[order[np.linspace(0, len(order) - 1, count).astype(int)]] = True
        return self.take(~held), self.take(held)


def scaling_of(table: Table) -> Scaling:
    """The units of the features, and of the targets if they are values."""
    weights = table.weights / table.weights.mean()
    x, y = (
        affine(measure(values, weights), always=True) if values.dtype.kind == "f" else None
        for values in (table.x, table.y)
    )
    return Scaling(x, y)


def standardised(table: Table, scaling: Any, width: int) -> Table:
    """The table as the network reads it: in float32, with zero columns up to ``width``."""
    x = np.zeros((table.size, width), np.float32)
    x[:, : table.x.shape[1]] = scaling.x.standardise(table.x)
    if scaling.y is None:
        return Table(x, table.y.astype(np.int32), table.weights)
    return Table(x, scaling.y.standardise(table.y).astype(np.float32), table.weights)


Units = Affine
"""The name under which estimators that were pickled by 0.1.0 hold their scaling."""
