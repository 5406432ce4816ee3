"""`fit`: train a network on data."""

from typing import Any

from jax import Array

from jaxadapt.core import Method
from jaxadapt.methods import default
from jaxadapt.networks.base import Network
from jaxadapt.networks.losses import LossFunction, squared_error
from jaxadapt.runtime import driver, feeding
from jaxadapt.runtime.options import Metrics, Path, check_options
from jaxadapt.search.result import Result
from jaxadapt.tasks.batches import on_batches
from jaxadapt.tasks.models import Trainable
from jaxadapt.tasks.supervised import supervised
from jaxadapt.trees import Tree


def fit(
    key: Array,
    net: Network,
    x: Any,
    y: Any = None,
    *,
    steps: int,
    loss: LossFunction = squared_error,
    method: Method | None = None,
    batch_size: int | None = None,
    params: Tree = None,
    validation: tuple[Any, Any] | None = None,
    sample_weight: Any = None,
    trainable: Trainable = None,
    restarts: int = 1,
    target: float | None = None,
    patience: int | None = None,
    max_evaluations: int | None = None,
    metrics: Metrics | None = None,
    record_every: int | None = None,
    progress: bool | None = None,
    checkpoint: Path | None = None,
    engine: str = "auto",
) -> Result:
    """Train a network. The options from ``restarts`` on are those of `minimize`.

    Built-in networks train on standardised data, and come back ready for raw data.

    Args:
        key: A JAX key.
        net: From `mlp`, `recurrent` or `network`.
        x: The patterns, along the first axis: an array, a list or a data frame. Sequences may
            differ in length. With no ``y``, any iterable of ``(x, y)`` batches, one for each step;
            it is gone through again if it can be, and its first rows stand for all the data in the
            scaling and in the reported loss. See docs/data.md.
        y: Their targets: values, or class labels numbered from 0, or one-hot rows. A sequence has
            one for each tick, or one in all. Those that a NumPy masked array hides do not count.
        steps: The most batches to learn from; 0 only scores the start.
        loss: ``loss(output, target) -> scalar`` for one pattern.
        method: `hybrid`, `neuron_search`, `weight_search`, `backprop`, or one of `classic`. By
            default it is neuron search on `recurrent` and on a shallow `mlp`, and otherwise
            `hybrid`, which is not forward-only. The Result's ``method`` says which.
        batch_size: The patterns in a step; by default all of them.
        params: Start from these weights, or from a Result's ``params``, one for each restart.
        validation: ``(x, y)``. Each restart keeps its best weights on these, unless it reaches
            ``target``; they also decide ``best`` and ``patience``.
        sample_weight: A weight for each pattern.
        trainable: Which leaves to train: booleans in a pytree, or a prefix of one, or a predicate
            of a leaf's path, such as ``lambda path: "Conv" not in path``.

    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> net = ja.mlp([2, 16, 2], activation=ja.sign)
    >>> run = ja.fit(jax.random.key(0), net, x, y, loss=ja.cross_entropy, steps=500)
    >>> net.apply(run.best, x).argmax(-1).tolist()
    [0, 1, 1, 0]
    """
    options = check_options(
        steps, restarts, target, patience, max_evaluations,
        metrics, record_every, progress, checkpoint, engine,
    )  # fmt: skip
    settings: dict[str, Any] = {
        "loss": loss, "batch_size": batch_size, "params": params, "validation": validation,
        "sample_weight": sample_weight, "trainable": trainable,
        "standardise": getattr(method, "standardises", True),
    }  # fmt: skip
    if y is None:
        task, window = on_batches(net, x, feeding.reading_limit(options), **settings)
    else:
        task, window = supervised(net, x, y, **settings), None
    first, *others = default.candidates(net) if method is None else [method]
    plan = driver.plan(key, task, first, options, fallbacks=others)
    return driver.run(plan) if window is None else feeding.run(plan, window)
