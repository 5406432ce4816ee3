"""Random numbers for the inner loops.

On a small problem, JAX's threefry generator costs more than the objective. A trial needs only
unbiased, uncorrelated directions, so these come from a counter-based integer hash of an ordinary
JAX key. It is elementwise, so it fuses with whatever uses it, and every engine draws the same bits.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxadapt.trees import plain

Shape = tuple[int, ...]
Law = Callable[[Array, Shape, DTypeLike], Array]
"""``law(key, shape, dtype)`` draws noise, as ``jax.random.normal`` does."""

# `derive` and `bits` are jitted only so that each is traced once, however often it is called.
_GOLDEN = np.uint32(0x9E3779B9)
_FIRST, _SECOND = np.uint32(0x21F0AAAD), np.uint32(0x735A2D97)


def _mix(word: Array, salt: Array) -> Array:
    """Two multiply-xorshift rounds: for each salt, a bijection of 32-bit words."""
    word = (word ^ (word >> 16)) * _FIRST + salt
    word = (word ^ (word >> 15)) * _SECOND
    return word ^ (word >> 15)


def wrap(words: ArrayLike) -> Array:
    """The key that two 32-bit words spell."""
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def as_key(key: Array) -> Array:
    """Any one JAX key, typed or raw and of any generator, as a typed threefry key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32 and key.ndim == 1:
        key = wrap(key) if key.shape == (2,) else jax.random.wrap_key_data(key)
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or key.shape:
        raise TypeError(
            f"key must be one JAX key, such as jax.random.key(0); got {key!r}. "
            "For several runs pass restarts=, or use jax.vmap."
        )
    if str(jax.random.key_impl(key)) == "threefry2x32":
        return plain(key)
    # Other generators are not exact under vmap, so take their words and not their draws.
    words = jax.random.key_data(key)
    return functools.reduce(derive, words, wrap(jnp.resize(words, (2,))))


@jax.jit
def derive(key: Array, index: ArrayLike) -> Array:
    """The ``index``-th key below ``key``: a cheap ``jax.random.fold_in``."""
    high, low = jax.random.key_data(key)
    high = _mix(high + jnp.asarray(index).astype(np.uint32) * _GOLDEN, low)
    return wrap(jnp.stack([high, _mix(low + _GOLDEN, high)]))


@functools.partial(jax.jit, static_argnums=1)
def bits(key: Array, shape: Shape) -> Array:
    """Random 32-bit words."""
    high, low = jax.random.key_data(key)
    counter = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return _mix(counter * _GOLDEN + low, high)


def uniform(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Uniform noise, symmetric about zero and strictly inside (-1, 1)."""
    levels = (bits(key, shape) >> 9).astype(np.int32).astype(dtype)
    return (levels - (2**22 - 0.5)) * 2.0**-22


def normal(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Standard normal noise."""
    return math.sqrt(2) * lax.erf_inv(uniform(key, shape, dtype))


def signs(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """-1 or 1, with equal chances."""
    return 1 - 2 * (bits(key, shape) >> 31).astype(np.int32).astype(dtype)


LAWS: dict[str, Law] = {"uniform": uniform, "normal": normal, "signs": signs}


def hadamard(count: int, length: int, dtype: DTypeLike) -> Array:
    """``count`` orthogonal rows of -1 and 1, repeated or cut to ``length``."""
    index = np.arange(count)
    square = 1.0 - 2.0 * (np.bitwise_count(index[:, None] & index[None]) % 2)
    return jnp.tile(jnp.asarray(square, dtype), (1, -(-length // count)))[:, :length]
