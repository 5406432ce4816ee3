"""A study's conclusions, as plain data that prints well."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxadapt.studies.statistics import Estimate, LowerBound

MOST_PRINTED = 30
_MOST_TASK_COLUMNS = 8


class Summary(list[dict[str, Any]]):
    """A dict for each cell, the best first. It prints as a table of its estimates."""

    def __repr__(self) -> str:
        return _table(map(_texts, self))


class Summaries(list[dict[str, Any]]):
    """A dict for each task and cell. It prints as a table for each task."""

    def __repr__(self) -> str:
        tasks = itertools.groupby(self, key=lambda row: row["task"])
        return "\n\n".join(f"{_on_one_line(task)}\n{Summary(rows)}" for task, rows in tasks)


class Ranking(list[dict[str, Any]]):
    """A dict for each cell, the best first. It prints with a column for each of a few tasks."""

    def __repr__(self) -> str:
        def texts(row: dict[str, Any]) -> list[tuple[str, str]]:
            each = [(task, _three_digits(rank)) for task, rank in row["task_ranks"].items()]
            return _texts(row) + (each if len(each) <= _MOST_TASK_COLUMNS else [])

        return _table(map(texts, self))


class Verdict(NamedTuple):
    """Two cells, seed by seed. Differences are first minus second.

    Attributes:
        first: The label of one cell.
        second: The label of the other.
        metric: What was compared.
        mean_difference: With the paired t interval, widened for skew.
        median_difference: With a bootstrap interval.
        probability_of_improvement: That the first does better on the same seed; a tie counts half.
    """

    first: str
    second: str
    metric: str
    mean_difference: Estimate
    median_difference: Estimate
    probability_of_improvement: Estimate

    def __repr__(self) -> str:
        heading = _on_one_line(f"{self.first} against {self.second}, by {self.metric}")
        return (
            f"{heading}\n"
            f"  probability of improvement: {_shown(self.probability_of_improvement, '.1%')}\n"
            f"  mean difference: {_shown(self.mean_difference)}\n"
            f"  median difference: {_shown(self.median_difference)}"
        )


class SuiteVerdict(NamedTuple):
    """Two cells on several tasks, seed by seed.

    Attributes:
        first: The label of one cell.
        second: The label of the other.
        probability_of_improvement: That the first does better on the same seed, on a task drawn at
            random from these; a tie counts half.
        tasks: That probability on each task.
    """

    first: str
    second: str
    probability_of_improvement: Estimate
    tasks: dict[str, Estimate]

    def __repr__(self) -> str:
        lines = [
            f"{self.first} against {self.second}",
            f"  probability of improvement: {_shown(self.probability_of_improvement, '.1%')}",
            *(f"    on {task}: {_shown(chance, '.1%')}" for task, chance in self.tasks.items()),
        ]
        return "\n".join(map(_on_one_line, lines))


def counted(count: int, noun: str) -> str:
    """A number with its noun."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def rest(count: int, call: str) -> str:
    """The line that follows a table which was cut short, if it was."""
    return f"\n... and {count - MOST_PRINTED:,} more in {call}." if count > MOST_PRINTED else ""


def _texts(row: dict[str, Any]) -> list[tuple[str, str]]:
    """A row's label and estimates, each with the name of its column."""
    return [("cell", row["cell"])] + [
        (name, _shown(value, ".1%" if name == "success_rate" else None))
        for name, value in row.items()
        if isinstance(value, Estimate)
    ]


def _table(rows: Iterable[list[tuple[str, str]]]) -> str:
    lines: list[list[str]] = []
    for row in rows:
        lines = lines or [[_on_one_line(name) for name, _ in row]]
        lines.append([_on_one_line(text) for _, text in row])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )


def _on_one_line(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _shown(estimate: Estimate, form: str | None = None) -> str:
    value, low, high = (format(x, form) if form else _three_digits(x) for x in estimate)
    if isinstance(estimate, LowerBound):
        return f"> {low}"
    return f"{value} [{low}, {high}]"


def _three_digits(number: float) -> str:
    text = f"{number:.3g}"
    return f"{float(text):,.0f}" if math.isfinite(number) and 999 < abs(number) < 1e9 else text
