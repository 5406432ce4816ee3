"""Summaries of many runs, each with an interval. Every argument has one entry for each seed.

A NaN or infinite value counts as the worst possible, and is never dropped. One seed says nothing
of the spread, so its intervals are unbounded. With under 6 seeds, the whole range of the values
holds the median less than 95% of the time, so the bootstrap intervals are then too narrow.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.studies.proportions import normal_score, tail, wilson

_RESAMPLES = 2000
_MOST_RESAMPLED = 50_000  # With more seeds than this, a mean is near enough normal.
_GROUPS = 64


class Estimate(NamedTuple):
    """A statistic, and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


class LowerBound(Estimate):
    """An Estimate whose ``value`` is only a floor, because no run reached the target."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"> {super().__str__()}"


class Comparison(NamedTuple):
    """Two cells, seed by seed. A seed on which both are non-finite is a tie.

    Attributes:
        mean_difference: Of first minus second, with the paired t interval, widened to the
            bootstrap-t interval where the differences are skewed. It is
            unbounded if on some seed only one of the two is finite.
        median_difference: Of first minus second. It stays finite when a few runs are not.
        probability_of_improvement: That the first is better on the same seed, a tie counting half,
            with Wilson's interval (which ties make conservative).
    """

    mean_difference: Estimate
    median_difference: Estimate
    probability_of_improvement: Estimate


def success_rate(solved: ArrayLike, *, confidence: float = 0.95) -> Estimate:
    """The share of runs that are ``solved``, with Wilson's interval."""
    solved = _flags(solved)
    return _share(int(solved.sum()), len(solved), confidence)


def median(
    values: ArrayLike, *, higher_is_better: bool = False, confidence: float = 0.95
) -> Estimate:
    """The median, with a percentile bootstrap interval from the exact law, so without sampling."""
    return _median(np.sort(scores("values", values, higher_is_better)), confidence)


def interquartile_mean(
    values: ArrayLike, *, higher_is_better: bool = False, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of the middle half, with a percentile bootstrap interval drawn from ``seed``.

    Above 64 values, neighbours in rank are resampled as about 64 groups, each at its mean, so the
    cost of the interval does not grow with the number of seeds.
    """
    ordered = np.sort(scores("values", values, higher_is_better))
    count, cut = len(ordered), len(ordered) // 4
    level = _bootstrap_tail(count, confidence)
    # No group may straddle a quartile, or mix finite values with infinite ones.
    ends = np.array([cut, count - cut, np.sum(ordered == -np.inf), np.sum(ordered < np.inf)])
    edges = np.union1d(np.linspace(0, count, _GROUPS + 1).astype(int), ends)
    sizes = np.diff(edges)
    means = np.add.reduceat(ordered / np.repeat(sizes, sizes), edges[:-1])

    def middle_mean(counts: np.ndarray) -> np.ndarray:
        kept = np.diff(np.cumsum(counts, axis=-1).clip(cut, count - cut), prepend=cut)
        mean = np.sum(np.where(kept > 0, means, 0) * (kept / (count - 2 * cut)), axis=-1)
        return mean.clip(ordered[0], ordered[-1])  # Rounding must not part equal seeds.

    value = float(middle_mean(sizes))
    if count == 1:
        return _unbounded(value)
    resampled = np.random.default_rng(seed).multinomial(count, sizes / count, size=_RESAMPLES)
    draws, rank = np.sort(middle_mean(resampled)), int(level * _RESAMPLES)
    return Estimate(value, min(float(draws[rank]), value), max(float(draws[-1 - rank]), value))


def bounded_mean(
    values: ArrayLike, least: float, most: float, *, confidence: float = 0.95
) -> Estimate:
    """The mean of values within known bounds, such as ranks, with a score interval.

    Each end is the mean of the sample mixed with that bound, at the weight which puts the sample's
    mean z of the mixture's standard errors away. On values of 0 and 1 this is Wilson's interval.
    Unlike a t interval, it allows for a rare outcome that no seed has shown.
    """
    column = _column("values", values)
    if not np.all((least <= column) & (column <= most)):
        raise ValueError(f"values must lie between {least} and {most}.")
    mean, variance = float(column.mean()), float(column.var())
    ratio = normal_score(confidence) ** 2 / len(column)

    def reach(room: float) -> float:
        """The positive root h of h^2 = ratio (1 - h / room) (variance + h room)."""
        if room <= 0:
            return 0.0
        half = ratio * (room - variance / room) / 2
        return (half + math.sqrt(half**2 + ratio * (1 + ratio) * variance)) / (1 + ratio)

    return Estimate(mean, mean - reach(mean - least), mean + reach(most - mean))


def expected_evaluations(
    evaluations: ArrayLike, solved: ArrayLike, *, budget: float = 0, confidence: float = 0.95
) -> Estimate:
    """The cost of reaching the target by restarting: all evaluations spent, over the successes.

    It equals ``mean cost of a success + (1 / rate - 1) * mean cost of a failure``. The interval
    joins, on a log scale, Wilson's interval for the rate and a t interval for the costs, since a
    bootstrap breaks down when successes are few. If no run failed, ``high`` prices an unseen
    failure at ``budget``, the evaluations that a run was allowed. Without that it uses the longest
    run, and is too low if rare failures cost much more.

    With no success the result is a `LowerBound`. Its value is all that was spent, which is what
    one success would have given; ``low`` is the confidence bound, and ``high`` is infinite.
    """
    costs, solved = _column("evaluations", evaluations), _flags(solved)
    _check_paired(evaluations=costs, solved=solved)
    if not np.all(np.isfinite(costs) & (costs >= 0)):
        raise ValueError("evaluations must be finite and not negative: give what each run spent.")
    rate, spent = success_rate(solved, confidence=confidence), float(costs.sum())
    wins, losses = costs[solved], costs[~solved]
    if len(wins) == 0:
        return LowerBound(spent, min(float(costs.mean()) / rate.high, spent), math.inf)
    value = spent / len(wins)
    if len(costs) == 1:
        return Estimate(value, 0.0, math.inf)
    if value == 0:
        return Estimate(0.0, 0.0, 0.0)
    failure = losses.mean() if len(losses) else max(costs.max(), budget)
    variance = sum(len(part) * part.var(ddof=1) for part in (wins, losses) if len(part) > 1)
    from_costs = _student(len(costs), confidence) * math.sqrt(variance) / spent

    def end(other_rate: float, side: int) -> float:
        cost = float(wins.mean() + failure * (1 / other_rate - 1))
        from_rate = math.log(cost / value) if cost else math.inf
        return value * math.exp(side * math.hypot(from_rate, from_costs))

    return Estimate(value, end(rate.high, -1), end(rate.low, 1))


def compare(
    first: ArrayLike, second: ArrayLike, *, higher_is_better: bool = False, confidence: float = 0.95
) -> Comparison:
    """Compare two cells whose entries come from the same seeds, in the same order."""
    first = scores("first", first, higher_is_better)
    second = scores("second", second, higher_is_better)
    _check_paired(first=first, second=second)
    ties = first == second
    differences = np.where(ties, 0, first) - np.where(ties, 0, second)
    wins = np.sum(differences > 0 if higher_is_better else differences < 0)
    return Comparison(
        _mean(differences, confidence),
        _median(np.sort(differences), confidence),
        _share(float(wins + ties.sum() / 2), len(ties), confidence),
    )


def _share(successes: float, trials: int, confidence: float) -> Estimate:
    low, high = wilson(successes, trials, confidence)
    return Estimate(successes / trials, float(low), float(high))


def _median(ordered: np.ndarray, confidence: float) -> Estimate:
    from scipy import special

    count, middle = len(ordered), (len(ordered) + 1) // 2
    level = _bootstrap_tail(count, confidence)
    below, above = float(ordered[middle - 1]), float(ordered[-middle])
    value = 0.0 if below == -above else below / 2 + above / 2
    if count == 1:
        return _unbounded(value)
    # The m-th smallest of a resample is ordered[floor(n U)], where U is Beta(m, n + 1 - m).
    rank = int(count * special.betaincinv(middle, count + 1 - middle, level))
    return Estimate(value, float(ordered[rank]), float(ordered[-1 - rank]))


def _mean(values: np.ndarray, confidence: float) -> Estimate:
    infinite = np.isinf(values)
    if excess := np.sign(values[infinite]).sum():
        return _unbounded(math.copysign(math.inf, excess))
    values = np.where(infinite, 0, values)  # As many of each sign: they cancel.
    scale = float(np.abs(values).max()) or 1.0  # Squares of raw losses may overflow.
    value = float(np.mean(values / scale)) * scale
    if len(values) == 1 or infinite.any():
        return _unbounded(value)
    count, centred = len(values), np.sort(values / scale) - value / scale
    error = float(np.std(centred, ddof=1)) / math.sqrt(count)
    below = above = _student(count, confidence)
    if error and count <= _MOST_RESAMPLED:  # On skewed losses, t alone covers far too seldom.
        resamples = min(_RESAMPLES, _MOST_RESAMPLED * 200 // count)
        draws = np.random.default_rng(0).choice(centred, (resamples, count))
        errors = draws.std(1, ddof=1) / math.sqrt(count)
        pivots = draws.mean(1)[errors > 1e-9 * error] / errors[errors > 1e-9 * error]
        # A skewed sample has probably missed the far end of its tail, so the cut moves outwards.
        skew = np.mean(centred**3) / np.mean(centred**2) ** 1.5
        low = np.quantile(pivots, tail(confidence) / (1 + max(skew, 0) ** 6))
        high = np.quantile(pivots, 1 - tail(confidence) / (1 + max(-skew, 0) ** 6))
        below, above = max(below, high), max(above, -low)
    return Estimate(
        value, value - float(below) * error * scale, value + float(above) * error * scale
    )


def _unbounded(value: float) -> Estimate:
    return Estimate(value, -math.inf, math.inf)


def _student(count: int, confidence: float) -> float:
    """The half-width of a t interval on ``count`` values, in standard errors."""
    from scipy import special

    return -float(special.stdtrit(count - 1, tail(confidence)))


def _bootstrap_tail(count: int, confidence: float) -> float:
    """The percentile to cut at, widened as a t interval is: few seeds resample too tightly."""
    count = max(count, 2)
    score = _student(count, confidence) * math.sqrt(count / (count - 1))
    return math.erfc(score / math.sqrt(2)) / 2


def _column(name: str, values: ArrayLike) -> np.ndarray:
    column = np.asarray(values, float)
    if column.ndim != 1 or len(column) == 0:
        raise ValueError(f"{name} needs one number for each seed, got shape {column.shape}.")
    return column


def scores(name: str, values: ArrayLike, higher_is_better: bool) -> np.ndarray:
    """The values, with the worst possible for each that is not finite."""
    column = _column(name, values)
    return np.where(np.isfinite(column), column, -np.inf if higher_is_better else np.inf)


def _flags(solved: ArrayLike) -> np.ndarray:
    column = _column("solved", solved)
    if not np.all((column == 0) | (column == 1)):
        raise ValueError("solved must hold True or False, such as status == Status.TARGET.")
    return column == 1


def _check_paired(**columns: np.ndarray) -> None:
    lengths = [len(column) for column in columns.values()]
    if len(set(lengths)) > 1:
        raise ValueError(f"{' and '.join(columns)} must cover the same seeds, got {lengths}.")
