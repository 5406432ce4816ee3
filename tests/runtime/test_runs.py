import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import jaxadapt as ja
from jaxadapt.runtime import eager, progress, runner
from jaxadapt.runtime.programs import compile_programs


def test_a_key_fixes_the_bits_and_more_restarts_keep_the_earlier():
    first, more = runs.minimize(), runs.minimize(restarts=200)
    runs.assert_identical(first, runs.minimize())
    np.testing.assert_array_equal(more.params[:70], first.params)
    assert len(np.unique(more.loss)) == 200
    assert not np.any(runs.minimize(seed=1).loss == first.loss)


def test_where_time_is_cut_changes_no_bit(monkeypatch):
    expected = runs.minimize(restarts=500, steps=2000)
    monkeypatch.setattr(runner, "_FIRST_STEPS", 7)
    monkeypatch.setattr(runner, "_GROWTH", 1)
    runs.assert_identical(runs.minimize(restarts=500, steps=2000), expected)


def test_waves_of_restarts_change_no_bit(monkeypatch):
    expected = runs.minimize(restarts=500)
    monkeypatch.setattr(eager, "_WAVE", 128)
    runs.assert_identical(runs.minimize(restarts=500), expected)


def test_stopped_restarts_are_packed_away(monkeypatch):
    busy, advance = [], runner.Runner._run_chunk

    def count(self, blocks, stop):
        running = sum(self.blocks[index].running.sum() for index in blocks)
        busy.append((len(blocks), -(-running // self.engine.width)))
        advance(self, blocks, stop)

    monkeypatch.setattr(runner.Runner, "_run_chunk", count)
    runs.minimize(restarts=1000, steps=20_000)
    assert busy[-1][0] < busy[0][0] / 2
    assert all(needed > 0.75 * used for used, needed in busy)


def test_an_objective_with_linear_algebra_does_not_deadlock():
    def objective(w):
        return jnp.sum(jnp.linalg.cholesky(w @ w.T + jnp.eye(30)) ** 2) + jnp.linalg.qr(w)[1][0, 0]

    result = ja.minimize(jax.random.key(0), objective, jnp.ones((30, 30)), steps=50, restarts=128)
    assert np.all(result.loss < objective(jnp.ones((30, 30))))


def test_new_keys_step_sizes_and_lengths_compile_nothing():
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * ("backend_compile" in event))

    runs.minimize()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for seed, step_size in enumerate([0.01, 0.2, 3]):
            runs.minimize(seed, method=ja.classic.weight_search(step_size), steps=100 + seed)
        assert not compiled
        jax.jit(lambda x: x + 1)(0.0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_restarts_at_the_target_end_the_call_each_with_its_own_count():
    options = {"method": ja.weight_search(averages=0), "restarts": 8}
    result = runs.minimize(steps=2 * 10**9, **options)
    assert np.all(result.status == ja.Status.TARGET) and result.steps.max() < 500
    # The count is the first step at which a full record shows the target.
    losses = runs.minimize(steps=500, target=-1.0, record_every=1, **options).history["loss"]
    np.testing.assert_array_equal(result.steps, np.argmax(np.asarray(losses) <= 1e-4, 1))
    np.testing.assert_array_equal(result.evaluations, result.steps + 1)


def test_memory_is_flat_in_steps(monkeypatch):
    held, advance = [], runner.Runner._run_chunk

    def measure(self, *arguments):
        advance(self, *arguments)
        held.append(len(jax.live_arrays()))

    monkeypatch.setattr(runner.Runner, "_run_chunk", measure)
    short, long = (runs.minimize(steps=n, target=-1.0, restarts=1) for n in (10**3, 10**7))
    assert short.history["loss"].shape == (1, 37) and long.history["loss"].shape == (1, 90)
    assert len(held) > 6 and max(held) - min(held) < 20


def test_history_is_the_loss_at_its_steps():
    result = runs.minimize(record_every=100)
    expected = np.minimum([[0, 100, 200, 300]], np.asarray(result.steps)[:, None])
    np.testing.assert_array_equal(result.history["step"], expected)
    np.testing.assert_array_equal(result.curves()[0], expected + 1)
    for column, steps in enumerate([0, 100, 200, 300]):
        shorter = runs.minimize(steps=steps)
        np.testing.assert_array_equal(result.history["loss"][:, column], shorter.loss)
    with pytest.raises(ValueError, match="record_every"):
        runs.minimize(steps=10**9, record_every=1)


def test_a_request_too_large_is_refused_with_its_size_before_compiling():
    before = compile_programs.cache_info().misses
    with pytest.raises(ValueError, match=r"restarts=100,000,000 .* [\d,.]+ GiB"):
        runs.minimize(start=jnp.ones(10**5), restarts=10**8)
    assert compile_programs.cache_info().misses == before


def test_ctrl_c_stops_an_endless_run_and_the_next_call_works():
    with runs.child(runs.run_until_interrupted) as child:
        for _ in range(5):  # By now the chunks have their full length.
            child.stdout.readline()
        child.send_signal(signal.SIGINT)
        *chunks, last = child.communicate(timeout=30)[0].splitlines()
    assert last == "interrupted 1000"
    assert len(chunks) < 10


@pytest.mark.parametrize(
    ("wanted", "terminal", "delay", "shown"),
    [
        (True, False, 1000, True),
        (False, True, 0, False),
        (None, True, 0, True),
        (None, True, 1000, False),
        (None, False, 0, False),
    ],
)
def test_the_bar_shows_when_asked_or_when_someone_waits(
    capsys, monkeypatch, wanted, terminal, delay, shown
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "_DELAY", delay)
    runs.minimize(progress=wanted)
    out, err = capsys.readouterr()
    assert not out
    assert ("300/300" in err and "loss=" in err) if shown else not err


class Overshooting(ja.BlackBox):
    """Its memory, from which both its trials and its answer come, grows tenfold at each step."""

    def init(self, point, problem):
        state = super().init(point, problem)
        return state._replace(memory=(state.point, state.point))

    def ask(self, key, state, problem):
        return ja.Trial(state.memory[0])

    def tell(self, state, trial, loss, problem):
        return state._replace(memory=(10 * trial.point, trial.point))

    def answer(self, state):
        return state.memory[1]


def test_a_restart_that_has_stopped_keeps_its_answer_and_sends_the_objective_nothing_wild():
    seen = []

    def negated(rows):
        seen.append(rows.max())
        return -rows

    run = ja.minimize(
        jax.random.key(0), ja.on_host(negated), lambda key: jax.random.bernoulli(key).astype("f4"),
        steps=60, restarts=8, target=-500, method=Overshooting(), metrics={"w": lambda w: w},
    )  # fmt: skip
    stopped = np.asarray(run.status) == ja.Status.TARGET
    assert 0 < stopped.sum() < 8 and max(seen) == 1000
    np.testing.assert_array_equal(run.history["w"][stopped, -1], 1000)
