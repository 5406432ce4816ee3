"""The peer for training: a plain scan of ``jax.grad`` and Adam, with a cosine decay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxadapt as ja


def straight_through(rho):
    """The sign going forward, and the derivative of a clip to [-1, 1] going back."""
    clipped = jnp.clip(rho, -1, 1)
    return jax.lax.stop_gradient(jnp.where(rho >= 0, 1.0, -1.0) - clipped) + clipped


def forward(params, x, activation=jnp.tanh):
    """The outputs of a layered network whose parameters are laid out as `ja.mlp`'s."""
    for layer in params[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


@functools.cache
def batches(rows, steps, batch_size):
    """Each step's rows, from shuffled epochs. The peer gets them ready made, off the clock."""
    generator = np.random.default_rng(0)
    epochs = [generator.permutation(rows) for _ in range(steps * batch_size // rows + 1)]
    return jnp.asarray(np.concatenate(epochs)[: steps * batch_size].reshape(steps, batch_size))


def compiler_options():
    """Wide vectors, as jaxadapt asks for when it trains on a CPU."""
    return {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None


def descent(init, loss):
    """Compile ``train(key, x, y, batches, rate) -> params`` for ``loss(params, x, y)``."""

    def train(key, x, y, batches, rate):
        decay = optax.cosine_decay_schedule(1.0, len(batches))
        optimizer = optax.adam(lambda step: rate * decay(step))

        def step(carry, rows):
            params, state = carry
            updates, state = optimizer.update(jax.grad(loss)(params, x[rows], y[rows]), state)
            return (optax.apply_updates(params, updates), state), None

        params = init(key)
        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]

    return jax.jit(train, compiler_options=compiler_options())


@functools.cache
def _classifier(sizes, activation):
    def loss(params, x, y):
        logits = forward(params, x, activation)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return descent(ja.mlp(sizes).init, loss)


def train(key, sizes, x, y, *, steps, batch_size, rate=3e-3, activation=jnp.tanh):
    """A layered classifier's parameters after training on the cross-entropy."""
    return _classifier(sizes, activation)(key, x, y, batches(len(x), steps, batch_size), rate)
