"""A Python loop over compiled chunks of time.

Cutting time on the host gives early exit, the progress bar, checkpoints and Ctrl-C from one
mechanism. Where the cuts fall depends on the clock, and changes no bit of the result.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxadapt.engines import blocks
from jaxadapt.engines.blocks import Block
from jaxadapt.engines.choice import Engine
from jaxadapt.runtime.checkpoints import Checkpoint, Saved
from jaxadapt.runtime.chunks import Chunk
from jaxadapt.runtime.programs import programs_for
from jaxadapt.runtime.signatures import Signature
from jaxadapt.search.restart import End, Job
from jaxadapt.search.status import RUNNING, Status

_CALL_SECONDS = 0.04  # Long enough to hide the cost of a call, short enough for Ctrl-C.
_SHORTEST_CALL_SECONDS = 0.001
_FIRST_BYTES, _FIRST_STEPS = 2**24, 256  # Bounds on the first chunk, whose pace is unknown.
_GROWTH = 32
_FINISHED_AT_ONCE = 64

Feed = Callable[["Runner"], int]
"""Gives a runner the data for its next steps, and says up to which step they last."""


class Runner:
    """This process's restarts, in blocks, at one step.

    If ``resident``, they are one whole block, whose records and ends stay on its device.
    """

    def __init__(
        self,
        job: Job,
        signature: Signature,
        engine: Engine,
        count: int,
        times: np.ndarray,
        resident: bool = False,
    ) -> None:
        self.resident = resident
        self.job, self.engine, self.count, self.times = job, engine, count, times
        self.analysis = signature.analysis
        self.programs = programs_for(signature, engine)
        self.programs.prepare()
        self.shared = engine.place(jax.tree.leaves(job))
        self.may_stop = job.target is not None or job.patience is not None
        self.blocks: list[Block] = []
        self.step = 0
        self.recorded = 0
        # Time comes first, so that records never reached take no memory. Padding gets the last row.
        self.records: dict[str, Any] = {
            name: [] if resident else np.zeros((len(times), count + 1, *like.shape), like.dtype)
            for name, like in self.analysis.end.record.items()
        }

    def start(self, seeds: np.ndarray, settings: list[np.ndarray]) -> np.ndarray:
        """Start every restart, from its seed and its settings. Says which faults any start has."""
        rows = blocks.padded_rows(self.count, self.engine.width)

        def start(index: int) -> tuple[Block, Any]:
            chosen = rows[index]
            inputs = [values[chosen] for values in (seeds, *settings)]
            state, faults = self.programs.start(self.shared, inputs)
            return Block(rows[index], state, rows[index] >= 0), np.asarray(faults).any(0)

        started = blocks.in_threads(self.engine, start, range(len(rows)))
        self.blocks = [block for block, _ in started]
        return np.any([found for _, found in started], 0)

    def resume(self, saved: Saved, checkpoint: Checkpoint) -> None:
        """Take up a saved state."""
        self.step, self.recorded = saved.step, int(np.searchsorted(self.times, saved.step))
        state = [((self.count, *x.shape), x.dtype) for x in jax.tree.leaves(self.analysis.run)]
        records = {name: array[: self.recorded, :-1] for name, array in self.records.items()}

        def kind(array: object) -> tuple | None:
            return (array.shape, array.dtype) if isinstance(array, np.ndarray) else None

        if list(map(kind, saved.state)) != state or any(
            kind(saved.records.get(name)) != kind(array) for name, array in records.items()
        ):
            raise checkpoint.refuse("holds arrays of other shapes than this run has")
        for name, array in records.items():
            array[...] = saved.records[name]
        stop_state = jax.tree.unflatten(
            jax.tree.structure(self.analysis.run), saved.state
        ).stop_state
        known = np.isin(stop_state.status, [RUNNING, *Status])
        in_time = np.where(
            stop_state.running, stop_state.steps == saved.step, stop_state.steps <= saved.step
        )
        if not np.all(known & in_time & (stop_state.steps >= 0)):
            raise checkpoint.refuse("holds restarts that contradict its step")
        rows = np.arange(self.count)
        self.blocks = blocks.deal(rows, saved.state, stop_state.running, self.engine.width)

    def save(self, fingerprint: dict[str, str]) -> Saved:
        """The state, with the records from before this step."""
        state = blocks.gather(((block.rows, block.state) for block in self.blocks), self.count)
        before = np.searchsorted(self.times, self.step)
        records = {name: array[:before, :-1] for name, array in self.records.items()}
        leaves = blocks.gather(
            ((b.rows, self.programs.parts(self.shared, b.state)) for b in self.blocks),
            self.count,
        )
        parts = jax.tree.unflatten(jax.tree.structure(self.analysis.end.parts), leaves)
        params = self.job.task.partition.without_objects().merge(*self.job.task.leaves(parts))
        return Saved(
            fingerprint, self.engine.name, self.engine.block, self.step, state, records, params
        )

    def chunks(
        self, horizon: int, deadline: Callable[[], float] | None = None, feed: Feed | None = None
    ) -> Iterator[None]:
        """Advance to ``horizon``, yielding between chunks, which try to end by the ``deadline``."""
        touched = self.analysis.workload.step_bytes * self.engine.block
        length = max(1, min(_FIRST_BYTES // touched, _FIRST_STEPS)) if self.analysis.quick else 1
        while self.step < horizon:
            busy = [index for index, block in enumerate(self.blocks) if block.running.any()]
            if not busy or (last := horizon if feed is None else feed(self)) <= self.step:
                return
            began, first = time.perf_counter(), self.step
            self._run_chunk(busy, min(last, first + length))
            seconds = time.perf_counter() - began
            self.blocks = blocks.compact(self.blocks, self.engine.width)
            yield
            calls = -(-len(busy) // self.engine.threads)
            wanted = min(calls * _CALL_SECONDS, math.inf if deadline is None else deadline())
            wanted = max(wanted, calls * _SHORTEST_CALL_SECONDS)
            length = max(1, int(min(_GROWTH * length, (self.step - first) * wanted / seconds)))
            if self.may_stop and len(busy) > 1:  # Come back soon, to drop those that have stopped.
                length = min(length, max(64, self.step // 2))

    def _run_chunk(self, busy: list[int], stop: int) -> None:
        due = self.times[self.recorded : self.recorded + self.programs.slots]
        due = due[due <= stop]
        stops = due if len(due) == self.programs.slots else np.append(due, np.int32(stop))
        chunk = Chunk(self.step, len(stops), len(due), stops)
        now = slice(self.recorded, self.recorded + len(due))

        def run_block(index: int) -> None:
            block = self.blocks[index]
            state, taken, running = self.programs.advance(self.job, self.shared, chunk, block.state)
            for name, values in taken.items():
                if self.resident:
                    self.records[name] += values
                else:
                    self.records[name][now, block.rows] = jax.device_get(values)
            self.blocks[index] = Block(block.rows, state, np.asarray(running) & (block.rows >= 0))

        blocks.in_threads(self.engine, run_block, busy)
        self.step, self.recorded = int(stops[-1]), self.recorded + len(due)

    def lowest_loss(self) -> float:
        """The lowest loss in the latest record of a restart that is still running."""
        rows = np.concatenate([block.rows[block.running] for block in self.blocks])
        latest = np.asarray(self.records["loss"][self.recorded - 1])
        return float(np.fmin.reduce(latest[rows], initial=np.inf))

    def finish(self) -> tuple[End, dict[str, Any]]:
        """Every restart's end and records. Its state is let go on the way."""

        def finish(index: int) -> tuple[np.ndarray, list]:
            block = self.blocks[index]
            self.blocks[index] = block._replace(state=None)
            return block.rows, jax.block_until_ready(self.programs.finish(self.shared, block.state))

        def ends() -> Iterator[tuple[np.ndarray, list]]:
            for first in range(0, len(self.blocks), _FINISHED_AT_ONCE):
                some = range(len(self.blocks))[first : first + _FINISHED_AT_ONCE]
                yield from blocks.in_threads(self.engine, finish, some)

        structure = jax.tree.structure(self.analysis.end)
        if self.resident:
            return jax.tree.unflatten(structure, finish(0)[1]), self.records
        records = {name: array[:, :-1].swapaxes(0, 1) for name, array in self.records.items()}
        return jax.tree.unflatten(structure, blocks.gather(ends(), self.count)), records
