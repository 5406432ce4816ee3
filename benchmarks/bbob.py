"""COCO's BBOB suite through ask_tell, beside pycma with restarts.

Each solver gets one run of each problem, from the origin and with no bounds. Its score is the share
of COCO's 51 targets, from 100 down to 1e-8 above the optimum, that it reaches.
"""

import itertools
import math

import cma
import cocoex
import jax
import numpy as np

import jaxadapt as ja
from benchmarks.timing import options, table

TARGETS = np.logspace(2, -8, 51)
STEP_SIZE = 2.0  # A fifth of the domain, the usual start on this suite. Only pycma is told.
INSTANCES = {10: 3, 40: 1}  # Of each function, by dimension.
GROUPS = {
    "separable": range(1, 6),
    "moderate conditioning": range(6, 10),
    "high conditioning": range(10, 15),
    "multimodal, with structure": range(15, 20),
    "multimodal, weak structure": range(20, 25),
}


def weight_search(objective, dimension, seed):
    search = ja.ask_tell(np.zeros(dimension))
    state = search.init(jax.random.key(seed))
    while True:
        state = search.tell(state, objective(search.ask(state)))
        yield


def cma_es(objective, dimension, seed):
    """IPOP-CMA-ES: each restart doubles the population, and begins anywhere in the domain."""
    draws, start = np.random.default_rng(seed), np.zeros(dimension)
    for restart in itertools.count():
        population = (4 + int(3 * math.log(dimension))) * 2**restart
        settings = {"seed": seed + 10_000 * restart, "popsize": population, "verbose": -9}
        strategy = cma.CMAEvolutionStrategy(start, STEP_SIZE, settings)
        while not strategy.stop():
            points, losses = strategy.ask(), []
            for point in points:
                losses.append(objective(point))
                yield
            strategy.tell(points, losses)
        start = draws.uniform(-4, 4, dimension)


SOLVERS = {"jaxadapt": weight_search, "pycma": cma_es}
"""Generators that pause after each evaluation."""


def gaps(solver, function, dimension, instance, budgets):
    """How far the best loss is above the optimum, at each budget of evaluations."""
    problem = cocoex.BareProblem("bbob", function, dimension, instance)
    optimum, found = problem.best_value(), []

    def objective(point):
        loss = problem(point)
        found.append(loss - optimum)
        return loss

    for _ in solver(objective, dimension, 100 * function + instance):
        if len(found) == budgets[-1] or found[-1] <= TARGETS[-1]:
            break
    return [np.nanmin(found[:budget]) for budget in budgets]


def scores(functions, dimension, instances, budgets):
    """The share of targets reached, shaped (budgets, solvers)."""
    found = [
        [gaps(solver, f, dimension, n, budgets) for f in functions for n in range(1, instances + 1)]
        for solver in SOLVERS.values()
    ]
    return (np.array(found)[..., None] <= TARGETS).mean((1, 3)).T


def cells(shares):
    """Percentages, with the best at each budget in bold."""
    rows = np.round(100 * shares).astype(int)
    return [f"**{share}**" if share == row.max() else share for row in rows for share in row]


def main(argv=None):
    chosen = options(__doc__, [str(dimension) for dimension in INSTANCES], argv)
    efforts = (1, 2) if chosen.quick else (40, 200, 1000)  # Evaluations for each dimension.
    for dimension in map(int, chosen.sections):
        instances = 1 if chosen.quick else INSTANCES[dimension]
        budgets = [effort * dimension for effort in efforts]
        with jax.enable_x64():  # The last target is 1e-8 on losses of up to 1,000.
            shares = {
                name: scores(group, dimension, instances, budgets) for name, group in GROUPS.items()
            }
        shares["all 24"] = np.average(list(shares.values()), 0, list(map(len, GROUPS.values())))
        columns = [f"{name}, {budget:,}" for budget in budgets for name in SOLVERS]
        rows = ((name, *cells(share)) for name, share in shares.items())
        table((f"{dimension} dimensions", *columns), rows)


if __name__ == "__main__":
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Only makes each tell cheaper.
    main()
