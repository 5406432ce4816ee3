"""What the input checks cost, and how time and memory grow with the size of a request."""

import concurrent.futures
import multiprocessing
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxadapt as ja
from benchmarks import timing


def search(parameters=100, restarts=100, steps=10_000):
    def rosenbrock(w):
        return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

    start = np.zeros(parameters, np.float32)
    return lambda: ja.minimize(jax.random.key(0), rosenbrock, start, steps=steps, restarts=restarts)


def training(hidden=(128,), restarts=1, steps=300, rows=60_000):
    x = np.random.default_rng(0).random((rows, 784), np.float32)
    net, y = ja.mlp([784, *hidden, 10]), x[:, :10].argmax(1)
    options = {"steps": steps, "restarts": restarts, "batch_size": 512, "loss": ja.cross_entropy}
    method = ja.neuron_search(directions=32)
    return lambda: ja.fit(jax.random.key(0), net, x, y, method=method, **options)


REQUESTS = {
    "minimize": {
        "100 parameters, 100 restarts, 10,000 steps": (search, {}),
        "10x the parameters": (search, {"parameters": 1000}),
        "10x the restarts": (search, {"restarts": 1000}),
        "10x the steps": (search, {"steps": 100_000}),
    },
    "fit": {
        "784-128-10, 1 restart, 300 steps of 512, 60,000 rows": (training, {}),
        "10x the parameters": (training, {"hidden": (1280,)}),
        "10x the restarts": (training, {"restarts": 10}),
        "10x the steps": (training, {"steps": 3000}),
        "10x the rows": (training, {"rows": 600_000}),
    },
}
WIDE = {"hidden": (4096, 4096), "restarts": 8, "steps": 1, "rows": 512}


def cost(make, sizes, calls):
    """The time of each call, and this process's peak memory."""
    call = make(**sizes)
    times = [timing.duration(timing.clock(call)[0]) for _ in range(calls)]
    unit = 1 if sys.platform == "darwin" else 1024
    return *times, f"{unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30:.2f} GiB"


def fresh_cost(make, sizes, calls=2):
    """The `cost` in a new process, since a process's peak memory never falls."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(cost, make, sizes, calls).result()


def main(argv=None):
    chosen = timing.options(__doc__, (*REQUESTS, "wide"), argv)
    for section, requests in REQUESTS.items():
        if section in chosen.sections:
            some = list(requests.items())[: 1 if chosen.quick else None]
            rows = ((name, *fresh_cost(*request)) for name, request in some)
            timing.table((section, "first call", "second call", "peak memory"), rows)
    if "wide" in chosen.sections and not chosen.quick:
        _, peak = fresh_cost(training, WIDE, calls=1)
        timing.table(("fit", "peak memory"), [("784-4096-4096-10, 8 restarts, batch 512", peak)])


if __name__ == "__main__":
    main()
