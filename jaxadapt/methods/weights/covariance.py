"""The shape of the trials: a matrix A that turns a direction z into a step A z.

Both kinds learn by one rule, a natural evolution strategy's (Glasmachers et al. 2010) taken one
trial at a time. With v = z / |z|, evidence e > 0 lengthens the steps along A z and e < 0 shortens
them, at a constant volume:

    A <- A exp(e (v v' - I / n))

The rule never needs the inverse of A, since directions are remembered before A is applied.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# The most parameters for a full covariance.
_MOST_CHEAP = 12  # Beyond this it would take most of the time of a step.
_MOST_COSTLY = 64  # Beyond this it is not learnt within a usual budget, and scales are.
_MOST_CONSTRAINED = 256  # Scales alone cannot slide along a slanted constraint.

_MOST_EVIDENCE = 0.7  # One trial can at most double or halve the steps along its direction.
_SHORTEST, _LONGEST = 1e-10, 1e8  # These keep steps finite where the loss ignores a direction.


class Diagonal(NamedTuple):
    """A scale for each coordinate, at most one. A step costs O(n)."""

    scales: Array

    @classmethod
    def identity(cls, point: Array) -> Diagonal:
        """Equal scales."""
        return cls(jnp.ones_like(point))

    def apply(self, direction: Array) -> Array:
        """A z."""
        return self.scales * direction

    def widen(self, direction: Array, evidence: Array) -> Diagonal:
        """The diagonal of the rule, to first order."""
        change = evidence * (
            jnp.square(direction) * _inverse_square(direction) - 1 / direction.size
        )
        scales = self.scales * (1 + jnp.clip(change, -0.5, 0.5))
        return Diagonal(jnp.clip(scales, _SHORTEST, 1))


class Full(NamedTuple):
    """A factor of the full covariance. A step costs O(n^2)."""

    factor: Array

    @classmethod
    def identity(cls, point: Array) -> Full:
        """No correlation."""
        return cls(jnp.eye(point.size, dtype=point.dtype))

    def apply(self, direction: Array) -> Array:
        """A z."""
        return jnp.matmul(self.factor, direction, precision="highest")

    def widen(self, direction: Array, evidence: Array) -> Full:
        """The rule, by exp(e v v') = I + (exp(e) - 1) v v'."""
        evidence = jnp.clip(evidence, -_MOST_EVIDENCE, _MOST_EVIDENCE)
        column = (jnp.exp(evidence) - 1) * _inverse_square(direction) * self.apply(direction)
        factor = self.factor + column[:, None] * direction[None]
        return Full(jnp.clip(jnp.exp(-evidence / direction.size) * factor, -_LONGEST, _LONGEST))


Shape = Diagonal | Full


def choose(size: int, costly: bool, constrained: bool) -> type[Shape]:
    """A full covariance where it pays."""
    most = _MOST_CONSTRAINED if constrained else _MOST_COSTLY if costly else _MOST_CHEAP
    return Full if size <= most else Diagonal


def _inverse_square(direction: Array) -> Array:
    """1 / |z|^2, finite for z = 0."""
    return 1 / (jnp.sum(jnp.square(direction)) + 1e-20)
