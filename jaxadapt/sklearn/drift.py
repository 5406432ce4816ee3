"""Keeping the scaling of `partial_fit` true to a stream whose first rows were not typical."""

from typing import Any

import jax
import numpy as np

from jaxadapt.sklearn.table import Table, scaling_of
from jaxadapt.tasks.scaling import Affine, Scaling

WINDOW = 128
"""How many rows are gathered before the scaling is checked against them."""

_FAR = 8.0  # In standardised units. Ordinary data in any order stay well within this.


def rescaled(scaling: Scaling, recent: Table) -> Scaling:
    """Take new units for each column that the old ones put far from unit size.

    The tests use quartiles and the range, so neither an outlier nor a rare value sets one off.
    """

    def revise(old: Affine | None, new: Affine | None, values: Any) -> Affine | None:
        if old is None or new is None:
            return old
        least, low, middle, high, most = np.quantile(
            old.standardise(values), np.linspace(0, 1, 5), 0
        )
        wrong = (
            (abs(middle) > _FAR)
            | (high - low > _FAR)
            | (least < most) & (most - least < 1 / _FAR**2)
        )
        return jax.tree.map(lambda fresh, stale: np.where(wrong, fresh, stale), new, old)

    fresh = scaling_of(recent)
    return Scaling(revise(scaling.x, fresh.x, recent.x), revise(scaling.y, fresh.y, recent.y))
