"""Test the three claims of the 1999 paper, and write docs/claims.md."""

import functools
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jaxadapt as ja
from benchmarks import tasks, timing
from benchmarks.recurrent import show
from examples import digits_data
from jaxadapt.studies import statistics

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "claims.md"
SEEDS, BUDGET, BATCH, NEAR = 16, 200_000, 16, 5


class Task(NamedTuple):
    name: str
    net: Any
    x: np.ndarray
    y: np.ndarray
    target: float


class Entrant(NamedTuple):
    """A method as a function of one setting, and the values from which that is chosen."""

    make: Any
    grid: tuple[float, ...]


def all_tasks():
    parity, (x, labels, _, _) = tasks.parity(), digits_data.load()
    y = np.eye(10, dtype=np.float32)[labels]
    return [
        Task("parity, roughly", ja.mlp(parity.sizes), parity.x, parity.y, 0.025),
        Task("parity, finely", ja.mlp(parity.sizes), parity.x, parity.y, 0.001),
        Task("digits, 64-16-10", ja.mlp([64, 16, 10]), x, y, 0.3),
    ]


def without_average(rate):
    return optax.adam(rate, b1=0)


WEIGHT_STEPS, NEURON_STEPS = (0.01, 0.03, 0.1, 0.3), (0.05, 0.1, 0.2, 0.4)
RATES = (0.003, 0.01, 0.03, 0.1)
ENTRANTS = {
    "weights": Entrant(ja.classic.weight_search, WEIGHT_STEPS),
    "weights + forecast": Entrant(
        functools.partial(ja.classic.weight_search, forecast=True), WEIGHT_STEPS
    ),
    "neurons": Entrant(functools.partial(ja.classic.neuron_search, tolerance=0), NEURON_STEPS),
    "neurons + forecast": Entrant(
        functools.partial(ja.classic.neuron_search, tolerance=0, forecast=True), NEURON_STEPS
    ),
    "modern, no average": Entrant(
        functools.partial(ja.neuron_search, optimizer=without_average, decay=False), RATES
    ),
    "modern, Adam": Entrant(
        functools.partial(ja.neuron_search, optimizer=optax.adam, decay=False), RATES
    ),
    "backpropagation": Entrant(functools.partial(ja.backprop, decay=False), RATES),
}


def race(task, entrant, seeds, budget):
    """Choose the setting on seeds of its own; return it, and fresh seeds' passes to the target."""

    def run(key, settings):
        return ja.fit(
            jax.random.key(key), task.net, task.x, task.y, method=entrant.make(settings),
            restarts=len(settings), steps=budget, max_evaluations=budget, target=task.target,
            batch_size=BATCH,
        )  # fmt: skip

    def passes(result):
        return np.where(result.status == ja.Status.TARGET, result.evaluations, np.inf)

    trial = run(0, np.repeat(entrant.grid, seeds // len(entrant.grid)))
    medians = (
        np.median(np.reshape(values, (len(entrant.grid), -1)), 1)
        for values in (np.nan_to_num(trial.loss, nan=np.inf), passes(trial))
    )
    setting = entrant.grid[np.lexsort(tuple(medians))[0]]
    return setting, passes(run(1, np.full(seeds, setting)))


class Ratio(NamedTuple):
    """How many times more passes one entrant needs than another, at the median over the seeds."""

    text: str
    low: float
    high: float


def ratio(slow, fast, budget):
    """Seed by seed, from the same first weights. A failed run counts as the whole budget."""
    failed = [np.isinf(np.median(passes)) for passes in (slow, fast)]
    if all(failed):
        return Ratio("neither solves it", 0, np.inf)
    value, low, high = statistics.median(np.minimum(slow, budget) / np.minimum(fast, budget))
    bound = "over " if failed[0] else "under " if failed[1] else ""
    ends = ", ".join(map(timing.figure, (low, high)))
    return Ratio(f"{bound}{timing.figure(value)} [{ends}]", low, high)


def speed_up(found):
    return "holds" if found.low > 1 else "**fails**" if found.high < 1 else "**not shown**"


def nearness(found):
    return "holds" if found.high < NEAR else "**fails**" if found.low > NEAR else "**not shown**"


def markdown(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page(results, seeds, budget):
    """The page's text, from each task's and entrant's setting and passes."""
    names = list(results)

    def claim(title, judge, *pairs):
        rows = []
        for slow, fast in pairs:
            found = [ratio(one[slow][1], one[fast][1], budget) for one in results.values()]
            rows.append([f"{slow} / {fast}", *(f"{one.text}: {judge(one)}" for one in found)])
        return markdown([title, *names], rows)

    costs = [
        [entrant, *(f"{show(one[entrant][1])} at {one[entrant][0]}" for one in results.values())]
        for entrant in ENTRANTS
    ]
    return TEMPLATE.format(
        seeds=seeds,
        budget=budget,
        batch=BATCH,
        near=NEAR,
        version=jax.__version__,
        targets="; ".join(f"{task.name}: {task.target}" for task in all_tasks()),
        neurons=claim("ratio of passes", speed_up, ("weights", "neurons")),
        forecast=claim(
            "ratio of passes",
            speed_up,
            ("weights", "weights + forecast"),
            ("neurons", "neurons + forecast"),
            ("modern, no average", "modern, Adam"),
        ),
        together=claim(
            "ratio of passes",
            nearness,
            ("neurons + forecast", "backpropagation"),
            ("modern, Adam", "backpropagation"),
        ),
        costs=markdown(["median passes, at the chosen setting", *names], costs),
    )


TEMPLATE = """\
# The paper's claims, tested

The 1999 paper ([mathematics](mathematics.md)) makes three claims and reports no experiment.
`python -m benchmarks.claims` tests them and writes this page. The figures are counts, not times,
from jax {version} on a CPU.

A pass is the loss of one pattern, and a backpropagated pattern counts 2. Each ratio is the median
over {seeds} seeds, with a 95% interval. A run that does not reach its target counts as the budget
of {budget:,} passes, so "over" and "under" mark bounds.

## 1. Searching the neurons beats searching the weights

It holds where the whole interval is above 1, and fails where it is below.

{neurons}

Neuron search tries fewer numbers, but each success teaches it about one pattern only. So it leads
where the neurons have many inputs, and not on a small network.

## 2. The forecast speeds the search up

The same rule applies. The last row tests the exponential average in today's `neuron_search`, where
it is Adam's first moment.

{forecast}

The forecast pays on parity, where the search keeps to one direction for long: for the weights,
and as Adam's first moment. It shows no gain for the paper's neuron search, nor on digits.

## 3. Together they come near backpropagation

We call a method near if it needs under {near} times the passes of backpropagation with Adam.

{together}

On layered networks the modern search spends two passes on every neuron, so it matches
backpropagation step for step and not pass for pass. Most of those passes are cheap, since they
reuse the layers below.

## Method and all figures

"Weights" and "neurons" are `ja.classic.weight_search` and `ja.classic.neuron_search`; "modern" is
`ja.neuron_search`. All use batches of {batch}, tanh, and half the squared error, with one-hot
targets for classes. Parity has four bits, on a 4-8-1 network.
The targets are losses on the whole set ({targets}).

With minibatches the target is checked only every so many steps, so fast runs can tie.
Each entrant's step size or learning rate is constant, and is the best of four on separate seeds.
Classic neuron search skips no pattern (`tolerance=0`). All other settings are the defaults.

{costs}
"""


def main(argv=None):
    quick = timing.options(__doc__, argv=argv).quick
    seeds, budget = (4, 1000) if quick else (SEEDS, BUDGET)
    results = {
        task.name: {name: race(task, entrant, seeds, budget) for name, entrant in ENTRANTS.items()}
        for task in all_tasks()
    }
    text = page(results, seeds, budget)
    print(text)
    if not quick:
        PAGE.write_text(text)


if __name__ == "__main__":
    main()
