"""``python -m jaxadapt`` runs a demonstration; ``python -m jaxadapt bench`` measures the device."""

import argparse
import functools
import itertools
import sys
from collections.abc import Sequence

import jax
import numpy as np

import jaxadapt as ja


def sign_network(seeds: int = 32, steps: int = 2000) -> ja.Study:
    """Tell the three arms of a spiral apart, with hidden neurons that have no gradient."""
    x = np.random.default_rng(0).normal(size=(2048, 2))
    turns = (np.arctan2(x[:, 0], x[:, 1]) + 0.5 * np.hypot(x[:, 0], x[:, 1])) / (2 * np.pi)
    y = np.floor(3 * turns).astype(int) % 3
    (x, x_test), (y, y_test) = np.split(x, 2), np.split(y, 2)
    net = ja.mlp([2, 32, 3], activation=ja.sign)

    def accuracy(params: list) -> jax.Array:
        return (net.apply(params, x_test).argmax(-1) == y_test).mean()

    task = functools.partial(
        ja.fit, net=net, x=x, y=y, loss=ja.cross_entropy, steps=steps, batch_size=32
    )
    methods, metrics = {"neuron search": ja.neuron_search()}, {"test_accuracy": accuracy}
    return ja.study(jax.random.key(0), task, methods, seeds=seeds, metrics=metrics)


def parity(seeds: int = 128, steps: int = 5000) -> ja.Study:
    """Four-bit parity with smooth neurons, so that backpropagation can take part."""
    x = np.array(list(itertools.product([-1.0, 1.0], repeat=4)))
    task = functools.partial(
        ja.fit, net=ja.mlp([4, 8, 1]), x=x, y=x.prod(1), steps=steps, target=0.01
    )
    methods: dict = {
        "weight search": ja.weight_search(),
        "backpropagation": ja.grid(ja.backprop, learning_rate=[0.01, 0.1]),
    }
    return ja.study(jax.random.key(0), task, methods, seeds=seeds)


def main(argv: Sequence[str] | None = None) -> int | None:
    """Run the command line."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["bench"]:
        from jaxadapt import bench

        return bench.main(argv[1:])
    parser = argparse.ArgumentParser(
        prog="python -m jaxadapt",
        description="Run two small studies on generated data.",
        epilog="To measure this machine, see python -m jaxadapt bench --help.",
    )
    parser.parse_args(argv)
    print("A 2-32-3 network of sign neurons, which backpropagation cannot train, learns a spiral.")
    print(sign_network(), end="\n\n", flush=True)
    print("A 4-8-1 network of tanh neurons learns four-bit parity.")
    print(parity())
    return 0


if __name__ == "__main__":
    sys.exit(main())
