"""`quantise`: weights on a few evenly spaced levels."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.arguments import whole_number
from jaxadapt.trees import is_floating


def _nearest(weights: Array, spacing: Array, top: float) -> Array:
    """Each weight's nearest level, from ``-top`` to ``top`` spacings."""
    return jnp.clip(jnp.round(weights / jnp.where(spacing > 0, spacing, 1) + top), 0, 2 * top) - top


def _spacing(weights: Array, levels: int) -> tuple[Array, Array]:
    """The distance between levels, and whether the weights already lie on them.

    The largest rounded weight is at the top level, unless none was clipped. Then rounding has
    barely changed their mean size, which tells its level to within one.
    """
    top, largest = (levels - 1) / 2, abs(weights).max(initial=0)
    spacing, rounded = 4 * jnp.mean(abs(weights)) / levels, jnp.bool(False)
    level = _nearest(largest, spacing, top)
    for guess in ([level + 1, level - 1, level] if top > 1 else []) + [top]:
        own = largest / jnp.clip(guess, top % 1 or 1, top).astype(largest.dtype)
        slack = jnp.minimum(4 * float(jnp.finfo(own.dtype).eps) * largest, own / 8)
        fits = jnp.all(abs(own * _nearest(weights, own, top) - weights) <= slack)
        spacing, rounded = jnp.where(fits, own, spacing), rounded | fits
    return spacing, rounded


@overload
def quantise(weights: ArrayLike, levels: int = 3, *, codes: Literal[False] = False) -> Array: ...
@overload
def quantise(
    weights: ArrayLike, levels: int = 3, *, codes: Literal[True]
) -> tuple[Array, Array]: ...
def quantise(
    weights: ArrayLike, levels: int = 3, *, codes: bool = False
) -> Array | tuple[Array, Array]:
    """Round weights to ``levels`` evenly spaced values, symmetric about zero.

    The spacing follows the weights' mean size, and weights that are already rounded stay as they
    are. Call this in ``apply``: training then moves the real-valued weights behind the rounded
    ones, until they cross a threshold.

    Args:
        weights: An array, which gets one spacing.
        levels: Three are ternary weights, and two are binary.
        codes: Whether to give, for export, integers and the scale that they are multiplied by. An
            even number of levels has no zero, and its codes are odd.

    >>> ja.quantise(jnp.array([-1.2, 0.1, 0.8, 0.9]))
    Array([-1.,  0.,  1.,  1.], dtype=float32)
    >>> ja.quantise(jnp.array([-0.5, 0.0, 0.5]), codes=True)
    (Array([-1,  0,  1], dtype=int8), Array(0.5, dtype=float32))
    """
    levels, weights = whole_number(levels, "levels", 2), jnp.asarray(weights)
    weights = weights if is_floating(weights) else weights.astype(float)
    held = jax.lax.stop_gradient(weights)
    spacing, rounded = _spacing(held, levels)
    nearest = _nearest(held, spacing, (levels - 1) / 2)
    if codes:
        factor = 2 - levels % 2
        dtype = np.min_scalar_type(-(factor * (levels - 1) // 2) - 1)
        return (factor * nearest).astype(dtype), spacing / factor
    return jnp.where(rounded, held, spacing * nearest) + (weights - held)
