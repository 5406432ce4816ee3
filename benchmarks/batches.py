"""`fit` on batches beside `fit` on arrays, on Fashion-MNIST: ``python -m benchmarks.batches``."""

import functools

import jax
import numpy as np

import jaxadapt as ja
from benchmarks import timing
from examples.fashion_data import load

NET = ja.mlp([784, 128, 10], ja.sign)
COLUMNS = ("method", "steps", "data", "test accuracy", "warm time", "against arrays")


def shuffled(x, y, size):
    """Batches for ever, in a new order each epoch. The last of an epoch is short."""
    random = np.random.default_rng(0)
    while True:
        for rows in np.split(random.permutation(len(x)), range(size, len(x), size)):
            yield x[rows], y[rows]


def compare(method, steps, size, x, y, x_test, y_test, seeds=3):
    """A row for each way to pass the data: the mean accuracy and the median time over the seeds."""
    listed = [(x[n : n + size], y[n : n + size]) for n in range(0, len(x), size)]
    fit = functools.partial(ja.fit, net=NET, steps=steps, loss=ja.cross_entropy, method=method)
    ways = {
        "arrays": lambda key: fit(key, x=x, y=y, batch_size=size),
        "a list of batches": lambda key: fit(key, x=listed),
        "a generator that shuffles": lambda key: fit(key, x=shuffled(x, y, size)),
    }
    runs = {name: [] for name in ways}

    def call(name):
        runs[name].append(ways[name](jax.random.key(len(runs[name]))))

    times = timing.side_by_side({name: functools.partial(call, name) for name in ways}, seeds)
    for name, found in runs.items():
        right = [NET.apply(run.best, x_test).argmax(-1) == y_test for run in found]
        warm = times[name].warm
        yield (
            *(method.name, f"{steps:,} of {size}", name, f"{np.mean(right):.2%}"),
            *(timing.duration(warm), f"{warm / times['arrays'].warm:.2f}x"),
        )


def main(argv=None):
    cases = {"hybrid": (ja.hybrid(), 3000, 128), "neurons": (ja.neuron_search(), 1000, 512)}
    chosen, data = timing.options(__doc__, cases, argv), load()
    cases = [cases[name] for name in chosen.sections]
    rows = (compare(m, 20 if chosen.quick else steps, size, *data) for m, steps, size in cases)
    timing.table(COLUMNS, (row for some in rows for row in some))


if __name__ == "__main__":
    main()
