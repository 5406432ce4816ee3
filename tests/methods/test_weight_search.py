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
    [(tasks.parity, 1150), (tasks.iris, 2500), (tasks.sine, 4200), (tasks.rosenbrock, 5400)],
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


@pytest.mark.parametrize("bounds", [[(0, 1), (0, 5)], ((0, None), (2, 5))])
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
