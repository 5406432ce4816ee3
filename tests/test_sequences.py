"""Sequences of unequal lengths, one target for a whole sequence, and masked targets."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxadapt as ja

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
NET = ja.recurrent(2, 4, 3, warm_up=1)
LENGTHS = [3, 6, 2, 6, 4]


def draw(lengths, *shape, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=(length, *shape)).astype(np.float32) for length in lengths]


X, Y = draw(LENGTHS, 2), draw(LENGTHS, 3, seed=1)
LABELS = [y.argmax(-1) for y in Y]


def by_loop(params, x, xp=np):
    """The outputs of `NET` for one sequence."""
    activity, outputs = xp.zeros(4, np.float32), []
    for signal in x:
        activity = xp.tanh(xp.concatenate([activity, signal]) @ params[0]["w"] + params[0]["b"])
        outputs.append(activity @ params[1]["w"] + params[1]["b"])
    return xp.stack(outputs)


def squared(params, xs, ys, xp=np):
    pairs = zip(xs, ys, strict=True)
    return (
        sum(((by_loop(params, x, xp) - y)[1:] ** 2).sum(-1).mean() for x, y in pairs) / 2 / len(xs)
    )


def surprise(logits, label):
    return np.log(np.exp(logits).sum()) - logits[label]


def padded(sequences, ticks, filler):
    whole = np.ma.masked_all((len(sequences), ticks, *sequences[0].shape[1:]), sequences[0].dtype)
    whole.data[...] = filler
    for row, sequence in zip(whole, sequences, strict=True):
        row[: len(sequence)] = sequence
    return whole


PARAMS = jax.tree.map(np.asarray, NET.init(KEY))
LEARNER = ja.online(NET, method=ja.hybrid(1.0, optax.sgd))


def first_loss(x, y, net=NET, params=PARAMS, **options):
    task = ja.supervised(net, x, y, params=params, **options)
    point, problem = task.begin(KEY)
    return jax.jit(lambda point: problem(0).loss(point))(point)


@settings(max_examples=8)
@given(st.lists(st.integers(2, 6), min_size=3, max_size=3), st.integers(0, 99))
def test_outputs_and_losses_are_those_of_each_sequence_alone(lengths, seed):
    lengths = [*lengths, 7]
    x, y = draw(lengths, 2, seed=seed), draw(lengths, 3, seed=seed + 1)
    for output, one in zip(NET.apply(PARAMS, x), x, strict=True):
        np.testing.assert_allclose(output, by_loop(PARAMS, one), atol=1e-5)
    info = LEARNER.update(LEARNER.init(KEY, PARAMS), x, y)[1]
    np.testing.assert_allclose(info.loss, squared(PARAMS, x, y), rtol=1e-5)


def test_the_gradient_is_that_of_a_loop_over_the_sequences():
    x, y = draw([2, 7, 3, 2], 2), draw([2, 7, 3, 2], 3, seed=1)
    truth = jax.jit(jax.grad(lambda params: squared(params, x, y, jnp)))(PARAMS)
    chex.assert_trees_all_close(ja.gradients(NET, PARAMS, x, y), truth, atol=1e-5)
    stepped = LEARNER.update(LEARNER.init(KEY, PARAMS), x, y)[0].params
    chex.assert_trees_all_close(jax.tree.map(np.subtract, PARAMS, stepped), truth, atol=1e-5)


def test_weight_search_sees_the_same_loss():
    task, method = ja.supervised(NET, X, Y, params=PARAMS), ja.weight_search()
    state, _ = jax.jit(lambda: ja.scan(KEY, task, method, 0))()
    np.testing.assert_allclose(state.method.loss, squared(PARAMS, X, Y), rtol=1e-5)


def test_a_target_for_a_whole_sequence_scores_its_last_tick():
    last = np.stack([by_loop(PARAMS, x)[-1] for x in X])
    values, labels = np.stack([y[0] for y in Y]), np.array([0, 2, 1, 1, 0])
    by_label = np.mean(list(map(surprise, last, labels, strict=True)))
    for y, loss, truth in [
        (values, ja.squared_error, np.square(last - values).sum(1).mean() / 2),
        (
            values,
            lambda output, target: abs(output - target).sum(),
            abs(last - values).sum(1).mean(),
        ),
        (labels.tolist(), ja.cross_entropy, by_label),
        (np.eye(3)[labels], ja.cross_entropy, by_label),
    ]:
        np.testing.assert_allclose(first_loss(X, y, loss=loss), truth, rtol=1e-5)
    equal = first_loss(np.stack(X[1::2]), labels[1::2], loss=ja.cross_entropy)
    np.testing.assert_allclose(
        equal, np.mean(list(map(surprise, last, labels, strict=True))[1::2]), rtol=1e-5
    )


def test_a_masked_label_counts_for_nothing():
    labels = [np.ma.masked_array(y, np.arange(len(y)) % 3 == 1) for y in LABELS]
    each = [
        [surprise(by_loop(PARAMS, x)[t], y[t]) for t in range(2, len(y)) if t % 3 != 1]
        for x, y in zip(X, LABELS, strict=True)
    ]
    truth = np.mean([np.mean(losses) for losses in each if losses])  # One sequence has none left.
    np.testing.assert_allclose(first_loss(X, labels, loss=ja.cross_entropy), truth, rtol=1e-5)


def test_masking_a_row_of_a_table_is_dropping_it():
    x, y = 50 + 9 * np.concatenate(X), np.concatenate(LABELS)
    y[::4], x[::4] = -100, 1e4

    def fit(x, y):
        options = {"loss": ja.cross_entropy, "method": ja.backprop(), "validation": (x, y)}
        return ja.fit(KEY, ja.mlp([2, 3]), x, y, steps=20, **options)

    with pytest.raises(ValueError, match=r"row 0 .* np.ma.masked_less\(y, 0\)"):
        fit(x, y)
    masked, dropped = fit(x, np.ma.masked_less(y, 0)), fit(x[y >= 0], y[y >= 0])
    chex.assert_trees_all_close(masked.params, dropped.params, rtol=1e-3)
    np.testing.assert_allclose(masked.ranking, dropped.ranking, rtol=1e-4)


def test_the_scaling_is_that_of_the_ticks_that_count():
    x, y = [100 + 30 * x for x in X], [7 + y for y in Y]
    scaling = ja.supervised(NET, x, y).scaling
    np.testing.assert_allclose(scaling.x.shift, np.concatenate(x).mean(0), rtol=1e-5)
    np.testing.assert_allclose(scaling.x.scale, np.concatenate(x).std(0), rtol=1e-4)
    np.testing.assert_allclose(scaling.y.shift, np.concatenate([v[1:] for v in y]).mean(0), 1e-5)


def test_however_sequences_are_held_the_task_is_the_same():
    task = ja.supervised(NET, X, Y)
    for x, y in [
        (pd.Series(X), pd.Series(Y)),
        ([x.tolist() for x in X], tuple(map(jnp.asarray, Y))),
        (padded(X, 6, np.nan).data, padded(Y, 6, np.nan)),
        (padded(X, 6, 1e9), padded(Y, 6, -100).data),
    ]:
        chex.assert_trees_all_close(
            *(jax.tree.leaves(one) for one in (ja.supervised(NET, x, y), task)), rtol=1e-5
        )


@pytest.mark.parametrize(
    "method",
    [
        ja.classic.neuron_search(),
        ja.neuron_search(trials="neurons", weight_fit="least_squares"),
    ],
    ids=lambda method: method.name,
)
def test_more_padding_changes_no_step(method):
    def train(ticks):
        task = ja.supervised(NET, padded(X, ticks, 0), padded(Y, ticks, 0))
        return jax.jit(lambda: ja.scan(KEY, task, method, 4))()[0].params

    chex.assert_trees_all_close(train(6), train(9), atol=1e-4)


def test_padding_cannot_overflow():
    net = ja.recurrent(1, 1, 1, ja.relu)
    params = [{"w": np.full((2, 1), w, np.float32), "b": np.zeros(1, np.float32)} for w in (9, 1)]
    params[1]["w"] = params[1]["w"][:1]
    gradient = ja.gradients(net, params, [np.ones(2), np.zeros(99)], [0.0, 0.0])
    alone = ja.gradients(net, params, [np.ones(2)], [0.0])
    chex.assert_trees_all_close(gradient, jax.tree.map(lambda leaf: leaf / 2, alone))


def test_neuron_search_learns_a_label_for_each_sequence_among_much_padding():
    x = [40 + 5 * x for x in draw([60, *np.random.default_rng(0).integers(3, 9, 399)], 1)]
    y = np.array([one[-3:].mean() > 40 for one in x], int)
    net, held_out = ja.recurrent(1, 16, 2), (x[300:], y[300:])

    def accuracy(params):
        return jnp.stack([o[-1] for o in net.apply(params, x[300:304])]).argmax(-1) == y[300:304]

    options = {"loss": ja.cross_entropy, "validation": held_out, "metrics": {"right": accuracy}}
    run = ja.fit(KEY, net, x[:300], y[:300], steps=200, batch_size=40, **options)
    last = [np.asarray(output)[-1] for output in net.apply(run.best, x[300:])]
    assert run.method == "neuron_search" and np.mean(np.argmax(last, 1) == y[300:]) > 0.93
    np.testing.assert_allclose(
        run.ranking, np.mean(list(map(surprise, last, y[300:], strict=True))), 1e-3
    )
    assert run.history["right"][0, -1].all()


def mixing(mix):
    def apply(params, x, tap):
        return tap(x @ params["own"] + mix(x) @ params["mixed"])

    start = {"own": jnp.ones((2, 3)), "mixed": jnp.zeros((2, 3))}
    return ja.network(lambda key: start, apply, ndim=2, sequence=True)


def test_a_model_of_your_own_may_be_padded_only_if_it_looks_back():
    causal, peeking = mixing(lambda x: x.cumsum(0)), mixing(lambda x: x - x.mean(0)[None])
    params = jax.tree.map(jnp.ones_like, causal.init(KEY))
    outputs = [(x + x.cumsum(0)).sum(1, keepdims=True) for x in X]
    truth = np.mean([np.square(o - y).sum(1).mean() / 2 for o, y in zip(outputs, Y, strict=True)])
    np.testing.assert_allclose(first_loss(X, Y, causal, params), truth, rtol=1e-5)
    with pytest.raises(ValueError, match="depends on later ticks"):
        ja.supervised(peeking, X, Y)
    for output, x in zip(peeking.apply(params, X[:2]), X, strict=False):
        np.testing.assert_allclose(output[:, 0], (2 * x - x.mean(0)).sum(1), atol=1e-5)


def test_under_jit_the_sequences_may_be_traced():
    np.testing.assert_allclose(jax.jit(first_loss)(X, Y), squared(PARAMS, X, Y), rtol=1e-5)


@pytest.mark.parametrize(
    "x, y, loss, message",
    [
        (X, Y[::-1], ja.squared_error, "sequence 0 has 3 ticks in x and 4 in y"),
        (X, Y[:3], ja.squared_error, "y has 3 sequences, but x has 5"),
        ([*X, X[0][:0]], [0] * 6, ja.cross_entropy, "no ticks in sequence 5"),
        ([*X, X[0][:1]], [0] * 6, ja.cross_entropy, "row 5 after warm_up=1"),
        ([*X, Y[0]], [0] * 6, ja.cross_entropy, "only in their first axis"),
        ([*X, np.nan * X[0]], [0] * 6, ja.cross_entropy, "x has NaN or inf in row 5"),
        (X, [0] * 4, ja.cross_entropy, "there are 5 patterns"),
        (X, np.zeros((5, 2)), ja.squared_error, "y has shape"),
        (X, [y - 1 for y in LABELS], ja.cross_entropy, "masked_less"),
        (X, np.ma.masked_all(5), ja.cross_entropy, "every target of y is masked"),
        (X, [np.ma.masked_less(y, 0) for y in Y], ja.squared_error, "row 0 that is partly masked"),
        ([X[0]] * 3, np.eye(3), ja.cross_entropy, "as many ticks as outputs"),
    ],
)
def test_what_is_unclear_is_refused(x, y, loss, message):
    with pytest.raises(ValueError, match=message):
        ja.supervised(NET, x, y, loss=loss)


def test_only_separate_sequences_may_be_ragged_or_lack_targets():
    with pytest.raises(TypeError, match=r"unequal lengths need ja\.recurrent"):
        ja.supervised(ja.mlp([2, 3]), X, Y)
    learner = ja.online(ja.recurrent(2, 4, 3))
    for y in (np.ma.masked_less(Y[0], 0), Y[0][0]):
        with pytest.raises(ValueError, match="endless sequence needs a target at each tick"):
            learner.update(learner.init(KEY), X[0], y)
