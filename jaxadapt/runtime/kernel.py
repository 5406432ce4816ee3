"""When to use the fused kernel: if it is the faster, and has agreed with ``jax.vmap``."""

import contextlib
import dataclasses
import functools
import logging
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt.engines import choice, hosts
from jaxadapt.engines.choice import Engine
from jaxadapt.engines.jaxpr import cost
from jaxadapt.runtime import chunks
from jaxadapt.runtime.chunks import Chunk, Step
from jaxadapt.runtime.plan import Plan
from jaxadapt.runtime.programs import Programs, programs_for
from jaxadapt.runtime.runner import Runner
from jaxadapt.search.restart import Job, Run
from jaxadapt.trees import ravel

_LOG = logging.getLogger("jaxadapt")
_FEWEST_RESTARTS = 4096  # With fewer threads, XLA's parallelism within a restart can win.
_SMALL_STEP = 2**13  # Bytes.
_LONGEST_CODE = 7000  # Operations. Each takes about 2 ms to compile.
_STEPS = 16  # Enough to mirror a trial and to follow each average.
_AGREEING = 0.9  # Rounding may flip a decision in a few restarts.

_verdicts: weakref.WeakKeyDictionary[Programs, bool] = weakref.WeakKeyDictionary()
_refused: weakref.WeakSet[Programs] = weakref.WeakSet()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn the kernel's refusal of a primitive into advice."""
    try:
        yield
    except NotImplementedError as error:
        raise choice.Unsuitable(
            f'this engine cannot run the problem ({error}); use engine="auto"'
        ) from error


def is_promising(plan: Plan) -> bool:
    """Whether the kernel should beat XLA: on many restarts, or a loop over small arrays."""
    workload = plan.signature.analysis.workload
    is_serial = not plan.signature.analysis.quick and workload.step_bytes <= _SMALL_STEP
    return (
        workload.elementwise
        and not workload.calls_python
        and not plan.is_traced  # Its compiler's refusal would come too late.
        and choice.has_kernel(choice.local_devices()[0])
        and (len(plan.seeds) >= _FEWEST_RESTARTS or is_serial)
    )


def serves(plan: Plan) -> bool:
    """Whether the kernel compiles this plan in seconds, and agrees with ``vmap``."""
    analysis, count = plan.signature.analysis, len(hosts.share(len(plan.seeds)))
    if cost.operations(analysis.step.program, loops=False) > _LONGEST_CODE:
        return False
    try:
        engine = choice.choose("fused", analysis.workload, count, choice.local_devices())
    except choice.Unsuitable:
        return False
    programs = programs_for(plan.signature, engine)
    try:
        return programs not in _refused and _verdict(plan, engine)
    except Exception as error:  # Mosaic GPU refuses with many types, and XLA can take over.
        _LOG.debug("the fused kernel is not used: %s", error)
        _refused.add(programs)
        return False


def verified(plan: Plan, engine: Engine) -> Engine:
    """The fused engine, or ``vmap`` if they disagree: the compiler has given wrong answers."""
    with explained():
        if _verdict(plan, engine):
            return engine
    warnings.warn("the fused kernel disagrees with vmap here, so vmap is used", stacklevel=2)
    return _reference(plan, engine)


def _reference(plan: Plan, engine: Engine) -> Engine:
    workload = plan.signature.analysis.workload
    return choice.choose("vmap", workload, engine.width, list(engine.devices))


def _verdict(plan: Plan, engine: Engine) -> bool:
    case = programs_for(plan.signature, engine)
    if case not in _verdicts:
        engines = engine, _reference(plan, engine)
        _verdicts[case] = bool(_agree(*(_first_steps(plan, one, engine.width) for one in engines)))
    return _verdicts[case]


def run_chunk(engine: Engine, job: Job, step: Step, chunk: Chunk, runs: Run) -> tuple[Run, dict]:
    """`chunks.run_chunk` under a caller's ``jit``, where the check is part of the program."""
    if not engine.is_fused:
        return chunks.run_chunk(engine, job, step, chunk, runs)
    engines, steps = (engine, dataclasses.replace(engine, name="vmap")), jnp.int32(_STEPS)

    def first_steps(engine: Engine) -> Array:
        loop = functools.partial(chunks.run_steps, step, engine, jnp.int32(0), steps)
        after = chunks.along(engine.map_loop(loop), engine.axis)(runs)
        return jax.vmap(lambda run: ravel(job.parts(run)[0]))(after)

    branches = (functools.partial(chunks.run_chunk, one, job, step, chunk) for one in engines)
    with explained():
        return lax.cond(_agree(*map(first_steps, engines)), *branches, runs)


def _agree(points: Any, expected: Any) -> Any:
    close = abs(points - expected) <= 1e-4 * abs(expected).max(1, keepdims=True)
    return close.all(1).astype(np.float32).mean() >= _AGREEING


def _first_steps(plan: Plan, engine: Engine, count: int) -> np.ndarray:
    """Each restart's point after a few steps."""
    job, method, signature, *_ = plan
    settings = [np.full(count, np.ravel(leaf)[0]) for leaf in jax.tree.leaves(method)]
    job = dataclasses.replace(job, horizon=np.int32(_STEPS))  # type: ignore[arg-type]
    runner = Runner(job, signature, engine, count, np.zeros(1, np.int32))
    runner.start(np.arange(count, dtype=np.int32), settings)
    for _ in runner.chunks(_STEPS):
        pass
    free = jax.tree.leaves(runner.finish()[0].parts[0])
    return np.concatenate([leaf.reshape(count, -1).astype(np.float64) for leaf in free], 1)
