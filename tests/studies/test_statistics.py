import functools
import math

import numpy as np
import pytest
from scipy import stats

from jaxadapt.studies.statistics import (
    LowerBound,
    bounded_mean,
    compare,
    expected_evaluations,
    interquartile_mean,
    median,
    success_rate,
)

inf, nan = math.inf, math.nan
CENTRES = pytest.mark.parametrize("centre", [median, interquartile_mean])


def assert_covers(estimates, truth, at_most=0.995):
    """Nominal 95% coverage, to three standard errors; an upper limit rules out idle width."""
    share = np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])
    assert 0.95 - 3 * math.sqrt(0.95 * 0.05 / len(estimates)) <= share <= at_most


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 20), (7, 20), (20, 20), (1, 10**6)])
def test_the_success_rate_is_wilsons(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(0.9, method="wilson")
    estimate = success_rate(np.arange(trials) < successes, confidence=0.9)
    assert estimate == pytest.approx((successes / trials, *expected))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    ranks = bounded_mean(3 + 2 * (np.arange(trials) < successes), 3, 5, confidence=0.9)
    assert ranks == pytest.approx(3 + 2 * np.array([successes / trials, *expected]))


def test_a_bounded_mean_of_many_seeds_has_the_t_interval():
    values = np.random.default_rng(0).beta(2, 5, 10**5)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert bounded_mean(values, 0, 1)[1:] == pytest.approx((low, high), abs=0.01 * (high - low))


@pytest.mark.parametrize("count", [61, 600])
@pytest.mark.parametrize(
    ("centre", "reference"),
    [(median, np.median), (interquartile_mean, lambda x, axis=0: stats.trim_mean(x, 0.25, axis))],
)
def test_centres_match_scipys_bootstrap(centre, reference, count):
    values = stats.lognorm.ppf((np.arange(count) + 0.5) / count, 1)
    low, high = stats.bootstrap(
        (values,), reference, n_resamples=3000, method="percentile", rng=0
    ).confidence_interval
    estimate = centre(values)
    assert estimate.value == pytest.approx(reference(values), rel=1e-12)
    assert estimate[1:] == pytest.approx((low, high), abs=0.1 * (high - low))


def test_a_million_seeds_give_the_asymptotic_widths():
    values = np.random.default_rng(0).uniform(size=10**6)
    # For uniform values, n times the variance is 1/4 for the median and 1/6 for the middle half.
    for centre, variance in [(median, 1 / 4), (interquartile_mean, 1 / 6)]:
        _, low, high = centre(values)
        assert high - low == pytest.approx(2 * 1.96 * math.sqrt(variance / 10**6), rel=0.08)


@pytest.mark.parametrize("count", [7, 12, 200])
def test_intervals_of_centres_cover(count):
    samples = np.random.default_rng(count).exponential(size=(1000, count))
    assert_covers([median(sample) for sample in samples], math.log(2))
    truth = stats.expon.expect(lb=math.log(4 / 3), ub=math.log(4), conditional=True)
    assert_covers([interquartile_mean(sample) for sample in samples[:120]], truth)


@pytest.mark.parametrize(("count", "rate"), [(10, 0.1), (10, 0.5), (30, 0.9), (300, 0.3), (20, 1)])
def test_intervals_of_rates_and_costs_cover(count, rate):
    rng = np.random.default_rng(count)
    solved = rng.random((1000, count)) < rate
    costs = np.where(solved, rng.gamma(3, 100, solved.shape), 2000)
    truth = 300 + 2000 * (1 / rate - 1)
    estimate = functools.partial(expected_evaluations, budget=2000)
    assert_covers(list(map(estimate, costs, solved, strict=True)), truth)
    if 0.1 < rate < 1:
        assert_covers(list(map(success_rate, solved)), rate)


def test_paired_intervals_cover():
    rng = np.random.default_rng(0)
    second = 100 * rng.normal(size=(1000, 20))
    first = second + rng.normal(-0.5, 1, second.shape)
    means, medians, chances = zip(*map(compare, first, second, strict=True), strict=True)
    assert_covers(means, -0.5)
    assert_covers(medians, -0.5)
    assert_covers(chances, stats.norm.cdf(0.5))
    expected = stats.ttest_rel(first[0], second[0]).confidence_interval()
    assert means[0].low <= expected.low + 1e-9 and means[0].high >= expected.high - 1e-9
    assert means[0][1:] == pytest.approx(expected, abs=0.1)


def test_the_mean_difference_covers_on_log_normal_losses():
    losses = np.random.default_rng(0).lognormal(0, 2, (400, 20))
    found = np.array([compare(row, np.zeros(20)).mean_difference for row in losses])
    assert np.mean((found[:, 1] < np.exp(2)) & (np.exp(2) < found[:, 2])) > 0.9


def test_failed_runs_count_towards_the_expected_evaluations():
    assert expected_evaluations([10, 30, 1000, 1000], [1, 1, 0, 0]).value == 1020
    assert expected_evaluations(np.full(4, 2**31 - 1, np.int32), [1, 1, 1, 1]).value == 2**31 - 1
    assert expected_evaluations([0, 0], [1, 1]) == (0, 0, 0)
    worst, best = stats.binomtest(1, 2).proportion_ci(method="wilson")
    expected = [9 * (1 / rate - 1) for rate in (0.5, best, worst)]
    assert expected_evaluations([0, 9], [1, 0]) == pytest.approx(expected)


def test_no_success_gives_a_marked_floor_that_ranks_below_one_success():
    none = expected_evaluations([100] * 10, [False] * 10)
    one = expected_evaluations([100] * 10, [True] + [False] * 9)
    assert isinstance(none, LowerBound)
    assert not isinstance(one, LowerBound)
    assert str(none) == "> 1000 [360.3, inf]"
    assert none.value >= one.value
    assert none.low > one.low


@CENTRES
@pytest.mark.parametrize("count", [2, 7, 1000])
def test_equal_seeds(centre, count):
    assert centre([0.1] * count) == (0.1, 0.1, 0.1)
    mean, middle, chance = compare([0.1] * count, [0.1] * count)
    assert mean == middle == (0, 0, 0)
    assert chance.low < chance.value == 0.5 < chance.high


def test_one_seed_claims_no_precision():
    assert median([3]) == interquartile_mean([3]) == (3, -inf, inf)
    assert compare([3], [1])[:2] == ((2, -inf, inf), (2, -inf, inf))
    assert expected_evaluations([5], [True]) == (5, 0, inf)
    assert expected_evaluations([5], [False]) == (5, 5, inf)


@CENTRES
def test_non_finite_values_count_as_the_worst(centre):
    values = [*range(97), nan, inf, -inf]
    assert centre(values) == pytest.approx(centre(range(100)), abs=1)
    assert centre(values).value == pytest.approx(49.5)
    assert centre(values, higher_is_better=True).value == pytest.approx(46.5)
    assert centre([nan] * 5) == (inf, inf, inf)
    assert centre([1, 2, 3, nan])[1:] == (1, inf)
    assert centre([1e308] * 200).value == 1e308


def test_comparisons_with_ties_and_failures():
    first, second = [1, 1, 5, nan, 2], [2, 1, 3, inf, nan]
    mean, middle, chance = compare(first, second)
    assert (mean, middle.value, chance.value) == ((-inf, -inf, inf), 0, 0.6)
    assert compare(first, second, higher_is_better=True).probability_of_improvement.value == 0.6
    assert compare([1, nan], [nan, 1])[:2] == ((0, -inf, inf), (0, -inf, inf))
    assert math.isfinite(compare([1e300, 0], [0, 0]).mean_difference.high)


def test_summaries_reproduce_and_ignore_the_order_of_seeds():
    values = np.random.default_rng(0).normal(size=50)
    assert interquartile_mean(values) == interquartile_mean(values[::-1])
    assert interquartile_mean(values) != interquartile_mean(values, seed=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: median([]), "values needs one number"),
        (lambda: median([[1, 2]]), "values needs one number"),
        (lambda: median([1], confidence=95), "confidence"),
        (lambda: bounded_mean([nan], 0, 1), "between 0 and 1"),
        (lambda: success_rate([0, 2]), "solved must hold"),
        (lambda: compare([1], [1, 2]), "first and second"),
        (lambda: expected_evaluations([1, 2], [True]), "evaluations and solved"),
        (lambda: expected_evaluations([nan], [True]), "evaluations must be finite"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
