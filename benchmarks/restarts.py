"""Many restarts of a small network, against evosax and mlrose-ky."""

import functools

import jax
import numpy as np

import jaxadapt as ja
from benchmarks import tasks, timing
from benchmarks.evaluations import BUDGET, to_target
from benchmarks.strategies import PLAIN, Evosax, Setting, launches

STEP_SIZE = 0.03
CLIMBING = Setting("HillClimbing", 1, STEP_SIZE / 3**0.5)  # The deviation of our uniform steps.
SOLVERS = [
    *(Setting("HillClimbing", 1, std) for std in (0.012, 0.016, 0.02)),
    *(Setting("CR_FM_NES", population, 0.1) for population in (8, 16)),
    Setting("SNES", 8, 0.1),
]
SHARE = 0.9


def trials(task, restarts, steps, engine="auto"):
    """Trials a second of plain hill climbing, which neither side stops early."""
    key, method = jax.random.key(0), ja.classic.weight_search(STEP_SIZE)
    peer, keys = Evosax(task._replace(target=0.0)), jax.random.split(key, restarts)
    best = peer.fastest_launch(CLIMBING, keys, steps // 10, launches())
    calls = {one: functools.partial(peer.run, CLIMBING, keys, steps, one) for one in (PLAIN, best)}
    calls["ours"] = lambda: task.search(
        key, method=method, steps=steps, restarts=restarts, engine=engine
    )
    timings = timing.side_by_side(calls)
    ours = timings.pop("ours").warm
    for launch, theirs in timings.items():
        yield timing.race(
            f"Trials on {task.name}, {restarts:,} restarts: {launch.kind} evosax",
            ours,
            theirs.warm,
            f"HillClimbing; {launch}",
            lambda seconds: f"{timing.figure(restarts * steps / seconds / 1e6)} million/s",
        )


def _enough_steps(run):
    return int(np.quantile(run.steps, SHARE, method="higher"))


def solving(restarts, grid):
    """Each side gets just the budget with which 90% of its restarts solve parity."""
    task, key = tasks.parity(), jax.random.key(0)
    search = functools.partial(task.search, key, restarts=restarts, target=task.target)
    steps = _enough_steps(search(steps=BUDGET))

    peer, keys = Evosax(task), jax.random.split(key, restarts)
    sample, tuned = keys[: max(restarts // 8, 32)], launches()[-1]

    def cost(setting):
        peer.run(setting, sample, 0, tuned)
        return timing.clock(lambda: peer.run(setting, sample, BUDGET, tuned, SHARE))[0]

    best = min(grid, key=cost)
    calls = {"ours": lambda: search(steps=steps)}
    for launch in PLAIN, peer.fastest_launch(best, keys, 200, launches()):
        calls[launch] = functools.partial(peer.run, best, keys, BUDGET, launch, SHARE)
    timings = timing.side_by_side(calls)
    ours = timings.pop("ours").warm
    for launch, theirs in timings.items():
        yield timing.race(
            f"90% of {restarts:,} restarts solve parity: {launch.kind} evosax",
            ours,
            theirs.warm if np.isfinite(theirs.result).mean() >= SHARE else np.inf,
            f"{best}; {launch}",
        )


def mlrose(restarts, step_sizes):
    """mlrose-ky moves one weight by a fixed step, in NumPy, one restart after another."""
    import mlrose_ky  # Only this section needs it.

    task, key = tasks.parity(), jax.random.key(0)
    starts = np.asarray(jax.vmap(task.start)(jax.random.split(key, restarts)), float)

    def climb(step_size):
        fitness = mlrose_ky.CustomFitness(task.loss, "continuous")
        problem = mlrose_ky.ContinuousOpt(starts.shape[1], fitness, False, -1e9, 1e9, step_size)
        problem.can_stop = lambda: problem.get_adjusted_fitness() <= task.target
        for seed, start in enumerate(starts, 1):
            # After 500 failures, nearly all of the 98 neighbours have been tried.
            mlrose_ky.random_hill_climb(problem, 500, BUDGET, init_state=start, random_state=seed)
            yield problem.can_stop()

    def per_solution(seconds, solved):
        return seconds / sum(solved) if any(solved) else np.inf

    theirs = {size: per_solution(*timing.clock(lambda s=size: [*climb(s)])) for size in step_sizes}
    best = min(theirs, key=theirs.get)
    ours = timing.measure(
        lambda: task.search(key, steps=BUDGET, restarts=restarts, target=task.target)
    )
    yield timing.race(
        f"Time for each solution of parity, {restarts} restarts: mlrose-ky",
        per_solution(ours.warm, np.isfinite(to_target(ours.result))),
        theirs[best],
        f"`random_hill_climb`, step {best:g}",
    )


def main(argv=None):
    options = timing.options(__doc__, ("parity", "iris", "solving", "mlrose"), argv)
    quick = options.quick
    restarts = 128 if quick else 1024
    sections = {
        "parity": trials(tasks.parity(), restarts, 200 if quick else 4000),
        "iris": trials(tasks.iris(), restarts, 200 if quick else 2000),
        "solving": solving(restarts, SOLVERS[:1] if quick else SOLVERS),
        "mlrose": mlrose(2, [0.03]) if quick else mlrose(16, [0.01, 0.03, 0.1]),
    }
    timing.table(timing.RACE_COLUMNS, (row for name in options.sections for row in sections[name]))


if __name__ == "__main__":
    main()
