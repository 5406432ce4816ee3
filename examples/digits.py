"""Train on scikit-learn's digits where no gradient exists: ``python -m examples.digits``."""

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxadapt as ja

RUNS = {
    "tanh, by backpropagation": (ja.tanh, ja.cross_entropy, ja.backprop()),
    "tanh": (ja.tanh, ja.cross_entropy, ja.neuron_search()),
    "sign": (ja.sign, ja.cross_entropy, ja.neuron_search()),
    "tanh, 0/1 loss": (ja.tanh, ja.zero_one, ja.neuron_search()),
}


def load():
    """``x, x_test, y, y_test``, with the pixels centred and divided by one overall deviation."""
    x, y = load_digits(return_X_y=True)
    x = x - x.mean(0)
    return train_test_split(x / x.std(), y, stratify=y, random_state=0)


def accuracy(activation, loss, method, steps=1500):
    """The median test accuracy of eight restarts."""
    x, x_test, y, y_test = load()
    net = ja.mlp([64, 64, 10], activation)
    run = ja.fit(
        jax.random.key(0),
        net,
        x,
        y,
        loss=loss,
        method=method,
        steps=steps,
        batch_size=64,
        restarts=8,
    )
    logits = jax.vmap(net.apply, (0, None))(run.params, x_test)
    return np.median((np.argmax(logits, -1) == y_test[None]).mean(1))


def main():
    print("Digits, 64-64-10, by neuron search: median test accuracy of 8 restarts")
    for name, settings in RUNS.items():
        print(f"  {name:26}{accuracy(*settings):.1%}", flush=True)


if __name__ == "__main__":
    main()
