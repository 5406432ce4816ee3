"""The one driver: it takes any method through any task, on any number of restarts."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.engines import blocks, choice, hosts
from jaxadapt.engines.choice import Engine
from jaxadapt.methods.base import Method
from jaxadapt.running import history, kernel, programs
from jaxadapt.running.options import Options, Seeds
from jaxadapt.running.programs import Blueprint, Leg, Survey
from jaxadapt.running.progress import Progress
from jaxadapt.running.restart import End, Job
from jaxadapt.running.result import Result
from jaxadapt.running.runner import Runner
from jaxadapt.running.stopping import Count
from jaxadapt.running.task import Task
from jaxadapt.tracing.snapshot import Snapshot, digest
from jaxadapt.trees import Partition, Tree, is_traced, size_in_bytes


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
    traced = blueprint.identity is None or is_traced((job, method))
    end, records = (_traced if traced else _eager)(job, method, blueprint, numbers, times, options)

    xp: Any = jnp if traced else np
    if not traced:
        times = times[times < end.steps.max()]
    result = Result(
        end.parts,
        end.loss,
        end.status,
        end.steps,
        None,
        history.assemble(times, records, end.record, end.steps, xp),
        end.ranking,
    )
    result = _not_differentiable(result) if traced else jax.device_put(result)
    return dataclasses.replace(
        result,
        params=partition.merge(*result.params),
        evaluations=_evaluations(end, survey, horizon, traced),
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


def _evaluations(end: End, survey: Survey, horizon: int, traced: bool) -> Any:
    dtype: Any = np.dtype(np.int64)
    if traced and not jax.enable_x64.value:  # Round rather than overflow.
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


def _eager(
    job: Job,
    method: Method,
    blueprint: Blueprint,
    seeds: np.ndarray,
    times: np.ndarray,
    options: Options,
) -> tuple[End, dict]:
    horizon, checkpoint, count = int(job.horizon), options.checkpoint, len(hosts.share(len(seeds)))
    fingerprint, saved = {}, None
    if checkpoint is not None:
        fingerprint = _fingerprint(job, method, blueprint, seeds, options)
        saved = checkpoint.resume(fingerprint, horizon)
    engine = choice.choose(options.engine, blueprint.survey.workload, count, choice.local_devices())
    if checkpoint is not None and saved is not None:
        engine = _recorded_engine(engine, saved.engine, saved.block, count, checkpoint)
    if engine.is_fused:
        engine = kernel.verified(job, method, blueprint, engine)

    runner = Runner(job, blueprint, engine, count, times)
    if checkpoint is not None and saved is not None:
        runner.resume(saved, checkpoint)
    else:
        runner.start(seeds, method, len(seeds))
    del saved
    with contextlib.closing(Progress(options.progress, horizon)) as progress:
        for _ in runner.legs(horizon, checkpoint.clock.remaining if checkpoint else None):
            progress.show(runner.step, runner.lowest_loss)
            if checkpoint is not None and checkpoint.clock.remaining() <= 0:
                checkpoint.write(lambda: runner.save(fingerprint))
    if checkpoint is not None and checkpoint.is_behind(runner.step):
        checkpoint.write(lambda: runner.save(fingerprint))
    records = {name: array[:, :-1].swapaxes(0, 1) for name, array in runner.records.items()}
    return hosts.pool((runner.finish(), records), len(seeds))


def _recorded_engine(engine: Engine, name: str, block: int, count: int, checkpoint: Any) -> Engine:
    """A resumed run keeps its engine and its blocks, and so its bits."""
    if name not in choice.NAMES[1:] or not 1 <= block <= max(count, 64):
        raise checkpoint.refuse("names an engine that cannot run here")
    return dataclasses.replace(engine, name=name, block=block)


def _fingerprint(
    job: Job, method: Method, blueprint: Blueprint, seeds: np.ndarray, options: Options
) -> dict[str, str]:
    """A digest of each thing that decides a run's course, under the words for a mismatch."""
    rules = job.target, options.patience, job.max_evaluations, options.record_every, options.engine
    return {
        "another key": digest(job.key),
        "another number of restarts or seeds": digest(seeds, jax.process_count()),
        "another method": digest(jax.tree.structure(method), *jax.tree.leaves(method)),
        "another number of steps, on which the learning rate's decay depends": digest(
            int(job.horizon) if method.uses_horizon else None
        ),
        "other options (target, patience, record_every, metrics or engine)": digest(
            *rules, list(job.metrics), *jax.tree.leaves(job.metrics)
        ),
        "other data, or another start": digest(*jax.tree.leaves(job.task)),
        "another objective, network or loss, or another version of jaxadapt or JAX": (
            blueprint.survey.digest
        ),
    }


def _traced(
    job: Job,
    method: Method,
    blueprint: Blueprint,
    seeds: np.ndarray,
    times: np.ndarray,
    options: Options,
) -> tuple[End, dict]:
    """Under a caller's transformation the whole run is one pure loop for each block."""
    if options.checkpoint is not None:
        raise ValueError("checkpoint cannot be written under jit or vmap; call from plain Python")
    count = len(seeds)
    engine = choice.choose(
        options.engine, blueprint.survey.workload, count, choice.local_devices()[:1]
    )
    job, method = _not_differentiable((job, method))
    stops = jnp.append(times, job.horizon)
    leg = Leg(jnp.int32(0), jnp.int32(len(stops)), jnp.int32(len(times)), stops)

    def whole(block: tuple[Array, Method]) -> tuple[End, dict]:
        runs, _ = engine.map(job.start)(*block)
        with kernel.explained():
            runs, records = programs.advance(engine, job, leg, runs)
        return engine.map(job.finish)(runs), records

    rows = blocks.padded_rows(count, engine.block)
    inputs = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count,))[rows], (seeds, method))
    results = lax.map(whole, inputs)
    return jax.tree.map(lambda leaf: leaf.reshape(rows.size, *leaf.shape[2:])[:count], results)


@jax.custom_jvp
def _not_differentiable(tree: Tree) -> Tree:
    return tree


@_not_differentiable.defjvp
def _refuse_derivative(primals: Tree, tangents: Tree) -> NoReturn:
    raise TypeError(
        "a search cannot be differentiated: its result moves in jumps. Wrap its inputs in "
        "jax.lax.stop_gradient, or tune them with an outer ja.minimize."
    )
