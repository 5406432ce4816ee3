"""The recurrent network, backpropagation through time, and the ridge rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxadapt as ja
from benchmarks import recurrent as benchmark
from examples import sunspots
from jaxadapt.methods.neurons import through_time
from jaxadapt.networks.base import Pattern
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.tasks import models

KEY = jax.random.key(0)
NORMAL = np.random.default_rng(0).normal
KINDS = {
    "held": {"ticks": 3},
    "sequence": {"activation": ja.logistic},
    "warm-up": {"warm_up": 2, "activation": ja.relu},
    "external": {"external": [3, 0], "activation": ja.identity},
    "the paper's": {"ticks": 3, "external": [0, 1], "readout": False},
    "no readout": {"readout": False, "activation": jax.nn.softmax},
}


def literal(net, params, x):
    """The outputs for one pattern, written out tick by tick."""
    activity, outputs, first = jnp.zeros(net.neurons), [], params[0]
    for signal in x if net.ticks is None else [x] * net.ticks:
        if net.external is None:
            drive = signal @ first["w"][net.neurons :]
        else:
            drive = signal @ np.eye(net.neurons)[list(net.external)]
        activity = net.activation(activity @ first["w"][: net.neurons] + drive + first["b"])
        read = activity @ params[1]["w"] + params[1]["b"] if net.readout else activity[-2:]
        outputs.append(read)
    return jnp.stack(outputs) if net.ticks is None else outputs[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_backpropagation_through_time_is_the_gradient(x64, kind):
    net = ja.recurrent(2, 4, 2, **KINDS[kind])
    params = jax.tree.map(lambda leaf: NORMAL(size=leaf.shape), jax.eval_shape(net.init, KEY))
    x, y = NORMAL(size=(2, 3, 4, 2) if net.ticks is None else (2, 3, 2))

    def loss(params):
        errors = jax.vmap(literal, (None, None, 0))(net, params, x) - y
        return jnp.square(errors[:, net.warm_up :]).sum(-1).mean() / 2

    expected = jax.jit(jax.grad(loss))(params)
    chex.assert_trees_all_close(ja.gradients(net, params, x, y), expected, rtol=1e-12, atol=1e-12)


def test_resume_carries_the_activity_on():
    net, x = ja.recurrent(2, 16, 1), NORMAL(size=(10, 2))
    params = net.init(KEY)
    first, activity = net.resume(params, x[:5])
    second, _ = net.resume(params, x[5:], activity)
    np.testing.assert_allclose(np.vstack([first, second]), net.apply(params, x), atol=1e-6)
    with pytest.raises(ValueError, match="activity must have shape"):
        net.resume(params, x, activity[:3])


def test_first_weights_are_delay_lines_or_a_rotation():
    lines = ja.recurrent(2, 16, 1).init(KEY)[0]["w"]
    assert np.asarray(lines).argmax(1).tolist() == [*range(2, 16), 0, 0, 0, 1]
    block = np.asarray(ja.recurrent(3, 16, 1).init(KEY)[0]["w"][:16])
    np.testing.assert_allclose(block @ block.T, 0.9**2 * np.eye(16), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"ticks": 0}, "ticks"),
        ({"ticks": 2, "warm_up": 1}, "warm_up"),
        ({"external": [0]}, "external"),
        ({"external": [0, 4]}, "external"),
        ({"readout": False}, "outputs"),
    ],
)
def test_bad_shapes_are_refused_by_name(options, name):
    with pytest.raises(ValueError, match=name):
        ja.recurrent(2, 4, 5, **options)


def test_undiscounted_trials_average_to_the_gradient():
    net, count = ja.recurrent(2, 4, 1), 40_000
    x, y = (NORMAL(size=(1, 3, width)).astype(np.float32) for width in (2, 1))
    params = net.init(KEY)
    model = models.read_model(net, ja.squared_error, params, None, x).model
    rows = Rows(Pattern(np.repeat(x, count, 0)), np.repeat(y, count, 0))

    @jax.jit
    def slopes(rows):
        batch, steps = Batch(model, None, rows), jnp.array([0.01, 0.0])
        return through_time.search(KEY, batch, params, steps, jnp.float32(1)).slopes

    neurons, readout = (np.asarray(found).sum(1) for found in slopes(rows))
    first, second = (layer["b"] for layer in ja.gradients(net, params, x, y))
    assert np.all(abs(neurons.mean(0) - first) < 4 * neurons.std(0) / count**0.5)
    np.testing.assert_allclose(readout.mean(0), second, rtol=0.2)  # The damping shrinks it.


def test_parity_is_learnt_within_its_budget():
    assert np.median(benchmark.parity(16, 25_000, restarts=4)) < 12_000


@pytest.mark.parametrize("batch_size", [1, 150])
def test_iris_is_learnt_whatever_the_batch(batch_size):
    assert np.median(benchmark.iris(16, 13_000, restarts=4, batch_size=batch_size)) < 8000


def test_delayed_xor_is_learnt_within_its_budget():
    assert benchmark.xor(5, 20_000) <= 20_000


def test_the_sunspots_example_comes_within_a_half_of_the_linear_models_error(tmp_path):
    networks, linear = sunspots.main(1000, 1, tmp_path / "sunspots.png").values()
    assert linear < 0.2
    assert networks < min(0.25, 1.5 * linear)


X = NORMAL(size=(37, 3)).astype(np.float32)
SIDE = (X[:, 0] > X[:, 1]).astype(np.int32)


def test_sign_neurons_learn_from_the_zero_one_loss():
    net = ja.recurrent(3, 16, 2, ja.sign, ticks=2)
    run = ja.fit(KEY, net, X, SIDE, loss=ja.zero_one, steps=1000, restarts=4)
    assert np.median(run.loss) < 0.1


def test_the_units_of_the_loss_and_rows_of_no_weight_change_nothing():
    def train(scale, last):
        def loss(output, target):
            return scale * jnp.square(output - target).sum()

        weights = np.arange(37) < 36
        y = np.where(weights, X[:, 0], last)
        return ja.fit(KEY, net, X, y, loss=loss, steps=20, sample_weight=weights).best

    net = ja.recurrent(3, 4, 1, ticks=2)
    chex.assert_trees_all_close(train(1.0, 0.0), train(2.0**-70, 100.0), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "options", "trainable"),
    [
        (ja.neuron_search(), {}, [False, {"w": True, "b": False}]),
        (ja.neuron_search(optimizer=optax.adam, weight_fit="normalised"), {"readout": False}, None),
    ],
)
def test_other_settings_learn(method, options, trainable):
    net = ja.recurrent(3, 8, 1, ticks=2, **options)
    y = np.tanh(X[:, 0])
    run = ja.fit(KEY, net, X, y, steps=500, method=method, trainable=trainable)
    assert run.loss[0] < run.history["loss"][0, 0] / 5
    assert run.evaluations[0] == 2 * 37 * 500


def test_named_trials_take_effect():
    net, y = ja.recurrent(3, 4, 1, ticks=2), np.tanh(X[:, 0])
    run = ja.fit(KEY, net, X, y, steps=200, method=ja.neuron_search(3e-2, trials="neurons"))
    assert run.loss[0] < run.history["loss"][0, 0] / 5
    assert run.evaluations[0] == 37 * 200 * (1 + 2 * (2 * 4 + 1))
