"""What `study` returns for several tasks."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxadapt import storage
from jaxadapt.studies import figures, plots, ranks, statistics, tables
from jaxadapt.studies.cell import Cell, check_direction, places_of
from jaxadapt.studies.outcome import Study
from jaxadapt.studies.tables import Ranking, SuiteVerdict, Summaries

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Suite:
    """A study of several tasks. Print it for a ranking; ``suite[task]`` is that task's `Study`.

    Tasks are combined by ranks alone, so their units do not matter and each counts alike. An
    interval allows for other seeds on these same tasks, and says nothing of other tasks.

    Attributes:
        studies: A Study for each task's name, all with the same cells and seeds.
    """

    studies: dict[str, Study]

    def __post_init__(self) -> None:
        if not isinstance(self.studies, dict) or not all(
            isinstance(name, str) and isinstance(one, Study) for name, one in self.studies.items()
        ):
            raise TypeError("studies must be a dict from the names of tasks to Studies")
        if not self.studies:
            raise ValueError("studies must hold at least one task")
        first, labels = next(iter(self.studies)), [cell.label for cell in self._cells]
        for name, one in self.studies.items():
            if [cell.label for cell in one.cells] != labels:
                raise ValueError(f"tasks {first!r} and {name!r} differ in their cells")
            if not np.array_equal(one.seeds, self.seeds):
                raise ValueError(f"tasks {first!r} and {name!r} differ in their seeds")

    @property
    def seeds(self) -> np.ndarray:
        """The seed of each run of a cell, on every task."""
        return next(iter(self.studies.values())).seeds

    def __getitem__(self, task: str) -> Study:
        if task not in self.studies:
            known = reprlib.repr(list(self.studies))
            raise ValueError(f"no task is called {reprlib.repr(task)}; the tasks are {known}")
        return self.studies[task]

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each run: ``task``, then all that `Study.rows` gives."""
        return [{"task": task, **row} for task, one in self.studies.items() for row in one.rows()]

    def summary(
        self, metric: str | None = None, *, higher_is_better: bool = False, confidence: float = 0.95
    ) -> Summaries:
        """Each task's `Study.summary` in turn, as one printable list. Each dict gains ``task``."""
        rows = Summaries()
        for task, one in self.studies.items():
            with naming(task):
                found = one.summary(
                    metric, higher_is_better=higher_is_better, confidence=confidence
                )
            rows += [{"task": task, **row} for row in found]
        return rows

    def ranking(
        self, metric: str | None = None, *, higher_is_better: bool = False, confidence: float = 0.95
    ) -> Ranking:
        """A printable list with a dict for each cell, the best across the tasks first.

        On each task and seed the cells are ranked from 1, the best. Each dict has ``cell``,
        ``method`` and the settings; ``mean_rank``, over all tasks and seeds, as ``(value, low,
        high)``; and ``task_ranks``, the mean rank on each task.

        Args:
            metric: Rank by this, which every task must have. By default, runs that reached the
                target come first, by their evaluations, and then the others, by their loss.
            higher_is_better: Whether a high value of ``metric`` is good.
            confidence: Of the intervals.
        """
        cells = self._cells
        found = self._ranks(list(range(len(cells))), metric, higher_is_better)
        rows: Iterator[dict[str, Any]] = (
            {
                "cell": cell.label,
                "method": cell.method,
                **cell.settings,
                # A seed has one key on every task, so seeds are independent and runs are not.
                "mean_rank": statistics.bounded_mean(
                    own.mean(0), 1, len(cells), confidence=confidence
                ),
                "task_ranks": dict(zip(self.studies, own.mean(1).tolist(), strict=True)),
            }
            for cell, own in zip(cells, found, strict=True)
        )
        return Ranking(sorted(rows, key=lambda row: row["mean_rank"].value))

    def compare(
        self,
        a: str,
        b: str,
        metric: str | None = None,
        *,
        higher_is_better: bool = False,
        confidence: float = 0.95,
    ) -> SuiteVerdict:
        """How often ``a`` beats ``b`` on the same task and seed, in the order of `ranking`.

        A grid's name stands for its one cell that ranks best across the tasks.
        """
        pair = [self._place(name, metric, higher_is_better) for name in (a, b)]
        wins = 2 - self._ranks(pair, metric, higher_is_better)[0]
        overall, *each = (
            statistics.bounded_mean(some, 0, 1, confidence=confidence)
            for some in (wins.mean(0), *wins)
        )
        first, second = (self._cells[place].label for place in pair)
        return SuiteVerdict(first, second, overall, dict(zip(self.studies, each, strict=True)))

    def plot(
        self, kind: str | None = None, *, metric: str | None = None, setting: str | None = None
    ) -> Figure:
        """Draw each task's `Study.plot` as a panel, over one legend. Returns the Figure."""
        drawings = {}
        for task, one in self.studies.items():
            with naming(task):
                has_target = one.target is not None
                drawings[task] = figures.drawing(one.cells, has_target, kind, metric, setting)
        return plots.panels(drawings)

    def plot_ranking(
        self, metric: str | None = None, *, higher_is_better: bool = False, ax: Axes | None = None
    ) -> Axes:
        """Draw the mean ranks of `ranking` with their intervals, best on top. Returns the Axes."""
        rows = self.ranking(metric, higher_is_better=higher_is_better)
        means = {row["cell"]: row["mean_rank"] for row in rows}
        return plots.mean_ranks(means, looks=figures.cell_looks(self._cells), ax=ax)

    def __repr__(self) -> str:
        rows = self.ranking()
        return (
            f"Study of {tables.counted(len(rows), 'cell')} on "
            f"{tables.counted(len(self.studies), 'task')} and "
            f"{tables.counted(len(self.seeds), 'seed')}. Best first, with 95% intervals.\n"
            f"{Ranking(rows[: tables.MOST_PRINTED])}{tables.rest(len(rows), 'ranking()')}"
        )

    @property
    def _cells(self) -> list[Cell]:
        """The first task's, for the names and settings that all tasks share."""
        return next(iter(self.studies.values())).cells

    def _ranks(self, places: list[int], metric: str | None, higher_is_better: bool) -> np.ndarray:
        """Of these cells among themselves, shaped (cells, tasks, seeds)."""
        check_direction(metric, higher_is_better)
        found = []
        for task, one in self.studies.items():
            with naming(task):
                cells = [one.cells[place] for place in places]
                found.append(ranks.of_runs(cells, metric, higher_is_better))
        return np.stack(found, axis=1)

    def _place(self, name: str, metric: str | None, higher_is_better: bool) -> int:
        places, every = places_of(self._cells, name), list(range(len(self._cells)))
        if len(places) == 1:
            return places[0]
        return places[self._ranks(every, metric, higher_is_better)[places].mean((1, 2)).argmin()]


storage.register(Suite, "Suite")


@contextlib.contextmanager
def naming(name: str, kind: str = "task") -> Iterator[None]:
    """Add to an error the task or the method that it concerns."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This concerns the {kind} {name!r}.")
        raise
