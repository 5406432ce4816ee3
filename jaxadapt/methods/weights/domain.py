"""What a search is told about its coordinates."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxadapt.core import Problem


class Domain(NamedTuple):
    """``None`` stands for the usual value in every coordinate."""

    scale: Array | None
    """The natural size of each coordinate; usually one."""
    spacing: Array | None
    """The gap between an integer coordinate's values, in units of its scale; zero for a real."""

    @classmethod
    def of(cls, problem: Problem) -> Domain:
        """Bounds set the scale where the user has not."""
        scale = problem.scale if problem.span is None else problem.span
        if problem.whole is None:
            return cls(scale, None)
        assert scale is not None  # Integers have bounds.
        return cls(scale, jnp.where(problem.whole, 1 / scale, 0))

    def magnitude(self, point: Array) -> Array:
        """The mean size of a point's coordinates, in units of the scale."""
        return jnp.mean(abs(point if self.scale is None else point / self.scale))

    def stretch(self, step: Array) -> Array:
        """A step in units of the scale, in the point's own units."""
        return step if self.scale is None else self.scale * step
