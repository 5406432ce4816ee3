"""Trusting the fused kernel only after it has agreed with ``jax.vmap`` on the device."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator

import jax
import numpy as np

from jaxadapt.core import Method
from jaxadapt.engines import choice
from jaxadapt.engines.choice import Engine
from jaxadapt.runtime.runner import Runner
from jaxadapt.runtime.signatures import Signature
from jaxadapt.search.restart import Job

_STEPS = 16  # Enough to mirror a trial and to follow each average.
_AGREEING = 0.9  # Rounding may flip a decision in a few restarts.

_verdicts: dict[tuple[int, Engine], bool] = {}


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn the kernel's refusal of a primitive into advice."""
    try:
        yield
    except NotImplementedError as error:
        raise ValueError(
            f'this engine cannot run the problem ({error}); use engine="auto"'
        ) from error


def verified(job: Job, method: Method, signature: Signature, engine: Engine) -> Engine:
    """The fused engine, or ``vmap`` if they disagree: the compiler has given wrong answers."""
    reference = choice.choose(
        "vmap", signature.analysis.workload, engine.width, list(engine.devices)
    )
    case = hash(signature), engine
    if case not in _verdicts:
        with explained():
            points = [
                _first_steps(job, method, signature, one, engine.width)
                for one in (engine, reference)
            ]
        size = np.abs(points[1]).max(1, keepdims=True)
        close = np.abs(points[0] - points[1]) <= 1e-4 * size
        _verdicts[case] = close.all(1).mean() >= _AGREEING
    if _verdicts[case]:
        return engine
    warnings.warn("the fused kernel disagrees with vmap here, so vmap is used", stacklevel=2)
    return reference


def _first_steps(
    job: Job, method: Method, signature: Signature, engine: Engine, count: int
) -> np.ndarray:
    """Each restart's point after a few steps."""
    settings = [np.full(count, np.ravel(leaf)[0]) for leaf in jax.tree.leaves(method)]
    job = dataclasses.replace(job, horizon=np.int32(_STEPS))  # type: ignore[arg-type]
    runner = Runner(job, signature, engine, count, np.zeros(1, np.int32))
    runner.start(np.arange(count, dtype=np.int32), settings)
    for _ in runner.chunks(_STEPS):
        pass
    free = jax.tree.leaves(runner.finish()[0].parts[0])
    return np.concatenate([leaf.reshape(count, -1).astype(np.float64) for leaf in free], 1)
