"""Train a Flax CNN with 2-bit activations and 4-bit weights in a plain optax loop."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxadapt as ja
from examples import plain_loop
from examples.digits_data import load

LEVELS = 15


class CNN(nn.Module):
    """An ordinary Flax model that takes its activation."""

    activation: Callable

    @nn.compact
    def __call__(self, images):
        features = self.activation(nn.Conv(16, (3, 3))(images.reshape(-1, 8, 8, 1)))
        features = self.activation(nn.Conv(16, (3, 3), strides=2)(features))
        return nn.Dense(10)(features.reshape(len(images), -1))


def two_bits(x):
    return jnp.round(jnp.clip(x, 0, 3))


def on_kernels(function, params):
    return {name: {**layer, "kernel": function(layer["kernel"])} for name, layer in params.items()}


def main(steps=1000):
    x, y, x_test, y_test = load()
    model = CNN(ja.searched(two_bits))

    def apply(params, x):
        return model.apply({"params": on_kernels(lambda w: ja.quantise(w, LEVELS), params)}, x)

    params = plain_loop.train(
        apply, model.init(jax.random.key(0), x[:1])["params"], x, y, steps, 1e-2
    )

    # What is deployed is int8 codes with a scale for each layer, and needs no jaxadapt.
    exported = on_kernels(lambda w: ja.quantise(w, LEVELS, codes=True), params)
    restored = on_kernels(lambda pair: pair[0].astype(float) * pair[1], exported)
    accuracy = plain_loop.accuracy(CNN(two_bits).apply, {"params": restored}, x_test, y_test)
    print(f"Test accuracy of the exported model: {accuracy:.1%}")
    return exported, accuracy


if __name__ == "__main__":
    main()
