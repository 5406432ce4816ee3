"""What a piece's jaxpr does not prove, read from its values on made-up inputs.

A probe runs while tracing, once for each piece and shape.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun, take_current_trace

from jaxadapt.engines.jaxpr import dataflow
from jaxadapt.engines.jaxpr.snapshot import Code
from jaxadapt.trees import is_floating, is_traced

_SCALES = (1.0, 100.0, 0.01)  # Of the made-up inputs, since the piece's units are unknown.
_BLOCKS, _MOST_ROUNDS = 256, 32
_SURE = 16  # Changed elements that noise alone would not explain.
_INTERVALS, _FARTHEST = 2**15, 12.0  # The grid for jumps is sinh(-12 ... 12), to 80,000.

_verdicts: dict[tuple, bool] = {}


def _remembered(probe: Callable[..., bool]) -> Callable[..., bool]:
    """Run ``probe(code, f, ...)`` now, with ``f`` the compiled piece as a function of x alone."""

    @functools.wraps(probe)
    def remembered(program: Any, operands: Sequence[Any], *arguments: Any) -> bool:
        code = Code.of(program)
        case = probe.__name__, code.digest, hash(code.callbacks), arguments
        if case not in _verdicts:
            with take_current_trace():
                others = [_made_up(x) if is_traced(x) else x for x in operands[1:]]
                f = jax.tree_util.Partial(lambda rest, x: jaxpr_as_fun(program)(x, *rest), others)
                _verdicts[case] = probe(code, f, *arguments)
        return _verdicts[case]

    return remembered


def _made_up(like: Array) -> Any:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, impl=jax.random.key_impl(like)), like.shape)
    random = np.random.default_rng(like.size)
    values = (
        random.normal(size=like.shape) if is_floating(like) else random.integers(2, size=like.shape)
    )
    return np.asarray(values).astype(like.dtype)


def keeps_apart(program: Any, operands: Sequence[Any], lead: int) -> bool:
    """Whether each block along the first ``lead`` axes of x decides its own results alone."""
    x = program.in_avals[0]
    if any(result.shape[:lead] != x.shape[:lead] for result in program.out_avals):
        return False
    proved = all(result.shape == x.shape for result in program.out_avals) and all(
        side == 1 or axis == place
        for axis, (side, place) in enumerate(
            zip(x.shape, dataflow.placement(program, 0) or [-1] * x.ndim, strict=True)
        )
    )
    return proved or math.prod(x.shape[:lead]) < 2 or not _mixes(program, operands, lead)


@_remembered
def _mixes(code: Code, f: Callable, lead: int) -> bool:
    """Move half of the blocks, and see if the others' results change by more than on a repeat."""
    like, random = code.jaxpr.in_avals[0], np.random.default_rng(0)
    blocks, compiled = math.prod(like.shape[:lead]), jax.jit(lambda f, x: f(x))

    def run(x: np.ndarray) -> np.ndarray:
        results = compiled(f, x.reshape(like.shape).astype(like.dtype))
        flat = np.hstack([np.asarray(z).astype(float).reshape(blocks, -1) for z in results])
        return np.nan_to_num(flat, posinf=0, neginf=0)

    moved, repeated, changed = 0.0, 0.0, 0
    for scale in _SCALES[:1] if code.callbacks else _SCALES:
        for _ in range(min(-(-_BLOCKS // blocks), _MOST_ROUNDS)):
            x, other = scale * random.normal(size=(2, blocks, like.size // blocks))
            kept = random.permutation(blocks) < blocks / 2
            first = run(x)[kept]
            change = abs(run(np.where(kept[:, None], x, 3 * other))[kept] - first)
            moved, changed = moved + change.sum(), changed + int(np.count_nonzero(change))
            repeated += abs(run(x)[kept] - first).sum() if code.callbacks else 0
    return bool(moved > 3 * repeated and changed >= (_SURE if code.callbacks else 1))


def refuse_mixing(program: Any, operands: Sequence[Any]) -> None:
    """Raise unless the piece is elementwise."""
    shape, results = program.in_avals[0].shape, [kind.shape for kind in program.out_avals]
    if any(result != shape for result in results):
        fault = f"turns the shape {shape} into {', '.join(map(str, results))}"
    elif not keeps_apart(program, operands, len(shape)):
        fault = "mixes the elements of its input"
    else:
        return
    raise ValueError(
        f"the function in ja.searched {fault}, but ndim=0 is for elementwise functions. Write it "
        "for one block of the last k axes and pass ndim=k, such as ndim=1 for one row."
    )


@_remembered
def jumps(code: Code, f: Callable) -> bool:
    """Whether an elementwise piece changes, between close points, by more than its slope allows."""
    like = code.jaxpr.in_avals[0]
    rounds = -(-_INTERVALS // like.size)
    grid = np.sinh(np.linspace(-_FARTHEST, _FARTHEST, rounds * like.size + 1)).astype(like.dtype)
    ends = np.stack([grid[:-1], grid[1:]]).reshape(2 * rounds, *like.shape)
    with_slope = jax.vmap(lambda f, x: jax.jvp(f, (x,), (jnp.ones_like(x),)), (None, 0))
    [values], [slopes] = jax.jit(with_slope)(f, ends)
    x, z, slope = (np.asarray(a).astype(float).reshape(2, -1) for a in (ends, values, slopes))
    with np.errstate(all="ignore"):
        rounding = 16 * float(jnp.finfo(like.dtype).eps) * (abs(z).max(0) + abs(x).max(0))
        return bool(np.any(abs(z[1] - z[0]) > 2 * (x[1] - x[0]) * abs(slope).max(0) + rounding))
