"""`fit`: train a network on data."""

import contextlib
from typing import Any

import jax
from jax import Array

from jaxadapt.losses import LossFunction, squared_error
from jaxadapt.methods import default
from jaxadapt.methods.base import Method
from jaxadapt.methods.batch import Rows
from jaxadapt.methods.reach import Unreachable
from jaxadapt.networks.base import Network, whole_number
from jaxadapt.running import data, driver, models
from jaxadapt.running.data import Checks
from jaxadapt.running.models import Blank, Trainable
from jaxadapt.running.options import Metrics, Path, check_method, check_options, snapshot_metrics
from jaxadapt.running.result import Result
from jaxadapt.running.scaling import Scaling, choose_scaling
from jaxadapt.running.training import Training
from jaxadapt.trees import Tree, is_array


@driver.full_precision()
def fit(
    key: Array,
    net: Network,
    x: Any,
    y: Any,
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
        x: The patterns, along the first axis: an array, a list or a data frame.
        y: Their targets: values, or class labels numbered from 0, or one-hot rows.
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
    models.check_network(net, loss)
    method, *others = (
        check_method(one, options.restarts)
        for one in (default.candidates(net) if method is None else [method])
    )
    raw = data.patterns(net, x, "x")
    for_each = params is not None and models.has_restart_axis(net, params, options.restarts)
    one = jax.tree.map(lambda v: v[0] if is_array(v) else v, params) if for_each else params
    blank = models.blank(net, loss, one, trainable, raw)

    checks, y = Checks(), data.as_array(y, "y")
    rows = models.rows_for(blank, _on_device(raw, blank), y, sample_weight, checks)
    if method.standardises:
        coordinates = choose_scaling(blank.model, rows, raw, y, checks)
    else:
        coordinates = Scaling()
        checks.finite(rows.patterns.x, "x")
    held_out = None if validation is None else _validation(blank, validation, checks)

    partition = blank.model.partition
    size = rows.size if batch_size is None else whole_number(batch_size, "batch_size")
    task = Training(
        rows,
        held_out,
        coordinates,
        None if params is None else partition.split(params),
        checks.valid,
        blank.model,
        min(size, rows.size),
        method.monotone,
        for_each,
    )
    watched = snapshot_metrics(options.metrics, partition, blank.parts)
    try:
        return driver.run(key, task, partition, method, watched, options)
    except Unreachable:
        for other in others:
            with contextlib.suppress(Unreachable):
                return driver.run(key, task, partition, other, watched, options)
        raise


def _on_device(x: Any, blank: Blank) -> Array:
    """Move the patterns once, for both their statistics and the training."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(data.cast(x, blank.x_dtype))


def _validation(blank: Blank, validation: Any, checks: Checks) -> Rows:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a pair (x, y)")
    net = blank.model.net
    x = data.patterns(net, validation[0], "validation x")
    blank = blank._replace(output=models.output_for(blank, x))
    rows = models.rows_for(blank, x, validation[1], None, checks, "validation y")
    checks.finite(rows.patterns.x, "validation x")
    return rows
