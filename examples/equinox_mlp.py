"""Train an Equinox model with sign activations. The model itself is the parameters."""

import equinox as eqx
import jax

import jaxadapt as ja
from examples.digits_data import load


def init(key):
    return eqx.nn.MLP(64, 10, width_size=64, depth=1, activation=jax.numpy.sign, key=key)


def apply(model, x, tap):
    *hidden, last = model.layers
    for layer in hidden:
        x = model.activation(tap(layer(x)))
    return tap(last(x))


def main(steps=1500):
    x, y, x_test, y_test = load()
    net = ja.network(init, apply)
    run = ja.fit(jax.random.key(0), net, x, y, loss=ja.cross_entropy, steps=steps, batch_size=64)
    model = run.best  # An eqx.nn.MLP, which runs without jaxadapt.
    accuracy = (jax.vmap(model)(x_test).argmax(-1) == y_test).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return model, accuracy


if __name__ == "__main__":
    main()
