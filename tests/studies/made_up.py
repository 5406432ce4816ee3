"""Studies whose outcomes a test chooses, so that nothing need be run."""

import numpy as np

import jaxadapt as ja
from jaxadapt.studies.cell import Cell, label
from jaxadapt.studies.suite import Suite


def cell(method, loss, evaluations=None, **settings):
    """A run with a loss of 0 has reached the target."""
    loss = np.asarray(loss, float)
    spent = np.full(len(loss), 100) if evaluations is None else np.asarray(evaluations)
    status = np.where(loss == 0, ja.Status.TARGET, ja.Status.BUDGET)
    history = {"step": np.outer(spent, [0, 1]), "loss": np.column_stack([loss + 1, loss])}
    result = ja.Result(loss, loss, status, spent, spent, history, loss, method, 0)
    return Cell(label(method, settings), method, settings, result, {}, 100.0)


def study(cells, target=0.0):
    return ja.Study(cells, np.arange(len(cells[0].result.loss)), target)


def suite(**tasks):
    """Each task is a row of losses for each of the methods a, b, c and so on."""
    return Suite(
        {
            task: study(list(map(cell, "abcdefgh", losses, strict=False)), None)
            for task, losses in tasks.items()
        }
    )
