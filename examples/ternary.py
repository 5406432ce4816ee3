"""Train a classifier of digits whose weights take three values and whose neurons take two."""

import jax
import jax.numpy as jnp

import jaxadapt as ja
from examples.digits_data import load

init = ja.mlp([64, 96, 10]).init


def apply(params, x, tap):
    hidden, last = params
    x = ja.sign(tap(x @ ja.quantise(hidden["w"]) + hidden["b"]))
    return tap(x @ ja.quantise(last["w"]) + last["b"])


def main(steps=1500):
    x, y, x_test, y_test = load()
    net = ja.network(init, apply)
    run = ja.fit(jax.random.key(0), net, x, y, loss=ja.cross_entropy, steps=steps, batch_size=64)

    # Only the rounded weights are needed from here on, in an ordinary network.
    rounded = [{"w": ja.quantise(layer["w"]), "b": layer["b"]} for layer in run.best]
    logits = ja.mlp([64, 96, 10], activation=ja.sign).apply(rounded, x_test)
    accuracy = (logits.argmax(-1) == y_test).mean()
    for number, layer in enumerate(rounded, 1):
        print(f"Layer {number} has the weights {jnp.unique(layer['w'])}")
    print(f"Test accuracy: {accuracy:.1%}")
    return rounded, accuracy


if __name__ == "__main__":
    main()
