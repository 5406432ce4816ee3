"""Train a classifier of digits whose weights take three values and whose neurons take two."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxadapt as ja

init = ja.mlp([64, 96, 10]).init


def apply(params, x, tap):
    hidden, last = params
    x = ja.sign(tap(x @ ja.quantise(hidden["w"]) + hidden["b"]))
    return tap(x @ ja.quantise(last["w"]) + last["b"])


def main(steps=1500):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split((x - x.mean(0)) / 4, y, stratify=y, random_state=0)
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
