"""Train a recurrent network of spiking neurons on digits, with no surrogate gradient."""

import jax
import jax.numpy as jnp

import jaxadapt as ja
from examples.digits_data import load

NEURONS, LEAK = 64, 0.9
spike = ja.searched(lambda voltage: (voltage > 1).astype(voltage.dtype))


def init(key):
    shapes = {"input": (8, NEURONS), "recurrent": (NEURONS, NEURONS), "readout": (NEURONS, 10)}
    keys = jax.random.split(key, len(shapes))
    # So small that no neuron fires at first.
    return {
        name: 0.02 * jax.random.normal(k, shapes[name])
        for k, name in zip(keys, shapes, strict=True)
    }


def apply(params, image, tap):
    """Leaky integrate-and-fire neurons read a row a tick, and their spikes are counted."""

    def tick(state, row):
        voltage, spikes = state
        current = row @ params["input"] + spikes @ params["recurrent"]
        voltage = LEAK * voltage * (1 - spikes) + current
        return (voltage, spikes := spike(voltage)), spikes

    rest = jnp.zeros(NEURONS)
    return jax.lax.scan(tick, (rest, rest), image.reshape(8, 8))[1].sum(0) @ params["readout"]


def main(steps=1500):
    x, y, x_test, y_test = load()
    net = ja.network(init, apply)
    run = ja.fit(jax.random.key(0), net, x, y, loss=ja.cross_entropy, steps=steps, batch_size=64)
    accuracy = (net.apply(run.best, x_test).argmax(-1) == y_test).mean()
    print(f"{run}\nTest accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
