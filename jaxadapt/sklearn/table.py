"""Weighted rows in float64: their standardisation, their splits and their batches."""

from typing import NamedTuple

import numpy as np

Arrays = list[np.ndarray]


class Table(NamedTuple):
    """Rows of features, their targets (labels, or rows of values), and positive weights."""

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

    def take(self, chosen: np.ndarray) -> "Table":
        """Some of the rows."""
        return Table(*(column[chosen] for column in self))

    def join(self, other: "Table") -> "Table":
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

    def split(self, random: np.random.Generator, fraction: float) -> tuple["Table", "Table"]:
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


class Units(NamedTuple):
    """``standardised = (raw - mean) / scale``, for each column."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> "Units":
        """The weighted means and deviations. A constant column is scaled by its size, or by 1."""
        shares, size = weights / weights.sum(), abs(values).max(0)
        size[size == 0] = 1
        offsets = values / size  # So that no square overflows or vanishes.
        first = offsets[0].copy()
        offsets -= first  # So that a constant column is exactly zero.
        mean = shares @ offsets
        offsets -= mean
        deviation = np.sqrt(shares @ np.square(offsets, out=offsets))
        varies = deviation > 4 * np.finfo(float).eps
        return cls((first + mean) * size, np.where(varies, deviation, 1) * size)

    def standardise(self, raw: np.ndarray) -> np.ndarray:
        """Raw values in these units."""
        return (raw - self.mean) / self.scale


class Scaling(NamedTuple):
    """The units of the features, and of the targets unless they are labels."""

    x: Units
    y: Units | None

    @classmethod
    def of(cls, table: Table) -> "Scaling":
        """Measure a table."""
        y = None if table.has_labels else Units.of(table.y, table.weights)
        return cls(Units.of(table.x, table.weights), y)

    def standardise(self, table: Table, width: int) -> Table:
        """The table as the network reads it: in float32, with zero columns up to ``width``."""
        x = np.zeros((table.size, width), np.float32)
        x[:, : table.x.shape[1]] = self.x.standardise(table.x)
        if self.y is None:
            return Table(x, table.y.astype(np.int32), table.weights)
        return Table(x, self.y.standardise(table.y).astype(np.float32), table.weights)

    def fold(self, weights: Arrays, biases: Arrays) -> tuple[Arrays, Arrays]:
        """The weights and the biases of the same network for raw data."""
        weights = [weights[0][: len(self.x.mean)] / self.x.scale[:, None], *weights[1:]]
        biases = [biases[0] - self.x.mean @ weights[0], *biases[1:]]
        if self.y is not None:
            weights[-1] = weights[-1] * self.y.scale
            biases[-1] = biases[-1] * self.y.scale + self.y.mean
        return weights, biases
