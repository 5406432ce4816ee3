"""The trials' offsets in neuron search: what an estimator finds with them, and how they adapt.

gamma *= exp(0.2 (wanted - informative)),    informative = the share of pairs whose losses differ
"""

import math
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxadapt.networks.base import Trace
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Tree

LARGEST = 2.0
"""No offset need be larger, on pre-activations of about unit size."""
LEAST = 0.05
"""Below this, float32 rounds away too much of the change in the loss."""
LEAST_TOGETHER = 0.3
"""The same if all neurons before a step move at once: some flip at any size, but too few."""
INFORMATIVE, INFORMATIVE_IF_SMOOTH = 0.3, 0.01
"""On a smooth path ties come from inactive neurons, and larger offsets would only add bias."""

_ADAPTATION = 0.2  # So that the size can cross its range within about 50 steps.
_SAMPLED = 64  # Patterns that the step size goes by.
_ERROR_MEMORY = 300  # Patterns; long enough to average out the noise of one pair each.
_LEAST_REMAINING = 3e-3  # Below this, offsets would fall into rounding error.
_FIRST_OUTLIER = 100.0  # No error truly falls by so much within the first patterns.
_OUTLIER = 10.0  # Times the peak. One wild sample must not make every later error look small.


class Offsets(NamedTuple):
    """The size of the offsets, and the output's error, if the estimator measures that."""

    error: Array | None
    """The running size of the loss's slope at the output."""
    peak: Array | None
    """The largest that ``error`` has been."""
    sizes: Array
    seen: Array | None
    """The number of patterns so far."""

    @property
    def remaining(self) -> Array:
        """The share of the error that is left. It has no units, so the loss may have any."""
        assert self.error is not None and self.peak is not None
        return jnp.where(self.peak > 0, jnp.maximum(self.error / self.peak, _LEAST_REMAINING), 1)

    def share(self, patterns: int, memory: int) -> Array:
        """The weight of new patterns in a running average, which begins as a plain mean."""
        assert self.seen is not None
        return jnp.maximum(patterns / (self.seen + patterns), 1 - math.exp(-patterns / memory))


class Findings(NamedTuple):
    """What the trials at one site found."""

    slopes: Array
    """For each pattern and neuron, the estimated slope of the loss."""
    informative: Array
    """The share of pairs whose two losses differed."""
    evaluations: int
    """The losses that each pattern took."""


def findings(differences: Array, step_size: Array, evaluations: int) -> Findings:
    """From the differences of pairs' losses, a row for each pattern. NaN or inf tells nothing."""
    differences = jnp.where(jnp.isfinite(differences), differences, 0).astype(step_size.dtype)
    differences = lax.optimization_barrier(differences)  # Or XLA runs the trials for each use.
    informative = jnp.mean((differences[:_SAMPLED] != 0).astype(step_size.dtype))
    return Findings(differences * (0.5 / step_size), informative, evaluations)


class Estimate(NamedTuple):
    """What a batch's trials found."""

    trace: Trace
    slopes: list[Array]
    """Of the loss, at each site, for each pattern and neuron."""
    evaluations: int
    """The losses that each pattern took."""
    shortfall: Array
    """For each of the sizes, the wanted share of informative pairs less the share found."""
    limits: tuple[Array | float, Array | float]
    error: Array | None = None
    stepped: tuple[int, ...] = ()
    """The searched sites that have a size of their own, and no smooth path to the loss."""
    noisy_leaves: frozenset[int] = frozenset()
    """Those that feed only sites before a step whose neurons all moved at once."""


class Estimator(Protocol):
    """A way to try offsets."""

    def init(self, batch: Batch, point: Tree) -> Offsets:
        """The offsets before any trial."""

    def estimate(self, key: Array, batch: Batch, point: Tree, offsets: Offsets) -> Estimate:
        """Run the trials."""


def adapt(offsets: Offsets, found: Estimate, patterns: int) -> Offsets:
    """Grow the offsets while too few of them change the loss, and follow the output's error."""
    least, most = found.limits
    sizes = offsets.sizes * jnp.exp(_ADAPTATION * found.shortfall)
    sizes = jnp.maximum(jnp.minimum(sizes, most), least)
    if found.error is None:
        return offsets._replace(sizes=sizes)
    assert offsets.error is not None and offsets.peak is not None and offsets.seen is not None
    capped = jnp.minimum(found.error, _OUTLIER * offsets.peak)
    error = jnp.where(offsets.error > 0, capped, found.error)
    error = offsets.error + offsets.share(patterns, _ERROR_MEMORY) * (error - offsets.error)
    peak = jnp.maximum(offsets.peak, error)
    # An outlier among the first patterns has no peak to be capped by, so later ones correct it.
    is_outlier = (
        (offsets.seen < _ERROR_MEMORY) & (found.error > 0) & (peak > _FIRST_OUTLIER * found.error)
    )
    error, peak = (jnp.where(is_outlier, value / 2, value) for value in (error, peak))
    return Offsets(error, peak, sizes, offsets.seen + patterns)
