import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from jaxadapt import smoothing

smooth, unrolled = jax.jit(smoothing.smooth), jax.jit(smoothing.unrolled)


def test_docstring_examples():
    failed, attempted = doctest.testmod(smoothing)
    assert (failed, attempted) == (0, 5)


@given(seed=st.integers(0, 1000), rate=st.floats(0, 1), initial=st.floats(-5, 5))
def test_the_three_forms_agree_with_a_linear_filter(seed, rate, initial):
    series = np.random.default_rng(seed).normal(size=12)
    expected, _ = signal.lfilter([rate], [1, rate - 1], series, zi=[(1 - rate) * initial])
    before = np.concatenate([[initial], expected[:-1]])
    for averages in (
        smooth(series, rate, initial),
        unrolled(series, rate, initial),
        smoothing.update(before, series, rate),
        smoothing.correct(before, series, rate),
    ):
        np.testing.assert_allclose(averages, expected, atol=1e-5)


def test_the_forms_agree_to_double_precision(x64):
    series = np.random.default_rng(0).normal(size=(50, 3))
    rates = np.array([0.05, 0.5, 1.0])
    np.testing.assert_allclose(smooth(series, rates), unrolled(series, rates), atol=1e-14)
    assert smooth(series.astype(np.float32), rates).dtype == np.float32


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_white_noise_keeps_its_mean_and_loses_variance(rate):
    mean, deviation, count = 3.0, 2.0, 20_000
    series = np.random.default_rng(1).normal(mean, deviation, size=(80, count))
    last = np.asarray(smooth(series, rate)[-1], float)
    variance = deviation**2 * rate / (2 - rate)
    assert abs(last.mean() - mean) < 4 * np.sqrt(variance / count)
    assert abs(last.var() - variance) < 4 * variance * np.sqrt(2 / count)


def test_the_weights_give_the_exact_mean_and_variance():
    weights = jax.grad(lambda series: smooth(series, 0.2, 0.0)[-1])(jnp.zeros(100))
    assert weights.sum() == pytest.approx(1, rel=1e-6)
    assert (weights**2).sum() == pytest.approx(0.2 / (2 - 0.2), rel=1e-6)


def test_a_later_nan_does_not_reach_the_past():
    np.testing.assert_array_equal(unrolled(np.array([4, 8, np.nan]), 0.5), [4, 6, np.nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smoothing.update(0.0, 1.0, 1.5), "rate must lie"),
        (lambda: smoothing.correct(0.0, 1.0, np.nan), "rate must lie"),
        (lambda: smoothing.update(np.ones((3, 1)), np.ones(3), 0.5), "average has shape"),
        (lambda: smoothing.smooth([], 0.5), "series needs"),
        (lambda: smoothing.smooth([1, 2], [0.5, 0.5]), "rate has shape"),
        (lambda: smoothing.smooth([1, 2], 0.5, [1, 2]), "initial must"),
        (lambda: smoothing.forecast([1, 2], 0.5, horizon=0), "horizon must"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
