"""Primitives that Mosaic GPU lacks or gets wrong, in terms of those that it has.

A rewrite takes the primitive's operands and parameters. A key comes as its two words, on a last
axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
# Giles' single-precision polynomials, which XLA uses too.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _threefry(key: Array, counter: Array) -> Array:
    """JAX's default generator: the two words of block ``counter``."""
    schedule = key[..., 0], key[..., 1], key[..., 0] ^ key[..., 1] ^ np.uint32(0x1BD11BDA)
    first, second = jnp.broadcast_arrays(schedule[0], schedule[1] + counter)
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        first = first + schedule[group % 3]
        second = second + (schedule[(group + 1) % 3] + group)
    return jnp.stack([first, second], -1)


def _split(key: Array, *, shape: tuple[int, ...], num_streams: int = 1, **_: Any) -> Array:
    if num_streams != 1 or not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise NotImplementedError(
            "the fused kernel has 'random_split' and 'random_bits' only for one stream, "
            "with jax_threefry_partitionable"
        )
    counters = np.arange(math.prod(shape), dtype=np.uint32).reshape((1,) * (key.ndim - 1) + shape)
    return _threefry(key.reshape(*key.shape[:-1], *(1,) * len(shape), 2), jnp.asarray(counters))


def _bits(key: Array, **params: Any) -> Array:
    blocks = _split(key, **params)
    return blocks[..., 0] ^ blocks[..., 1]


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _erf_inv(x: Array, **_: Any) -> Array:
    depth = -jnp.log((1 - x) * (1 + x))
    centre, tail = _polynomial(_CENTRE, depth - 2.5), _polynomial(_TAIL, jnp.sqrt(depth) - 3)
    return x * jnp.where(depth < 5, centre, jnp.where(abs(x) == 1, np.inf, tail))


def _log1p(x: Array, **_: Any) -> Array:
    ratio = x / (2 + x)  # log1p(x) is 2 atanh(ratio), whose series is short near zero.
    series = ratio * _polynomial((2 / 9, 2 / 7, 2 / 5, 2 / 3, 2), ratio * ratio)
    return jnp.where(abs(x) < 0.25, series, jnp.log(1 + x))


def _expm1(x: Array, **_: Any) -> Array:
    power = jnp.exp(x)
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (power + 1), power - 1)


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _pow(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    size = jnp.where((y == 0) | (abs(x) == 1), 1, jnp.exp(y * jnp.log(abs(x))))
    signed = jnp.where(_floor(y / 2) == y / 2, size, -size)
    fractional = jnp.where(x == -np.inf, size, np.nan)
    return jnp.where(x < 0, jnp.where(_floor(y) == y, signed, fractional), size)


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _sign(x: Array) -> Array:
    """Mosaic GPU's own makes NaN into 1."""
    return jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x))


def _arg_extreme(extreme: Callable, x: Array, *, axes: tuple[int], index_dtype: Any) -> Array:
    (axis,) = axes
    found = (x == extreme(x, axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(found, positions, x.shape[axis]).min(axis)


REWRITES: dict[str, Callable] = {
    "add_any": lax.add,
    "argmax": functools.partial(_arg_extreme, jnp.max),
    "argmin": functools.partial(_arg_extreme, jnp.min),
    "ceil": lambda x: -_floor(-x),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erf_inv": _erf_inv,
    "expm1": _expm1,
    "floor": _floor,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    "optimization_barrier": lambda *operands: operands,
    "pow": _pow,
    "random_bits": _bits,
    "random_fold_in": _threefry,
    "random_split": _split,
    "random_unwrap": lambda key: key,
    "random_wrap": lambda words, **_: words,
    "sign": _sign,
    "stop_gradient": lambda x: x,
    "tan": lambda x, **_: jnp.sin(x) / jnp.cos(x),
}
