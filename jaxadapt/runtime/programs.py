"""From a job for one restart to compiled programs for blocks of them, and their cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt.core import BlackBox, Method
from jaxadapt.engines.choice import Engine, Workload
from jaxadapt.engines.jaxpr import cache, snapshot
from jaxadapt.engines.jaxpr.guards import guards_a_loop
from jaxadapt.engines.jaxpr.interpreter import equations
from jaxadapt.engines.jaxpr.primitives import LAPACK, LOOPS
from jaxadapt.search.restart import End, Job, Run
from jaxadapt.trees import Tree, is_traced, shapes, size_in_bytes

_MOST_SLOTS, _SLOTS_BYTES = 32, 2**20  # Each call fills all its slots, so they must stay small.
_MOST_CACHED_BYTES = 2**24  # Of the arrays that users' code closes over, which a program keeps.
_TIME = jax.ShapeDtypeStruct((), np.int32)


class Analysis(NamedTuple):
    """What tracing one restart reveals."""

    run: Run
    end: End
    workload: Workload
    first_cost: int
    step_cost: int | None
    """Evaluations in a step, or ``None`` if that varies."""
    quick: bool
    """Whether the sizes of its arrays bound the time of a step."""
    code: tuple[Any, ...]
    """The jaxprs of the start, a step and the finish."""

    @property
    def callbacks(self) -> tuple[Any, ...]:
        """The Python functions that it calls."""
        return tuple(call for program in self.code for call in snapshot.callbacks(program))

    def slots(self, width: int) -> int:
        """How many records one call on so many restarts can take."""
        return max(1, min(_SLOTS_BYTES // (width * size_in_bytes(self.end.record)), _MOST_SLOTS))

    @property
    def digest(self) -> str:
        """What the restart computes, with any array that users' code closes over."""
        return snapshot.digest([snapshot.describe(program) for program in self.code])


def analyse(job: Job, method: Method) -> Analysis:
    """Trace one restart, from shapes. An unsuitable network or method is refused here."""
    costs = []

    def step(job: Job, run: Run, time: Array) -> Run:
        run, info = job.step(run, time)
        if not method.varying_cost and not isinstance(info.evaluations, int):
            raise TypeError(
                "Info.evaluations must be a Python integer, unless varying_cost is true"
            )
        costs.append(None if method.varying_cost else info.evaluations)
        return run

    starting, (run, _) = snapshot.trace(Job.start, job, _TIME, method)
    stepping, _ = snapshot.trace(step, job, run, _TIME)
    finishing, end = snapshot.trace(Job.finish, job, run)
    code = starting, stepping, finishing
    names = [{e.primitive.name for e in equations(program)} for program in code]
    workload = Workload(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(run.method.answer(run.state))),
        elementwise=isinstance(method, BlackBox),
        step_bytes=size_in_bytes(run) + _largest_array(stepping),
        peak_bytes=2 * size_in_bytes(run) + 3 * max(map(_largest_array, code)),
        calls_python=any(map(snapshot.callbacks, code)),
        calls_lapack=any(found & LAPACK for found in names),
        guards_a_loop=any(map(guards_a_loop, code)),
    )
    quick = not names[1] & LOOPS and not workload.calls_python
    first_cost = costs[0] if job.is_exact(method) else 0
    return Analysis(run, end, workload, first_cost, costs[0], quick, code)  # type: ignore[arg-type]


def _largest_array(program: Any) -> int:
    results = (var.aval for equation in equations(program) for var in equation.outvars)
    return max(4 * getattr(aval, "size", 0) for aval in results)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure of a job. Two that are equal can share compiled code."""

    identity: Any
    job: Job = dataclasses.field(compare=False)
    method: Method = dataclasses.field(compare=False)
    known: Analysis | None = dataclasses.field(compare=False)
    programs: dict = dataclasses.field(compare=False, default_factory=dict)
    """For each engine, if they are too large for the cache."""

    @classmethod
    def of(cls, job: Job, method: Method) -> "Signature":
        """Our own code is known by its structure; users' code by what it computes now."""
        job = shapes(job)
        method = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), method)
        leaves, structure = jax.tree.flatten((job, method))
        settings = cache.configuration()
        if not cache.holds_user_code((job.task, method)):
            return cls((structure, tuple(leaves), settings), job, method, None)
        found = analyse(job, method)
        if is_traced([program.consts for program in found.code]):
            return cls(None, job, method, found)
        text = snapshot.digest(structure)
        return cls(
            (text, found.digest, found.callbacks, tuple(leaves), settings), job, method, found
        )

    @property
    def analysis(self) -> Analysis:
        """The analysis of this job."""
        return self.known or _cached_analysis(self)


@functools.lru_cache(maxsize=64)
def _cached_analysis(signature: Signature) -> Analysis:
    return analyse(signature.job, signature.method)


class Chunk(NamedTuple):
    """A stretch of time: from ``start`` through ``stops[:length]``, with a record at the first
    ``recorded`` of those."""

    start: Array
    length: Array
    recorded: Array
    stops: Array


def run_chunk(engine: Engine, job: Job, chunk: Chunk, runs: Run) -> tuple[Run, dict[str, Array]]:
    """Take a block through a chunk. Gives the records too, shaped (restarts, slots, ...)."""
    runs = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, engine.axis), runs)
    observe = engine.map(job.observe, engine.axis)

    def segment(carry: tuple) -> tuple:
        slot, start, runs, records = carry
        stop = chunk.stops[slot]
        runs = engine.map_loop(lambda run: job.run_steps(run, start, stop, engine.scan_length))(
            runs
        )
        record = lax.cond(slot < chunk.recorded, observe, lambda _: empty, runs)
        records = jax.tree.map(lambda all_, one: all_.at[slot].set(one), records, record)
        return slot + 1, stop, runs, records

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < chunk.length) & carry[2].stop_state.running.any()

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(observe, runs))
    records = jax.tree.map(lambda x: jnp.zeros((len(chunk.stops), *x.shape), x.dtype), empty)
    _, _, runs, records = lax.while_loop(unfinished, segment, (0, chunk.start, runs, records))
    return (
        jax.tree.map(lambda leaf: jnp.moveaxis(leaf, engine.axis, 0), runs),
        jax.tree.map(lambda leaf: jnp.moveaxis(leaf, engine.axis or 1, 0), records),
    )


class Programs(NamedTuple):
    """Compiled functions of the job's leaves and one block."""

    start: Callable[[list, tuple[Any, Tree]], tuple[list, Array]]
    advance: Callable[[tuple[list, Any], list], tuple[list, dict[str, Array], Array]]
    finish: Callable[[list, list], list]
    parts: Callable[[], Callable[[list, list], list]]
    """Compiles, when first asked, the program that gives the current parameters."""


def programs_for(signature: Signature, engine: Engine) -> Programs:
    """The compiled programs. Those that hold a user's large arrays are freed with the signature."""
    code = () if signature.known is None else signature.known.code
    if size_in_bytes([program.consts for program in code]) <= _MOST_CACHED_BYTES:
        return compile_programs(signature, engine)
    if engine not in signature.programs:
        signature.programs[engine] = compile_programs.__wrapped__(signature, engine)
    return signature.programs[engine]


@functools.lru_cache(maxsize=32)
def compile_programs(signature: Signature, engine: Engine) -> Programs:
    """Compile for a block. Arguments are flat lists, which keeps each call cheap."""
    job_leaves, job = jax.tree.flatten(signature.job)
    settings, method = jax.tree.flatten(signature.method)
    run_leaves, run = jax.tree.flatten(signature.analysis.run)

    def start(leaves: list, block: tuple[Array, list]) -> tuple[list, Array]:
        runs, faults = engine.map(jax.tree.unflatten(job, leaves).start)(
            block[0], jax.tree.unflatten(method, block[1])
        )
        return jax.tree.leaves(runs), faults

    def advance_block(shared: tuple[list, Array], block: list) -> tuple[list, dict, Array]:
        leaves, times = shared
        chunk = Chunk(times[0], times[1], times[2], times[3:])
        runs, records = run_chunk(
            engine, jax.tree.unflatten(job, leaves), chunk, jax.tree.unflatten(run, block)
        )
        return jax.tree.leaves(runs), records, runs.stop_state.running

    def finish(leaves: list, block: list) -> list:
        return jax.tree.leaves(
            engine.map(jax.tree.unflatten(job, leaves).finish)(jax.tree.unflatten(run, block))
        )

    def parts(leaves: list, block: list) -> list:
        return jax.tree.leaves(
            engine.map(jax.tree.unflatten(job, leaves)._parts)(jax.tree.unflatten(run, block))
        )

    def wide(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((engine.width, *x.shape), x.dtype), tree)

    times = jax.ShapeDtypeStruct((3 + signature.analysis.slots(engine.width),), np.int32)
    return Programs(
        engine.compile(start, job_leaves, wide((_TIME, settings))),
        engine.compile(advance_block, (job_leaves, times), wide(run_leaves)),
        engine.compile(finish, job_leaves, wide(run_leaves)),
        functools.cache(lambda: engine.compile(parts, job_leaves, wide(run_leaves))),
    )
