"""An ordinary optax loop, which knows nothing of jaxadapt. Several examples share it."""

import jax
import numpy as np
import optax


def train(apply, params, x, y, steps, learning_rate, batch_size=64):
    """Adam on the cross-entropy of ``apply(params, x)``."""
    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()

    @jax.jit
    def step(params, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for rows in np.random.default_rng(0).integers(len(x), size=(steps, batch_size)):
        params, state = jax.block_until_ready(step(params, state, x[rows], y[rows]))
    return params


def accuracy(apply, params, x, y):
    return float(np.mean(np.asarray(jax.jit(apply)(params, x)).argmax(-1) == y))
