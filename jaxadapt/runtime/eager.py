"""A run from plain Python, with its progress bar and its checkpoints."""

import contextlib
import dataclasses
import logging

import jax
import numpy as np

from jaxadapt.contents import contents
from jaxadapt.engines import blocks, choice, hosts
from jaxadapt.engines.choice import Engine
from jaxadapt.engines.jaxpr.snapshot import digest
from jaxadapt.runtime import kernel, launches
from jaxadapt.runtime.checkpoints import Checkpoint, Saved
from jaxadapt.runtime.plan import Plan
from jaxadapt.runtime.progress import Progress
from jaxadapt.runtime.runner import Feed, Runner
from jaxadapt.search.restart import End
from jaxadapt.trees import size_in_bytes

_LOG = logging.getLogger("jaxadapt")
_WAVE = 2**13
_MOST_THROUGH_HOST = 2**22  # Bytes. For fewer, NumPy joins the records before XLA has compiled.
_MOST_RESIDENT_RECORDS = 128


def engine_for(plan: Plan, saved: Saved | None = None) -> Engine:
    """The engine that runs this process's share of a plan."""
    count, checkpoint = len(hosts.share(len(plan.seeds))), plan.options.checkpoint
    workload = plan.signature.analysis.workload
    devices = choice.local_devices()
    names = choice.candidates(plan.options.engine, workload, devices[0])
    engines = [choice.choose(name, workload, count, devices) for name in names]
    if checkpoint is not None and saved is not None:
        engine = _recorded_engine(engines[0], saved, count, checkpoint)
    else:
        engine = launches.fewest(plan.signature, engines)
    return kernel.verified(plan, engine) if engine.is_fused else engine


def run(plan: Plan, feed: Feed | None = None) -> tuple[End, dict]:
    """Every restart's end, and its records."""
    checkpoint = plan.options.checkpoint
    if jax.process_count() > 1:
        hosts.check_same(_fingerprint(plan) | {"another number of steps": digest(plan.horizon)})
    with contextlib.nullcontext() if checkpoint is None else checkpoint.held():
        return _run(plan, feed)


def _run(plan: Plan, feed: Feed | None) -> tuple[End, dict]:
    job, method, signature, seeds, horizon, times, options, _ = plan
    checkpoint, mine = options.checkpoint, hosts.share(len(seeds))
    fingerprint, saved = recall(plan)
    engine = engine_for(plan, saved)
    _LOG.debug("engine %s, in blocks of %d", engine.name, engine.block)

    # Only one wave's state is in memory at a time, unless all must be at one step.
    size = (
        len(mine)
        if checkpoint or feed
        else engine.width * max(_WAVE // engine.width, engine.threads)
    )
    waves = np.split(np.arange(len(mine)), range(size, len(mine), size))

    faults = np.zeros(len(job.fault_messages), bool)

    def refuse_faults() -> None:
        """In every process if a start was bad in any, so that none waits for the others."""
        anywhere = hosts.pool(faults[None], jax.process_count()).any(0)
        if anywhere.any():
            raise ValueError(job.fault_messages[anywhere.argmax()])

    def run_wave(number: int) -> tuple[np.ndarray, tuple[End, dict]]:
        chosen = mine[waves[number]]
        runner = Runner(job, signature, engine, len(chosen), times, _is_resident(plan, engine))
        if checkpoint is not None and saved is not None:
            runner.resume(saved, checkpoint)
        else:
            settings = [np.broadcast_to(x, seeds.shape)[chosen] for x in jax.tree.leaves(method)]
            faults[runner.start(seeds[chosen], settings)] = True
        if number == 0:  # Processes differ in their waves, so they meet only here and at the end.
            refuse_faults()
        for _ in runner.chunks(
            0 if faults.any() else horizon, checkpoint.clock.remaining if checkpoint else None, feed
        ):
            progress.show((number * horizon + runner.step) // len(waves), runner.lowest_loss)
            if checkpoint is not None and checkpoint.clock.remaining() <= 0:
                checkpoint.write(lambda: runner.save(fingerprint))
        if checkpoint is not None and checkpoint.is_behind(runner.step):
            checkpoint.write(lambda: runner.save(fingerprint))
        return waves[number], runner.finish()

    with contextlib.closing(Progress(options.progress, horizon)) as progress:
        ends = map(run_wave, range(len(waves)))
        outcome = next(ends)[1] if len(waves) == 1 else blocks.gather(ends, len(mine))
    refuse_faults()
    return hosts.pool(outcome, len(seeds))


def _is_resident(plan: Plan, engine: Engine) -> bool:
    """Whether the outcome is large, and made in one piece on the accelerator where it belongs."""
    end, count, records = plan.signature.analysis.end, len(plan.seeds), len(plan.times)
    return (
        engine.waits_for_host
        and jax.process_count() == len(choice.local_devices()) == 1
        and plan.options.checkpoint is None
        and count == engine.width
        and records <= _MOST_RESIDENT_RECORDS
        and count * (size_in_bytes(end) + records * size_in_bytes(end.record)) > _MOST_THROUGH_HOST
    )


def recall(plan: Plan) -> tuple[dict[str, str], Saved | None]:
    """The run's fingerprint and what its checkpoint holds. Another run's checkpoint is refused."""
    if plan.options.checkpoint is None:
        return {}, None
    fingerprint = _fingerprint(plan)
    return fingerprint, plan.options.checkpoint.resume(fingerprint, plan.horizon)


def _recorded_engine(engine: Engine, saved: Saved, count: int, checkpoint: Checkpoint) -> Engine:
    """A resumed run keeps its engine and its blocks, and so its bits."""
    runs_here = saved.engine in (engine.name, "vmap", "lanes")
    if not runs_here or not 1 <= saved.block <= max(count, engine.block):
        raise checkpoint.refuse("names an engine or a block size that cannot run here")
    return dataclasses.replace(engine, name=saved.engine, block=saved.block)


def _fingerprint(plan: Plan) -> dict[str, str]:
    """A digest of each thing that decides a run's course, under the words for a mismatch."""
    job, method, signature, seeds, _, _, options, _ = plan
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
            signature.analysis.digest
        ),
        "another function on the host": digest(*contents(signature.analysis.callbacks, code=True)),
    }
