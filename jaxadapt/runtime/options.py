"""The options that `fit` and `minimize` share, and their limits."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import core
from jaxadapt.arguments import choice, whole_number
from jaxadapt.core import Method
from jaxadapt.engines.choice import NAMES
from jaxadapt.engines.jaxpr.snapshot import UNTRACEABLE, Snapshot, snapshot
from jaxadapt.runtime.checkpoints import Checkpoint
from jaxadapt.tasks.base import ScoredTask
from jaxadapt.trees import Tree, canonical, is_array, is_traced

MAX_STEPS = 2 * 10**9
MAX_RESTARTS = 10**8

Metrics = Mapping[str, Callable[[Tree], Any]]
Path = str | os.PathLike[str]


class Options(NamedTuple):
    """Checked options; see `minimize` for their meanings."""

    steps: int
    restarts: int
    target: Any
    patience: int | None
    max_evaluations: int | None
    metrics: Metrics
    record_every: int | None
    progress: bool | None
    checkpoint: Checkpoint | None
    engine: str


def check_options(
    steps: int,
    restarts: int = 1,
    target: Any = None,
    patience: int | None = None,
    max_evaluations: int | None = None,
    metrics: Metrics | None = None,
    record_every: int | None = None,
    progress: bool | None = None,
    checkpoint: Path | Checkpoint | None = None,
    engine: str = "auto",
) -> Options:
    """Refuse what cannot be meant, before any work."""

    def optional(value: int | None, argument: str, most: int) -> int | None:
        return None if value is None else min(whole_number(value, argument), most)

    if target is not None:
        target = target if is_traced(target) else np.asarray(target)
        if target.shape or target.dtype.kind not in "fiuV" or _is_nan(target):
            raise ValueError(f"target must be one number, the loss to stop at; got {target}")
        target = canonical(target.astype(float))
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in metrics.items()
    ):
        raise TypeError("metrics must map names to functions of the parameters")
    if taken := {"step", "loss", "validation_loss"} & set(metrics):
        raise ValueError(f"metrics may not be called {taken.pop()!r}: the history uses that name")
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint.open(checkpoint)
    return Options(
        whole_number(steps, "steps", 0, MAX_STEPS),
        whole_number(restarts, "restarts", 1, MAX_RESTARTS),
        target,
        optional(patience, "patience", MAX_STEPS + 1),
        optional(max_evaluations, "max_evaluations", 2**60),
        metrics,
        optional(record_every, "record_every", MAX_STEPS + 1),
        progress,
        checkpoint,
        choice(engine, "engine", NAMES),
    )


def _is_nan(value: Any) -> bool:
    """Whether a value is known to hold a NaN."""
    return not is_traced(value) and bool(np.isnan(value).any())


def check_method(method: Any, restarts: int = 1) -> Method:
    """The method, with each numeric setting as one value or one for each restart."""
    core.check_method(method)
    for path, leaf in jax.tree.leaves_with_path(method):
        if not is_array(leaf) and not isinstance(leaf, int | float):
            raise TypeError(
                f"method{jax.tree_util.keystr(path)} is not a number; in the method's class, "
                "annotate it as int, bool, str or Callable"
            )
    method = jax.tree.map(lambda x: canonical(float(x) if isinstance(x, int) else x), method)
    for path, leaf in jax.tree.leaves_with_path(method):
        if not is_traced(leaf) and not np.isfinite(leaf).all():
            raise ValueError(f"method{jax.tree_util.keystr(path)} is too large for {leaf.dtype}")
        if np.shape(leaf) not in ((), (restarts,)):
            raise ValueError(
                f"method{jax.tree_util.keystr(path)} has {len(leaf)} values for {restarts} "
                f"restart(s); give one value, or one for each restart"
            )
    return method


def snapshot_metrics(metrics: Metrics, task: ScoredTask) -> dict[str, Snapshot]:
    """Each metric as a function of the parameters' two parts."""

    def take(name: str) -> Snapshot:
        def metric(parts: Tree) -> Array:
            value = metrics[name](task.partition.merge(*task.leaves(parts)))
            if value is None or isinstance(value, Mapping):
                raise TypeError(f"metrics[{name!r}] must return a number or an array, not {value}")
            return jnp.asarray(value)

        try:
            return snapshot(metric, task.shapes, name=f"metrics[{name!r}]")
        except UNTRACEABLE as error:
            raise TypeError(
                f"metrics[{name!r}] must be written in jax.numpy, with no float() or NumPy call"
            ) from error

    return {name: take(name) for name in metrics}
