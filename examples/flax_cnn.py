"""Train a Flax convolutional network with sign activations, without editing the model."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxadapt as ja
from examples.fashion_data import load


class CNN(nn.Module):
    """An ordinary Flax model, which knows nothing of taps."""

    @nn.compact
    def __call__(self, image, training=False):
        features = jnp.sign(nn.Conv(16, (7, 7), strides=4)(image))
        features = nn.Dropout(0.05, deterministic=not training)(features)
        return nn.Dense(10)(features.ravel())


def tapped(model, image):
    """The model as a network, with a tap on the result of every Conv and Dense."""

    def apply(params, x, tap):
        def intercept(method, args, kwargs, context):
            result = method(*args, **kwargs)
            is_layer = isinstance(context.module, nn.Conv | nn.Dense)
            return tap(result) if is_layer and context.method_name == "__call__" else result

        training = tap.key is not None
        with nn.intercept_methods(intercept):
            return model.apply(params, x, training, rngs={"dropout": tap.key} if training else {})

    return ja.network(lambda key: model.init(key, image), apply, ndim=image.ndim)


def main(steps=1000, data=None):
    x, y, x_test, y_test = data or load()
    side = round(x.shape[1] ** 0.5)
    x, x_test = (images.reshape(-1, side, side, 1) for images in (x, x_test))
    net = tapped(CNN(), x[0])
    run = ja.fit(jax.random.key(0), net, x, y, loss=ja.cross_entropy, steps=steps, batch_size=64)
    accuracy = (net.apply(run.best, x_test).argmax(-1) == y_test).mean()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
