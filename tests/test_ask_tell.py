import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.runtime.packing import pack, unpack

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
START = np.ones(10)


def sphere(w):
    return np.sum(w**2, -1)


def rosenbrock(w):
    return np.sum(100 * (w[..., 1:] - w[..., :-1] ** 2) ** 2 + (1 - w[..., :-1]) ** 2, -1)


def drive(search, objective, rounds, state=None):
    state = search.init(KEY) if state is None else state
    for _ in range(rounds):
        state = search.tell(state, objective(search.ask(state)))
    return state


def rounds_to(target, search, objective, seed):
    state, rounds = search.init(jax.random.key(seed)), 0
    while state.loss > target and rounds < 20_000:
        state, rounds = search.tell(state, objective(search.ask(state))), rounds + 1
    return rounds


def test_the_first_trial_is_the_start_and_the_state_holds_the_best_loss_told():
    search = ja.ask_tell(START)
    state, told = search.init(KEY), []
    np.testing.assert_array_equal(search.ask(state), START)
    assert state.loss == np.inf
    for count in range(1, 200):
        told.append(sphere(search.ask(state)))
        state = search.tell(state, told[-1])
        assert state.loss == min(told) == sphere(state.params)
        assert state.evaluations == count
    assert state.status is ja.Status.BUDGET


def test_it_converges_as_fast_as_minimize():
    run = ja.minimize(KEY, lambda w: w @ w, START, steps=5000, target=1e-6, restarts=32)
    ours = [rounds_to(1e-6, ja.ask_tell(START), sphere, seed) for seed in range(16)]
    error = np.hypot(np.std(ours) / 4, np.std(run.evaluations) / 32**0.5)
    assert abs(np.mean(ours) - np.mean(run.evaluations)) < 4 * error


def test_a_state_is_a_value():
    search = ja.ask_tell(START)
    state = drive(search, sphere, 10)
    first = drive(search, sphere, 10, state)
    state.params[:] = 7
    np.testing.assert_array_equal(drive(search, sphere, 10, state).words, first.words)
    assert not np.array_equal(
        drive(search, sphere, 20, search.init(jax.random.key(1))).params, first.params
    )


@pytest.mark.parametrize(
    ("objective", "start", "target"), [(sphere, 1.0, 1e-6), (rosenbrock, 0.0, 1)]
)
def test_more_candidates_need_fewer_rounds(objective, start, target):
    searches = [ja.ask_tell(np.full(20, start), candidates=count) for count in (None, 2, 8, 64)]
    rounds = np.array(
        [np.median([rounds_to(target, s, objective, seed) for seed in range(5)]) for s in searches]
    )
    assert (rounds[1:] < rounds[:-1] / [1.2, 2, 1.5]).all(), rounds


def test_every_candidate_lies_within_the_bounds_and_a_corner_is_reached():
    low = np.array([-1, -1, 0.1, -np.inf])
    search = ja.ask_tell(np.full(4, 0.1), bounds=(low, 0.3), candidates=3)

    def objective(points):
        assert points.shape == (3, 4)
        assert (points >= low).all() and (points.astype(float) <= 0.3).all()
        return sphere(points - [2, -2, -2, -2])

    np.testing.assert_allclose(drive(search, objective, 400).params, [0.3, -1, 0.1, -2], atol=1e-2)


@pytest.mark.parametrize("candidates", [None, 5])
def test_noise_shared_within_a_round_does_not_block_progress(candidates):
    draws = np.random.default_rng(0)
    search = ja.ask_tell(START, noisy=True, candidates=candidates)
    state = drive(search, lambda w: sphere(w) + 10 * draws.normal(), 500)
    assert sphere(state.params) < 1e-3
    naive = drive(ja.ask_tell(START), lambda w: sphere(w) + 10 * draws.normal(), 1000)
    assert sphere(naive.params) > 1


def test_a_failure_at_the_start_is_left_behind():
    state = drive(ja.ask_tell(START), lambda w: np.nan if (w == 1).all() else sphere(w), 600)
    assert state.loss < 1e-4


@pytest.mark.parametrize(
    ("objective", "status"),
    [
        (lambda w: 3, ja.Status.FLAT),
        (lambda w: -w[0], ja.Status.DIVERGED),
        (lambda w: 1e300, ja.Status.DIVERGED),
        (lambda w: sphere(w) + 1e6, ja.Status.STALLED),
    ],
)
def test_the_status_names_what_went_wrong(objective, status):
    search = ja.ask_tell(START)
    state = drive(search, objective, 2000)
    assert state.status is status
    assert np.isfinite(state.params).all() and np.isfinite(search.ask(state)).all()
    if status is ja.Status.FLAT:
        np.testing.assert_array_equal(state.params, START)
        assert state.loss == 3


def test_float64_resolves_what_float32_cannot(x64):
    state = drive(ja.ask_tell(START), lambda w: sphere(w) + 1e6, 1000)
    assert state.params.dtype == state.loss.dtype == np.float64
    assert sphere(state.params) < 1e-7


@pytest.mark.parametrize("wide", [False, True])
def test_a_pytree_keeps_its_leaves_and_resumes_from_a_file(wide, tmp_path):
    def objective(params):
        assert (
            params["name"] == "text" and params["f"] is abs and params["half"].dtype == np.float16
        )
        return (params["x"] - 2) ** 2 + sphere(params["half"].astype(float))

    start = {"x": 0.0, "half": np.ones(2, np.float16), "name": "text", "f": abs}
    with jax.enable_x64(wide):
        search = ja.ask_tell(start, scale=2.0)
        state = drive(search, objective, 50)
        ja.save(tmp_path / "state", state)
        loaded = ja.load(tmp_path / "state", like=search.init(KEY))
        resumed = drive(ja.ask_tell(start, scale=2.0), objective, 200, loaded)
        np.testing.assert_array_equal(resumed.words, drive(search, objective, 200, state).words)
    assert resumed.loss < 1e-5 and resumed.evaluations == 250
    assert resumed.params["x"].dtype == (np.float64 if wide else np.float32)


def test_a_state_of_plain_arrays_loads_without_a_template(tmp_path):
    search = ja.ask_tell(START)
    state = drive(search, sphere, 20)
    ja.save(tmp_path / "state", state)
    assert (
        drive(search, sphere, 20, ja.load(tmp_path / "state")).loss
        == drive(search, sphere, 40).loss
    )


def test_the_loop_runs_under_scan():
    search = ja.ask_tell(START)

    def step(state, _):
        return search.tell(state, jnp.sum(search.ask(state) ** 2)), None

    state = jax.jit(lambda key: jax.lax.scan(step, search.init(key), length=500)[0])(KEY)
    assert state.loss < 1e-4 and state.evaluations == 500


def test_the_classic_search_follows_its_schedule():
    method = ja.classic.weight_search(step_size=lambda time: 0.5**time)
    search = ja.ask_tell(np.zeros(200), method)
    state = drive(search, sphere, 1)
    for time in range(4):
        assert 0.9 < abs(search.ask(state)).max() / 0.5**time <= 1
        state = drive(search, sphere, 1, state)


def test_a_second_search_of_the_same_form_compiles_nothing(caplog):
    drive(ja.ask_tell(START), sphere, 2)
    with jax.log_compiles():
        drive(ja.ask_tell(3 * START, ja.weight_search(step_size=0.5)), sphere, 2)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": {"w": np.full(2, 5.0)}, "bounds": (0, 1)}, r"start\['w'\] lies outside"),
        ({"start": np.arange(3)}, "start is an integer without bounds"),
        ({"start": START, "candidates": 0}, "candidates must be at least 1"),
        ({"start": START, "candidates": 1, "noisy": True}, "candidates must be at least 2"),
        ({"start": START, "method": ja.neuron_search()}, "ja.weight_search"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.ask_tell(**arguments)


def test_a_bad_tell_is_refused():
    single, double = ja.ask_tell(START), ja.ask_tell(START, candidates=2)
    for loss in None, "1", [1.0, 2.0], 1j:
        with pytest.raises(TypeError, match="one number"):
            single.tell(single.init(KEY), loss)
    with pytest.raises(TypeError, match="2 numbers"):
        double.tell(double.init(KEY), 1.0)
    with pytest.raises(TypeError, match="the state and then the loss"):
        single.tell(1.0, single.init(KEY))
    with pytest.raises(ValueError, match="other arguments"):
        single.tell(double.init(KEY), 1.0)


def test_several_losses_for_one_trial_are_refused():
    search = ja.ask_tell(START)
    state = search.init(KEY)
    losses = [sphere(search.ask(state)) for _ in range(4)]
    state = search.tell(state, losses[0])
    with pytest.raises(ValueError, match="candidates="):
        search.tell(state, losses[1])
    assert drive(search, sphere, 5, state).evaluations == 6


@pytest.mark.parametrize("other", [{"bounds": (-2, 3)}, {"method": ja.weight_search(0.2)}])
def test_a_state_of_another_search_is_refused(other):
    state = ja.ask_tell(START, bounds=(-2, 2)).init(KEY)
    with pytest.raises(ValueError, match="other arguments"):
        ja.ask_tell(START, **{"bounds": (-2, 2)} | other).tell(state, 1.0)


def test_a_pickled_search_goes_on_alike():
    search = ja.ask_tell(START, bounds=(-2, 2))
    state = drive(search, sphere, 5)
    twin, copy = pickle.loads(pickle.dumps((search, state)))
    np.testing.assert_array_equal(
        drive(twin, sphere, 5, copy).words, drive(search, sphere, 5, state).words
    )


def test_a_costly_objective_gets_a_full_covariance():
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(14, 14)))
    stretched = np.logspace(0, 3, 14)[:, None] * rotation
    search = ja.ask_tell(np.ones(14))
    assert rounds_to(1e-4, search, lambda w: sphere(stretched @ w), 0) < 10_000


def test_packing_keeps_every_bit(x64):
    tree = [
        np.array([[np.pi, -np.inf, 5e-324]]),
        np.float16(0.1),
        np.array([True, False]),
        np.array([2**32 - 1], np.uint32),
        np.int8(-3),
    ]
    for given, back in zip(tree, jax.jit(lambda t: unpack(*pack(t)))(tree), strict=True):
        np.testing.assert_array_equal(back, given, strict=True)


def test_a_masked_loss_is_a_failure():
    search = ja.ask_tell(START)
    state = search.tell(search.init(KEY), 10.0)
    assert search.tell(state, np.ma.masked).loss == 10.0
