import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from benchmarks import tasks

KEY = jax.random.key(0)


def median_evaluations(task, steps, method):
    run = ja.minimize(
        KEY, task.loss, task.start, steps=steps, target=task.target, restarts=64, method=method
    )
    return np.median(np.where(np.asarray(run.status) == ja.Status.TARGET, run.evaluations, np.inf))


@pytest.mark.parametrize(
    ("task", "most"),
    [(tasks.parity, 900), (tasks.iris, 2200), (tasks.sine, 2800), (tasks.rosenbrock, 4200)],
)
def test_evaluations_to_target(task, most):
    assert median_evaluations(task(), 8000, ja.weight_search()) <= most


def test_the_forecast_pays():
    assert median_evaluations(tasks.sine(), 8000, ja.weight_search(averages=0)) > 4200


def test_the_papers_forecast_pays():
    plain, forecast = (
        median_evaluations(tasks.parity(), 8000, ja.classic.weight_search(0.01, forecast=on))
        for on in (False, True)
    )
    assert 2 * forecast < plain


@pytest.mark.parametrize("bounds", [[[0, 1], [0, 5]], ((0, None), (2, 5))])
def test_bounds_that_could_be_scipys_are_refused(bounds):
    with pytest.raises(ValueError, match="an interval for each parameter"):
        ja.minimize(KEY, jnp.sum, jnp.array([0.0, 2.0]), bounds=bounds, steps=1)


def test_under_noise_the_search_settles_instead_of_wandering():
    def objective(w, key):  # A key shared by two points does not cancel this noise.
        return jnp.sum((w - jax.random.normal(key, (10,))) ** 2)

    run = ja.minimize(KEY, objective, jnp.full(10, 3.0), noisy=True, steps=5000, restarts=64)
    assert np.median(np.square(run.params).sum(1)) < 0.5  # A step of constant success leaves 4.


def test_minibatches_do_not_blow_the_weights_up():
    rng = np.random.default_rng(0)
    y = np.arange(150) % 3
    x = rng.normal(size=(150, 4)) + 2 * np.eye(4)[y]
    run = ja.fit(
        KEY,
        ja.mlp([4, 8, 3]),
        x,
        y,
        loss=ja.cross_entropy,
        method=ja.weight_search(),
        steps=5000,
        batch_size=16,
        restarts=64,
    )
    assert np.quantile(run.loss, 0.9) < 0.45
    assert np.median(run.loss) < np.median(run.history["loss"][:, -12])


def test_a_stalled_restart_searches_afresh_unless_patience_stops_it():
    def wells(w):  # No single coordinate leads out of the well at the start.
        return jnp.minimum(w @ w + 1, (w - 1.5) @ (w - 1.5))

    run = ja.minimize(KEY, wells, np.zeros(3), steps=8000, restarts=16, patience=8000)
    assert (run.loss < 1e-6).all() and (np.diff(run.history["loss"]) <= 0).all()
    run = ja.minimize(KEY, wells, np.zeros(3), steps=8000, restarts=16, patience=50)
    assert (run.steps == 50).all() and (run.status == ja.Status.STALLED).all()


def test_few_restarts_fail_on_parity():
    run = tasks.parity().search(KEY, steps=20_000, target=1e-3, restarts=512)
    assert (run.status != ja.Status.TARGET).sum() <= 1  # One descent alone fails once in 100.


def test_rounded_coordinates_move_beside_real_ones():
    def objective(w):
        return jnp.sum((jnp.round(w[:10]) - 3) ** 2) + jnp.sum((w[10:] - 0.5) ** 2)

    assert ja.minimize(KEY, objective, np.zeros(20), steps=5000, restarts=16).loss.max() < 1e-3


@pytest.mark.parametrize("noisy", [False, True])
def test_integers_with_bounds_are_searched_as_integers(noisy):
    start = {"layers": np.int32(2), "sizes": np.array([900, 5], np.int16), "rate": 0.9}
    bounds = {"layers": 1, "sizes": 0, "rate": 0}, {"layers": 7.5, "sizes": 1000, "rate": 1}

    def objective(p, *_):
        assert p["layers"].dtype == np.int32 and p["sizes"].dtype == np.int16
        sizes = (p["sizes"].astype("f4") - np.float32([123, 1001])) / 100
        return (p["layers"].astype("f4") - 9) ** 2 / 100 + sizes @ sizes + (p["rate"] - 0.3) ** 2

    best = ja.minimize(KEY, objective, start, steps=3000, bounds=bounds, noisy=noisy).best
    assert best["layers"] == 7 and best["sizes"].tolist() == [123, 1000]
    assert abs(best["rate"] - 0.3) < 0.01


def test_finite_bounds_set_the_scale():
    width = np.float32([1e-2, 8, 1600, 3e4])

    def objective(w):
        return jnp.sum((w / width - 0.2) ** 2)

    run = ja.minimize(KEY, objective, width / 2, steps=400, bounds=(0, width), restarts=16)
    assert np.median(run.loss) < 1e-6


def test_a_module_keeps_its_settings_and_counters():
    class Counted(eqx.Module):
        weight: jax.Array
        calls: jax.Array
        dropout: eqx.nn.Dropout

    start = Counted(jnp.ones(2), jnp.int32(7), eqx.nn.Dropout(0.2))
    run = ja.minimize(KEY, lambda m: m.weight @ m.weight + m.dropout.p, start, steps=200)
    assert run.best.dropout.p == 0.2 and run.best.calls == 7 and run.best_loss < 0.201


@pytest.mark.parametrize(("noisy", "most"), [(False, 10.01), (True, 10.5)])
def test_the_search_slides_along_a_slanted_constraint(noisy, most):
    run = ja.minimize(
        KEY, lambda w, *_: w @ w, np.arange(10.0) + 2, steps=5000, restarts=16, noisy=noisy,
        feasible=lambda w: w.sum() >= 10,
    )  # fmt: skip
    assert np.median(run.loss) < most and (np.sum(run.params, 1) >= 10 - 1e-5).all()


def test_an_equality_constraint_is_reported():
    price, start = np.float32([3, 1, 2, 5, 4]), np.full(5, 20.0)
    run = ja.minimize(
        KEY, lambda w: price @ w, start, steps=2000, restarts=16, feasible=lambda w: w.sum() == 100
    )
    # Some restarts learn the plane so well that their trials meet it through rounding.
    assert ((run.status == ja.Status.INFEASIBLE) == (run.loss > 299)).all()
    assert "an equality" in repr(run)


def test_the_classic_search_refuses_an_infeasible_start():
    method = ja.classic.weight_search(feasible=lambda w: w > 1)
    with pytest.raises(ValueError, match="start is not feasible"):
        ja.minimize(KEY, jnp.sum, jnp.zeros(2), steps=5, method=method)


def test_the_result_at_a_wall_scores_its_loss():
    def walled(w, slope):
        return jnp.where(w @ w <= 1, -(slope @ w), 1e6)

    slope = np.random.default_rng(1).normal(size=6).astype(np.float32)
    run = ja.minimize(KEY, walled, jnp.zeros(6), args=(slope,), steps=5000, restarts=64)
    assert (np.square(np.asarray(run.params, float)).sum(1) < 1).all()
    np.testing.assert_allclose(run.loss, [walled(w, slope) for w in run.params], rtol=1e-6)
    np.testing.assert_allclose(np.median(run.loss), -np.linalg.norm(slope), rtol=1e-4)


def test_validation_picks_the_point_and_the_winner():
    def validation(w):
        return jnp.sum((w - 1) ** 2)

    run = ja.minimize(
        KEY, lambda w: jnp.sum((w - 3) ** 2), np.zeros(30), steps=5000, restarts=4,
        validation=validation, patience=200,
    )  # fmt: skip
    np.testing.assert_allclose(run.ranking, jax.vmap(validation)(run.params), rtol=1e-5)
    np.testing.assert_allclose(run.loss, np.square(run.params - 3).sum(1), rtol=1e-5)
    assert (run.ranking < 30).all() and (run.steps < 1000).all() and (run.loss > 100).all()


def noisy_ends(objective, start, steps):
    return ja.minimize(KEY, objective, start, noisy=True, steps=steps, restarts=16)


def test_a_pass_or_fail_objective_is_learnt():
    def miss(w, key):  # 0.40 at the start, and 0.001 at w = 1.
        return (jnp.sum((w - 1 + 0.5 * jax.random.normal(key, (3,))) ** 2) > 4).astype("f4")

    assert noisy_ends(miss, np.zeros(3), 2000).loss.max() < 0.03


def test_rare_failures_lose_only_their_own_trial():
    def objective(w, key):
        return jnp.where(jax.random.uniform(key) < 0.03, jnp.nan, jnp.sum((w - 3) ** 2))

    assert (noisy_ends(objective, np.zeros(2), 1000).loss < 1e-6).all()


def test_a_good_start_is_not_lost_to_steps_that_are_far_too_long():
    def well(w, key):  # 0.16 at the start, and 1 a hundredth away.
        return 1 - jnp.exp(-jnp.sum((300 * w - 0.3 + 0.1 * jax.random.normal(key, (2,))) ** 2))

    assert noisy_ends(well, np.zeros(2), 30).loss.max() < 0.2
    assert noisy_ends(well, np.zeros(2), 1000).loss.max() < 0.05


def test_mirrored_trials_leave_a_symmetric_start():
    def even(w, key):
        return jnp.sum((w**2 - 1) ** 2) + jax.random.normal(key)

    np.testing.assert_allclose(abs(noisy_ends(even, np.zeros(4), 1000).params), 1, atol=0.05)


def test_the_advice_suits_a_run_that_got_worse_or_never_moved():
    run = ja.minimize(KEY, lambda w: w @ w, np.zeros(2), steps=20)
    assert "where it started" in repr(run) and "More steps" not in repr(run)
    worse = dataclasses.replace(run, loss=run.loss + 1)
    assert "higher loss than at the start" in repr(worse) and "More steps" not in repr(worse)
