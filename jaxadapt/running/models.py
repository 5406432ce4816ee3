"""From a user's network, loss and parameters to a `Model`."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxadapt.losses import LossFunction
from jaxadapt.methods.batch import Model, Rows
from jaxadapt.networks.base import BuiltIn, Network, Pattern
from jaxadapt.networks.taps import Tap
from jaxadapt.running import data
from jaxadapt.running.options import UNTRACEABLE, check_partition
from jaxadapt.running.space import KEY
from jaxadapt.running.task import Parts
from jaxadapt.tracing import dataflow, snapshot
from jaxadapt.trees import Partition, Tree, is_array, shapes, spread

Trainable = Tree | Callable[[str], bool]

_RUNNING_STATISTICS = re.compile(r"batch_stats|running_(mean|var)|moving_(mean|var)")


class Blank(NamedTuple):
    """A model with the shapes of what goes in and comes out."""

    model: Model
    parts: Parts
    x_dtype: Any
    output: jax.ShapeDtypeStruct


def check_network(net: Any, loss: Any) -> None:
    """Refuse a wrong kind of object."""
    if not isinstance(net, Network):
        raise TypeError(f"net must come from ja.mlp, ja.recurrent or ja.network; got {net!r}")
    if not callable(loss):
        raise TypeError(f"loss must be a function such as ja.cross_entropy; got {loss!r}")


def partition_of(params: Tree, trainable: Trainable) -> Partition:
    """Free the leaves that are to be trained."""
    items, structure = jax.tree.flatten_with_path(params)
    if callable(trainable) and jax.tree_util.all_leaves([trainable]):
        flags = [trainable(jax.tree_util.keystr(path)) for path, _ in items]
    else:
        flags = spread(True if trainable is None else trainable, structure, "trainable")
    if not all(isinstance(flag, bool | np.bool) for flag in flags):
        raise TypeError("trainable must give one True or False for each whole leaf")
    # A Python float in an object, such as a dropout rate, is a setting and not a weight.
    wanted = [
        bool(flag)
        and (is_array(leaf) or not path or not isinstance(path[-1], jax.tree_util.GetAttrKey))
        for flag, (path, leaf) in zip(flags, items, strict=True)
    ]
    partition = Partition.of(params, wanted)
    check_partition(partition, "params" if trainable is None else "the trainable part")
    statistics = [name for name in partition.names if _RUNNING_STATISTICS.search(name)]
    if statistics or re.search(r"BatchNorm\]|StateIndex|BatchStat", str(structure)):
        raise ValueError(
            f"the model has batch norm's running statistics {statistics or ''}, which a search "
            "must not move, and it sees one pattern at a time. Use layer norm or group norm "
            "instead, or freeze trained statistics with trainable=."
        )
    return partition


def blank(net: Network, loss: LossFunction, params: Tree, trainable: Trainable, x: Any) -> Blank:
    """Trace the network on one pattern of ``x``. With no ``params``, `init` gives their shapes."""
    pattern = jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))
    if params is None and trainable is None and not snapshot.holds_user_code((net, loss)):
        return _cached_blank(net, loss, pattern, jax.enable_x64.value)
    return _blank(net, loss, params, trainable, pattern)


@functools.lru_cache(maxsize=64)
def _cached_blank(net: Network, loss: LossFunction, pattern: Any, x64: bool) -> Blank:
    return _blank(net, loss, None, None, pattern)


def _blank(
    net: Network, loss: LossFunction, params: Tree, trainable: Trainable, pattern: Any
) -> Blank:
    found = []

    def split(key: Array) -> None:
        tree = net.init(key) if params is None else params
        partition = partition_of(tree, trainable)
        found.append((partition, shapes(partition.split(tree))))

    snapshot.trace(split, KEY)
    [(partition, parts)] = found
    if params is not None and isinstance(net, BuiltIn):
        _check_shapes(net, partition.merge(*parts))
    x_dtype = net.input_dtype(parts, pattern.dtype)
    taps = []

    def forward(parts: Parts, key: Array, x: Array) -> Array:
        taps.append(Tap(key))
        return net.forward(partition.merge(*parts), Pattern(x, key), taps[0])

    try:
        program, output = snapshot.trace(
            forward, parts, KEY, jax.ShapeDtypeStruct(pattern.shape, x_dtype)
        )
    except UNTRACEABLE as error:
        raise TypeError(
            "JAX cannot trace the network: write it in jax.numpy, or wrap NumPy code in ja.on_host"
        ) from error
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise TypeError(f"the network's apply must return one array, not {output}")
    if net.sequential and (not output.shape or output.shape[0] <= net.warm_up):
        raise ValueError(f"x has no tick left to learn from after warm_up={net.warm_up}")
    width = dataflow.widest(program, len(program.jaxpr.invars) - 1)
    model = Model(net, loss, partition, width, taps[0].key_was_read)
    return Blank(model, parts, x_dtype, jax.ShapeDtypeStruct(output.shape, output.dtype))


def _check_shapes(net: BuiltIn, params: Tree) -> None:
    expected, given = (
        jax.tree.map(np.shape, tree) for tree in (jax.eval_shape(net.init, KEY), params)
    )
    if given != expected:
        raise ValueError(f"params has the shapes {given}, but the network needs {expected}")


def output_for(made: Blank, x: Any) -> Any:
    """The shape of the output for other patterns, such as sequences of another length."""
    model, pattern = made.model, Pattern(jax.ShapeDtypeStruct(x.shape[1:], made.x_dtype))  # type: ignore[arg-type]
    return snapshot.trace(
        lambda parts, one: model.net.forward(model.partition.merge(*parts), one, Tap()),
        made.parts,
        pattern,
    )[1]


def has_restart_axis(net: Network, params: Tree, restarts: int) -> bool:
    """Whether ``params`` holds a start for each restart, as a Result's does."""
    given = [leaf.shape for leaf in jax.tree.leaves(params) if is_array(leaf)]
    if not given or any(shape[:1] != (restarts,) for shape in given):
        return False
    _, one = snapshot.trace(lambda key: list(filter(is_array, jax.tree.leaves(net.init(key)))), KEY)
    return [shape[1:] for shape in given] == [leaf.shape for leaf in one]


def rows_for(
    made: Blank, x: Any, y: Any, weights: Any, checks: data.Checks, name: str = "y"
) -> Rows:
    """The data as this model reads them, with the targets checked."""
    x = data.cast(x, made.x_dtype)
    rows = data.make_rows(x, y, weights, made.model.loss, made.output, checks, name)
    _check_loss(made, rows.targets)
    return rows


def _check_loss(made: Blank, targets: Any) -> None:
    """Refuse a user's loss that does not give one number for a pattern."""
    model, target = made.model, jax.ShapeDtypeStruct(targets.shape[1:], targets.dtype)
    if not snapshot.holds_user_code(model.loss):
        return
    if model.net.sequential and target.shape[:1] != made.output.shape[:1]:
        raise ValueError(f"y has shape {targets.shape}; a sequence needs a target at each tick")
    loss = jax.vmap(model.loss) if model.net.sequential else model.loss
    try:
        _, value = snapshot.trace(loss, made.output, target)
    except UNTRACEABLE as error:
        raise TypeError(
            "JAX cannot trace loss: write it in jax.numpy, or wrap it in ja.on_host"
        ) from error
    count = made.output.shape[0] if model.net.sequential else 1
    if getattr(value, "size", None) != count:
        raise TypeError(f"loss must return one number for one pattern, such as a sum; got {value}")
