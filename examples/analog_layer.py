"""Train through a noisy analog layer that can only be run, with no model of it."""

import jax
import numpy as np

import jaxadapt as ja
from examples import plain_loop
from examples.digits_data import load

CHANNELS = 32


def make_device(seed=0):
    """A stand-in for hardware: each channel has its own bent response, a converter and noise."""
    random = np.random.default_rng(seed)
    gain, phase = random.uniform(0.5, 1.5, CHANNELS), random.uniform(-1, 1, CHANNELS)

    def read(drive):
        light = np.sin(gain * drive + phase) ** 2 + 0.02 * random.normal(size=drive.shape)
        return np.round(32 * light) / 16 - 1

    return read


def main(steps=600):
    x, y, x_test, y_test = load()
    chip = ja.searched(ja.on_host(make_device()))

    def apply(params, x):
        hidden, last = params
        return chip(x @ hidden["w"] + hidden["b"][None]) @ last["w"] + last["b"][None]

    start = ja.mlp([64, CHANNELS, 10]).init(jax.random.key(0))
    params = plain_loop.train(apply, start, x, y, steps, 1e-2)
    accuracy = plain_loop.accuracy(apply, params, x_test, y_test)
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
