"""From a job for one restart to compiled programs for blocks of them, and their cache."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxadapt.engines.choice import Engine
from jaxadapt.engines.compiler import Compiling
from jaxadapt.runtime import chunks
from jaxadapt.runtime.chunks import SCAN_LENGTH, Chunk
from jaxadapt.runtime.signatures import TIME, Signature
from jaxadapt.search.restart import Job, Run
from jaxadapt.search.status import RUNNING
from jaxadapt.trees import Tree, size_in_bytes

_MOST_SLOTS = 32
_MOST_CACHED_BYTES = 2**24  # Of the arrays that users' code closes over, which a program keeps.

Advanced = tuple[list, dict[str, Any], Array | np.ndarray]
"""A block's state, its records indexed by time and then restart, and which restarts are running."""


class Programs(abc.ABC):
    """Compiled functions of the job's leaves and one block, as flat lists, which keeps calls cheap.

    A subclass says how a block advances. Each program begins to compile when it is first named.
    """

    records_bytes: int
    """The most that the records of one chunk may take."""

    def __init__(self, signature: Signature, engine: Engine) -> None:
        self.signature, self._engine, self._analysis = signature, engine, signature.analysis
        room = self.records_bytes // (engine.width * size_in_bytes(self._analysis.end.record))
        self.slots = max(1, min(room, _MOST_SLOTS))

    def prepare(self) -> list[Compiling]:
        """Compile all at once what every run needs, the longest first."""
        return [self.steps, self.start, self.finish]

    @property
    @abc.abstractmethod
    def steps(self) -> Compiling:
        """The program in which nearly all the time goes."""

    @abc.abstractmethod
    def advance(self, job: Job, shared: list, chunk: Chunk, state: list) -> Advanced:
        """Take a block through a chunk. ``shared`` is the job's leaves, on the devices."""

    @functools.cached_property
    def start(self) -> Compiling:
        """From seeds and the method's settings to a block, and its faults."""

        def start(job: Job, _: None, block: tuple) -> tuple[list, Array]:
            runs, faults = self._engine.map(functools.partial(self._analysis.start, job))(*block)
            return jax.tree.leaves(runs), faults.any(0, keepdims=True)

        return self._compile(start, block=(TIME, self.signature.method))

    @functools.cached_property
    def finish(self) -> Compiling:
        """What each restart leaves."""
        return self._compile_each(self._analysis.finish)

    @functools.cached_property
    def parts(self) -> Compiling:
        """The current parameters, which only a checkpoint needs."""
        return self._compile_each(Job.parts)

    def _compile_each(self, function: Callable[[Job, Run], Tree]) -> Compiling:
        def each(job: Job, _: None, runs: Run) -> list:
            return jax.tree.leaves(self._engine.map(functools.partial(function, job))(runs))

        return self._compile(each)

    def _compile(
        self, function: Callable, times: Any = None, block: Tree = None, updates: bool = False
    ) -> Compiling:
        """``function(job, times, block)``, to be called with ``[*job, times]`` and ``block``, flat.

        The block is one of runs by default. If the function ``updates`` it, it is donated.
        """
        job_leaves, job = jax.tree.flatten(self.signature.job)
        leaves, structure = jax.tree.flatten(self._analysis.run if block is None else block)

        def flat(shared: list, leaves: list) -> Tree:
            shared, when = (shared, None) if times is None else (shared[:-1], shared[-1])
            return function(
                jax.tree.unflatten(job, shared), when, jax.tree.unflatten(structure, leaves)
            )

        flat.__name__ = function.__name__
        wide = [jax.ShapeDtypeStruct((self._engine.width, *x.shape), x.dtype) for x in leaves]
        return self._engine.compile(flat, job_leaves + jax.tree.leaves(times), wide, updates)


class Looped(Programs):
    """For a CPU: a chunk is one call."""

    records_bytes = 2**20  # Each call fills all its slots.

    @functools.cached_property
    def steps(self) -> Compiling:
        """A whole chunk."""

        def advance(job: Job, times: Array, runs: Run) -> tuple[list, dict, Array]:
            step = functools.partial(self._analysis.step, job)
            chunk = Chunk(times[0], times[1], times[2], times[3:])
            runs, records = chunks.run_chunk(self._engine, job, step, chunk, runs)
            return jax.tree.leaves(runs), records, runs.stop_state.running

        times = jax.ShapeDtypeStruct((3 + self.slots,), np.int32)
        return self._compile(advance, times, updates=True)

    def advance(self, job: Job, shared: list, chunk: Chunk, state: list) -> Advanced:
        """One call, which fills all the slots."""
        times = np.zeros(3 + self.slots, np.int32)
        times[: 3 + chunk.length] = *chunk[:3], *chunk.stops
        state, slots, running = self.steps([*shared, times], state)
        taken = {n: np.asarray(x)[:, : chunk.recorded].swapaxes(0, 1) for n, x in slots.items()}
        return state, taken, running


class Queued(Programs):
    """For an accelerator: a chunk is a queue of calls, and the host waits only at its end."""

    records_bytes = 2**28

    def prepare(self) -> list[Compiling]:
        """And those between the scans."""
        return [*super().prepare(), self.single, *self.reviews, self.observe]

    @functools.cached_property
    def steps(self) -> Compiling:
        """A scan of steps. The fused kernel holds its loop, so that may have any length."""
        return self._stepping(None if self._engine.is_fused else SCAN_LENGTH)

    @functools.cached_property
    def single(self) -> Compiling:
        """One step."""
        return self.steps if self._engine.is_fused else self._stepping(1)

    @functools.cached_property
    def reviews(self) -> list[Compiling]:
        """One for each of the job's."""

        def review(index: int, job: Job, _: None, runs: Run) -> Run:
            return self._engine.map(job.reviews(runs.method)[index].apply)(runs)

        count = len(self.signature.job.reviews(self.signature.method))
        return [self._updating(functools.partial(review, index)) for index in range(count)]

    @functools.cached_property
    def observe(self) -> Compiling:
        """The leaves of one record."""
        return self._compile_each(Job.observe)

    def _stepping(self, length: int | None) -> Compiling:
        def steps(job: Job, times: Array, runs: Run) -> Run:
            step, engine = functools.partial(self._analysis.step, job), self._engine
            if length is None:
                loop = functools.partial(chunks.run_steps, step, engine, times[0], times[1])
            else:
                loop = functools.partial(chunks.scan_steps, step, length, times[0])
            return chunks.along(engine.map_loop(loop), engine.axis)(runs)

        return self._updating(steps, jax.ShapeDtypeStruct((2,), np.int32))

    def _updating(self, function: Callable[..., Run], times: Any = None) -> Compiling:
        return self._compile(lambda *args: jax.tree.leaves(function(*args)), times, updates=True)

    def _calls(self, start: int, stop: int) -> list[tuple[Compiling, int]]:
        """The programs that make these steps, each with its first."""
        if self._engine.is_fused:
            return [(self.steps, start)]
        rest = stop - (stop - start) % SCAN_LENGTH
        scans = [(self.steps, first) for first in range(start, rest, SCAN_LENGTH)]
        return scans + [(self.single, first) for first in range(rest, stop)]

    def advance(self, job: Job, shared: list, chunk: Chunk, state: list) -> Advanced:
        """Only the records that are due are computed. They are left on the device."""
        periods = [int(review.period) for review in job.reviews(self.signature.method)]
        start, records = int(chunk.start), []
        for slot, end in enumerate(map(int, chunk.stops)):
            for first, stop in chunks.segments(start, end, periods):
                for program, time in self._calls(first, stop):
                    state = program([*shared, np.array([time, stop], np.int32)], state)
                for period, review in zip(periods, self.reviews, strict=True):
                    if stop % period == 0:
                        state = review(shared, state)
            start = end
            records += [self.observe(shared, state)] if slot < chunk.recorded else []
        status = jax.tree.unflatten(jax.tree.structure(self._analysis.run), state).stop_state.status
        names = sorted(self._analysis.end.record) if records else []
        taken = dict(zip(names, zip(*records, strict=True), strict=True))
        return state, taken, np.asarray(status) == RUNNING


def programs_for(signature: Signature, engine: Engine) -> Programs:
    """The compiled programs. Those that hold a user's large arrays are freed with the signature."""
    code = () if signature.known is None else signature.known.code
    if size_in_bytes([program.consts for program in code]) <= _MOST_CACHED_BYTES:
        found = compile_programs(signature, engine)
        found.signature = signature  # The first one's functions may compute something else by now.
        return found
    if engine not in signature.programs:
        signature.programs[engine] = compile_programs.__wrapped__(signature, engine)
    return signature.programs[engine]


@functools.lru_cache(maxsize=32)
def compile_programs(signature: Signature, engine: Engine) -> Programs:
    """Compile for a block."""
    return (Queued if engine.waits_for_host else Looped)(signature, engine)
