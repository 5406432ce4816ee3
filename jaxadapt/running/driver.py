"""The one driver: it takes any method through any task, on any number of restarts."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise
from jaxadapt.engines import choice
from jaxadapt.methods.base import Method
from jaxadapt.running import eager, history, traced
from jaxadapt.running.options import Options, Seeds
from jaxadapt.running.programs import Blueprint, Survey
from jaxadapt.running.restart import End, Job
from jaxadapt.running.result import Result
from jaxadapt.running.stopping import Count
from jaxadapt.running.task import Task
from jaxadapt.tracing.snapshot import Snapshot
from jaxadapt.trees import Partition, is_traced, size_in_bytes


class Rehearsal(Seeds):
    """In place of a key: check the request as far as tracing can, and then raise `Accepted`."""


class Accepted(Exception):
    """The end of a `Rehearsal` that found nothing to refuse."""


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keep float32 products in float32, unless the user has chosen otherwise.

    Accelerators default to TF32 or bfloat16, whose rounding can swamp the effect of a trial.
    """
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def run(
    key: Array | Seeds,
    task: Task,
    partition: Partition,
    method: Method,
    metrics: dict[str, Snapshot],
    options: Options,
) -> Result:
    """Run ``options.restarts`` restarts of the method on the task."""
    seeds = key if isinstance(key, Seeds) else Seeds(key, np.arange(0))
    job = Job(
        task.for_kernel() if options.engine.startswith("fused") else task,
        jax.random.key_data(noise.as_key(seeds.key)),
        np.int32(0),  # type: ignore[arg-type]
        options.target,
        None if options.patience is None else np.int32(options.patience),  # type: ignore[arg-type]
        Count.of(options.max_evaluations)
        if method.varying_cost and options.max_evaluations
        else None,
        metrics,
    )
    blueprint = Blueprint.of(job, method)
    survey = blueprint.survey
    horizon = _horizon(survey, options)
    job = dataclasses.replace(job, horizon=np.int32(horizon))  # type: ignore[arg-type]
    times = history.record_steps(horizon, options.record_every)
    _check_memory(survey, options.restarts, len(times))
    numbers = (
        seeds.numbers if isinstance(key, Seeds) else np.arange(options.restarts, dtype=np.int32)
    )
    if isinstance(key, Rehearsal):
        eager.recall(job, method, blueprint, numbers, options)
        raise Accepted
    pure = blueprint.identity is None or is_traced((job, method))
    loop = traced.run if pure else eager.run
    end, records = loop(job, method, blueprint, numbers, times, options)

    xp: Any = jnp if pure else np
    if not pure:
        times = times[times < end.steps.max()]
    result = Result(
        end.parts,
        end.loss,
        end.status,
        end.steps,
        None,
        history.assemble(times, records, end.record, end.steps, xp),
        end.ranking,
        method.name,
    )
    result = traced.not_differentiable(result) if pure else jax.device_put(result)
    return dataclasses.replace(
        result,
        params=partition.merge(*result.params),
        evaluations=_evaluations(end, survey, horizon, pure),
    )


def _horizon(survey: Survey, options: Options) -> int:
    """The number of steps, which ``max_evaluations`` may cut."""
    if options.max_evaluations is None or survey.step_cost is None:
        return options.steps
    if options.max_evaluations < survey.first_cost + min(options.steps, 1) * survey.step_cost:
        raise ValueError(
            f"max_evaluations={options.max_evaluations:,} does not pay for one step, which takes "
            f"{survey.first_cost + survey.step_cost:,}"
        )
    return min(options.steps, (options.max_evaluations - survey.first_cost) // survey.step_cost)


def _evaluations(end: End, survey: Survey, horizon: int, pure: bool) -> Any:
    dtype: Any = np.dtype(np.int64)
    if pure and not jax.enable_x64.value:  # Round rather than overflow.
        small = survey.step_cost and survey.first_cost + (horizon + 1) * survey.step_cost < 2**31
        dtype = np.dtype(np.int32 if small else np.float32)
    if end.spent is not None:
        return end.spent.total(dtype)
    return end.steps.astype(dtype) * dtype.type(survey.step_cost) + dtype.type(survey.first_cost)


def _check_memory(survey: Survey, restarts: int, records: int) -> None:
    devices = choice.local_devices()
    available = choice.memory(devices[0]) * (1 if devices[0].platform == "cpu" else len(devices))
    kept = size_in_bytes(survey.end) + 2 * records * (4 + size_in_bytes(survey.end.record))
    each = size_in_bytes(survey.run) / jax.process_count() + kept
    needed = restarts * each + survey.workload.peak_bytes
    if needed > available:
        raise ValueError(
            f"restarts={restarts:,} of {survey.workload.parameters:,} parameters, with {records:,} "
            f"records each, need about {needed / 2**30:,.1f} GiB of memory, and there are "
            f"{available / 2**30:,.1f}. Ask for fewer restarts, parameters or records."
        )
