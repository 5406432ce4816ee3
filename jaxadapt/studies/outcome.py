"""What `study` returns."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxadapt import storage
from jaxadapt.search.result import Result
from jaxadapt.search.status import Status
from jaxadapt.studies import figures, packing, statistics, tables
from jaxadapt.studies.cell import Cell, check_direction, places_of
from jaxadapt.studies.tables import Summary, Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Study:
    """Every run of a study. Print it for a ranking; ``study[name]`` is a cell's `Result`.

    A cell is one method at one combination of settings. It is named by its label, as printed, or
    by its method's name, which for a grid stands for the best of its cells.

    Attributes:
        cells: In the order given.
        seeds: The seed of each run of a cell.
        target: The task's, if it had one.
    """

    cells: list[Cell]
    seeds: np.ndarray
    target: float | None

    def __getitem__(self, name: str) -> Result:
        return self._cell(name).result

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each run: method, settings, seed, loss, status, evaluations and metrics."""
        names, rows = [status.name for status in Status], []
        for cell in self.cells:
            columns = {
                "seed": self.seeds.tolist(),
                "loss": cell.result.loss.tolist(),
                "status": [names[status] for status in cell.result.status.tolist()],
                "evaluations": cell.result.evaluations.tolist(),
                **{name: values.tolist() for name, values in cell.metrics.items()},
            }
            shared = {"method": cell.method, **cell.settings}
            runs = zip(*columns.values(), strict=True)
            rows += [shared | dict(zip(columns, run, strict=True)) for run in runs]
        return rows

    def summary(
        self, metric: str | None = None, *, higher_is_better: bool = False, confidence: float = 0.95
    ) -> Summary:
        """A printable list with a dict for each cell, the best first.

        Each has ``cell`` (its label), ``method`` and the settings; with a target, ``success_rate``
        and ``expected_evaluations``; and the median and interquartile mean of the loss and of each
        metric, as ``median_loss``, ``iqm_loss`` and so on. These are ``(value, low, high)``.

        Args:
            metric: Rank by the median of this. By default the order is by expected evaluations,
                which count failed runs too, or without a target by the median loss.
            higher_is_better: Whether a high value of ``metric`` is good.
            confidence: Of the intervals.
        """
        averages = {"median": statistics.median, "iqm": statistics.interquartile_mean}
        return Summary(
            self._row(cell, averages, metric if higher_is_better else None, confidence)
            for cell in self._ranked(self.cells, metric, higher_is_better)
        )

    def compare(
        self,
        a: str,
        b: str,
        metric: str | None = None,
        *,
        higher_is_better: bool = False,
        confidence: float = 0.95,
    ) -> Verdict:
        """Two cells seed by seed: the paired difference, and how often ``a`` beats ``b``.

        By default it compares the evaluations spent on reaching the target, with a failed run
        priced at the larger of the two budgets; without a target, the loss.
        """
        first, second = (self._cell(name, metric, higher_is_better) for name in (a, b))
        if metric is None and self.target is not None:
            price, metric = max(first.budget, second.budget), "evaluations"
            values = [np.where(c.solved, c.result.evaluations, price) for c in (first, second)]
        else:
            metric = metric or "loss"
            values = [first.measure(metric), second.measure(metric)]
        found = statistics.compare(
            values[0], values[1], higher_is_better=higher_is_better, confidence=confidence
        )
        return Verdict(first.label, second.label, metric, *found)

    def plot(
        self,
        kind: str | None = None,
        *,
        metric: str | None = None,
        setting: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the study, with bands or bars for the uncertainty. Returns the Axes.

        Args:
            kind: ``"solved"``, the share of runs at the target against evaluations; ``"curves"``,
                a metric's median and quartiles against evaluations; or ``"setting"``, a metric
                against a setting. By default it follows from the other arguments.
            metric: The loss, or one of the study's metrics. Against a setting it may also be
                ``"success_rate"``, the default if there is a target, or ``"expected_evaluations"``.
            setting: Which one, if the grids have several.
            ax: Where to draw; by default on a new figure.
        """
        return figures.drawing(self.cells, self.target is not None, kind, metric, setting)(ax=ax)

    def __repr__(self) -> str:
        cells, averages = self._ranked(self.cells), {"median": statistics.median}
        target = "" if self.target is None else f", to a loss of {self.target:.4g}"
        rows = Summary(self._row(cell, averages) for cell in cells[: tables.MOST_PRINTED])
        return (
            f"Study of {tables.counted(len(cells), 'cell')} on "
            f"{tables.counted(len(self.seeds), 'seed')}{target}. Best first, with 95% intervals.\n"
            f"{rows}{tables.rest(len(cells), 'summary()')}"
        )

    def _row(
        self, cell: Cell, averages: dict, rising: str | None = None, confidence: float = 0.95
    ) -> dict[str, Any]:
        row: dict[str, Any] = {"cell": cell.label, "method": cell.method, **cell.settings}
        if self.target is not None:
            row |= cell.rates(confidence)
        for name, values in cell.measures.items():
            for prefix, average in averages.items():
                row[f"{prefix}_{name}"] = average(
                    values, higher_is_better=name == rising, confidence=confidence
                )
        return row

    def _ranked(
        self, cells: list[Cell], metric: str | None = None, higher_is_better: bool = False
    ) -> list[Cell]:
        check_direction(metric, higher_is_better)

        def rank(cell: Cell) -> tuple[float, float]:
            values = cell.measure(metric or "loss")
            middle = statistics.median(values, higher_is_better=higher_is_better).value
            by_cost = metric is None and cell.solved.any()
            cost = cell.rates()["expected_evaluations"].value if by_cost else np.inf
            return cost, -middle if higher_is_better else middle

        return sorted(cells, key=rank)

    def _cell(self, name: str, metric: str | None = None, higher_is_better: bool = False) -> Cell:
        found = [self.cells[place] for place in places_of(self.cells, name)]
        return self._ranked(found, metric, higher_is_better)[0]


storage.register(
    Study,
    "Study",
    as_saved=("seeds", "target"),
    conversions={"cells": (packing.stack, packing.unstack)},
)
