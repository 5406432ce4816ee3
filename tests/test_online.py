"""Learning from a stream."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxadapt as ja
from examples import drifting_stream

KEY = jax.random.key(0)
X, Y = drifting_stream.make(12_000)
LAYERED, RECURRENT = ja.mlp([3, 16, 1]), ja.recurrent(3, 16, 1)
METHODS = {
    "neurons": ja.neuron_search(),
    "weights": ja.weight_search(),
    "backprop": ja.backprop(),
    "classic neurons": ja.classic.neuron_search(forecast=True),
    "classic weights": ja.classic.weight_search(),
}


def scan(learner, state, x, y):
    return jax.lax.scan(lambda state, sample: learner.update(state, *sample), state, (x, y))


def loop(learner, state, samples):
    for n in samples:
        state, _ = learner.update(state, X[n : n + 1], Y[n : n + 1])
    return state


@pytest.mark.parametrize(
    "net", [ja.mlp([3, 3, 1]), ja.recurrent(3, 3, 1)], ids=["mlp", "recurrent"]
)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_carries_on_from_a_file(net, method, tmp_path):
    learner = ja.online(net, method=METHODS[method])
    start = state = learner.init(KEY)
    losses, size = [], 1 if method == "classic neurons" else 8  # It holds an offset over the ticks.
    for x, y in zip(X[:6000].reshape(-1, size, 3), Y[:6000].reshape(-1, size, 1), strict=True):
        state, info = learner.update(state, x, y)
        losses.append(float(info.loss))
    assert np.mean(losses[-100:]) < Y[:6000].var() / 4
    chex.assert_trees_all_equal_shapes_and_dtypes(start, state)
    ja.save(tmp_path / "state", state)
    loaded = ja.load(tmp_path / "state")
    chex.assert_trees_all_equal(learner.update(loaded, x, y), learner.update(state, x, y))


def test_a_layered_network_recovers_from_a_change_of_rule_and_a_loop_equals_a_scan():
    learner = ja.online(LAYERED)
    start = learner.init(KEY)
    _, info = scan(learner, start, X[:, None], Y[:, None])
    nmse = 2 * np.asarray(info.loss) / Y.var()
    assert nmse[6000:6050].mean() > 0.3
    assert nmse[10_500:11_000].mean() < 0.01
    _, next_one = learner.update(loop(learner, start, range(20)), X[20:21], Y[20:21])
    np.testing.assert_allclose(next_one.output, info.output[20], atol=1e-4)


def test_on_single_ticks_a_recurrent_network_recovers_by_backprop_and_only_partly_by_search():
    def errors(method):
        learner = ja.online(RECURRENT, method=method)
        _, info = scan(learner, learner.init(KEY), X[:, None], Y[:, None])
        return 2 * np.asarray(info.loss) / Y.var()

    assert errors(ja.backprop())[10_500:11_000].mean() < 0.02
    searched = errors(ja.neuron_search())  # One pair of trials a tick misses the product term.
    assert searched[6000:6050].mean() > 0.3 and 0.02 < searched[10_500:11_000].mean() < 0.2


def test_the_report_is_from_before_the_update():
    learner = ja.online(LAYERED)
    state = learner.init(KEY)
    _, info = learner.update(state, X[:8].tolist(), Y[:8, 0].tolist())
    output = LAYERED.apply(state.params, X[:8])
    np.testing.assert_allclose(info.output, output, atol=1e-6)
    np.testing.assert_allclose(info.loss, np.square(output - Y[:8]).mean() / 2, rtol=1e-5)


def test_an_endless_sequence_carries_its_activity_on():
    learner = ja.online(RECURRENT, method=ja.neuron_search(learning_rate=0))
    state = learner.init(KEY)
    _, info = scan(learner, state, X[:30].reshape(10, 3, 3), Y[:30].reshape(10, 3, 1))
    whole = RECURRENT.apply(state.params, X[:30])
    np.testing.assert_allclose(info.output.reshape(30, 1), whole, atol=1e-5)


def test_credit_reaches_back_over_single_ticks():
    x = np.random.default_rng(0).choice(np.float32([-1, 1]), (8000, 1, 1))
    y = np.roll(x, 2, 0) * np.roll(x, 3, 0)
    learner = ja.online(ja.recurrent(1, 16, 1))
    _, info = scan(learner, learner.init(KEY), x, y)
    assert np.mean(np.sign(info.output[-500:]) == y[-500:]) > 0.98


def test_separate_sequences_start_from_rest_and_may_warm_up():
    net = ja.recurrent(3, 4, 1, warm_up=2)
    learner = ja.online(net, method=ja.weight_search())
    state, x, y = learner.init(KEY), X[:10].reshape(2, 5, 3), Y[:10].reshape(2, 5, 1)
    _, info = learner.update(state, x, y)
    expected = np.square(net.apply(state.params, x) - y)[:, 2:].mean() / 2
    np.testing.assert_allclose(info.loss, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="warm_up=0"):
        learner.update(state, x[0], y[0])


def test_a_users_model_may_hold_functions():
    net = ja.network(
        lambda key: {"w": jnp.zeros((3, 1)), "f": jnp.tanh},
        lambda params, x, tap: params["f"](tap(x @ params["w"])),
    )
    learner = ja.online(net)
    with pytest.raises(TypeError, match="example"):
        learner.init(KEY)
    state = loop(learner, learner.init(KEY, example=X[0]), range(100))
    assert state.params["f"] is jnp.tanh
    assert state.params["w"][0, 0] > 0.1


def test_only_what_is_trainable_changes():
    learner = ja.online(ja.recurrent(3, 3, 3), trainable=[False, True])
    start = learner.init(KEY)
    learner = pickle.loads(pickle.dumps(learner))
    state, _ = scan(learner, start, *[X[:80].reshape(10, 8, 3)] * 2)
    chex.assert_trees_all_equal(state.params[0], start.params[0])
    assert all(np.any(state.params[1][name] != start.params[1][name]) for name in "wb")


def test_a_trainable_leaf_follows_its_gradient_and_a_state_knows_which_it_is():
    net, method = ja.mlp([3, 3, 3]), ja.backprop(0.1, optax.sgd)
    learner = ja.online(net, method=method, trainable=lambda path: path == "[0]['w']")
    start = learner.init(KEY)
    gradient = jax.grad(lambda p: jnp.square(net.apply(p, X[:8]) - X[:8]).sum() / 16)(start.params)
    first, second = start.params
    expected = [{**first, "w": first["w"] - 0.1 * gradient[0]["w"]}, second]
    chex.assert_trees_all_close(learner.update(start, X[:8], X[:8])[0].params, expected, atol=1e-6)
    other = ja.online(net, method=method, trainable=[False, {"w": True, "b": False}])
    with pytest.raises(ValueError, match="trainable"):
        other.update(start, X[:8], X[:8])


def test_a_bad_sample_is_refused_or_in_a_scan_skipped():
    learner, x = ja.online(LAYERED), X[:8].copy()
    state, x[5, 1] = learner.init(KEY), np.nan
    with pytest.raises(ValueError, match="x has NaN or inf in row 5"):
        learner.update(state, x, Y[:8])
    with pytest.raises(ValueError, match="y has shape"):
        learner.update(state, X[:8], Y[:7])
    with pytest.raises(ValueError, match="another method"):
        ja.online(LAYERED, method=ja.weight_search()).update(state, X[:8], Y[:8])
    after, info = scan(learner, state, x[None], Y[None, :8])
    assert info.status[0] == ja.Status.INVALID
    chex.assert_trees_all_equal(after, state)


def test_the_example_runs(tmp_path):
    methods = {"neuron search": ja.neuron_search()}
    [curve] = drifting_stream.main(3000, methods, tmp_path / "stream.png").values()
    assert curve[-1] < curve[1550] / 4
    assert (tmp_path / "stream.png").stat().st_size
