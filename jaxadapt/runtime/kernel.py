"""Trusting the fused kernel only after it has agreed with ``jax.vmap`` on the device."""

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt.engines import choice
from jaxadapt.engines.choice import Engine
from jaxadapt.runtime import chunks
from jaxadapt.runtime.chunks import Chunk, Step
from jaxadapt.runtime.plan import Plan
from jaxadapt.runtime.programs import Programs, programs_for
from jaxadapt.runtime.runner import Runner
from jaxadapt.search.restart import Job, Run
from jaxadapt.trees import ravel

_STEPS = 16  # Enough to mirror a trial and to follow each average.
_AGREEING = 0.9  # Rounding may flip a decision in a few restarts.

_verdicts: weakref.WeakKeyDictionary[Programs, bool] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn the kernel's refusal of a primitive into advice."""
    try:
        yield
    except NotImplementedError as error:
        raise choice.Unsuitable(
            f'this engine cannot run the problem ({error}); use engine="auto"'
        ) from error


def verified(plan: Plan, engine: Engine) -> Engine:
    """The fused engine, or ``vmap`` if they disagree: the compiler has given wrong answers."""
    workload, case = plan.signature.analysis.workload, programs_for(plan.signature, engine)
    reference = choice.choose("vmap", workload, engine.width, list(engine.devices))
    if case not in _verdicts:
        with explained():
            points = [_first_steps(plan, one, engine.width) for one in (engine, reference)]
        _verdicts[case] = bool(_agree(*points))
    if _verdicts[case]:
        return engine
    warnings.warn("the fused kernel disagrees with vmap here, so vmap is used", stacklevel=2)
    return reference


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
