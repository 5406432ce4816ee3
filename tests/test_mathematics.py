"""The exact results of docs/mathematics.md."""

import math

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxadapt as ja

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
NORMAL = np.random.default_rng(0).normal


def output_delta(output, loss, target):
    """The library's dE/da at the output, which is the last bias's gradient; and a."""
    net, x = ja.mlp([2, 3, 3], output=output), np.array([[0.5, -1.0]])
    params = net.init(KEY)
    delta = ja.gradients(net, params, x, target[None], loss)[-1]["b"]
    return delta, np.asarray(ja.mlp([2, 3, 3]).apply(params, x[0]))


def logistic(a):
    return 1 / (1 + np.exp(-a))


TARGET = np.array([0.0, 1.0, 0.0])


@pytest.mark.parametrize(
    ("loss", "link"),
    [
        (ja.squared_error, lambda a: a),
        (ja.binary_cross_entropy, logistic),
        (ja.cross_entropy, lambda a: np.exp(a) / np.exp(a).sum()),
    ],
)
def test_y_minus_t_is_the_gradient_when_output_and_loss_match(x64, loss, link):
    delta, a = output_delta(ja.identity, loss, TARGET)
    np.testing.assert_allclose(delta, link(a) - TARGET, atol=1e-14)


def test_y_minus_t_lacks_a_factor_for_a_logistic_output_under_squared_error(x64):
    delta, a = output_delta(ja.logistic, ja.squared_error, TARGET)
    y = logistic(a)
    np.testing.assert_allclose(delta, (y - TARGET) * y * (1 - y), atol=1e-14)
    assert np.all(abs(y - TARGET) >= 4 * abs(delta))


def test_a_saddle_has_no_gradient_and_a_positive_diagonal():
    point = {"u": 0.0, "v": 0.0}
    check = ja.stationarity(lambda p: p["u"] ** 2 + p["v"] ** 2 - 3 * p["u"] * p["v"], point)
    assert check.gradient_norm == 0
    assert check.diagonal == {"u": 2, "v": 2}
    assert check.least_eigenvalue == pytest.approx(-1, abs=1e-6)


def test_stationarity_of_a_network_matches_its_hessian(x64):
    net, x, y = ja.mlp([2, 2, 2]), NORMAL(size=(5, 2)), np.array([0, 1, 1, 0, 1])
    params = net.init(KEY)
    flat, unravel = jax.flatten_util.ravel_pytree(params)

    def loss(flat):
        logits = jax.nn.log_softmax(net.apply(unravel(flat), x))
        return -logits[np.arange(5), y].mean()

    hessian = jax.jit(jax.hessian(loss))(flat)
    check = ja.stationarity(net, params, x, y, loss=ja.cross_entropy)
    diagonal = jax.flatten_util.ravel_pytree(check.diagonal)[0]
    np.testing.assert_allclose(check.gradient_norm, np.linalg.norm(jax.jit(jax.grad(loss))(flat)))
    np.testing.assert_allclose(diagonal, np.diag(hessian), atol=1e-12)
    np.testing.assert_allclose(check.least_eigenvalue, np.linalg.eigvalsh(hessian)[0], atol=1e-12)


def test_derivatives_refuse_what_they_cannot_do():
    with pytest.raises(ValueError, match="params must hold 1 to"):
        ja.stationarity(jnp.sum, np.zeros(5001))
    net = ja.recurrent(1, 2, 1, ja.sign, ticks=2)
    with pytest.raises(ValueError, match="neuron_search"):
        ja.gradients(net, net.init(KEY), [[1.0]], [1.0])


def test_the_forecasters_average_of_white_noise():
    rate, count = 0.3, 20_000
    forecaster = ja.exponential_forecast(rate)
    series = 5 + 2 * jax.random.normal(KEY, (60, count))
    memory, _ = jax.lax.scan(
        lambda memory, point: (forecaster.update(memory, point, True), None),
        forecaster.init(series[0]),
        series,
    )
    variance = 4 * rate / (2 - rate)
    assert memory.mean() == pytest.approx(5, abs=4 * math.sqrt(variance / count))
    assert memory.var() == pytest.approx(variance, rel=4 * math.sqrt(2 / count))


def test_success_rate_and_progress_on_the_sphere():
    size, restarts = 400, 20_000
    method = ja.classic.weight_search(1.224 / size, noise="normal")
    start = np.eye(size, dtype=np.float32)[0]
    run = ja.minimize(KEY, lambda w: w @ w, start, steps=1, restarts=restarts, method=method)
    moved = np.asarray(run.loss) < 1
    progress = -size * np.log(np.asarray(run.loss, float)) / 2
    assert moved.mean() == pytest.approx(0.270, abs=4 * moved.std() / math.sqrt(restarts))
    assert progress.mean() == pytest.approx(0.2025, abs=4 * progress.std() / math.sqrt(restarts))


INPUTS, OUTPUTS, SAMPLES = 3, 2, 400_000


def gradient_update(weights, x, key):
    params = [{"w": weights, "b": jnp.zeros(OUTPUTS)}]
    return ja.gradients(ja.mlp([INPUTS, OUTPUTS]), params, x[None], np.zeros((1, OUTPUTS)))[0]["w"]


def slope(output, direction):
    """On a quadratic, a mirrored pair gives the exact slope along its direction."""
    up, down = (ja.squared_error(output + d, jnp.zeros(OUTPUTS)) for d in (direction, -direction))
    return (up - down) / 2


def neuron_update(weights, x, key):
    xi = jax.random.normal(key, (OUTPUTS,))
    return ja.fit_weights(x, slope(x @ weights, xi) * xi)["w"]


def weight_update(weights, x, key):
    xi = jax.random.normal(key, weights.shape)
    return slope(x @ weights, x @ xi) * xi


@pytest.mark.parametrize(
    ("update", "cost"),
    [
        (gradient_update, INPUTS + 2),
        (neuron_update, (OUTPUTS + 2) * (INPUTS + 2)),
        (weight_update, (OUTPUTS * INPUTS + 2) * (INPUTS + 2)),
    ],
)
def test_the_best_error_factor_on_a_linear_map(update, cost):
    weights = jnp.array([[1, -2], [0, 2], [4, 0]], jnp.float32) / 5  # The error has norm 1.

    @jax.jit
    def sample(key):
        x = jax.random.normal(jax.random.fold_in(key, 0), (SAMPLES, INPUTS))
        keys = jax.random.split(jax.random.fold_in(key, 1), SAMPLES)
        return jax.vmap(update, (None, 0, 0))(weights, x, keys)

    updates = np.asarray(sample(KEY), float)
    rates = np.array([0.5, 1, 2])[:, None, None, None] / cost
    factors = np.square(np.asarray(weights) - rates * updates).sum((2, 3))
    error = factors[1].std() / math.sqrt(SAMPLES)
    assert 10 * error < 1 / cost
    assert factors[1].mean() == pytest.approx(1 - 1 / cost, abs=4 * error)
    assert factors.mean(1).argmin() == 1


def with_bias(inputs):
    return np.column_stack([inputs, np.ones(len(inputs))])


def stacked(layer):
    return np.vstack([layer["w"], layer["b"]])


@pytest.mark.parametrize("share", [0.9, 1.1])
def test_the_delta_rule_converges_only_below_two_over_the_squared_input(share):
    z = np.array([[1.0, 2.0, -2.0]])
    rate = share * 2 / np.square(with_bias(z)).sum()
    left = 1 - with_bias(z) @ stacked(ja.fit_weights(z, [[rate]]))
    assert (abs(left.item()) < 1) == (share < 1)


def test_the_normalised_rule_fits_one_pattern_exactly(x64):
    z, d = NORMAL(size=(1, 5)), NORMAL(size=(1, 3))
    np.testing.assert_allclose(with_bias(z) @ stacked(ja.fit_weights(z, d, "normalised")), d)


@pytest.mark.parametrize("patterns", [2, 20])
@pytest.mark.parametrize("dependent", [False, True])
def test_least_squares_is_the_shortest_best_fit(x64, patterns, dependent):
    z, d = NORMAL(size=(patterns, 4)), NORMAL(size=(patterns, 2))
    if dependent:
        z[:, 2], z[:, 3] = z[:, 0] - 2 * z[:, 1], 3
    found = stacked(ja.fit_weights(z, d, "least_squares"))
    np.testing.assert_allclose(found, np.linalg.pinv(with_bias(z)) @ d, atol=1e-10)
    gram = with_bias(z).T @ with_bias(z) / patterns + 0.1 * np.eye(5)
    damped = np.linalg.solve(gram, with_bias(z).T @ d / patterns)
    np.testing.assert_allclose(stacked(ja.fit_weights(z, d, "least_squares", 0.1)), damped)


def test_backprop_with_sgd_takes_the_textbook_step(x64):
    net, x, y = ja.recurrent(2, 3, 1), NORMAL(size=(4, 5, 2)), NORMAL(size=(4, 5, 1))
    params, method = net.init(KEY), ja.backprop(0.1, optax.sgd, decay=False)
    run = ja.fit(KEY, net, x, y, steps=1, params=params, method=method)
    gradient = jax.jit(jax.grad(lambda p: jnp.mean((net.apply(p, x) - y) ** 2) / 2))(params)
    for found, start, slope in zip(
        *map(jax.tree.leaves, (run.best, params, gradient)), strict=True
    ):
        np.testing.assert_allclose(found, start - 0.1 * slope, atol=1e-12)


@pytest.mark.parametrize("inputs", [3, 23, 24, 70])
def test_a_ridge_fit_solves_the_normal_equations_at_any_width(x64, inputs):
    x, d = NORMAL(size=(100, inputs)), NORMAL(size=(100, 2))
    z = np.c_[x, np.ones(100)]
    expected = np.linalg.solve(z.T @ z / 100 + 0.1 * np.eye(inputs + 1), z.T @ d / 100)
    found = ja.fit_weights(x, d, "least_squares", 0.1)
    np.testing.assert_allclose(np.vstack([found["w"], found["b"]]), expected, atol=1e-10)
