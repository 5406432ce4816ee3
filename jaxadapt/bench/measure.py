"""Timing one workload through `fit`."""

import statistics
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.bench.device import Ceilings, clock
from jaxadapt.bench.workloads import METHODS, Workload
from jaxadapt.engines.choice import Engine
from jaxadapt.fit import fit
from jaxadapt.networks.layered import mlp
from jaxadapt.runtime import driver, eager, programs
from jaxadapt.runtime.options import check_options
from jaxadapt.runtime.plan import Plan
from jaxadapt.search.result import Result
from jaxadapt.tasks.supervised import supervised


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


def _memory(plan: Plan, engine: Engine) -> int:
    """By the compiler's account: every block's state, and what each call in flight needs."""
    chunk: Any = programs.compile_programs(plan.signature, engine).steps.compiled
    call, restarts = chunk.memory_analysis(), plan.options.restarts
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
    first_seconds, run = clock(call)
    options = check_options(workload.steps, workload.restarts, engine=engine)
    plan = driver.plan(key, supervised(net, x, y, batch_size=workload.batch_size), method, options)
    used = eager.engine_for(plan)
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
        memory_bytes=_memory(plan, used),
        arithmetic_share=device_rate * workload.step_flops / ceilings.flops_per_second,
        memory_share=device_rate * step_bytes / ceilings.bytes_per_second,
        first_loss=float(np.median(np.asarray(run.history["loss"])[:, 0])),
        loss=float(np.median(run.loss)),
    )
