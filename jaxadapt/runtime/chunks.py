"""A stretch of time for a block of restarts: its steps, and the reviews and records between them.

`run_chunk` is one program, whose loops a CPU tests at no cost. An accelerator would wait for its
host at each test, so there the host reads `segments`, and queues calls that hold no test.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt.engines.choice import Engine
from jaxadapt.search.restart import Job, Run
from jaxadapt.trees import Tree

SCAN_LENGTH = 16
"""Steps in a loop of known length. A call costs the host about as much as one of them."""

Step = Callable[[Run, Array], Run]


class Chunk(NamedTuple):
    """From ``start`` through ``stops[:length]``, with a record at the first ``recorded``."""

    start: Any
    length: Any
    recorded: Any
    stops: Any


def scan_steps(step: Step, length: int, start: Array, run: Run) -> Run:
    """So many steps of one restart, as a loop of known length."""
    return lax.fori_loop(0, length, lambda n, run: step(run, start + jnp.int32(n)), run)


def run_steps(step: Step, engine: Engine, start: Array, stop: Array, run: Run) -> Run:
    """The steps of one restart from ``start`` to ``stop``, with few tests where they cost."""
    if engine.waits_for_host and not engine.is_fused:
        scans = (stop - start) // SCAN_LENGTH
        run = lax.fori_loop(
            np.int32(0),
            scans,
            lambda n, run, start=start: scan_steps(step, SCAN_LENGTH, start + n * SCAN_LENGTH, run),
            run,
        )
        start += scans * SCAN_LENGTH
    return lax.fori_loop(start, stop, lambda time, run: step(run, time), run)


def _moved(tree: Tree, source: int, destination: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)


def along(function: Callable[[Run], Any], axis: int) -> Callable[[Run], Any]:
    """A function of restarts that lie on ``axis``, for those that lie on the first."""
    return lambda runs: _moved(function(_moved(runs, 0, axis)), axis, 0)


def _next_stop(xp: Any, start: Any, stop: Any, periods: Sequence[Any]) -> Any:
    """``stop``, or the first multiple of a period after ``start`` if that comes sooner."""
    waits = (period - start % period for period in periods)
    return start + functools.reduce(xp.minimum, waits, stop - start)


def segments(start: int, stop: int, periods: list[int]) -> Iterator[tuple[int, int]]:
    """Cut the steps from ``start`` to ``stop`` wherever a review is due."""
    while start < stop:
        first, start = start, int(_next_stop(np, start, stop, periods))
        yield first, start


def run_chunk(
    engine: Engine, job: Job, step: Step, chunk: Chunk, runs: Run
) -> tuple[Run, dict[str, Array]]:
    """Take a block through a chunk. Gives the records too, shaped (restarts, slots, ...)."""
    observe, reviews = engine.map(job.observe, engine.axis), job.reviews(runs.method)

    def segment(carry: tuple) -> tuple:
        slot, start, runs, records = carry
        stop = _next_stop(jnp, start, chunk.stops[slot], [review.period for review in reviews])
        runs = engine.map_loop(functools.partial(run_steps, step, engine, start, stop))(runs)
        for period, review in reviews:
            due = (stop > start) & (stop % period == 0)
            runs = lax.cond(due, engine.map(review, engine.axis), lambda runs: runs, runs)
        arrived = stop == chunk.stops[slot]
        record = lax.cond(arrived & (slot < chunk.recorded), observe, lambda _: empty, runs)
        records = jax.tree.map(lambda all_, one: all_.at[slot].set(one), records, record)
        return slot + arrived.astype(slot.dtype), stop, runs, records

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < chunk.length) & carry[2].stop_state.running.any()

    runs = _moved(runs, 0, engine.axis)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(observe, runs))
    records = jax.tree.map(lambda x: jnp.zeros((len(chunk.stops), *x.shape), x.dtype), empty)
    first = jnp.int32(0), chunk.start, runs, records
    _, _, runs, records = lax.while_loop(unfinished, segment, first)
    return _moved(runs, engine.axis, 0), _moved(records, engine.axis or 1, 0)
