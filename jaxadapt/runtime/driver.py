"""The one driver: it takes any method through any task, on any number of restarts."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxadapt import noise
from jaxadapt.core import Method
from jaxadapt.engines import choice
from jaxadapt.engines.compiler import own_settings
from jaxadapt.methods.reachability import Unreachable
from jaxadapt.runtime import eager, traced
from jaxadapt.runtime.options import Options, check_method, snapshot_metrics
from jaxadapt.runtime.plan import Plan
from jaxadapt.runtime.runner import Feed
from jaxadapt.runtime.signatures import Analysis, Signature
from jaxadapt.search import history
from jaxadapt.search.restart import Job
from jaxadapt.search.result import Result
from jaxadapt.search.stopping import Count
from jaxadapt.tasks.base import ScoredTask
from jaxadapt.trees import size_in_bytes


@own_settings()
def plan(
    key: Array,
    task: ScoredTask,
    method: Method,
    options: Options,
    *,
    seeds: np.ndarray | None = None,
    fallbacks: Sequence[Method] = (),
) -> Plan:
    """Check a request as far as tracing can, without running it.

    ``seeds`` numbers the restarts' keys, by default from 0. If the method cannot reach every
    trained leaf, the first of the ``fallbacks`` that can takes its place.
    """
    try:
        return _plan(key, task, check_method(method, options.restarts), options, seeds)
    except Unreachable:
        for other in fallbacks:
            with contextlib.suppress(Unreachable):
                return _plan(key, task, check_method(other), options, seeds)
        raise


def _plan(
    key: Array, task: Any, method: Method, options: Options, seeds: np.ndarray | None
) -> Plan:
    budget = options.max_evaluations if method.varying_cost else None
    job = Job(
        task.for_method(method).for_engine(options.engine, options.restarts),
        jax.random.key_data(noise.as_key(key)),
        np.int32(0),  # type: ignore[arg-type]
        options.target,
        None if options.patience is None else np.int32(options.patience),  # type: ignore[arg-type]
        None if budget is None else Count.of(budget),
        snapshot_metrics(options.metrics, task),
    )
    signature = Signature.of(job, method)
    overhead = 0.0, 0
    if options.max_evaluations is not None and signature.analysis.workload.calls_python:
        job = dataclasses.replace(job, metered=True)
        signature, overhead = Signature.of(job, method), job.supervision_cost(method)
    horizon = _horizon(signature.analysis, options, *overhead)
    job = dataclasses.replace(job, horizon=np.int32(horizon))  # type: ignore[arg-type]
    times = history.record_steps(horizon, options.record_every)
    _check_memory(signature.analysis, options.restarts, len(times))
    seeds = np.arange(options.restarts, dtype=np.int32) if seeds is None else seeds
    return Plan(job, method, signature, seeds, horizon, times, options, task.partition)


@own_settings()
def run(plan: Plan, feed: Feed | None = None) -> Result:
    """Run every restart."""
    pure, times = plan.is_traced, plan.times
    end, records = traced.run(plan) if pure else eager.run(plan, feed)
    steps: Any = end.steps
    if not pure:
        steps, end = np.asarray(steps), end._replace(spent=jax.device_get(end.spent))
        times = times[times < steps.max()]
    result = Result(
        plan.job.task.leaves(end.parts),
        end.loss,
        end.status,
        end.steps,
        None,
        history.assemble(times, records, end.record, end.steps),
        end.ranking,
        plan.method.name,
        plan.signature.analysis.first_cost,
    )
    result = traced.not_differentiable(result) if pure else _placed(result)
    return dataclasses.replace(
        result,
        params=plan.partition.merge(*result.params),
        evaluations=_evaluations(steps, end.spent, plan.signature.analysis, plan.horizon, pure),
    )


def _placed(result: Result) -> Result:
    """On the default device, unless it would crowd that: many devices may have made it."""
    device = choice.local_devices()[0]
    if isinstance(result.loss, Array):  # It is there already, but on our mesh.
        return jax.device_put(result, device)
    fits = device.platform == "cpu" or size_in_bytes(result) < choice.memory(device) / 4
    return jax.device_put(result) if fits else result


def _horizon(analysis: Analysis, options: Options, each: float, once: int) -> int:
    """The number of steps, which ``max_evaluations`` may cut; ``each`` and ``once`` add costs."""
    if options.max_evaluations is None or analysis.step_cost is None:
        return options.steps
    first, step = analysis.first_cost + once, analysis.step_cost + math.ceil(each)
    if options.max_evaluations < first + min(options.steps, 1) * step:
        raise ValueError(
            f"max_evaluations={options.max_evaluations:,} does not pay for one step, which takes "
            f"{first + step:,}"
        )
    return min(options.steps, (options.max_evaluations - first) // step)


def _evaluations(
    steps: Any, spent: Count | None, analysis: Analysis, horizon: int, pure: bool
) -> Any:
    dtype: Any = np.dtype(np.int64)
    if pure and not jax.enable_x64.value:  # Round rather than overflow.
        small = (
            analysis.step_cost and analysis.first_cost + (horizon + 1) * analysis.step_cost < 2**31
        )
        dtype = np.dtype(np.int32 if small else np.float32)
    if spent is not None:
        return spent.total(dtype)
    return steps.astype(dtype) * dtype.type(analysis.step_cost) + dtype.type(analysis.first_cost)


def _check_memory(analysis: Analysis, restarts: int, records: int) -> None:
    devices = choice.local_devices()
    available = choice.memory(devices[0]) * (1 if devices[0].platform == "cpu" else len(devices))
    kept = size_in_bytes(analysis.end) + 2 * records * (4 + size_in_bytes(analysis.end.record))
    each = size_in_bytes(analysis.run) / jax.process_count() + kept
    needed = restarts * each + analysis.workload.peak_bytes
    if needed > available:
        raise ValueError(
            f"restarts={restarts:,} of {analysis.workload.parameters:,} parameters, with "
            f"{records:,} records each, need about {needed / 2**30:,.1f} GiB of memory, and "
            f"there are {available / 2**30:,.1f}. Ask for fewer restarts, parameters or records."
        )
