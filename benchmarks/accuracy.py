"""Test accuracy of default neuron search, beside ``jax.grad`` with Adam at its best rate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxadapt as ja
from benchmarks import autodiff, tasks, timing
from examples import digits_data, fashion_data

RATES = 1e-3, 3e-3, 1e-2
COLUMNS = "data", "network", "activation", "neuron search", "`jax.grad`", "straight-through"

# For each row: our activation and loss, and the activations of the two peers.
VARIANTS = {
    "tanh": (ja.tanh, ja.cross_entropy, jnp.tanh, None),
    "relu": (ja.relu, ja.cross_entropy, jax.nn.relu, None),
    "sign": (ja.sign, ja.cross_entropy, jnp.sign, autodiff.straight_through),
    "tanh, 0/1 loss": (ja.tanh, ja.zero_one, None, None),
}


class Section(NamedTuple):
    data: str
    sizes: tuple[int, ...]
    steps: int
    batch_size: int
    restarts: int
    variants: tuple[str, ...]


SECTIONS = {
    "digits": Section("digits", (64, 64, 10), 1500, 64, 8, tuple(VARIANTS)),
    "fashion": Section("Fashion-MNIST", (784, 128, 10), 2400, 512, 1, ("tanh", "relu", "sign")),
    "deep": Section("Fashion-MNIST", (784, 128, 128, 128, 10), 2400, 512, 1, ("tanh",)),
}


def rows(section, rates):
    """Medians over the restarts. Only the peers' rates are chosen, and on the test set."""
    data = digits_data.load() if section.data == "digits" else fashion_data.load()
    x, y, *test = jax.device_put(data)
    key, budget = jax.random.key(0), {"steps": section.steps, "batch_size": section.batch_size}

    def peer(net, activation):
        def median(rate):
            trained = (
                autodiff.train(
                    seed, section.sizes, x, y, rate=rate, activation=activation, **budget
                )
                for seed in jax.random.split(key, section.restarts)
            )
            return np.median([tasks.accuracy(net, params, *test) for params in trained]), rate

        return "{:.1%} (rate {:g})".format(*max(map(median, rates))) if activation else ""

    for name in section.variants:
        activation, loss, *peers = VARIANTS[name]
        net = ja.mlp(section.sizes, activation)
        forward_only = {"method": ja.neuron_search(), "restarts": section.restarts}
        run = ja.fit(key, net, x, y, loss=loss, **forward_only, **budget)
        ours = jax.vmap(tasks.accuracy, (None, 0, None, None))(net, run.params, *test)
        shape = "-".join(map(str, section.sizes))
        yield section.data, shape, name, f"{np.median(ours):.1%}", *(peer(net, p) for p in peers)


def main(argv=None):
    options = timing.options(__doc__, SECTIONS, argv)
    sections, rates = [SECTIONS[name] for name in options.sections], RATES
    if options.quick:
        sections, rates = [one._replace(steps=30, restarts=1) for one in sections], RATES[1:2]
    timing.table(COLUMNS, (row for section in sections for row in rows(section, rates)))


if __name__ == "__main__":
    main()
