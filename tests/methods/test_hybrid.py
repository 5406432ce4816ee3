import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxadapt as ja
from jaxadapt.methods import default
from jaxadapt.pieces.opening import mark, opened

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(np.int32)
SHALLOW = ja.mlp([6, 16, 2])


def top(z):
    return jax.nn.one_hot(z.argmax(-1), z.shape[-1])


def fires(v):
    return (v > 0).astype(v.dtype)


def gradient_of(f):
    return jax.jit(jax.grad(lambda x: (f(x) * X[::-1]).sum()))(X)


def normalised(x):
    return jax.nn.standardize(x, -1)


PIECES = {
    "sign": (ja.sign, ja.searched(ja.sign)),
    "two bits": (f := lambda x: jnp.round(jnp.clip(x, 0, 3)), ja.searched(f)),
    "jump": (f := lambda x: jnp.where(x > 1, x, 0), ja.searched(f)),
    "router": (top, ja.searched(top, 1)),
    "winner": (f := lambda z: (z == z.max(-1, keepdims=True)).astype("f"), ja.searched(f, 1)),
    "host": (f := ja.on_host(np.sign), ja.searched(f)),
    "reset": (lambda v: v * (1 - fires(v)), lambda v: v * (1 - ja.searched(fires)(v))),
    "norm": (lambda x: jnp.sign(normalised(x)), lambda x: ja.searched(jnp.sign)(normalised(x))),
    "relu": (ja.relu, ja.relu),
    "leaky relu": (jax.nn.leaky_relu, jax.nn.leaky_relu),
    "gelu": (jax.nn.gelu, jax.nn.gelu),
    "own surrogate": (f := lambda x: x + jax.lax.stop_gradient(jnp.sign(x) - x), f),
}


@pytest.mark.parametrize(("plain", "by_hand"), PIECES.values(), ids=PIECES)
def test_the_piece_that_hangs_from_a_tap_is_found(plain, by_hand):
    found = gradient_of(lambda x: opened(lambda: plain(mark(x))))
    np.testing.assert_allclose(found, gradient_of(by_hand), atol=1e-5)


def first_step(net, x, y, start, **options):
    method = ja.hybrid(1.0, optax.sgd, decay=False)
    run = ja.fit(KEY, net, x, y, params=start, method=method, steps=1, **options)
    return ravel_pytree(start)[0] - ravel_pytree(run.best)[0]


@pytest.mark.parametrize(
    "net", [ja.mlp([6, 5, 4, 1], ja.relu), ja.recurrent(6, 5, 1, ticks=3)], ids=["mlp", "recurrent"]
)
def test_on_a_smooth_network_it_is_the_gradient(net):
    def pinball(output, target):
        error = output[0] - target
        return jnp.where(error > 0, error, -3 * error)

    start = net.init(KEY)
    exact = jax.grad(lambda p: jax.vmap(pinball)(net.apply(p, X), X[:, 0]).mean())(start)
    found = first_step(net, X, X[:, 0], start, loss=pinball)
    np.testing.assert_allclose(found, ravel_pytree(exact)[0], atol=1e-5)


def test_it_nears_the_gradient_as_the_step_of_a_searched_piece_falls():
    start = SHALLOW.init(KEY)
    exact = ravel_pytree(ja.gradients(SHALLOW, start, X, X[:, :2]))[0]
    coarse, fine = (
        abs(
            first_step(
                ja.mlp([6, 16, 2], ja.searched(jnp.tanh, step_size=size)), X, X[:, :2], start
            )
            - exact
        ).max()
        for size in (1.0, 0.02)
    )
    assert fine < 1e-4 and fine < coarse / 100


def spiking(style):
    def apply(p, x, tap):
        def tick(v, _):
            v = 0.8 * v + 0.1 * (x @ p[0]["w"] + p[0]["b"])
            if style == "tapped voltage":
                v = tap(v)
            spike = ja.searched(fires) if style == "searched" else fires
            spikes = spike(tap(v - 1) if style == "tapped excess" else v - 1)
            return v * (1 - spikes), spikes

        return tap.scan(tick, jnp.zeros(16), length=8)[1].sum(0) @ p[1]["w"] + p[1]["b"]

    return ja.network(SHALLOW.init, apply)


NETWORKS = {
    **{
        style: (spiking(style), ja.cross_entropy)
        for style in ("tapped voltage", "tapped excess", "searched")
    },
    "deep": (ja.mlp([6, 32, 32, 32, 2], ja.sign), ja.cross_entropy),
    "0/1 loss": (ja.mlp([6, 16, 16, 2]), ja.zero_one),
}


@pytest.mark.parametrize(("net", "loss"), NETWORKS.values(), ids=NETWORKS)
def test_fit_chooses_it_and_learns(net, loss):
    run = ja.fit(KEY, net, X, Y, loss=loss, steps=1500)
    assert run.method == "hybrid" and "hybrid" in repr(run)
    assert (net.apply(run.best, X).argmax(-1) == Y).mean() > 0.9


def test_it_learns_online_on_a_recurrent_network_of_signs():
    x = np.sign(np.random.default_rng(0).normal(size=(1500, 4, 1))).astype(np.float32)
    y = np.roll(x.ravel(), 2).reshape(x.shape)
    learner = ja.online(ja.recurrent(1, 8, 1, ja.sign), method=ja.hybrid(1e-2))
    _, info = jax.lax.scan(
        lambda state, row: learner.update(state, *row), learner.init(KEY), (x, y)
    )
    assert info.loss[-100:].mean() < 0.02


@pytest.mark.parametrize(
    ("net", "name"),
    [
        (SHALLOW, "neuron_search"),
        (ja.recurrent(1, 8, 1), "neuron_search"),
        (ja.mlp([6, 8, 8, 2]), "hybrid"),
        (ja.mlp([784, 64, 784]), "hybrid"),
    ],
)
def test_the_default_goes_by_structure(net, name):
    assert default.candidates(net)[0].name == name


def chosen(apply, **options):
    net = ja.network(
        SHALLOW.init,
        lambda p, x, tap: tap(apply(x @ p[0]["w"] + p[0]["b"], tap) @ p[1]["w"] + p[1]["b"]),
    )
    return jax.eval_shape(lambda: ja.fit(KEY, net, X, X[:, :2], steps=1, **options)).method


def test_a_named_method_is_never_replaced_and_the_default_is_one_that_reaches():
    def far(a, tap):
        return jnp.sign(tap(a) @ jnp.eye(16))

    assert chosen(lambda a, tap: jnp.sign(tap(a)), method=ja.neuron_search()) == "neuron_search"
    assert chosen(far) == "neuron_search"
    with pytest.raises(ValueError, match="hybrid cannot train"):
        chosen(far, method=ja.hybrid())


@pytest.mark.parametrize("hard", [jnp.sign, lambda a: a + ja.on_host(np.sign)(a)])
def test_an_unmarked_piece_is_refused_by_the_names_of_its_leaves(hard):
    with pytest.raises(ValueError, match=r"params\[0\]\['w'\] pass a step.*ja\.searched"):
        chosen(lambda a, tap: hard(a))


def test_a_saved_result_keeps_its_method(tmp_path):
    ja.save(tmp_path / "run", ja.minimize(KEY, jnp.square, 1.0, steps=0))
    assert ja.load(tmp_path / "run").method == "weight_search"
