"""Time on Fashion-MNIST, 784-128-10 with tanh, against ``jax.grad`` with Adam and evosax."""

import functools
import itertools
import math
import statistics

import jax

import jaxadapt as ja
from benchmarks import autodiff, evolved_network, tasks, timing
from benchmarks.evolved_network import Setting
from examples import fashion_data

SIZES = 784, 128, 10
NET = ja.mlp(SIZES)
BATCH_SIZES = 512, 256
RATES = 3e-3, 6e-3, 1.5e-3
LADDER = 10, 15, 20, 30, 45, 70, 100, 150, 230, 350, 470, 600, 750, 950, 1200, 1600, 2400
TOY_STRATEGIES = [Setting("Open_ES", 32, 256, 0.01, 0.01, 20)]
STRATEGIES = [
    Setting("Open_ES", 128, 512, 0.003, 0.007, 400),
    Setting("Open_ES", 128, 512, 0.003, 0.007, 240),
    Setting("Open_ES", 128, 512, 0.001, 0.007, 280),
    Setting("Open_ES", 128, 1024, 0.003, 0.007, 200),
    Setting("Open_ES", 64, 512, 0.003, 0.005, 480),
    Setting("Open_ES", 256, 512, 0.003, 0.01, 160),
    Setting("PGPE", 128, 512, 0.003, 0.007, 280),
]


def searched(data, seed, **budget):
    """One whole call: its checks, its scaling and its final score are on the clock."""
    return ja.fit(jax.random.key(seed), NET, *data[:2], loss=ja.cross_entropy, **budget).best


def derived(data, seed, **budget):
    return autodiff.train(jax.random.key(seed), SIZES, *data[:2], **budget)


def cost(data, budgets, label=""):
    """The same steps of 512 patterns on both sides."""
    for steps in budgets:
        calls = {
            train: functools.partial(train, data, 0, steps=steps, batch_size=512)
            for train in (searched, derived)
        }
        mine, theirs = timing.side_by_side(calls).values()
        reached = [f"{tasks.accuracy(NET, one.result, *data[2:]):.1%}" for one in (mine, theirs)]
        yield timing.race(
            f"Fashion-MNIST, {steps:,} steps{label}: `jax.grad` + Adam",
            mine.warm,
            theirs.warm,
            f"rate 0.003, reaching {reached[1]} to our {reached[0]}",
        )


def least_time(train, data, goal, grid, ladder):
    """The quickest run that ends at the goal for two seeds of three, and its settings.

    The rate decays over the run, so each length on the ladder is a run of its own.
    """
    best = math.inf, "none of the grid"
    for settings in grid:
        for steps in ladder:
            call = functools.partial(train, data, steps=steps, **settings)
            if tasks.accuracy(NET, call(0), *data[2:]) < goal - 0.005:  # This also compiles.
                continue
            runs = [timing.clock(functools.partial(call, seed)) for seed in range(1, 4)]
            seconds = statistics.median(seconds for seconds, _ in runs)
            if seconds >= best[0]:
                break
            if statistics.median(tasks.accuracy(NET, end, *data[2:]) for _, end in runs) >= goal:
                rate = f", rate {settings['rate']:g}" if "rate" in settings else ""
                best = seconds, f"{steps:,} steps of {settings['batch_size']:,}{rate}"
                break
    return best


def against_gradients(data, goal, ladder, batch_sizes=BATCH_SIZES, rates=RATES):
    """Both sides choose their steps and batch; only the peer chooses its rate."""
    grid = [{"batch_size": size} for size in batch_sizes]
    mine, budget = least_time(searched, data, goal, grid, ladder)
    grid = [settings | {"rate": rate} for rate, settings in itertools.product(rates, grid)]
    theirs, setting = least_time(derived, data, goal, grid, ladder)
    name = f"Fashion-MNIST to {goal:.0%}: `jax.grad` + Adam"
    yield timing.race(name, mine, theirs, f"{setting} (ours: {budget})")


def against_evolution(data, goal, strategies, batch_sizes=BATCH_SIZES):
    """The peer's clock stops at the first check that meets the goal."""
    grid = [{"batch_size": size} for size in batch_sizes]
    mine, budget = least_time(searched, data, goal, grid, LADDER)
    theirs, setting = evolved_network.least_time(strategies, NET, data, goal)
    name = f"Fashion-MNIST to {goal:.0%}: evosax"
    yield timing.race(name, mine, theirs, f"{setting} (ours: {budget})")


def main(argv=None):
    options = timing.options(__doc__, ("cost", "gradients", "evosax"), argv)
    data = jax.device_put(fashion_data.load())
    sections = {
        "cost": cost(data, [1200, 2400]),
        "gradients": against_gradients(data, 0.88, [steps for steps in LADDER if steps >= 350]),
        "evosax": against_evolution(data, 0.8, STRATEGIES),
    }
    if options.quick:
        sections = {
            "cost": cost(data, [100]),
            "gradients": against_gradients(data, 0.8, [100], [512], RATES[:1]),
            "evosax": against_evolution(data, 0.3, TOY_STRATEGIES, [512]),
        }
    timing.table(timing.RACE_COLUMNS, (row for name in options.sections for row in sections[name]))


if __name__ == "__main__":
    main()
