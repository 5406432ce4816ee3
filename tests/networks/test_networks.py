import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxadapt as ja
from jaxadapt import noise
from jaxadapt.engines.scalars import scalarised

KEY = jax.random.key(0)
POINTS = np.array([-2.5, -0.0, 0.0, 0.3], np.float32)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (ja.tanh, np.tanh(POINTS)),
        (ja.logistic, scipy.special.expit(POINTS)),
        (ja.relu, [0, 0, 0, 0.3]),
        (ja.identity, POINTS),
        (ja.sign, [-1, 1, 1, 1]),
        (ja.heaviside, [0, 1, 1, 1]),
    ],
    ids=repr,
)
def test_activations_have_their_values_and_pickle(activation, expected):
    copy = pickle.loads(pickle.dumps(activation))
    assert copy == activation
    np.testing.assert_allclose(copy(POINTS), expected, rtol=1e-6)
    assert np.isnan(copy(np.float32("nan")))


def test_mlp_is_the_textbook_network_for_one_pattern_or_many():
    net = pickle.loads(pickle.dumps(ja.mlp([3, 5, 4, 2], output=ja.logistic)))
    params = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.1, net.init(KEY))
    x = np.random.default_rng(0).normal(size=(7, 3))
    z = x
    for layer, f in zip(params, (np.tanh, np.tanh, scipy.special.expit), strict=True):
        z = f(z @ layer["w"] + layer["b"])
    np.testing.assert_allclose(net.apply(params, x), z, rtol=1e-5)
    np.testing.assert_allclose(net.apply(params, x[2].tolist()), z[2], rtol=1e-5)


def test_fresh_weights_are_normal_with_variance_one_over_the_fan_in():
    [layer] = ja.mlp([400, 50]).init(jax.random.PRNGKey(3))
    assert scipy.stats.kstest(np.ravel(layer["w"]) * 20, "norm").pvalue > 1e-3
    assert not layer["b"].any()


@pytest.mark.parametrize("sizes", [[4], 4, [4, 0, 1], [4, 2.5, 1]])
def test_mlp_refuses_bad_sizes(sizes):
    with pytest.raises((TypeError, ValueError), match="sizes"):
        ja.mlp(sizes)


def test_apply_names_a_wrong_width_and_a_restart_axis():
    net = ja.mlp([3, 2])
    with pytest.raises(ValueError, match=r"\(patterns, 3\)"):
        net.apply(net.init(KEY), np.ones((5, 4)))
    with pytest.raises(ValueError, match=r"result\.best"):
        net.apply(jax.vmap(net.init)(jax.random.split(KEY, 3)), np.ones((5, 3)))


@pytest.mark.parametrize("sizes", [[3, 2], [3, 4, 4, 2], [3, 4, 5]])
def test_apply_refuses_the_weights_of_another_network(sizes):
    with pytest.raises(ValueError, match="same sizes"):
        ja.mlp(sizes).apply(ja.mlp([3, 4, 2]).init(KEY), np.ones(3))


logits = st.lists(st.floats(-30, 30, width=32), min_size=4, max_size=4).map(np.float32)


@given(logits, st.integers(0, 3))
def test_losses_agree_with_optax(output, label):
    hot = np.eye(4, dtype=np.float32)[label]
    expected = optax.softmax_cross_entropy(output, hot)
    for target in (label, hot):
        np.testing.assert_allclose(ja.cross_entropy(output, target), expected, atol=1e-5)
        assert bool(ja.zero_one(output, target)) == ((output >= output[label]).sum() > 1)
    expected = optax.sigmoid_binary_cross_entropy(output, hot).sum()
    np.testing.assert_allclose(ja.binary_cross_entropy(output, hot), expected, 1e-5, 1e-5)
    np.testing.assert_allclose(
        ja.squared_error(output, hot), optax.l2_loss(output, hot).sum(), 1e-5
    )


def test_a_loss_never_broadcasts_its_target():
    with pytest.raises(ValueError, match="shape"):
        ja.squared_error(np.ones(3), 1.0)


@pytest.mark.parametrize("size", [1, 4, 40])
@pytest.mark.parametrize(
    "loss",
    [
        ja.zero_one,
        lambda o, t: jax.nn.logsumexp(o) - o[t],
        lambda o, t: jnp.sort(o)[-1] + jnp.cumsum(o).mean() + jnp.outer(o, o).max(),
        lambda o, t: o @ jax.nn.one_hot(t, o.size),
    ],
)
def test_scalarising_changes_no_value(loss, size):
    outputs = np.random.default_rng(size).normal(size=(6, size)).astype(np.float32)
    labels = np.arange(6, dtype=np.int32) % size
    found = jax.jit(jax.vmap(scalarised(loss)))(outputs, labels)
    np.testing.assert_allclose(found, jax.jit(jax.vmap(loss))(outputs, labels), atol=1e-5)


def test_noise_is_uniform_and_uncorrelated_across_elements_steps_and_seeds():
    def draw(seed, step):
        return noise.uniform(noise.derive(jax.random.key(seed), step), (32,), jnp.float32)

    draws = jax.jit(jax.vmap(jax.vmap(draw, (None, 0)), (0, None)))(jnp.arange(64), jnp.arange(64))
    draws = np.asarray(draws, np.float64)
    assert scipy.stats.kstest(draws.ravel(), "uniform", (-1, 2)).pvalue > 1e-3
    for axis in range(3):
        rows = np.moveaxis(draws, axis, 0).reshape(draws.shape[axis], -1)
        correlations = np.corrcoef(rows) - np.eye(len(rows))
        assert abs(correlations).max() < 5 / np.sqrt(rows.shape[1])


def test_the_built_in_networks_take_an_initialiser():
    key, sevens = jax.random.key(0), jax.nn.initializers.constant(7.0)
    for net in ja.mlp([2, 3, 1], initialiser=sevens), ja.recurrent(2, 3, 1, initialiser=sevens):
        params = net.init(key)
        assert all((layer["w"] == 7).all() and not layer["b"].any() for layer in params)
        assert np.isfinite(net.apply(params, np.ones((4, 2)))).all()
    with pytest.raises(TypeError, match="initialiser"):
        ja.mlp([2, 1], initialiser="he")
