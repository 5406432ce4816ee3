"""One method at one combination of settings, on every seed."""

import reprlib
from typing import Any, NamedTuple

import numpy as np

from jaxadapt import storage
from jaxadapt.search.result import Result
from jaxadapt.search.status import Status
from jaxadapt.studies import statistics
from jaxadapt.studies.grid import Settings
from jaxadapt.studies.statistics import Estimate
from jaxadapt.studies.tables import MOST_PRINTED

RATES = ("success_rate", "expected_evaluations")


class Cell(NamedTuple):
    """The runs of one method at one combination of settings, in the order of the seeds."""

    label: str
    method: str
    settings: Settings
    result: Result
    metrics: dict[str, np.ndarray]
    """What each run's final parameters score."""
    budget: float
    """The evaluations that a run was allowed."""

    @property
    def solved(self) -> np.ndarray:
        """Whether each run reached the target."""
        return np.asarray(self.result.status) == Status.TARGET

    @property
    def measures(self) -> dict[str, np.ndarray]:
        """The loss, and each metric that is one number."""
        scalars = {name: values for name, values in self.metrics.items() if values.ndim == 1}
        return {"loss": np.asarray(self.result.loss), **scalars}

    def measure(self, name: str) -> np.ndarray:
        """One of the `measures`."""
        if name not in self.measures:
            raise ValueError(f"metric must be one of {list(self.measures)}, got {name!r}")
        return self.measures[name]

    def rates(self, confidence: float = 0.95) -> dict[str, Estimate]:
        """How often the target was reached, and at what cost."""
        return {
            "success_rate": statistics.success_rate(self.solved, confidence=confidence),
            "expected_evaluations": statistics.expected_evaluations(
                self.result.evaluations, self.solved, budget=self.budget, confidence=confidence
            ),
        }


storage.register(Cell, "Study.cell", as_saved=("label", "method", "settings", "metrics", "budget"))


def places_of(cells: list[Cell], name: str) -> list[int]:
    """Where the cells with this label or method stand."""
    places = [place for place, cell in enumerate(cells) if name in (cell.label, cell.method)]
    if not places:
        known = [cell.method for cell in cells] + [cell.label for cell in cells]
        names = ", ".join(map(repr, list(dict.fromkeys(known))[:MOST_PRINTED]))
        raise ValueError(f"no cell is called {reprlib.repr(name)}; the names include {names}")
    return places


def check_direction(metric: str | None, higher_is_better: bool) -> None:
    """Refuse a direction for the default order, which has its own."""
    if higher_is_better and metric is None:
        raise ValueError("higher_is_better describes a metric, so name one too")


def label(method: str, settings: Settings, digits: int = 4) -> str:
    """What tables and legends call a cell."""
    texts = (f"{name}={shown(value, digits)}" for name, value in settings.items())
    return f"{method} ({', '.join(texts)})" if settings else method


def shown(setting: Any, digits: int = 4) -> str:
    """A setting's value in a label."""
    return f"{setting:.{digits}g}" if isinstance(setting, float) else str(setting)
