"""Evaluations to a target loss: default weight search beside the best of a grid of evosax."""

import jax
import numpy as np

import jaxadapt as ja
from benchmarks import tasks, timing
from benchmarks.strategies import Evosax, Setting

TASKS = {make.__name__: make for make in (tasks.parity, tasks.iris, tasks.sine, tasks.rosenbrock)}
GRID = [
    Setting(strategy, population, std)
    for strategy, population in [
        ("CR_FM_NES", 8),
        ("CR_FM_NES", 6),
        ("CR_FM_NES", 16),
        ("CMA_ES", 8),
    ]
    for std in (0.1, 0.3, 0.03)
]
BUDGET = 20_000
COLUMNS = "task", "target", "jaxadapt", "solved", "evosax", "evosax's best setting", "ratio"


def to_target(run):
    """The evaluations that each restart took; inf if it never got there."""
    return np.where(np.asarray(run.status) == ja.Status.TARGET, run.evaluations, np.inf)


def count(evaluations):
    return f"{evaluations:,.0f}" if np.isfinite(evaluations) else f"over {BUDGET:,}"


def compare(task, grid, restarts):
    """The grid is judged on a quarter as many restarts, and its winner runs on fresh ones."""
    # Through `minimize`, both sides see the same black box: `fit` would also scale the targets.
    options = {"steps": BUDGET, "restarts": restarts, "target": task.target}
    ours = to_target(ja.minimize(jax.random.key(0), task.loss, task.start, **options))

    peer, keys = Evosax(task), jax.random.split(jax.random.key(1), restarts // 4)
    best, least = grid[0], BUDGET
    for setting in grid:
        median = np.median(peer.run(setting, keys, least, share=0.5))
        best, least = (setting, median) if median < least else (best, least)
    keys = jax.random.split(jax.random.key(2), restarts)
    theirs = np.median(peer.run(best, keys, BUDGET, share=0.5))
    return (
        task.name,
        f"{task.target:g}",
        count(np.median(ours)),
        f"{np.isfinite(ours).sum()} of {restarts}",
        count(theirs),
        best,
        f"{theirs / np.median(ours):.2f}x",
    )


def main(argv=None):
    options = timing.options(__doc__, TASKS, argv)
    grid, restarts = (GRID[:1], 16) if options.quick else (GRID, 64)
    timing.table(COLUMNS, (compare(TASKS[name](), grid, restarts) for name in options.sections))


if __name__ == "__main__":
    main()
