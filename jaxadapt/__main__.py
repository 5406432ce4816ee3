"""``python -m jaxadapt`` runs a demonstration; ``python -m jaxadapt bench`` measures the device."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxadapt as ja


def spiral() -> list[np.ndarray]:
    """Points on the three arms of a spiral: ``x, x_test, y, y_test``."""
    x = np.random.default_rng(0).normal(size=(2048, 2))
    turns = (np.arctan2(x[:, 0], x[:, 1]) + 0.5 * np.hypot(x[:, 0], x[:, 1])) / (2 * np.pi)
    return [*np.split(x, 2), *np.split(np.floor(3 * turns).astype(int) % 3, 2)]


def plain_loop(activation: Callable, steps: int = 500) -> float:
    """The test accuracy of three hidden layers, after an ordinary loop of ``jax.grad`` and Adam."""
    x, x_test, y, y_test = spiral()
    net = ja.mlp([2, 32, 32, 32, 3], activation)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    def loss(params: list) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()

    @jax.jit
    def step(params: list, state: Any) -> tuple[list, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = net.init(jax.random.key(0))
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return float(np.mean(np.argmax(net.apply(params, x_test), -1) == y_test))


def sign_network(seeds: int = 32, steps: int = 2000) -> ja.Study:
    """Tell the spiral's arms apart, with hidden neurons that have no gradient."""
    x, x_test, y, y_test = spiral()
    net = ja.mlp([2, 32, 3], activation=ja.sign)

    def accuracy(params: list) -> jax.Array:
        return (net.apply(params, x_test).argmax(-1) == y_test).mean()

    task = functools.partial(
        ja.fit, net=net, x=x, y=y, loss=ja.cross_entropy, steps=steps, batch_size=32
    )
    methods, metrics = {"neuron search": ja.neuron_search()}, {"test_accuracy": accuracy}
    return ja.study(jax.random.key(0), task, methods, seeds=seeds, metrics=metrics)


def parity(seeds: int = 1024, steps: int = 5000) -> ja.Study:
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
        description="Show the three ways to train, on generated data.",
        epilog="To measure this machine, see python -m jaxadapt bench --help.",
    )
    parser.parse_args(argv)
    print("1. Local search: three sign layers learn a spiral in a plain loop of jax.grad.")
    for name, activation in ("ja.sign", ja.sign), ("ja.searched(ja.sign)", ja.searched(ja.sign)):
        print(f"{name:22}test accuracy {plain_loop(activation):.1%}", flush=True)
    print("\n2. Neuron search: one sign layer learns it with forward passes alone.")
    print(sign_network(), flush=True)
    print("\n3. Weight search: a 4-8-1 tanh network learns four-bit parity from the loss alone.")
    print(parity())
    return 0


if __name__ == "__main__":
    sys.exit(main())
