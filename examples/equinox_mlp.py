"""Train an Equinox model with sign activations. The model itself is the parameters."""

import equinox as eqx
import jax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxadapt as ja


def init(key):
    return eqx.nn.MLP(64, 10, width_size=64, depth=1, activation=jax.numpy.sign, key=key)


def apply(model, x, tap):
    *hidden, last = model.layers
    for layer in hidden:
        x = model.activation(tap(layer(x)))
    return tap(last(x))


def main(steps=1500):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split((x - x.mean(0)) / 4, y, stratify=y, random_state=0)
    net = ja.network(init, apply)
    run = ja.fit(jax.random.key(0), net, x, y, loss=ja.cross_entropy, steps=steps, batch_size=64)
    model = run.best  # An eqx.nn.MLP, which runs without jaxadapt.
    accuracy = (jax.vmap(model)(x_test).argmax(-1) == y_test).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return model, accuracy


if __name__ == "__main__":
    main()
