"""The interval of a share of successes, which both plots and statistics report."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike


def tail(confidence: float) -> float:
    """The probability on each side of a central interval."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, got {confidence}.")
    return (1 - confidence) / 2


def normal_score(confidence: float) -> float:
    """The half-width z of a central normal interval, in standard errors."""
    return -NormalDist().inv_cdf(tail(confidence))


def wilson(
    successes: ArrayLike, trials: int, confidence: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of Wilson's score interval, for each count of ``successes`` out of ``trials``."""
    score = normal_score(confidence)

    def lower_end(count: np.ndarray) -> np.ndarray:
        # The usual formula with its difference rationalised, so that a count of 0 gives exactly 0.
        root = np.sqrt(count * (trials - count) / trials + score**2 / 4)
        return count**2 / (trials * (count + score**2 / 2 + score * root))

    counts = np.asarray(successes, float)
    return lower_end(counts), 1 - lower_end(trials - counts)
