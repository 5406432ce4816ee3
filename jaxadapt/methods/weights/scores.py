"""Losses as numbers without units: comparisons, and standard scores against a running mean."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxadapt.core import is_level


class Outcome(NamedTuple):
    """How a trial compared with the current point."""

    rise: Array
    better: Array
    level: Array
    """Whether the two losses are equal to within rounding."""


def judge(loss: Array, trial_loss: Array) -> Outcome:
    """Compare two losses, neither of which is NaN."""
    return Outcome(trial_loss - loss, trial_loss < loss, is_level(loss, trial_loss))


class Baseline(NamedTuple):
    """Exponential averages of a series, and of its absolute deviation from the first."""

    mean: Array
    deviation: Array
    """Zero until the series has varied."""

    def begun(self, first: Array, value: Array) -> Baseline:
        """Take a finite value as the mean, if it is the ``first``."""
        return self._replace(mean=jnp.where(first & jnp.isfinite(value), value, self.mean))


def standardise(
    baseline: Baseline,
    value: Array,
    mean_rate: Array | float,
    deviation_rate: Array | float,
    limit: float = 3.0,
) -> tuple[Baseline, Array]:
    """Add a value to the series, and give its score u = (value - mean) / deviation.

    An outlier, such as a penalty, counts for ``limit`` deviations at most. A value that is not
    finite scores zero and is left out.
    """
    mean, deviation = baseline
    excess = value - mean
    counts, known = jnp.isfinite(excess), deviation > 0
    most = jnp.where(known, limit * deviation, jnp.inf)
    excess = jnp.where(counts, jnp.clip(excess, -most, most), 0)
    rate = jnp.where(counts, jnp.where(known, deviation_rate, 1), 0).astype(value.dtype)
    deviation = deviation + rate * (abs(excess) - deviation)
    score = excess / jnp.where(deviation > 0, deviation, 1)
    return Baseline(mean + mean_rate * excess, deviation), score
