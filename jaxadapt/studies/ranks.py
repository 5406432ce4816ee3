"""Ranks of cells on one task, seed by seed. They are free of the task's units."""

import numpy as np

from jaxadapt.studies import statistics
from jaxadapt.studies.cell import Cell


def of_runs(cells: list[Cell], metric: str | None, higher_is_better: bool) -> np.ndarray:
    """Each run's rank among those of its seed, shaped (cells, seeds).

    The best is 1, and ties share the mean of their ranks. Without a metric, the runs that reached
    the target come first, by their evaluations, and then the others, by their loss.
    """
    from scipy import stats

    values = np.array(
        [statistics.scores(c.label, c.measure(metric or "loss"), higher_is_better) for c in cells]
    )
    ranks = stats.rankdata(-values if higher_is_better else values, axis=0)
    if metric is not None:
        return ranks
    spent = stats.rankdata([cell.result.evaluations for cell in cells], axis=0)
    solved = np.array([cell.solved for cell in cells])
    return stats.rankdata(np.where(solved, spent, len(cells) + ranks), axis=0)
