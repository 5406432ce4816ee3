"""A study's conclusions, as plain data that prints well."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxadapt.studies.statistics import Estimate, LowerBound


class Summary(list[dict[str, Any]]):
    """A dict for each cell, the best first. It prints as a table of its estimates."""

    def __repr__(self) -> str:
        return table(self)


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
        return (
            f"{self.first} against {self.second}, by {self.metric}\n"
            f"  probability of improvement: {_shown(self.probability_of_improvement, '.1%')}\n"
            f"  mean difference: {_shown(self.mean_difference)}\n"
            f"  median difference: {_shown(self.median_difference)}"
        )


def table(rows: Iterable[dict[str, Any]]) -> str:
    """Each row's label and estimates, in columns under their names."""
    lines: list[list[str]] = []
    for row in rows:
        estimates = {name: value for name, value in row.items() if isinstance(value, Estimate)}
        lines = lines or [["cell", *map(_on_one_line, estimates)]]
        texts = (_shown(e, ".1%" if n == "success_rate" else None) for n, e in estimates.items())
        lines.append([_on_one_line(row["cell"]), *texts])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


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
