"""Hard inputs of `fit` and `online`, eagerly and under a caller's jit and vmap."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_wine

import jaxadapt as ja
from jaxadapt import Status
from jaxadapt.tasks import scaling

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
CLASSIFIER, REGRESSOR = ja.mlp([13, 8, 3]), ja.mlp([10, 8, 1])


def standard(values):
    return ((values - values.mean(0)) / values.std(0)).astype(np.float32)


WINE, LABELS = load_wine(return_X_y=True)
X = standard(WINE)
PATIENTS, PROGRESS = map(standard, load_diabetes(return_X_y=True))


def classify(x=X, y=LABELS, net=CLASSIFIER, **options):
    defaults = {"steps": 300, "batch_size": 32, "loss": ja.cross_entropy}
    return ja.fit(KEY, net, x, y, **defaults | options)


def regress(x=PATIENTS, y=PROGRESS, **options):
    return ja.fit(KEY, REGRESSOR, x, y, **{"steps": 600, "batch_size": 32} | options)


def stream(x=X, y=LABELS, net=CLASSIFIER, loss=ja.cross_entropy, **options):
    learner = ja.online(net, loss, **options)
    state, info = learner.update(learner.init(KEY), x, y)
    return types.SimpleNamespace(params=state.params, loss=info.loss, status=info.status)


def accuracy(run, x=X, net=CLASSIFIER):
    return np.mean(np.argmax(net.apply(run.best, x), -1) == LABELS)


def assert_same(one, other, tolerance=0.0):
    for a, b in zip(*map(jax.tree.leaves, (one.params, other.params)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def with_row_17(array, value):
    array = np.array(array, float)
    array.reshape(len(array), -1)[17, -1] = value
    return array


@jax.jit
@jax.vmap
def mapped(x, y):
    return classify(x, y)


both_calls = pytest.mark.parametrize("call", [classify, stream])


@both_calls
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_a_value_that_is_not_finite_is_refused_by_its_row(call, value):
    with pytest.raises(ValueError, match="x has NaN or inf in row 17"):
        call(x=with_row_17(X, value))
    with pytest.raises(ValueError, match="y has NaN or inf in row 17"):
        call(y=with_row_17(LABELS, value))


HOLED = with_row_17(X, np.nan)
SCALAR_MODEL = ja.network(lambda key: jnp.ones(3), lambda p, x, tap: tap(p * x), ndim=0)


@pytest.mark.parametrize(
    "options",
    [
        {"x": pd.DataFrame(HOLED).astype("Float64")},
        {"x": pd.DataFrame(HOLED).astype({0: bool, 12: "Float32"})},
        {"x": np.ma.masked_array(X, np.isnan(HOLED))},
        {"x": np.where(np.isnan(HOLED), None, X).tolist()},
        {"x": jnp.asarray(HOLED)},
        {"y": pd.Series(with_row_17(LABELS, np.nan)).astype("Int64")},
        {"x": HOLED, "sample_weight": with_row_17(np.ones(len(X)), 0)},
        {"x": HOLED, "method": ja.classic.weight_search()},
        {"x": HOLED[:, -1], "net": SCALAR_MODEL},
        {"validation": (HOLED, LABELS)},
        {"sample_weight": HOLED[:, -1]},
    ],
)
def test_a_missing_value_is_found_wherever_it_is(options):
    with pytest.raises(ValueError, match="NaN or inf in row 17"):
        classify(**options)


@both_calls
@pytest.mark.parametrize(
    "options, message",
    [
        ({"y": LABELS - 1}, "label in row 0 that is not one of 0 to 2"),
        ({"y": LABELS + 1}, "label in row 130 that is not one of 0 to 2"),
        ({"y": LABELS + 2**32}, "label in row 0|too large for int32"),
        ({"y": with_row_17(LABELS, 0.5)}, "label in row 17"),
        ({"y": with_row_17(np.eye(3)[LABELS], 1)}, "not one-hot in row 17"),
        ({"y": LABELS.astype(str)}, "y must hold real numbers"),
        ({"net": ja.mlp([13, 1]), "y": LABELS > 0}, "binary_cross_entropy"),
        ({"net": ja.mlp([13, 1]), "y": LABELS - 1, "loss": ja.binary_cross_entropy}, r"\[0, 1\]"),
        ({"y": LABELS[:-1]}, "there are 178 patterns"),
        ({"x": X[:0], "y": LABELS[:0]}, "x has no rows"),
        ({"x": X[:, :5]}, r"needs the shape \(patterns, 13\)"),
        ({"x": [[1.0] * 13, [1.0]]}, "x must be a dense array"),
        ({"loss": ja.squared_error}, "for class labels pass loss=ja.cross_entropy"),
        ({"loss": ja.squared_error, "y": LABELS[:, None]}, "outputs have the shape"),
        ({"loss": lambda output, target: output}, "loss must return one number"),
        ({"net": ja.mlp([13, 8, 3], ja.sign), "method": ja.backprop()}, "neuron_search"),
        ({"loss": ja.zero_one, "method": ja.backprop()}, "neuron_search"),
    ],
)
def test_what_cannot_be_learnt_is_refused(call, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(**options)


def test_under_jit_and_vmap_bad_data_are_invalid_and_unscaled_data_learn():
    x = np.stack([X, 1e4 * X + 1e4, HOLED, X, X]).astype(np.float32)
    run = mapped(x, np.stack([LABELS, LABELS, LABELS, LABELS + 1, LABELS - 1]))
    assert run.status[:, 0].tolist() == [Status.BUDGET] * 2 + [Status.INVALID] * 3
    np.testing.assert_allclose(run.loss[:2], classify().best_loss, rtol=1e-2)
    assert np.isnan(run.loss[2:]).all()


def test_under_jit_a_stream_reports_bad_data_and_ignores_them():
    learner = ja.online(CLASSIFIER, ja.cross_entropy)
    start, update = learner.init(KEY), jax.jit(learner.update)
    for x, y in (HOLED.astype(np.float32), LABELS), (X, LABELS + 1):
        state, info = update(start, x, y)
        assert info.status == Status.INVALID
        assert_same(state, start)


def test_a_single_output_needs_no_axis():
    assert_same(regress(), regress(y=PROGRESS[:, None]))
    online = functools.partial(stream, PATIENTS, net=REGRESSOR, loss=ja.squared_error)
    assert_same(online(y=PROGRESS), online(y=PROGRESS[:, None]))


def test_nor_does_it_along_a_sequence():
    x = PROGRESS[:36].reshape(6, 6, 1)  # As many ticks as patterns, so that all would broadcast.
    net = ja.recurrent(1, 4, 1)
    bare, whole = (ja.fit(KEY, net, x, y, steps=5) for y in (x[..., 0], x))
    assert_same(bare, whole)
    np.testing.assert_allclose(bare.loss, np.square(net.apply(bare.best, x) - x).mean() / 2, 1e-5)
    start = net.init(KEY)  # One target a sequence is for its last tick, and is not broadcast.
    last = jax.grad(lambda p: jnp.square(net.apply(p, x)[:, -1] - x[:, 0]).mean() / 2)(start)
    np.testing.assert_allclose(ja.gradients(net, start, x, x[:, 0])[1]["w"], last[1]["w"], 1e-4)
    with pytest.raises(ValueError, match="outputs have the shape"):
        ja.fit(KEY, net, x, x[:, :2], steps=5)


@both_calls
def test_every_spelling_of_labels_gives_the_same_result(call):
    flags = LABELS == 1
    integers = call(y=flags.astype(int))
    for y in flags, flags.astype(float), flags[:, None], flags.tolist(), pd.Categorical(1 * flags):
        assert_same(call(y=y), integers)
    assert_same(call(y=np.eye(3)[1 * flags]), integers, 1e-4)


@both_calls
def test_every_spelling_of_inputs_gives_the_same_result(call):
    pixels = np.clip(40 * X + 128, 0, 255).astype(np.uint8)
    frame, plain = pd.DataFrame(pixels), call(pixels.astype(np.float32))
    spellings = [pixels, pixels.tolist(), pixels.astype(">f8"), jnp.asarray(pixels), frame]
    spellings += [frame.astype("Int64"), pixels.astype(np.float16), pixels.reshape(-1, 13, 1, 1)]
    for x in spellings:
        assert_same(call(x, pd.Series(LABELS)), plain)


def test_one_pattern_one_input_and_a_batch_larger_than_the_data():
    net = ja.mlp([1, 1])
    run = ja.fit(KEY, net, [5.0], [300.0], steps=300, batch_size=64, method=ja.weight_search())
    np.testing.assert_allclose(net.apply(run.best, [5.0]), 300, rtol=1e-4)
    assert run.evaluations == 301


@pytest.mark.parametrize("logits", [[np.nan, 0, 0], [1, np.nan, 0], [2, 2, 2], [np.nan], [0]])
def test_zero_one_counts_nan_and_ties_as_wrong(logits):
    assert ja.zero_one(np.float32(logits), 0) == 1


def test_a_network_with_equal_outputs_is_always_wrong():
    zeros = jax.tree.map(np.zeros_like, CLASSIFIER.init(KEY))
    assert classify(loss=ja.zero_one, params=zeros, steps=0).best_loss == 1


@pytest.mark.parametrize(
    "loss, y, expected", [(ja.cross_entropy, [1], 2e4), (ja.binary_cross_entropy, [[0, 1, 1]], 2e4)]
)
def test_huge_logits_give_a_finite_loss_and_gradient(loss, y, expected):
    logits = np.float32([1e4, -1e4, 0])
    np.testing.assert_allclose(loss(logits, np.array(y[0])), expected, rtol=1e-4)
    [layer] = ja.gradients(ja.mlp([1, 3]), [{"w": 0 * logits[None], "b": logits}], [[1.0]], y, loss)
    np.testing.assert_allclose(layer["b"][:2], [1, -1])
    assert np.isfinite(layer["b"][2])


@pytest.mark.parametrize(
    "x",
    [WINE, X * 1e4, X * 1e-4, X + 100, X * 1e30, X * 1e-30, X * np.logspace(-6, 6, 13)],
    ids=["raw", "1e4", "1e-4", "+100", "1e30", "1e-30", "mixed"],
)
def test_inputs_in_any_units_learn_as_well_as_standard_ones(x):
    run = classify(x)
    assert accuracy(run, x) > 0.97
    np.testing.assert_allclose(run.loss, classify().loss, rtol=0.02)


@pytest.mark.parametrize("factor, shift", [(1e5, 0), (1e-5, 0), (1, 1e3)])
def test_targets_in_any_units_learn_as_well_and_keep_their_units(factor, shift):
    x, y = PATIENTS * 100, PROGRESS * factor + shift
    run = regress(x, y)
    error = np.square(REGRESSOR.apply(run.best, x)[:, 0] - y).mean() / 2
    np.testing.assert_allclose(run.best_loss, error, rtol=1e-3)
    np.testing.assert_allclose(error / factor**2, regress().best_loss, rtol=0.02)
    assert 1 - 2 * error / factor**2 > 0.45


def test_constant_columns_do_no_harm_when_they_change_later():
    x = WINE.copy()
    x[:, 3], x[:, 4] = 0, 1e6
    run = classify(x)
    x[:, 3:5] += 1
    assert accuracy(run, x) > 0.95


@pytest.mark.parametrize(
    "options, message",
    [
        ({"x": PATIENTS + np.eye(10)[4] * 1e9}, "x varies too little .* column 4"),
        ({"x": PATIENTS + np.float32(1e7)}, "x varies too little"),
        ({"y": PROGRESS.astype(float) + 1e9}, "y varies too little"),
        ({"x": with_row_17(PATIENTS, 3e38)}, "too far apart for float32 in column 9"),
    ],
)
def test_data_that_float32_cannot_hold_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        regress(**options)


def test_float64_holds_them(x64):
    run = regress(PATIENTS.astype(float) + 1e9, PROGRESS.astype(float) + 1e9)
    assert run.best[0]["w"].dtype == np.float64 and run.best_loss < 0.275


@pytest.mark.parametrize("shape", [(1, 3), (20_000_000, 1), (700, 5, 100)])
def test_column_statistics_agree_with_numpy(shape):
    random = np.random.default_rng(0)
    values = 1000 + random.random(shape, np.float32)
    weights = random.integers(1, 3, len(values), np.int8).astype(np.float32)
    weights[1::2], values[1::2] = 0, 1e30
    columns = scaling.measure(values, weights / np.float32(weights.mean(dtype=float)))
    table = values[::2].reshape(-1, shape[-1]).astype(float)
    weights = np.repeat(weights[::2], len(table) // len(weights[::2])).astype(float)
    mean = np.average(table, 0, weights)
    np.testing.assert_allclose(columns.mean, mean, rtol=1e-6)
    variance = np.average((table - mean) ** 2, 0, weights)
    np.testing.assert_allclose(columns.deviation, np.sqrt(variance), rtol=1e-3)


class ScaledLoss:
    """A loss that reads an array, so that every factor shares one compilation."""

    def __init__(self):
        self.factor = np.ones(2, np.float32)

    def __call__(self, output, target):
        return jnp.mean(self.factor * ja.cross_entropy(output, target))


@pytest.mark.parametrize("method", [ja.neuron_search(), ja.backprop()], ids=["neurons", "backprop"])
def test_the_units_of_the_loss_do_not_matter_and_a_constant_one_is_flat(method):
    loss = ScaledLoss()
    plain = classify(loss=loss, method=method)
    for factor in 1e-10, 1e10:
        loss.factor[:] = factor
        run = classify(loss=loss, method=method)
        assert_same(run, plain, 1e-2)
        np.testing.assert_allclose(run.loss, factor * plain.loss, rtol=1e-2)
    loss.factor[:] = 0
    flat = classify(loss=loss, method=method)
    assert flat.status == Status.FLAT
    assert_same(flat, classify(loss=loss, method=method, steps=0))


def test_a_loss_that_ignores_the_output_is_flat_under_jit():
    assert jax.jit(lambda x: classify(x, loss=lambda o, t: 1.0, steps=5).status)(X) == Status.FLAT


def test_a_stream_does_not_mind_the_units_of_the_loss():
    small = stream(loss=lambda output, target: 1e-10 * ja.cross_entropy(output, target))
    assert_same(small, stream(), 1e-4)


def test_softmax_as_a_hidden_activation_finds_the_true_slopes():
    net, method = ja.mlp([13, 8, 3], jax.nn.softmax), ja.neuron_search(0.01, step_size=0.05)
    start = net.init(KEY)
    gradient = jax.grad(lambda p: jax.vmap(ja.cross_entropy)(net.apply(p, X), LABELS).mean())(start)
    run = classify(net=net, params=start, method=method, steps=1, batch_size=None)
    slope, moved = np.asarray(gradient[0]["w"]), np.asarray(run.best[0]["w"] - start[0]["w"])
    clear = abs(slope) > 0.01 * abs(slope).max()
    np.testing.assert_array_equal(np.sign(moved[clear]), -np.sign(slope[clear]))


def test_a_second_call_sees_what_the_users_functions_read_now():
    now = {name: np.ones(1, np.float32) for name in ("gain", "rate", "unit")}
    net = ja.mlp([13, 8, 3], lambda a: jnp.tanh(now["gain"] * a))
    method = ja.backprop(lambda step: 0.01 * jnp.sum(now["rate"] * jnp.ones(1)))
    metrics = {"unit": lambda params: jnp.sum(now["unit"] * jnp.ones(1))}
    run = functools.partial(classify, net=net, method=method, metrics=metrics)
    assert accuracy(run(), net=net) > 0.97
    now["gain"][:], now["unit"][:] = 0, 5
    blind = run()
    assert accuracy(blind, net=net) < 0.5 and (blind.history["unit"] == 5).all()
    now["gain"][:], now["rate"][:] = 1, 0
    assert_same(run(), run(steps=0))


def test_data_changed_in_place_are_read_again():
    x, y = X.copy(), LABELS.copy()
    first = classify(x, y)
    x *= -1
    y[:] = 2 - y
    assert_same(classify(x, y), classify(-X, 2 - LABELS))
    assert_same(first, classify())


def test_wide_layers_need_a_few_gibibytes():
    """Only compiled: two hidden layers of 4,096, batches of 512 and 8 restarts."""
    net, x, y = (
        ja.mlp([784, 4096, 4096, 10]),
        np.zeros((2048, 784), np.float32),
        np.zeros(2048, int),
    )
    call = jax.jit(lambda x: classify(x, y, net, batch_size=512, restarts=8).params)
    memory = call.lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4 * 2**30


def test_targets_that_a_users_loss_could_broadcast_are_refused():
    net = ja.network(lambda key: jnp.ones(1), lambda p, x, tap: tap(x[:, None] * p[None]))
    with pytest.raises(ValueError, match="could broadcast"):
        classify(X, X, net, loss=lambda output, target: jnp.sum((output - target) ** 2))


def test_a_second_call_sees_a_change_in_any_part_of_a_model():
    now = {"start": 1.0, "training": 1.0, "scoring": 1.0, "slope": 1.0, "tapped": True}

    def run(custom):
        scaled = jax.custom_jvp(lambda a: a)
        scaled.defjvps(lambda tangent, *_: now["slope"] * tangent)

        def apply(w, x, tap):
            a = w * x * now["scoring" if tap.key is None else "training"]
            return jnp.sign(tap(a) if now["tapped"] else a) + (scaled(a) if custom else a)

        net = ja.network(lambda key: jnp.full(1, now["start"]), apply)
        method = ja.hybrid(0.01, optax.sgd)
        found = ja.fit(KEY, net, [[0.1], [-2.0]], [[0.0], [1.0]], steps=3, method=method)
        return found.params.item(), found.loss.item()

    for name in now:
        before = run(name == "slope")
        now[name] = 0.0 if name == "tapped" else 2.0
        assert run(name == "slope") != before, name


def test_a_model_that_pools_unequal_sequences_is_told_the_cure():
    net = ja.network(
        lambda key: jnp.ones((2, 3)), lambda w, x, _: (x @ w).mean(0), 2, sequence=True
    )
    with pytest.raises(ValueError, match="cumsum"):
        ja.fit(KEY, net, [np.ones((n, 2)) for n in (4, 5)], [0, 1], loss=ja.cross_entropy, steps=1)
