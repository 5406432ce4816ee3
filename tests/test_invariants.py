"""What must hold for any input: units, reported losses, gradients, and adapting on a stream."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import jaxadapt as ja
from jaxadapt.engines.scalars import scalarised
from jaxadapt.sklearn import AdaptClassifier, AdaptRegressor

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
Z = np.random.default_rng(0).normal(size=(256, 3)).astype(np.float32)
Y = np.tanh(Z[:, :1] - Z[:, 1:2])
NET = ja.mlp([3, 16, 1])
exponents = st.floats(-6, 6)


def fit(x=Z, y=Y, net=NET, **options):
    return ja.fit(KEY, net, x, y, **{"steps": 600, "batch_size": 32} | options)


@given(st.lists(st.one_of(st.just(0.0), exponents), min_size=3, max_size=3), st.floats(-50, 50))
def test_a_columns_units_do_not_matter_and_the_loss_is_what_the_params_score(powers, shift):
    x = (Z + np.array([[shift, 0, 0]])) * 10.0 ** np.array([powers])
    run = fit(x)
    assert run.best_loss < 0.005
    score = np.square(NET.apply(run.best, x) - Y).mean() / 2
    assert run.best_loss == pytest.approx(score, rel=1e-2)


def test_the_seldom_used_edge_of_an_image_is_not_magnified():
    x, y = load_digits(return_X_y=True)
    task = ja.supervised(ja.mlp([64, 10]), (x - x.mean(0)) / 4, y, loss=ja.cross_entropy)
    assert task.scaling.changes_nothing


def absolute(output, target):
    return abs(output - target).sum()


@pytest.mark.parametrize(("size", "shift"), [(1e5, 1e6), (1e-6, 0)])
def test_a_users_loss_copes_with_targets_in_any_units(size, shift):
    y = shift + size * Y
    run = fit(y=y, loss=absolute)
    assert run.best_loss < 0.1 * size
    assert run.best_loss == pytest.approx(float(abs(NET.apply(run.best, Z) - y).mean()), rel=1e-2)


def test_a_loss_of_log_rates_is_not_taken_for_one_of_values():
    counts = np.round(20 * np.exp(Y))
    run = fit(y=counts, loss=lambda o, t: (jnp.exp(o) - t * o).sum(), method=ja.neuron_search(3e-2))
    assert abs(np.exp(NET.apply(run.best, Z)) / counts - 1).mean() < 0.1


def test_float64_weights_are_applied_in_float64():
    x, line = 1e9 + Z.astype(float), ja.mlp([3, 1])
    params = [{"w": np.eye(3, 1), "b": np.array([-1e9])}]
    np.testing.assert_allclose(line.apply(params, x), Z[:, :1], atol=1e-6)


ACTIVATIONS = [
    jax.nn.relu,
    jax.nn.softplus,
    ja.activation(ja.sign, lambda a: abs(a) <= 1),
    ja.searched(jnp.sign),
]
LOSSES = [ja.binary_cross_entropy, lambda o, t: optax.sigmoid_binary_cross_entropy(o, t).sum()]


@pytest.mark.parametrize("size", [0.0, 1.0])
@pytest.mark.parametrize(("f", "loss"), list(zip(ACTIVATIONS, 2 * LOSSES, strict=True)))
def test_gradients_equal_jax_grad_for_users_models_and_losses(f, loss, size):
    def apply(p, x, tap):
        return f(tap(x @ p[0]["w"] + p[0]["b"])) @ p[1]["w"] + p[1]["b"]

    net, y = ja.network(NET.init, apply), (Y > 0.2).astype(np.float32)
    params = jax.tree.map(lambda leaf: size * leaf, NET.init(KEY))  # Zero is where rules differ.
    expected = jax.jit(jax.grad(lambda p: jax.vmap(loss)(net.apply(p, Z), y).mean()))(params)
    found = jax.jit(lambda p: ja.gradients(net, p, Z, y, loss))(params)
    chex.assert_trees_all_close(found, expected, atol=1e-6)
    assert size == 0 or expected[0]["w"].any()


def test_scalars_keep_the_order_of_a_permuting_broadcast():
    def f(x):
        return jax.lax.reshape(x, (3, 2), (1, 0))

    np.testing.assert_array_equal(scalarised(f)(Z[:2]), f(Z[:2]))


def test_a_masked_value_is_missing_however_it_is_held():
    masked = np.ma.masked_array(Z, np.arange(Z.size).reshape(Z.shape) == 22)
    with pytest.raises(ValueError, match="row 7"):
        fit(list(masked))
    with pytest.raises(ValueError, match="NaN"):
        AdaptRegressor().fit(masked, Y[:, 0])
    with pytest.raises(ValueError, match="NaN"):
        ja.minimize(KEY, jnp.sum, masked[7], steps=1)
    assert np.isnan(NET.apply(NET.init(KEY), masked)[:, 0]).nonzero()[0].tolist() == [7]


def test_a_complex_leaf_is_refused_and_a_key_passes_through():
    def network(extra):
        return ja.network(
            lambda key: {"w": jnp.zeros((3, 1)), "k": extra}, lambda p, x, _: x @ p["w"]
        )

    with pytest.raises(ValueError, match=r"params\['k'\] is complex"):
        fit(net=network(jnp.ones(2, complex)))
    assert fit(net=network(jax.random.key(5)), restarts=2).best["k"] == jax.random.key(5)
    start = {"w": jnp.ones(2), "k": jax.random.key(5)}
    run = ja.minimize(KEY, lambda p: p["w"] @ p["w"], start, steps=200)
    assert run.best["k"] == start["k"] and run.best_loss < 1e-4


def test_curves_count_evaluations():
    for method, first in (ja.backprop(), 0), (ja.weight_search(), 50):
        run = ja.fit(KEY, NET, Z[:50], Y[:50], steps=99, method=method, record_every=1)
        np.testing.assert_array_equal(run.curves()[0][0], first + (100 - first) * np.arange(100))


def test_a_changed_global_is_seen_through_functools_wraps(monkeypatch):
    net = ja.mlp([3, 4, 1], functools.wraps(jax.nn.tanh)(lambda a: GAIN * jnp.tanh(a)))
    before = net.apply(net.init(KEY), Z)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    np.testing.assert_allclose(net.apply(net.init(KEY), Z), 3 * before, atol=1e-5)


GAIN = 1.0


def test_any_generator_and_disable_jit_work():
    expected = fit().best_loss
    with jax.disable_jit():
        assert fit().best_loss == expected
    key = jax.random.key(0, impl="philox2x32")
    assert ja.fit(key, NET, Z, Y, steps=600, batch_size=32).best_loss < 0.005


def follow(learner, x, y):
    samples = x[:, None], y[:, None]
    return jax.lax.scan(lambda state, row: learner.update(state, *row), learner.init(KEY), samples)[
        1
    ].loss


STREAM = np.random.default_rng(1).normal(size=(200_000, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "method", [ja.neuron_search(), ja.backprop(), ja.hybrid()], ids=lambda m: m.name
)
def test_a_stream_adapts_after_an_outlier_as_it_does_without(method):
    x = STREAM[:16_000]
    y = np.tanh(np.where(np.arange(len(x)) < 4000, x[:, 0] - x[:, 1], x[:, 2] + x[:, 1]))
    learner = ja.online(ja.mlp([3, 16, 1], ja.relu), method=method)
    spoilt = np.stack([x, x, x])
    spoilt[1, 0, 0] = spoilt[2, 3000, 0] = 1e7
    clean, first, later = jax.vmap(lambda x: follow(learner, x, y)[-2000:].mean())(spoilt)
    assert clean < 0.01 and max(first, later) < 2 * clean


def test_an_old_learner_of_a_zero_one_loss_adapts():
    old = np.arange(len(STREAM)) < 190_000
    y = np.where(old, STREAM[:, 0] > STREAM[:, 1], STREAM[:, 2] > -STREAM[:, 1]).astype(np.int32)
    errors = follow(ja.online(ja.mlp([3, 16, 2]), ja.zero_one), STREAM, y)
    assert errors[180_000:190_000].mean() < 0.05 and errors[-5000:].mean() < 0.08


def test_a_state_is_refused_by_another_learner_and_a_learner_pickles():
    learner = ja.online(NET)
    state = learner.init(KEY)
    twin = pickle.loads(pickle.dumps(learner))
    chex.assert_trees_all_equal(twin.update(state, Z, Y), learner.update(state, Z, Y))
    with pytest.raises(ValueError, match="another method, network, loss or trainable"):
        ja.online(ja.mlp([3, 16, 1], ja.relu)).update(state, Z, Y)


@pytest.mark.parametrize("first", [1e7, 0.0], ids=["outlier", "narrow"])
def test_partial_fit_recovers_from_first_rows_that_were_not_typical(first):
    x, model = STREAM[:12_800].astype(float), AdaptRegressor(random_state=0)
    y = np.tanh(x[:, 0] - x[:, 1])
    x[:32, 0] *= 1e-6
    x[5, 0] = first
    for rows in np.arange(len(x)).reshape(-1, 32):
        model.partial_fit(x[rows], y[rows])
    assert model.score(x[-2000:], y[-2000:]) > 0.97


def test_assigned_weights_are_trained_on():
    x, y = load_digits(return_X_y=True)
    trained = AdaptClassifier(random_state=0).fit(x, y)
    model = AdaptClassifier(random_state=1).partial_fit(x[:64], y[:64], classes=range(10))
    model.coefs_, model.intercepts_ = trained.coefs_, trained.intercepts_
    assert model.partial_fit(x[64:96], y[64:96]).score(x, y) > 0.9
    model.coefs_ = model.coefs_[:1]
    with pytest.raises(ValueError, match="shapes"):
        model.partial_fit(x[:8], y[:8])


def test_the_zero_one_estimator_keeps_every_class():
    x, y = load_digits(return_X_y=True)
    for seed in range(5):
        assert (
            len(set(AdaptClassifier(loss="zero_one", random_state=seed).fit(x, y).predict(x))) == 10
        )


@pytest.mark.parametrize(
    "options",
    [
        {"method": ja.weight_search()},
        {"method": ja.weight_search(), "target": 0.0, "patience": 50},
        {"method": ja.hybrid(), "validation": (Z[:64], Y[:64])},
    ],
)
def test_max_evaluations_bounds_the_calls_of_a_device(options):
    rows = []
    net = ja.mlp([3, 4, 1], ja.on_host(lambda a: rows.append(len(a)) or np.tanh(a)))
    fit(net=net, batch_size=16, steps=1, **options).loss.block_until_ready()  # Hybrid probes it.
    rows.clear()
    fit(net=net, batch_size=16, max_evaluations=4000, **options).loss.block_until_ready()
    assert 2000 < sum(rows) <= 4000 + len(Z)  # The final score is apart.
