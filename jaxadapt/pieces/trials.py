"""The slope of a piece z = f(x), from mirrored trials.

With e the error that arrives at z, a trial is scored by the loss's local linear model:

    slope along d = e . (f(x + g d) - f(x - g d)) / 2g,    averaged over a ladder of step sizes g

The ladder hangs from a width that follows the spread of x, so that x's units and offset do not
matter. A trial that is not finite is replaced by x itself, and so tells nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.engines import memory
from jaxadapt.trees import working_dtype

Function = Callable[[Array], list[Array]]
"""The piece's floating results, as a function of the one operand that is searched."""

LADDER = (1.4, 0.5, 0.2)
"""The step sizes, in widths. One alone is too wide for some pieces and too narrow for others."""
SHARE = 0.3
"""Of the blocks whose results the middle step size should change, as it does for Gaussian signs."""
RESIZINGS = 32
"""The most pairs of trials that are spent on finding the width."""
DIRECTIONS, SMALL_ARRAY = 64, 4096
"""A block gets at most 64 directions, unless all blocks together hold at most 4,096 numbers."""

_TOGETHER = 8  # Elements that a direction moves. One alone misses most of an argmax's boundaries.
_MOST_TRIM = 0.4  # A smooth or noisy piece answers every trial, however small.
_SAMPLE = 2048  # Enough numbers to tell a spread or a share to a few per cent.


class Plan(NamedTuple):
    """How the calls of the piece are spent on one operand."""

    groups: int
    """Into how many groups a block's elements are dealt."""
    order: int
    """How many directions each group gets: a power of two."""
    rungs: tuple[float, ...]
    """The step sizes at which each direction is tried."""
    resizings: int


def plan(blocks: int, size: int, trials: int | None) -> Plan:
    """Spend ``trials`` calls first on directions, then on step sizes, then on the width."""
    most = max(DIRECTIONS, SMALL_ARRAY // blocks) if trials is None else trials // 2
    together = min(size, _TOGETHER)
    order = 2 ** math.ceil(math.log2(max(1, together * min(most, size) / size)))
    order = min(order, 2 ** int(math.log2(most)))
    groups = min(-(-size // order), most // order)
    pairs = groups * order
    passes = min(len(LADDER), max(1, (DIRECTIONS if trials is None else most) // pairs))
    rungs = LADDER if passes == len(LADDER) else LADDER[::2] if passes == 2 else LADDER[1:2]
    spare = RESIZINGS if trials is None else min(RESIZINGS, most - pairs * passes)
    return Plan(groups, order, rungs, spare)


def _sample(values: Array) -> Array:
    """Evenly spaced elements. The stride shares no factor with any axis, so it visits them all."""
    stride = max(1, values.size // _SAMPLE)
    while math.gcd(stride, values.size) > 1:
        stride += 1
    return lax.slice(values.ravel(), (0,), (values.size,), (stride,))


def spread(x: Array) -> Array:
    """The mean absolute deviation of the finite elements; if they are all equal, their size."""
    values = _sample(x).astype(working_dtype(x))
    finite = jnp.isfinite(values)
    count = jnp.maximum(finite.astype(values.dtype).sum(), 1)
    mean = jnp.where(finite, values, 0).sum() / count
    deviation = jnp.where(finite, abs(values - mean), 0).sum() / count
    varies = deviation > 16 * float(jnp.finfo(values.dtype).eps) * abs(mean)
    resolution = 8 * float(jnp.finfo(x.dtype).eps) * abs(mean)
    return jnp.where(varies, jnp.maximum(deviation, resolution), jnp.where(mean == 0, 1, abs(mean)))


def _moved(x: Array, offset: Array) -> Array:
    return (x.astype(offset.dtype) + offset).astype(x.dtype)


def _by_block(values: Array, lead: int) -> Array:
    return values.reshape(*values.shape[:lead], -1)


def share_changed(f: Function, x: Array, results: list[Array], lead: int, offset: Array) -> Array:
    """The share of the blocks, along ``lead`` axes of the results, that a pair of trials alters."""
    changed = [
        _by_block((up != here) | (down != here), lead).any(-1)
        for up, down, here in zip(f(_moved(x, offset)), f(_moved(x, -offset)), results, strict=True)
    ]
    return _sample(functools.reduce(jnp.logical_or, changed)).astype(offset.dtype).mean()


class _Resizing(NamedTuple):
    rounds_left: Array
    trial: Array
    width: Array
    share: Array
    """At ``width``."""


def _every_round(
    width: Array, measure: Callable[[Array], Array], rounds: int
) -> tuple[_Resizing, Array]:
    """How each round would begin, if none before it ended the loop, and the share it finds."""
    first, powers = measure(width), np.exp2(np.arange(rounds)).astype(width.dtype)
    grows = first < SHARE / 2
    trials = width * jnp.where(grows, powers, 1 / powers)
    shares = jnp.append(first, jax.vmap(measure)(trials[1:])) if rounds > 1 else first[None]
    earlier = np.tri(rounds, k=-1, dtype=bool)
    best = jnp.where(earlier, jnp.where(grows, shares, -shares)[None], -jnp.inf).argmax(1)
    left = jnp.arange(rounds, 0, -1, dtype=np.int32)
    return _Resizing(left, trials, trials[best], shares[best]), shares


def resize(
    width: Array, share_at: Callable[[Array], Array], rounds: int, narrows: bool, at_once: bool
) -> Array:
    """Bring the share of trials that change the piece towards `SHARE`.

    The width doubles while the share is under half of that, as in a network that starts silent; if
    it ``narrows``, it halves while the share is over twice that. Either stops once it has no
    effect, as when most blocks are padding. What excess is left trims the width: many values then
    crowd round a threshold, and the spread comes from a long tail.

    ``at_once`` gives the same width with no loop, by spending all the rounds.
    """

    def measure(trial: Array) -> Array:
        return share_at(LADDER[1] * trial)

    def judge(last: _Resizing, share: Array) -> _Resizing:
        too_few, too_many = share < SHARE / 2, (share > 2 * SHARE) & narrows
        first, grew = last.trial == last.width, last.trial > last.width
        helped = first | jnp.where(grew, share > last.share, (share < last.share) & (share > 0))
        goes_on = too_few & (first | grew & (helped | (share == 0))) | too_many & helped & ~grew
        return _Resizing(
            jnp.where(goes_on, last.rounds_left - 1, 0),
            jnp.where(too_few, 2 * last.trial, last.trial / 2),
            jnp.where(helped, last.trial, last.width),
            jnp.where(helped, share, last.share),
        )

    if at_once and rounds:
        after = jax.vmap(judge)(*_every_round(width, measure, rounds))
        end = jax.tree.map(lambda leaf: leaf[(after.rounds_left == 0).argmax()], after)
    else:
        start = _Resizing(jnp.int32(rounds), width, width, jnp.zeros_like(width))
        end = lax.while_loop(
            lambda last: last.rounds_left > 0, lambda last: judge(last, measure(last.trial)), start
        )
    return end.width * jnp.clip(jnp.square(SHARE / jnp.maximum(end.share, SHARE)), _MOST_TRIM, 1)


def elementwise_slopes(
    f: Function, x: Array, results: list[Array], width: Array, spending: Plan, may_fail: bool
) -> list[Array]:
    """Each result's slope at each element. One pair of trials serves all the elements at once."""
    steps = [side * rung for rung in spending.rungs for side in (1, -1)]
    trials = [f(_moved(x, step * width)) for step in steps]

    def slope(here: Array, *trials: Array) -> Array:
        told = [jnp.isfinite(z) if may_fail else jnp.bool(True) for z in trials]
        there = [
            jnp.where(ok, z, here).astype(width.dtype) for ok, z in zip(told, trials, strict=True)
        ]
        pairs = zip(there[::2], there[1::2], spending.rungs, strict=True)
        rise = sum((up - down) * (1 / rung) for up, down, rung in pairs)
        found = rise / (width * sum(ok.astype(width.dtype) for ok in told))
        return jnp.where(jnp.isfinite(found), found, 0)

    return list(map(slope, results, *trials, strict=True))


def key_from(x: Array, *others: Array) -> Array:
    """A key that changes from step to step, since none reaches a derivative.

    It is a hash of which elements of x are above their neighbours, and of the other arrays' leading
    digits. So it does not change with x's units or offset, or with rounding.
    """
    key = noise.wrap(np.zeros(2, np.uint32))
    for array in (x.ravel() > jnp.roll(x.ravel(), 1), *others):
        words = lax.bitcast_convert_type(array.astype(np.float32), np.uint32) >> 16
        key = noise.derive(key, (words * noise.bits(key, words.shape)).sum())
    return key


def block_slopes(
    key: Array,
    f: Function,
    x: Array,
    results: list[Array],
    errors: list[Array],
    lead: int,
    width: Array,
    spending: Plan,
    footprint: int,
) -> Array:
    """The slope of ``errors . f(x)``, for a block at each place along ``lead`` axes of x.

    A direction moves one group of a block's elements, along a row of a Hadamard matrix under random
    signs, so the directions are orthogonal. A trial holds about ``footprint`` numbers.
    """
    dtype, (groups, order, rungs, _) = width.dtype, spending
    shape = _by_block(x, lead).shape
    elements = np.arange(shape[-1], dtype=np.int32)
    group, column = elements % groups, elements // groups % order
    rows = noise.hadamard(order, order, dtype)

    def rise(offset: Array) -> Array:
        total = jnp.zeros(shape[:-1], dtype)
        for there, here, error in zip(f(_moved(x, offset)), results, errors, strict=True):
            change = jnp.where(there == here, 0, there.astype(dtype) - here.astype(dtype))
            total += _by_block(change * error.astype(dtype), lead).sum(-1)
        return total

    def one_pass(total: Array, rung: tuple[Array, Array]) -> tuple[Array, None]:
        steps = rung[1] * width * noise.signs(noise.derive(key, rung[0]), shape, dtype)

        def pair(index: Array) -> Array:
            direction = jnp.where(group == index // order, rows[index % order][column], 0)
            offset = (jnp.broadcast_to(direction, shape) * steps).reshape(x.shape)
            sides = jnp.stack([rise(offset), -rise(-offset)])
            told = jnp.isfinite(sides)
            return jnp.where(told, sides, 0).sum(0) / jnp.maximum(told.astype(dtype).sum(0), 1)

        at_once = max(1, min(groups * order, memory.budget() // footprint))
        along = lax.map(pair, jnp.arange(groups * order, dtype=np.int32), batch_size=at_once)
        along = jnp.einsum("gr...,rc->...gc", along.reshape(groups, order, *shape[:-1]), rows)
        return total + along[..., group, column] / (order * len(rungs) * steps), None

    ladder: Any = np.arange(len(rungs), dtype=np.int32), np.array(rungs, dtype)
    return lax.scan(one_pass, jnp.zeros(shape, dtype), ladder)[0].reshape(x.shape).astype(x.dtype)
