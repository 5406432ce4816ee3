"""Neuron search beside backpropagation: ``python -m examples.fashion_mnist [FOLDER]``."""

import sys
import time

import jax

import jaxadapt as ja
from examples.fashion_data import load

RUNS = {
    "tanh, backpropagation": (ja.tanh, ja.backprop()),
    "tanh, neuron search": (ja.tanh, ja.neuron_search()),
    "sign, neuron search": (ja.sign, ja.neuron_search()),
}


def main(folder=None, steps=2400):
    x, y, x_test, y_test = load(folder)
    print(f"Fashion-MNIST, 784-128-10, {steps:,} steps of 512 (times include compiling)")
    for name, (activation, method) in RUNS.items():
        net = ja.mlp([784, 128, 10], activation)
        began = time.perf_counter()
        run = ja.fit(
            jax.random.key(0),
            net,
            x,
            y,
            loss=ja.cross_entropy,
            method=method,
            steps=steps,
            batch_size=512,
        )
        seconds = time.perf_counter() - began
        accuracy = (net.apply(run.best, x_test).argmax(-1) == y_test).mean()
        print(f"  {name:24}{accuracy:.1%} in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:2])
