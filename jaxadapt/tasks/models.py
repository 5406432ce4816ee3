"""From a user's network, loss and parameters to a `Model`."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.engines.jaxpr import cache, dataflow, snapshot
from jaxadapt.engines.jaxpr.guards import Guarded, guards_a_loop
from jaxadapt.networks.base import Network, Pattern
from jaxadapt.networks.batch import Model, Rows, Ticks
from jaxadapt.networks.losses import Loss, LossFunction
from jaxadapt.networks.taps import Tap
from jaxadapt.tasks import data
from jaxadapt.tasks.samples import Samples, align
from jaxadapt.tasks.space import KEY
from jaxadapt.tasks.trainable import BATCH_NORM_ADVICE, Trainable, partition_of, statistics
from jaxadapt.trees import Parts, Role, Tree, is_array, shapes

_PROBED_TICKS = 4  # Too few for a chaotic network to amplify rounding.
_ROUNDING = {2: 3e-2, 4: 1e-4}  # Relative, by the bytes of a number.


class ModelShapes(NamedTuple):
    """A model with the shapes of what goes in and comes out."""

    model: Model
    parts: Parts
    x_dtype: Any
    output: jax.ShapeDtypeStruct


def check_network(net: Any, loss: Any) -> None:
    """Refuse a wrong kind of object."""
    if not isinstance(net, Network):
        raise TypeError(
            "net must come from ja.mlp, ja.recurrent or ja.network(init, apply), which wraps a "
            f"Flax or Equinox model; got {net!r}"
        )
    if not callable(loss):
        raise TypeError(f"loss must be a function such as ja.cross_entropy; got {loss!r}")


def read_model(
    net: Network, loss: LossFunction, params: Tree, trainable: Trainable, x: Any
) -> ModelShapes:
    """Trace the network on one pattern of ``x``. With no ``params``, `init` gives their shapes."""
    pattern = jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))
    leaves, structure = jax.tree.flatten(params)
    if trainable is not None or not all(map(is_array, leaves)):
        return _read(net, loss, params, trainable, pattern)
    kinds = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return _read_shapes(net, loss, structure, kinds, pattern)


@cache.reused
def _read_shapes(
    net: Network, loss: LossFunction, structure: Any, kinds: tuple, pattern: Any
) -> ModelShapes:
    return _read(net, loss, structure.unflatten(map(_placeholder, kinds)), None, pattern)


def _placeholder(kind: jax.ShapeDtypeStruct) -> Any:
    """Only the shape matters, so one zero serves, which takes no memory."""
    if jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key):
        return jnp.zeros(kind.shape, kind.dtype)
    return np.broadcast_to(np.zeros((), kind.dtype), kind.shape)


@contextlib.contextmanager
def _calling(signature: str) -> Iterator[None]:
    """Say how a model is called, if it seems to expect other arguments."""
    try:
        yield
    except TypeError as error:
        error.add_note(f"ja.network calls {signature}.")
        raise


def _read(
    net: Network, loss: LossFunction, params: Tree, trainable: Trainable, pattern: Any
) -> ModelShapes:
    found = []

    def split(key: Array) -> Parts | None:
        with _calling("init(key); for Flax, pass lambda key: model.init(key, one_pattern)"):
            tree = net.init(key) if params is None else params
        partition = partition_of(tree, trainable)
        parts = partition.split(tree)
        found.append((partition, shapes(parts), partition.pick(statistics(tree), Role.FROZEN)))
        return parts if params is None else None

    snapshot.trace_repeatable("the network's init", split, KEY)
    partition, parts, running = found[0]
    if params is not None:
        net.check_params(partition.merge(*parts), trained=True)
    x_dtype = net.input_dtype(parts, pattern.dtype)
    taps = []

    def forward(parts: Parts, key: Array, x: Array) -> Array:
        taps.append(Tap(key))
        with _calling("apply(params, x, tap), with x one pattern"):
            return net.forward(partition.merge(*parts), Pattern(x, key), taps[-1])

    try:
        program, output = snapshot.trace_repeatable(
            "the network's apply", forward, parts, KEY, jax.ShapeDtypeStruct(pattern.shape, x_dtype)
        )
    except snapshot.UNTRACEABLE as error:
        raise TypeError(
            "JAX cannot trace the network: write it in jax.numpy, or wrap NumPy code in ja.on_host"
        ) from error
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise ValueError(
            f"the network pools over a batch, as batch norm does. {BATCH_NORM_ADVICE}"
        ) from error
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise TypeError(f"the network's apply must return one array, not {output}")
    if net.sequential and (not output.shape or output.shape[0] <= net.warm_up):
        raise ValueError(f"x has no tick left to learn from after warm_up={net.warm_up}")
    flags = [False] * len(partition.names) + running
    if any(running) and not any(itertools.compress(dataflow.inputs_read(program), flags)):
        raise ValueError(
            "the network does not read its running statistics, so its batch norm is in training "
            f"mode. {BATCH_NORM_ADVICE}"
        )
    width = dataflow.widest(program, len(program.jaxpr.invars) - 1)
    net = net.with_guards() if guards_a_loop(program) else net
    loss = loss if isinstance(loss, Loss) else Guarded(loss)
    model = Model(
        net, loss, partition, width, taps[0].key_was_read, bool(snapshot.callbacks(program))
    )
    return ModelShapes(model, parts, x_dtype, jax.ShapeDtypeStruct(output.shape, output.dtype))


def output_for(made: ModelShapes, x: Any) -> Any:
    """The shape of the output for other patterns, such as sequences of another length."""
    model, pattern = made.model, Pattern(jax.ShapeDtypeStruct(x.shape[1:], made.x_dtype))  # type: ignore[arg-type]
    return snapshot.trace(
        lambda parts, one: model.net.forward(model.partition.merge(*parts), one, Tap()),
        made.parts,
        pattern,
    )[1]


def one_start(net: Network, params: Tree) -> tuple[Tree, int | None]:
    """One restart's ``params``, and for how many they hold a start; ``None`` if one is for all."""
    starts = None if params is None else _count_starts(net, params)
    return jax.tree.map(lambda v: v[0] if is_array(v) else v, params) if starts else params, starts


def _count_starts(net: Network, params: Tree) -> int | None:
    """A Result's ``params`` have one more axis than those of `init`."""
    given = [leaf.shape for leaf in jax.tree.leaves(params) if is_array(leaf)]
    if not given or not given[0] or any(shape[:1] != given[0][:1] for shape in given):
        return None
    _, one = snapshot.trace(lambda key: list(filter(is_array, jax.tree.leaves(net.init(key)))), KEY)
    return given[0][0] if [shape[1:] for shape in given] == [leaf.shape for leaf in one] else None


def rows_for(
    made: ModelShapes, aligned: Samples, weights: Any, checks: data.Checks, prefix: str = ""
) -> Rows:
    """The data as this model reads them, with the targets checked."""
    x, y, lengths, counted = aligned
    x = data.cast(x, made.x_dtype)
    y = data.targets(x, y, made.model.loss, made.output, checks, f"{prefix}y")
    if counted is not None and made.model.net.sequential:
        y, counted = Ticks(y, counted), counted.any(1)
    return Rows(Pattern(x, length=lengths), y, data.row_weights(weights, counted, len(x), checks))


def checked_rows(
    made: ModelShapes, params: Tree, given: Samples, checks: data.Checks, prefix: str = ""
) -> Rows:
    """The same from data that have only been read, with every check."""
    aligned = align(made.model, made.output.shape, given, checks, prefix)
    rows = rows_for(made, aligned, None, checks, prefix)
    check_model(made, params, rows, checks)
    checks.finite(rows.patterns.x, f"{prefix}x")
    return rows


def check_model(made: ModelShapes, params: Tree, rows: Rows, checks: data.Checks) -> None:
    """Refuse a user's loss or network that does not suit these rows."""
    _check_loss(made, rows.target_values)
    if rows.patterns.length is not None and not made.model.net.recurrent:
        check_causal(made, params, rows.patterns.x[rows.patterns.length.argmax()], checks)


def check_causal(made: ModelShapes, params: Tree, sequence: Any, checks: data.Checks) -> None:
    """Refuse a network whose outputs padding would change, by running it on a few first ticks."""
    net, partition, key = made.model.net, made.model.partition, jax.random.key(0)
    free, frozen = partition.split(net.init(key) if params is None else params)
    # Weights that start at zero would hide a path.
    free = jax.tree.map(lambda x: x + 0.1 * jax.random.uniform(key, x.shape, x.dtype), free)
    ticks, params = min(-(-len(sequence) // 2), _PROBED_TICKS), partition.merge(free, frozen)
    first, whole = (net.apply(params, some) for some in (sequence[:ticks], sequence))
    advice = "Train it on sequences of one length, and mask the targets of your own padding."
    if len(whole) != len(sequence):
        raise ValueError(f"unequal lengths need an output for each tick of x. {advice}")
    first, whole = (jnp.asarray(some[:ticks], float) for some in (first, whole))
    rounding = _ROUNDING.get(made.output.dtype.itemsize, _ROUNDING[4]) * abs(whole).max()
    checks.rows(
        (abs(first - whole) > rounding)[None],
        lambda _, differs: ~differs,
        f"the network's output depends on later ticks, so padding would change it. {advice}",
    )


def _could_broadcast(output: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether two shapes differ only by axes of length one, as a column and a row do."""
    return output != target and data.squeezed(output) == data.squeezed(target) != ()


def _check_loss(made: ModelShapes, targets: Any) -> None:
    """Refuse a user's loss that does not give one number for a pattern."""
    model, target = made.model, jax.ShapeDtypeStruct(targets.shape[1:], targets.dtype)
    if isinstance(model.loss, Loss):
        return
    if model.net.sequential and target.shape[:1] != made.output.shape[:1]:
        raise ValueError(
            f"y has shape {targets.shape}; a sequence needs a target at each tick, or one for all "
            "of it, as y[:, None]"
        )
    first = int(model.net.sequential)
    if _could_broadcast(made.output.shape[first:], target.shape[first:]):
        raise ValueError(
            f"y has shape {targets.shape} and one output {made.output.shape}, which loss could "
            "broadcast; reshape y to match"
        )
    loss = jax.vmap(model.loss) if model.net.sequential else model.loss
    try:
        _, value = snapshot.trace_repeatable("loss", loss, made.output, target)
    except snapshot.UNTRACEABLE as error:
        raise TypeError(
            "JAX cannot trace loss: write it in jax.numpy, or wrap it in ja.on_host"
        ) from error
    count = made.output.shape[0] if model.net.sequential else 1
    if getattr(value, "size", None) != count:
        raise TypeError(f"loss must return one number for one pattern, such as a sum; got {value}")
