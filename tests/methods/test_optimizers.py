"""Whatever optax optimizer is given takes the steps that it takes in a plain loop."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxadapt as ja

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY, STEPS, RATE = jax.random.key(0), 8, 0.05
X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
Y = X[:, :1] * X[:, 1:2]
NET = ja.mlp([3, 4, 1])
START = NET.init(KEY)
OPTIMIZERS = {
    "adam": optax.adam,
    "adamw": optax.adamw,
    "adafactor": optax.adafactor,
    "injected": optax.inject_hyperparams(optax.adam),
    "injected in a chain": lambda r: optax.chain(
        optax.clip(1), optax.inject_hyperparams(optax.sgd)(r)
    ),
    "lbfgs": optax.lbfgs,
    "noisy": lambda rate: optax.noisy_sgd(rate, key=jax.random.key(1)),
    "polyak": optax.polyak_sgd,
    "rprop": optax.rprop,
    "several steps": lambda rate: optax.MultiSteps(optax.sgd(rate), 2),
}


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def loss(params):
    return jnp.square(NET.apply(params, X) - Y).mean() / 2


def plain_loop(optimizer):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry, _):
        (params, state), (value, grad) = carry, jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (START, optimizer.init(START)), length=STEPS)[0][0]


def ours(method):
    task = ja.supervised(NET, X, Y, params=START)
    return jax.jit(lambda: ja.scan(KEY, task, method, STEPS)[0].params)()


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_at_a_constant_rate(make):
    chex.assert_trees_all_close(
        ours(ja.backprop(RATE, make, decay=False)), plain_loop(make(RATE)), atol=1e-4
    )


@pytest.mark.parametrize("name", ["adam", "injected"])
def test_under_the_cosine(name):
    expected = plain_loop(optax.adam(optax.cosine_decay_schedule(RATE, STEPS)))
    chex.assert_trees_all_close(ours(ja.hybrid(RATE, OPTIMIZERS[name])), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda: ja.neuron_search(0.1, optax.lbfgs), "needs ja.backprop"),
        (lambda: ja.neuron_search(ridge=1.0), "ridge has no effect"),
        (lambda: ja.neuron_search(trials="neurons", directions=4), "directions has no effect"),
    ],
)
def test_what_could_not_take_effect_is_refused(method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(method())
