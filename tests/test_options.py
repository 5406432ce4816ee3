"""What each option of `fit` and `minimize` promises, and properties that hold for any input."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxadapt as ja
from jaxadapt import Status
from jaxadapt.runtime import programs
from jaxadapt.search.stopping import Count
from jaxadapt.tasks.supervised import batch_rows

pytestmark = pytest.mark.usefixtures("unoptimised")

NEVER = {"target": -np.inf, "patience": 10**9}  # Always given, so that one compilation serves.
seeds = st.integers(0, 2**31 - 1)
vectors = st.lists(st.floats(-100, 100, width=32), min_size=3, max_size=3).map(np.float32)


def rugged(w, factor=1.0, low=-np.inf, high=np.inf):
    """With cliffs, where one wrong bit shows; and any trial outside the box would win."""
    value = jnp.sum(abs(w - 0.3) + 5 * (w > 0.25).astype(w.dtype))
    return factor * jnp.where(((w < low) | (w > high)).any(), -1, value)


def search(seed=0, start=(-3, 2, -1), factor=1.0, box=(-np.inf, np.inf), **options):
    box = tuple(np.broadcast_to(side, 3).astype(np.float32) for side in box)
    options = {"steps": 300, "restarts": 3, "metrics": {"point": lambda w: w}} | NEVER | options
    key, start = jax.random.key(seed), np.float32(start)
    return ja.minimize(key, rugged, start, args=(factor, *box), bounds=box, **options)


def assert_same(one, other):
    for a, b in zip(*map(jax.tree.leaves, (one, other)), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def outcome(run):
    return run.params, run.loss, run.status, run.steps, run.evaluations


@given(seeds, vectors, st.floats(1e-6, 1e6))
def test_the_kept_loss_never_rises(seed, start, step_size):
    run = search(seed, start, method=ja.weight_search(step_size), record_every=1)
    assert (np.diff(run.history["loss"]) <= 0).all()


@given(seeds, vectors, vectors, vectors)
def test_no_trial_leaves_the_box_and_the_loss_is_that_of_the_params(seed, a, b, c):
    low, start, high = np.sort([a, b, c], 0)
    run = search(seed, start, box=(low, high), steps=1500)
    assert (run.loss >= 0).all()
    np.testing.assert_allclose(run.loss, jax.vmap(rugged)(run.params), rtol=1e-5)


@given(seeds, vectors, st.integers(-60, 60))
def test_scaling_the_loss_by_a_power_of_two_changes_no_decision(seed, start, power):
    plain, scaled = search(seed, start), search(seed, start, 2.0**power)
    assert_same(outcome(scaled), outcome(dataclasses.replace(plain, loss=plain.loss * 2.0**power)))


@given(seeds, st.integers(1, 400))
def test_cutting_time_elsewhere_changes_no_bit(seed, every):
    assert_same(outcome(search(seed, record_every=every)), outcome(search(seed)))


@given(seeds)
def test_watching_changes_no_result(seed):
    assert_same(outcome(search(seed, progress=True)), outcome(search(seed, metrics=None)))


@given(seeds, st.integers(1, 299))
def test_the_history_holds_what_a_shorter_run_returns(seed, every):
    run, shorter = search(seed, record_every=every), search(seed, steps=every)
    np.testing.assert_array_equal(run.history["step"][0], [*range(0, 300, every), 300])
    moved = shorter.status != Status.FLAT
    assert_same(run.history["point"][moved, 1], shorter.params[moved])
    assert_same(run.history["loss"][moved, 1], shorter.loss[moved])


@given(seeds, st.floats(0.25, 12, width=32))
@example(seed=0, target=12.0)  # The start meets it.
def test_each_restart_stops_at_the_step_that_met_the_target(seed, target):
    course = np.asarray(search(seed, record_every=1).history["loss"])
    run, met = search(seed, target=target), course <= target
    first = np.where(met.any(1), met.argmax(1), 300)
    np.testing.assert_array_equal(run.steps, first)
    np.testing.assert_array_equal(run.evaluations, first + 1)
    np.testing.assert_array_equal(run.loss, course[np.arange(3), first])
    np.testing.assert_array_equal(run.status == Status.TARGET, met.any(1))


@given(seeds, st.integers(1, 8))
def test_patience_counts_the_steps_since_the_last_progress(seed, patience):
    course = np.asarray(search(seed, record_every=1).history["loss"])
    idle = np.isclose(course[:, patience:], course[:, :-patience], rtol=4 * 2.0**-23, atol=0)
    run = search(seed, patience=patience)
    np.testing.assert_array_equal(run.steps, np.where(idle.any(1), idle.argmax(1) + patience, 300))
    assert np.isin(run.status[idle.any(1)], [Status.STALLED, Status.FLAT]).all()


def test_max_evaluations_cuts_the_run():
    assert_same(outcome(search(max_evaluations=50)), outcome(search(steps=49)))


def test_new_values_and_fresh_lambdas_compile_nothing():
    search()
    compiled = programs.compile_programs.cache_info().misses
    search(1, (1, 2, 3), 2.0, (-9, 9), steps=7, method=ja.weight_search(0.5), target=1, patience=4)
    assert programs.compile_programs.cache_info().misses == compiled


def test_a_nan_target_under_jit_is_invalid():
    assert (jax.jit(lambda target: search(target=target).status)(np.nan) == Status.INVALID).all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"steps": -1}, "steps must be at least 0"),
        ({"steps": 2.5}, "steps must be a Python integer"),
        ({"steps": 10**10}, "steps must be at most"),
        ({"restarts": 0}, "restarts must be at least 1"),
        ({"restarts": 10**9}, "restarts must be at most"),
        ({"target": np.nan}, "target must be one number"),
        ({"target": [1, 2]}, "target must be one number"),
        ({"patience": 0}, "patience must be at least 1"),
        ({"max_evaluations": 1}, "does not pay for one step"),
        ({"record_every": 1, "steps": 10**9}, "record_every=1 would keep"),
        ({"metrics": [abs]}, "metrics must map names"),
        ({"metrics": {"loss": abs}}, "may not be called 'loss'"),
        ({"metrics": {"size": np.linalg.norm}}, r"metrics\['size'\] must be written in jax"),
        ({"metrics": {"size": lambda w: None}}, r"metrics\['size'\] must return"),
        ({"method": ja.weight_search}, "method must be made by a call"),
        ({"method": ja.weight_search([0.1, 0.2])}, "2 values for 3 restart"),
        ({"engine": "fast"}, "engine must be one of"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        search(**options)


@given(st.integers(0, 2**55), st.integers(0, 2**30))
def test_counts_pass_32_bits(number, more):
    total = Count.of(number).plus(np.int32(more))
    assert total.total(np.dtype(np.int64)) == number + more
    assert total.exceeds(Count.of(number)) == (more > 0)


@pytest.mark.parametrize("count, size", [(12, 4), (13, 4), (7, 6), (5, 1)])
def test_an_epoch_sees_no_row_twice_and_all_rows_equally_often(count, size):
    steps = jnp.arange(2000 * (count // size))
    draw = jax.jit(jax.vmap(lambda time: batch_rows(jax.random.key(0), time, count, size)))
    epochs = np.sort(np.reshape(draw(steps), (2000, -1)))
    assert (np.diff(epochs) > 0).all()
    np.testing.assert_allclose(np.bincount(epochs.ravel()), epochs.size / count, rtol=0.04)


NET = ja.mlp([3, 16, 1])
RANDOM = np.random.default_rng(0)
X = (100 + 10 * RANDOM.normal(size=(96, 3))).astype(np.float32)
Y = (50 * X[:, 0] + 300 * RANDOM.normal(size=96)).astype(np.float32)
START = jax.tree.map(lambda leaf: leaf / 100, NET.init(jax.random.key(1)))


def error(params, rows=slice(None), weights=None):
    squares = np.square(np.asarray(NET.apply(params, X[rows]))[:, 0] - Y[rows])
    return np.average(squares, weights=weights) / 2


def errors(run, *args):
    return [error(jax.tree.map(lambda leaf, n=n: leaf[n], run.params), *args) for n in range(2)]


def train(seed=0, rows=slice(None), y=Y, **options):
    options = {"steps": 200, "batch_size": 8, "restarts": 2} | NEVER | options
    return ja.fit(jax.random.key(seed), NET, X[rows], y[rows], **options)


@given(seeds, st.integers(0, 60))
def test_a_fit_reports_the_loss_of_its_params_on_all_the_data(seed, steps):
    run = train(seed, steps=steps)
    np.testing.assert_allclose(run.loss, errors(run), rtol=1e-4)
    np.testing.assert_array_equal(run.evaluations, steps * 8 * (1 + 2 * 16 + 2 * 1))


@given(seeds, st.integers(1, 50))
def test_watching_a_fit_or_cutting_its_time_changes_no_bit(seed, every):
    metrics = {"bias": lambda params: params[1]["b"]}
    watched = train(seed, record_every=every, metrics=metrics)
    assert_same(outcome(watched), outcome(train(seed)))
    assert_same(watched.history["bias"][:, -1], watched.params[1]["b"])


def test_a_target_is_confirmed_on_all_the_data():
    course = np.asarray(train(record_every=1).history["loss"])
    target = 1.5 * course[:, -1].max()  # Single batches fall below this much sooner.
    run = train(target=target)
    assert (run.status == Status.TARGET).all() and max(errors(run)) <= target
    np.testing.assert_allclose(run.loss, course[np.arange(2), run.steps], rtol=1e-5)
    assert (run.steps - (course <= target).argmax(1) <= 24).all()


def test_patience_stops_a_fit_that_makes_no_progress():
    run = train(steps=10**6, patience=30)
    assert (run.status == Status.STALLED).all() and (run.steps < 10**4).all()


def test_max_evaluations_also_shortens_the_decay_of_the_rate():
    assert_same(outcome(train(max_evaluations=50 * 8 * 35 + 7)), outcome(train(steps=50)))


def test_validation_keeps_the_best_weights_and_decides_the_winner_and_patience():
    few, held = slice(8), slice(8, 16)  # So few that the network learns their noise.
    options = {"validation": (X[held], Y[held]), "steps": 1000, "record_every": 1}
    run = train(rows=few, **options)
    course = np.asarray(run.history["validation_loss"])
    assert (course[:, -1] > 1.1 * course.min(1)).all()
    np.testing.assert_allclose(errors(run, held), course.min(1), rtol=1e-4)
    np.testing.assert_allclose(errors(run, few), run.loss, rtol=1e-3)
    assert run.best_index == course.min(1).argmin()

    patient = train(rows=few, patience=20, **options)
    records = np.minimum.accumulate(course, 1)
    np.testing.assert_array_equal(
        patient.steps, (records[:, 20:] == records[:, :-20]).argmax(1) + 20
    )
    start = train(rows=few, **options | {"steps": 0})
    np.testing.assert_allclose(errors(start, held), course[:, 0], rtol=1e-4)


def test_sample_weights_weigh_the_loss_and_hide_rows():
    weights = np.arange(96) % 3
    run = train(sample_weight=weights)
    np.testing.assert_allclose(run.loss, errors(run, slice(None), weights), rtol=1e-4)
    spoilt = np.where(weights == 0, np.float32(1e30), Y)
    np.testing.assert_allclose(train(y=spoilt, sample_weight=weights / 1e9).loss, run.loss, 1e-3)


def test_a_warm_start_is_taken_in_raw_units_and_zero_steps_return_it_exactly():
    first = train()
    assert_same(train(params=first.best, steps=0).best, first.best)
    np.testing.assert_allclose(train(params=first.best, steps=1).loss, first.best_loss, rtol=0.05)
    assert_same(train(params=first.params, steps=0).params, first.params)


@pytest.mark.parametrize("trained", ["w", "b"])
def test_frozen_leaves_keep_their_bits_though_the_data_are_scaled(trained):
    frozen, warm = {"w": "b", "b": "w"}[trained], train(steps=30).best
    run = train(params=warm, trainable=lambda path: trained in path, record_every=1)
    for before, after in zip(warm, run.best, strict=True):
        assert_same(after[frozen], before[frozen])
        assert (after[trained] != before[trained]).any()
    np.testing.assert_allclose(run.history["loss"][:, 0], error(warm), rtol=1e-3)
    np.testing.assert_allclose(run.loss, errors(run), rtol=1e-4)
    assert run.best_loss < error(warm)


def test_half_precision_weights_stay_so_and_report_their_own_loss():
    warm = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), train(steps=30).best)
    run = train(params=warm)
    assert {leaf.dtype for leaf in jax.tree.leaves(run.params)} == {np.dtype(jnp.bfloat16)}
    np.testing.assert_allclose(run.loss, errors(run), rtol=1e-3)
    assert run.best_loss < error(warm)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"sample_weight": np.arange(96) - 1}, "negative in row 0"),
        ({"sample_weight": np.zeros(96)}, "all zeros"),
        ({"sample_weight": np.ones(5)}, "there are 96 patterns"),
        ({"validation": X}, "validation must be a pair"),
        ({"validation": (X, Y[:5])}, "validation y has shape"),
        ({"trainable": False}, "no floating-point leaf"),
        ({"trainable": [True]}, "trainable must be one value, or a pytree"),
        ({"params": START[:1]}, "params has the shapes"),
        ({"params": jax.tree.map(lambda x: x * np.nan, START)}, r"params\[0\]\['b'\] holds NaN"),
        ({"params": [START[0], {"w": np.ones((16, 1), int), "b": np.ones(1)}]}, "cast"),
    ],
)
def test_bad_options_of_fit_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**options)


def test_a_fit_cannot_be_differentiated():
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda y: train(y=y).best_loss)(Y)


def test_evaluations_pass_32_bits():
    """A stub claims a dear step, since really making so many evaluations would take minutes."""

    class Dear(type(ja.backprop())):
        def step(self, key, state, problem):
            state, info = super().step(key, state, problem)
            return state, info._replace(evaluations=10**9 + 1)

    run = train(method=Dear(**vars(ja.backprop())), max_evaluations=10**11 + 100)
    assert run.evaluations.tolist() == [10**11 + 100] * 2
