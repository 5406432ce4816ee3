"""The options that `fit` and `minimize` share, and their limits."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.engines.choice import NAMES
from jaxadapt.methods.base import Method, choice
from jaxadapt.networks.base import whole_number
from jaxadapt.running.checkpoints import Checkpoint
from jaxadapt.tracing.snapshot import UNTRACEABLE, Snapshot, snapshot
from jaxadapt.trees import Partition, Tree, canonical, is_traced

MAX_STEPS = 2 * 10**9
MAX_RESTARTS = 10**8
MAX_PARAMETERS = 2 * 10**9

Metrics = Mapping[str, Callable[[Tree], Any]]
Path = str | os.PathLike[str]


class Seeds(NamedTuple):
    """In place of a key: which of the keys below ``key`` each restart takes. Studies use this."""

    key: Array
    numbers: np.ndarray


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
    restarts: int,
    target: Any,
    patience: int | None,
    max_evaluations: int | None,
    metrics: Metrics | None,
    record_every: int | None,
    progress: bool | None,
    checkpoint: Path | Checkpoint | None,
    engine: str,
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


def check_method(method: Any, restarts: int = 1, *, networks: bool = True) -> Method:
    """The method, with each numeric setting as one value or one for each restart."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be made by a call such as ja.weight_search(); got {method!r}")
    if not networks and not method.monotone:
        raise TypeError("method trains networks: use it in ja.fit, or pass ja.weight_search()")
    method = jax.tree.map(canonical, method)
    for path, leaf in jax.tree.leaves_with_path(method):
        if not is_traced(leaf) and not np.isfinite(leaf).all():
            raise ValueError(f"method{jax.tree_util.keystr(path)} is too large for {leaf.dtype}")
        if np.shape(leaf) not in ((), (restarts,)):
            raise ValueError(
                f"method{jax.tree_util.keystr(path)} has {len(leaf)} values for {restarts} "
                f"restart(s); give one value, or one for each restart"
            )
    return method


def check_partition(partition: Partition, argument: str) -> None:
    """Refuse a tree with nothing to search, or with too much."""
    size = sum(leaf.size for leaf in partition.free_shapes)
    if not size:
        raise ValueError(
            f"{argument} has no floating-point leaf to search; write 1.0 for 1, or cast it with "
            "astype(float)"
        )
    if size > MAX_PARAMETERS:
        raise ValueError(f"{argument} has {size:,} parameters; the limit is {MAX_PARAMETERS:,}")


def snapshot_metrics(metrics: Metrics, partition: Partition, parts: Tree) -> dict[str, Snapshot]:
    """Each metric as a function of the parameters' two parts."""

    def take(name: str) -> Snapshot:
        def metric(parts: Tree) -> Array:
            value = metrics[name](partition.merge(*parts))
            if value is None or isinstance(value, Mapping):
                raise TypeError(f"metrics[{name!r}] must return a number or an array, not {value}")
            return jnp.asarray(value)

        try:
            return snapshot(metric, parts)
        except UNTRACEABLE as error:
            raise TypeError(
                f"metrics[{name!r}] must be written in jax.numpy, with no float() or NumPy call"
            ) from error

    return {name: take(name) for name in metrics}
