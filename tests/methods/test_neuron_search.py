import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from guards import undifferentiable

import jaxadapt as ja
from examples import digits, fashion_data
from jaxadapt.engines import memory
from jaxadapt.methods.neurons import delta
from jaxadapt.runtime import driver
from jaxadapt.runtime.options import check_options

KEY = jax.random.key(0)


def cosine(a, b):
    a, b = (np.ravel(x).astype(float) for x in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def problem(rows, sizes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, sizes[0])).astype(np.float32)
    return x, (x @ rng.normal(size=(sizes[0], sizes[-1]))).argmax(1)


def one_update(net, x, y, restarts=1, **settings):
    """The start less the weights after one plain step: the estimated gradient, to scale."""
    method = ja.neuron_search(1.0, optax.sgd, step_size=0.05, **settings)
    start = net.init(KEY)
    run = ja.fit(
        KEY,
        net,
        x,
        y,
        loss=ja.cross_entropy,
        steps=1,
        method=method,
        params=start,
        restarts=restarts,
    )
    return jax.tree.map(lambda before, after: before - after.mean(0), start, run.params), run


@pytest.mark.parametrize(
    ("rows", "kind", "least", "trials_of_a_pattern"),
    [
        (32, "neurons", 0.9999, 2 * (40 + 6 + 3)),
        (256, "neurons", 0.999, 40 + 6 + 2 * 3),
        (256, "directions", 0.95, 3 * 2 * 32),
    ],
)
def test_trials_estimate_the_gradient(rows, kind, least, trials_of_a_pattern):
    net = ja.mlp([5, 40, 6, 3])
    x, y = problem(rows, net.sizes)
    update, run = one_update(net, x, y, trials=kind)

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()

    for found, expected in zip(update, jax.grad(loss)(net.init(KEY)), strict=True):
        assert cosine(found["w"], expected["w"]) > least
    assert run.evaluations == rows * (1 + trials_of_a_pattern)


def test_for_steps_the_shortcut_equals_rerunning_the_network_on_both_sides():
    def coupled_sign(a):  # The same values, but not provably elementwise.
        return ja.sign(a + 0 * a.sum())

    x, y = problem(256, [5, 3])
    shortcut, plain = (one_update(ja.mlp([5, 9, 3], f), x, y)[0] for f in (ja.sign, coupled_sign))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), shortcut, plain)


@pytest.mark.parametrize("kind", ["neurons", "directions"])
def test_chunks_of_patterns_change_nothing(kind, monkeypatch):
    x, y = problem(37, [5, 3])
    whole, _ = one_update(ja.mlp([5, 9, 3]), x, y, trials=kind)
    monkeypatch.setattr(memory, "budget", lambda: 500)
    chunked, _ = one_update(ja.mlp([5, 9, 3], jnp.tanh), x, y, trials=kind)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), whole, chunked)


def test_the_kind_of_trial_follows_the_cost():
    def trials(sizes):
        task = ja.supervised(ja.mlp(sizes), *problem(2, sizes), loss=ja.cross_entropy)
        plan = driver.plan(KEY, task, ja.neuron_search(), check_options(1))
        return plan.signature.analysis.step_cost // 2 - 1

    assert trials([784, 128, 128, 128, 10]) == 2 * (3 * 128 + 10)
    assert trials([784, 1024, 1024, 1024, 10]) == 2 * (64 + 2 * 1024 + 10)


@pytest.mark.parametrize(("skip", "trials_at_the_site"), [(False, 40), (True, 2 * 40)])
def test_a_tapped_layer_takes_the_shortcut_unless_a_path_goes_round_its_weights(
    skip, trials_at_the_site
):
    def apply(params, x, tap):
        hidden = jax.nn.silu(tap(x @ params[0]["w"] + params[0]["b"]))
        output = tap(params[1]["w"].T @ hidden + params[1]["b"])
        return output * (1 + jnp.tanh(hidden[:3])) if skip else output

    net = ja.network(ja.mlp([5, 40, 3]).init, apply)
    x, y = problem(256, [5, 3])
    update, run = one_update(net, x, y, trials="neurons")

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()

    for found, expected in zip(update, jax.grad(loss)(net.init(KEY)), strict=True):
        assert cosine(found["w"], expected["w"]) > 0.999
    assert run.evaluations == 256 * (1 + trials_at_the_site + 2 * 3)


@pytest.mark.parametrize("kind", ["neurons", "directions"])
def test_no_activation_and_no_loss_is_differentiated(kind):
    net = ja.mlp([5, 8, 8, 3], undifferentiable(lambda a: jnp.tanh(a)))
    loss = undifferentiable(lambda output, target: jnp.sum((output - target) ** 2))
    x, y = problem(32, net.sizes)
    method = ja.neuron_search(0.02, trials=kind)
    run = ja.fit(KEY, net, x, np.eye(3)[y], loss=loss, steps=200, method=method)
    assert run.loss < 0.1 * run.history["loss"][0, 0]


def test_inactive_relu_neurons_do_not_inflate_the_step():
    net = ja.mlp([5, 16, 3], ja.relu)
    start = net.init(KEY)
    start[0]["b"] -= 1.5  # Nine pairs in ten now tie.
    x, y = problem(128, net.sizes)
    losses = [
        ja.fit(KEY, net, x, np.eye(3)[y], steps=600, params=start, method=method).loss
        for method in (ja.neuron_search(), ja.backprop())
    ]
    np.testing.assert_allclose(*losses, rtol=0.1)


def test_whitening_speeds_up_correlated_inputs():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(512, 128))
    x = sources * np.r_[np.full(8, 3.5), np.full(120, 0.3)] @ np.linalg.qr(sources[:128])[0]
    y = sources[:, 8:11]  # What matters hides in directions of little variance.
    whitened, plain = (
        ja.fit(KEY, ja.mlp([128, 3]), x, y, steps=150, batch_size=256, method=method).loss
        for method in (ja.neuron_search(0.03), ja.neuron_search(0.03, whiten=False))
    )
    assert whitened < 0.8 * plain


@pytest.mark.parametrize(
    ("name", "floor"), [("tanh", 0.973), ("sign", 0.963), ("tanh, 0/1 loss", 0.94)]
)
def test_digits(name, floor):
    assert digits.accuracy(*digits.RUNS[name]) >= floor


def test_missing_fashion_mnist_says_how_to_get_it(tmp_path):
    with pytest.raises(SystemExit, match="dataset-fashion-mnist"):
        fashion_data.load(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"directions": 24}, {"trials": "all"}, {"learning_rate": -1}, {"step_size": "a"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        ja.neuron_search(**settings)


@pytest.mark.parametrize("rank", [0, 3, 8])
def test_the_directions_of_whitening_span_the_columns_at_any_rank(rank):
    draw = np.random.default_rng(rank).normal
    columns = (draw(size=(40, rank)) @ draw(size=(rank, 8))).astype(np.float32)
    basis = np.asarray(delta._orthonormal(jnp.asarray(columns)))
    gram = basis.T @ basis
    np.testing.assert_allclose(gram, np.diag(np.diag(gram).round()), atol=1e-5)
    np.testing.assert_allclose(basis @ (basis.T @ columns), columns, atol=1e-4)
