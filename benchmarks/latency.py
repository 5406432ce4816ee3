"""What a call costs apart from its steps: importing, compiling, checking and scoring."""

import functools
import json
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp

import jaxadapt as ja
from benchmarks import timing
from examples import digits_data, fashion_data

COLUMNS = "call", "jaxadapt", "baseline", "its time", "ratio"

DIGITS = """
import jax, jaxadapt as ja
from benchmarks import autodiff
from examples import digits_data
x, y, *_ = digits_data.load()
key = jax.block_until_ready(jax.random.key(0))
"""
FIT = "ja.fit(key, ja.mlp([64, 48, 10]), x, y, loss=ja.cross_entropy, steps=1500, batch_size=64)"
SCAN = "autodiff.train(key, (64, 48, 10), x, y, steps=1500, batch_size=64)"
KEY = "import jax, jax.numpy as jnp, jaxadapt as ja; key = jax.block_until_ready(jax.random.key(0))"
LEAVES = """ja.minimize(
    key, lambda p: jnp.sum(jnp.stack(list(p.values())) ** 2), {n: 1.0 for n in range(1000)},
    steps=100,
)"""
LOOPED = """ja.minimize(
    key, lambda p: sum(x**2 for x in p.values()), {n: 1.0 for n in range(1000)}, steps=100
)"""
VECTOR = "ja.minimize(key, lambda p: jnp.sum(p**2), jnp.ones(1000), steps=100)"


def in_fresh_process(setup, expression):
    """The seconds, by the clock and of the processor, that it takes in a new interpreter."""
    script = f"""
import os, time
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
{setup}
began = time.perf_counter(), time.process_time()
result = {expression}
import jax
jax.block_until_ready(result)
print([time.perf_counter() - began[0], time.process_time() - began[1]])
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


def row(name, ours, baseline="", theirs=None):
    if theirs is None:
        return name, timing.duration(ours), "", "", ""
    times = map(timing.duration, (ours, theirs))
    return name, next(times), baseline, next(times), f"{timing.figure(ours / theirs)}x"


def first(quick):
    """New processes, which take turns."""

    def medians(setup, *expressions, clock=0):
        rounds = [
            [in_fresh_process(setup, one)[clock] for one in expressions]
            for _ in range(1 if quick else 5)
        ]
        return map(statistics.median, zip(*rounds, strict=True))

    ours, theirs = medians(DIGITS, FIT, SCAN)
    yield row("a first `fit`: digits, 64-48-10", ours, "a first `jax.grad` + Adam scan", theirs)
    ours, looped, theirs = medians(KEY, LEAVES, LOOPED, VECTOR, clock=1)
    yield row("a first `minimize` of 1,000 scalar leaves, in CPU time", ours, "one vector", theirs)
    yield row("the same, with the leaves summed in a Python loop", looped, "one vector", theirs)
    yield row("`import jaxadapt`", *medians("import jax, optax", "__import__('jaxadapt')"))


def tapped(net):
    """The same network as a user would write it."""

    def apply(params, x, tap):
        for layer in params[:-1]:
            x = jnp.tanh(tap(x @ layer["w"] + layer["b"]))
        return tap(x @ params[-1]["w"] + params[-1]["b"])

    return ja.network(net.init, apply)


def warm(quick):
    """With one step, nearly all of a call is its fixed cost."""
    key, start, repeats = jax.random.key(0), jnp.ones(100), 3 if quick else 31
    fit = functools.partial(ja.fit, key, loss=ja.cross_entropy)
    digits, (x, y, *_) = digits_data.load()[:2], fashion_data.load()
    small, large = ja.mlp([64, 48, 10]), ja.mlp([784, 128, 10])
    on_device = jax.device_put((x, y))
    calls = {
        "`minimize`: 100 parameters, a new lambda": lambda: ja.minimize(
            key, lambda w: jnp.sum(w**2), start, steps=1
        ),
        "`fit` on digits": lambda: fit(small, *digits, steps=1, batch_size=64),
        "the same as a `ja.network`": lambda: fit(tapped(small), *digits, steps=1, batch_size=64),
        "`fit` on Fashion-MNIST, from JAX": lambda: fit(large, *on_device, steps=1, batch_size=512),
        "the same from NumPy": lambda: fit(large, x, y, steps=1, batch_size=512),
    }
    for name, call in calls.items():
        yield row(f"one step, warm: {name}", timing.measure(call, repeats).warm)


def taps(quick):
    """Forward-only on both sides."""
    digits, fashion = digits_data.load()[:2], jax.device_put(fashion_data.load()[:2])
    for name, data, sizes, steps, batch_size in [
        ("digits", digits, [64, 48, 10], 1500, 64),
        ("Fashion-MNIST", fashion, [784, 128, 10], 200, 512),
    ]:
        options = {"loss": ja.cross_entropy, "method": ja.neuron_search(), "batch_size": batch_size}
        fit = functools.partial(ja.fit, steps=5 if quick else steps, **options)
        nets = tapped(ja.mlp(sizes)), ja.mlp(sizes)
        calls = {net: functools.partial(fit, jax.random.key(0), net, *data) for net in nets}
        ours, theirs = timing.side_by_side(calls).values()
        yield row(f"neuron search on a tapped MLP, {name}", ours.warm, "`ja.mlp`", theirs.warm)


def main(argv=None):
    sections = {"first": first, "warm": warm, "taps": taps}
    options = timing.options(__doc__, sections, argv)
    timing.table(COLUMNS, (r for name in options.sections for r in sections[name](options.quick)))


if __name__ == "__main__":
    main()
