import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.interpreters import ad

import jaxadapt as ja

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 3))
SMOOTH = {
    ja.tanh: jnp.tanh,
    ja.logistic: jax.nn.sigmoid,
    ja.relu: jax.nn.relu,
    ja.identity: lambda a: a,
}
LOSSES = {
    ja.squared_error: (lambda o, t: optax.l2_loss(o, t).sum(-1), RNG.normal(size=(12, 2))),
    ja.cross_entropy: (optax.softmax_cross_entropy_with_integer_labels, RNG.integers(0, 2, 12)),
    ja.binary_cross_entropy: (
        lambda o, t: optax.sigmoid_binary_cross_entropy(o, t).sum(-1),
        RNG.integers(0, 2, (12, 2)).astype(float),
    ),
}


def reference_loss(params, hidden, output, loss, y):
    """The same mathematics, with none of the library's code."""
    z = X
    for layer in params[:-1]:
        z = hidden(z @ layer["w"] + layer["b"][None])
    return loss(output(z @ params[-1]["w"] + params[-1]["b"][None]), y).mean()


def random_params(sizes):
    shapes = itertools.pairwise(sizes)
    return [{"w": RNG.normal(size=shape), "b": RNG.normal(size=shape[1])} for shape in shapes]


def assert_close(found, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, tolerance), found, expected)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
@pytest.mark.parametrize("activation", SMOOTH, ids=repr)
def test_gradients_equal_jax_grad(x64, activation, loss):
    reference, y = LOSSES[loss]
    for hidden, output in (([], activation), ([4], ja.identity), ([4, 4, 4], activation)):
        params = random_params([3, *hidden, 2])
        found = ja.gradients(ja.mlp([3, *hidden, 2], activation, output), params, X, y, loss)
        expected = jax.grad(reference_loss)(
            params, SMOOTH[activation], SMOOTH[output], reference, y
        )
        assert_close(found, expected, 1e-12)


def test_users_own_activation_and_loss_are_differentiated_for_them(x64):
    params, y = random_params([3, 4, 2]), LOSSES[ja.squared_error][1]

    def loss(output, target):
        return optax.huber_loss(output, target).sum(-1)

    found = ja.gradients(ja.mlp([3, 4, 2], jax.nn.softmax), params, X, y, loss)
    expected = jax.grad(reference_loss)(params, jax.nn.softmax, lambda a: a, loss, y)
    assert_close(found, expected, 1e-12)


def test_built_in_parts_use_no_autodiff(monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("autodiff was used")

    # Every transformation that differentiates goes through one of these two traces.
    monkeypatch.setattr(ad.JVPTrace, "__init__", forbidden)
    monkeypatch.setattr(jax._src.interpreters.ad.LinearizeTrace, "__init__", forbidden)
    with pytest.raises(AssertionError, match="autodiff"):
        ja.gradients(ja.mlp([3, 5, 2], jnp.sin), random_params([3, 5, 2]), X, np.ones((12, 2)))
    for activation, (loss, (_, y)) in zip(SMOOTH, itertools.cycle(LOSSES.items())):
        net = ja.mlp([3, 7, 2], activation)
        assert np.abs(ja.gradients(net, net.init(KEY), X, y, loss)[0]["w"]).max() > 0
    run = ja.fit(KEY, net, X, y, loss=loss, steps=20, method=ja.backprop())
    assert run.loss < run.history["loss"][0, 0]


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [
        (ja.backprop(0.1, optax.sgd, decay=False), optax.sgd(0.1)),
        (ja.backprop(0.01), optax.adam(optax.cosine_decay_schedule(0.01, 30), eps=0)),
    ],
    ids=["sgd", "adam"],
)
def test_backprop_follows_a_plain_optax_loop(x64, method, optimizer):
    (reference, y), start = LOSSES[ja.cross_entropy], random_params([3, 4, 2])

    def step(carry, _):
        params, state = carry
        gradient = jax.grad(reference_loss)(params, jnp.tanh, lambda a: a, reference, y)
        update, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, update), state), None

    with jax.numpy_dtype_promotion("standard"):
        (expected, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=30)
    net = ja.mlp([3, 4, 2])
    run = ja.fit(KEY, net, X, y, loss=ja.cross_entropy, steps=30, method=method, params=start)
    assert_close(run.best, expected, 1e-6)
    assert run.evaluations == 2 * 30 * len(X)


def test_a_declared_derivative_gives_a_straight_through_estimator():
    params = jax.tree.map(np.float32, random_params([3, 4, 2]))
    net = ja.mlp([3, 4, 2], ja.activation(ja.sign, lambda a: abs(a) <= 1))
    reference, y = LOSSES[ja.squared_error]

    def surrogate(a):
        return jnp.clip(a, -1, 1) + jax.lax.stop_gradient(jnp.sign(a) - jnp.clip(a, -1, 1))

    expected = jax.grad(reference_loss)(params, surrogate, lambda a: a, reference, y)
    assert_close(ja.gradients(net, params, X, y), expected, 1e-5)


def test_a_made_optimizer_is_refused():
    with pytest.raises(TypeError, match=r"optax\.adam, not"):
        ja.backprop(optimizer=optax.adam(1e-3))
