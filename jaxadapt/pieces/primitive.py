"""A piece as one JAX primitive, whose derivative comes from `trials`.

A ``custom_vjp`` cannot tell ``grad(vmap(f))`` from ``vmap(grad(f))``. The first maps over examples,
or in Equinox over single neurons, which must share one width; the second maps over independent
runs, which must not. A primitive's batching rule sees only the first before the derivative does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxadapt import noise
from jaxadapt.engines import branches
from jaxadapt.engines.jaxpr import dataflow, snapshot
from jaxadapt.engines.jaxpr.snapshot import Code
from jaxadapt.pieces import probes, trials
from jaxadapt.trees import Tree, is_floating, working_dtype

searched_p = Primitive("searched")
searched_p.multiple_results = True


class Settings(NamedTuple):
    """How a piece is searched. Its first operand is x, and the rest are whatever else it reads."""

    leads: tuple[int, ...]
    """For each operand, how many first axes it shares with the results, as separate blocks."""
    trials: int | None
    step_size: float | None
    unchecked: bool
    """Whether the piece is yet to be shown to keep its blocks apart."""


def apply(
    function: Callable[[Array], Tree],
    x: Array,
    lead: int,
    *,
    trials: int | None = None,
    step_size: float | None = None,
    check: bool = False,
) -> Tree:
    """``function(x)``, which acts on each block along ``lead`` axes apart; ``check`` tests that."""
    program, outputs = snapshot.trace_repeatable("the function in ja.searched", function, x)
    program, constants = snapshot.closure_convert(program, x)
    # A check calls the piece, which on the host is put off until a derivative allows the cost.
    on_host = bool(snapshot.callbacks(program))
    if check and not on_host:
        probes.refuse_mixing(program, [x, *constants])
    leads = (lead, *[0] * len(constants))
    settings = Settings(leads, trials, step_size, check and on_host and trials is None)
    results = searched_p.bind(x, *constants, jaxpr=program, settings=settings)
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _evaluate(*operands: Array, jaxpr: Any, settings: Settings) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any, settings: Settings
) -> tuple[list[Array], list[int]]:
    """The mapped axis becomes one more leading axis of blocks."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = [not n or axes[n] is not None or lead > 0 for n, lead in enumerate(settings.leads)]
    operands = [
        batching.bdim_at_front(x, axis, size) if is_mapped else x
        for x, axis, is_mapped in zip(operands, axes, mapped, strict=True)
    ]
    in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    program, _ = snapshot.trace(jax.vmap(jaxpr_as_fun(jaxpr), in_axes), *operands)
    leads = tuple(lead + is_mapped for lead, is_mapped in zip(settings.leads, mapped, strict=True))
    results = searched_p.bind(*operands, jaxpr=program, settings=settings._replace(leads=leads))
    return results, [0] * len(results)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Any, settings: Settings
) -> tuple[list[Array], list[Any]]:
    """Search x, and each other operand that has no derivative. The rest keep theirs."""
    operands = [jnp.asarray(x) for x in operands]  # Outside jit, one may be a Python number.
    tangents = [t if type(t) is ad.Zero else jnp.asarray(t) for t in tangents]
    if settings.unchecked:
        probes.refuse_mixing(jaxpr, operands)
    floating = [n for n, kind in enumerate(jaxpr.out_avals) if is_floating(kind)]
    code, paths = Code.of(jaxpr), dataflow.follow(jaxpr)
    found = dataflow.join(*(paths[n] for n in floating))
    live = [n for n, t in enumerate(tangents) if type(t) is not ad.Zero and operands[n].size]
    smooth = [n for n in live if n and n in found.smooth - found.refused]
    hard = [n for n in live if n not in smooth and (not n or n in found.stepped | found.refused)]
    if settings.trials is not None and hard:
        if settings.trials < 2 * len(hard):
            raise ValueError(
                f"trials={settings.trials} is too few for the {len(hard)} arrays that have no "
                f"derivative here; give at least {2 * len(hard)}, a pair for each"
            )
        settings = settings._replace(trials=settings.trials // len(hard))

    results = searched_p.bind(*operands, jaxpr=jaxpr, settings=settings)
    here = [results[n] for n in floating]
    parts = [_by_search(code, settings, n, list(operands), here, tangents[n]) for n in hard]
    if smooth:
        f = _of_operands(code, operands, smooth)
        parts.append(jax.jvp(f, [operands[n] for n in smooth], [tangents[n] for n in smooth])[1])
    totals = {n: functools.reduce(jnp.add, terms) for n, *terms in zip(floating, *parts) if terms}  # noqa: B905
    return results, [
        totals.get(n, ad.Zero(jax.typeof(result).to_tangent_aval()))
        for n, result in enumerate(results)
    ]


def _of_operands(code: Code, operands: Sequence[Array], places: Sequence[int]) -> Callable:
    """The floating results, as a function of some of the operands."""

    def f(*chosen: Array) -> list[Array]:
        given = dict(zip(places, chosen, strict=True))
        results = jaxpr_as_fun(code.jaxpr)(*(given.get(n, x) for n, x in enumerate(operands)))
        return list(filter(is_floating, results))

    return f


def _by_search(
    code: Code, settings: Settings, place: int, operands: list[Array], here: list[Array], t: Array
) -> list[Array]:
    """The results' tangents, for a tangent ``t`` of one operand."""
    x, shape = operands[place], here[0].shape
    if any(result.shape != shape for result in here):
        axes = None
    elif place:
        axes = dataflow.placement(code.jaxpr, place)
    else:
        axes = tuple(range(x.ndim)) if x.shape == shape and settings.leads[0] == x.ndim else None
    if axes is not None:
        slopes = _elementwise(code, settings, place, operands, here)
        t = _align(axes, shape, t).astype(slopes[0].dtype)
        return [(s * t).astype(z.dtype) for s, z in zip(slopes, here, strict=True)]

    # A block's trials are scored by the error, so they run in the backward pass.
    @jax.custom_vjp
    def through(x: Array, operands: list[Array], here: list[Array]) -> list[Array]:
        return here

    through.defvjp(
        lambda x, operands, here: (here, (operands, here)),
        lambda saved, errors: (_blocks(code, settings, place, *saved, errors), None, None),
    )
    return jax.jvp(lambda x: through(x, operands, here), (x,), (t,))[1]


def _align(axes: tuple[int, ...], shape: tuple[int, ...], values: Array) -> Array:
    """Broadcast an operand's values to the results' shape."""
    kept = [axis for axis, side in enumerate(values.shape) if side != 1]
    values = values.reshape([values.shape[axis] for axis in kept])
    return lax.broadcast_in_dim(values, shape, [axes[axis] for axis in kept])


def _width(
    code: Code,
    settings: Settings,
    place: int,
    operands: list[Array],
    here: list[Array],
    signs: Array | float,
    rounds: int,
) -> Array:
    x, f = operands[place], _of_operands(code, operands, [place])
    if settings.step_size is not None:
        return jnp.asarray(settings.step_size, working_dtype(x))
    # A threshold's own spread says little. But a noisy device answers every trial, however small.
    narrows = place > 0 and not code.callbacks
    return trials.resize(
        trials.spread(x),
        lambda width: trials.share_changed(f, x, here, settings.leads[0], signs * width),
        rounds,
        narrows,
        not code.callbacks and branches.all_at_once(rounds * _footprint(code, operands)),
    )


def _footprint(code: Code, operands: list[Array]) -> int:
    """About how many numbers one call of the piece holds."""
    return max(dataflow.widest(code.jaxpr, 0), *(operand.size for operand in operands))


# These two are jitted so that a training loop that is not compiles them only once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _elementwise(
    code: Code,
    settings: Settings,
    place: int,
    operands: list[Array],
    here: list[Array],
) -> list[Array]:
    x, f = operands[place], _of_operands(code, operands, [place])
    spending = trials.plan(x.size, 1, settings.trials)
    width = _width(code, settings, place, operands, here, 1.0, spending.resizings)
    may_fail = not dataflow.stays_finite(code.jaxpr)  # Testing each trial doubles a step's work.
    return trials.elementwise_slopes(f, x, here, width, spending, may_fail)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _blocks(
    code: Code,
    settings: Settings,
    place: int,
    operands: list[Array],
    here: list[Array],
    errors: list[Array],
) -> Array:
    x, f, lead = operands[place], _of_operands(code, operands, [place]), settings.leads[place]
    spending = trials.plan(math.prod(x.shape[:lead]), math.prod(x.shape[lead:]), settings.trials)
    key = trials.key_from(x, *here, *errors)
    signs = noise.signs(key, x.shape, working_dtype(x))
    width = _width(code, settings, place, operands, here, signs, spending.resizings)
    footprint = _footprint(code, operands)
    return trials.block_slopes(key, f, x, here, errors, lead, width, spending, footprint)


searched_p.def_impl(_evaluate)
searched_p.def_effectful_abstract_eval(lambda *_, jaxpr, settings: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(searched_p, mlir.lower_fun(_evaluate, multiple_results=True))
batching.primitive_batchers[searched_p] = _batch
ad.primitive_jvps[searched_p] = _jvp
