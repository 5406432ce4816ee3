"""Timing one workload through `fit`."""

import contextlib
import logging
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.bench.device import Ceilings, clock
from jaxadapt.bench.workloads import METHODS, Workload
from jaxadapt.networks.layered import mlp
from jaxadapt.running import programs
from jaxadapt.running.fit import fit
from jaxadapt.running.result import Result


class Measurement(NamedTuple):
    """How one workload ran."""

    workload: Workload
    engine: str
    block: int
    seconds: list[float]
    """Each warm call, from the data on the host to the result."""
    compile_seconds: float
    steps_per_second: float
    """Summed over the restarts."""
    memory_bytes: int
    arithmetic_share: float
    memory_share: float
    first_loss: float
    loss: float
    """The median over the restarts."""


@contextlib.contextmanager
def _engine_records() -> Iterator[list[Any]]:
    """Collect what the driver logs about the engine that it has settled on."""
    logger, records = logging.getLogger("jaxadapt"), []

    def keep(record: logging.LogRecord) -> bool:
        if hasattr(record, "engine"):
            records.append(record)
        return record.levelno > logging.DEBUG

    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(keep)
    try:
        yield records
    finally:
        logger.removeFilter(keep)
        logger.setLevel(level)


def _memory(record: Any, restarts: int) -> int:
    """By the compiler's account: every block's state, and what each call in flight needs."""
    engine, call = record.engine, record.programs.advance.memory_analysis()
    blocks = -(-restarts // engine.width)
    in_flight = min(blocks, engine.threads) * (
        call.argument_size_in_bytes + call.temp_size_in_bytes
    )
    return len(engine.devices) * (blocks * call.output_size_in_bytes + in_flight)


def measure(workload: Workload, ceilings: Ceilings, repeats: int, engine: str) -> Measurement:
    """Run the workload once to compile it, then ``repeats`` times against the clock."""
    x, y = workload.data()
    key, net, method = jax.random.key(0), mlp(workload.sizes), METHODS[workload.method]()

    def call() -> Result:
        return fit(
            key,
            net,
            x,
            y,
            steps=workload.steps,
            method=method,
            batch_size=workload.batch_size,
            restarts=workload.restarts,
            progress=False,
            engine=engine,
        )

    programs.compile_programs.cache_clear()  # Workloads that differ in restarts can share code.
    with _engine_records() as records:
        first_seconds, run = clock(call)
    used = records[-1].engine
    seconds = [clock(call)[0] for _ in range(repeats)]
    typical = statistics.median(seconds)
    rate = int(np.sum(np.asarray(run.steps))) / typical
    device_rate, step_bytes = rate / len(used.devices), workload.step_numbers * run.loss.itemsize
    return Measurement(
        workload,
        used.name,
        used.block,
        seconds,
        compile_seconds=max(first_seconds - typical, 0.0),
        steps_per_second=rate,
        memory_bytes=_memory(records[-1], workload.restarts),
        arithmetic_share=device_rate * workload.step_flops / ceilings.flops_per_second,
        memory_share=device_rate * step_bytes / ceilings.bytes_per_second,
        first_loss=float(np.median(np.asarray(run.history["loss"])[:, 0])),
        loss=float(np.median(run.loss)),
    )
