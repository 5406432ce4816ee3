"""A network and its data, as a task."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt import noise
from jaxadapt.arguments import whole_number
from jaxadapt.core import BlackBox, Method, Problem, Start
from jaxadapt.engines.compiler import own_settings
from jaxadapt.engines.jaxpr import snapshot
from jaxadapt.engines.jaxpr.cache import holds_user_code
from jaxadapt.networks.base import Network
from jaxadapt.networks.batch import Layout, Model, Rows
from jaxadapt.networks.losses import Loss, LossFunction, squared_error
from jaxadapt.networks.taps import NamingTap
from jaxadapt.tasks import data, models, samples
from jaxadapt.tasks.base import ScoredTask
from jaxadapt.tasks.data import Checks
from jaxadapt.tasks.models import ModelShapes, Trainable
from jaxadapt.tasks.scaling import Scaling, choose_scaling
from jaxadapt.tasks.space import KEY
from jaxadapt.trees import Partition, Parts, Tree, pytree, static, working_dtype

_HUGE_PAGES, _ALIGNMENT = 2**22, 64  # In bytes.
_ESTIMATE_ROWS = 512  # The history's loss is exact up to four times as many rows as this.


def batch_rows(key: Array, time: Array, count: int, size: int) -> Array:
    """The rows of one step's batch, with no stored permutation.

    The data are cut into ``size`` equal runs of rows, and a batch takes one row from each. So an
    epoch sees no row twice, and data sorted by class give balanced batches. Each epoch shifts the
    cuts, and the place at which each run is entered, at random.
    """
    length, time = count // size, time.astype(np.uint32)  # Signed remainders take more code.
    draws = noise.bits(noise.derive(key, time // length), (size + 1,)) >> 1
    within = (draws[1:] % length + time % length) % length
    return (draws[0] % count + length * jnp.arange(size, dtype=np.uint32) + within) % count


def take(rows: Rows, chosen: Array | np.ndarray) -> Rows:
    """Some of the rows."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf).at[chosen].get(mode="promise_in_bounds"), rows
    )


class Context(NamedTuple):
    """One restart's untrained arrays."""

    frozen: Tree
    raw: Tree
    """The same for raw data, if the data are scaled."""


@pytree
class Supervised(ScoredTask):
    """A model, its data in raw units, and the coordinates to train in."""

    rows: Rows
    validation: Rows | None
    scaling: Scaling
    warm: Parts | None
    valid: Array
    model: Model = static()
    batch_size: int = static()
    starts: int | None = static()
    """How many starts ``warm`` holds, if it has one for each restart."""
    layout: Layout = static(default="arrays")

    @property
    def noisy(self) -> bool:
        """Whether a step sees only some of the data, or drops neurons out."""
        return self.batch_size < self.rows.size or self.model.stochastic

    @property
    def partition(self) -> Partition:
        """The trained leaves are its free part."""
        return self.model.partition

    @property
    def shapes(self) -> Parts:
        """Those of the start."""
        return jax.eval_shape(lambda key: self.start(key, jnp.int32(0)).parts, KEY)

    @property
    def score_period(self) -> int:
        """A step costs about four forward passes of its batch."""
        return max(1, self.rows.size // (4 * self.batch_size))

    @property
    def score_cost(self) -> int:
        """One for each pattern."""
        return self.rows.size

    @property
    def validation_cost(self) -> int:
        """One for each held-out pattern."""
        return 0 if self.validation is None else self.validation.size

    @property
    def validation_period(self) -> int | None:
        """Validation adds at most one forward pass of a batch to each step."""
        return None if self.validation is None else -(-self.validation.size // self.batch_size)

    @property
    def fault_messages(self) -> tuple[str, ...]:
        """Bad data are refused before this, except under ``jit``."""
        names = self.model.partition.names
        return "the data are not valid", *(f"params{name} holds NaN or inf" for name in names)

    def trace_user_code(self) -> Any:
        """The model's start, and its loss on one pattern of each shape, with and without a key."""
        model, net = self.model, self.model.net
        if net.has_known_leaves and holds_user_code(net):  # Its backward pass calls more.
            return None

        def passes(key: Array, parts: Parts | None, examples: list[Rows]) -> tuple[Tree, list]:
            parts = model.partition.split(net.init(key)) if parts is None else parts
            params = model.partition.merge(*parts)

            def loss(row: Rows, key: Array | None) -> Array:
                output = net.forward(params, row.patterns._replace(key=key), NamingTap(key))
                return output if isinstance(model.loss, Loss) else model.score(output, row.targets)

            keys = (key, None)[: 1 + model.stochastic]
            return parts, [loss(row, key) for row in examples for key in keys]

        def one(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)

        examples = one([self.rows] if self.validation is None else [self.rows, self.validation])
        warm = one(self.warm) if self.starts else self.warm
        return snapshot.trace(passes, KEY, warm, examples)[0]

    def for_method(self, method: Method) -> Supervised:
        """A black box spends all its time in the loss, which repays a faster layout."""
        return dataclasses.replace(
            self,
            scaling=self.scaling if method.standardises else Scaling(),
            layout="scalars" if isinstance(method, BlackBox) else "arrays",
        )

    def for_engine(self, engine: str, restarts: int) -> Supervised:
        """In the fused kernel, a loop over the rows keeps few numbers in registers."""
        if self.starts not in (None, restarts):
            raise ValueError(
                f"params holds the weights of {self.starts} restarts; pass restarts={self.starts}, "
                "or start them all from result.best"
            )
        return dataclasses.replace(self, layout="rows") if engine.startswith("fused") else self

    def start(self, key: Array, restart: Array) -> Start:
        """Draw the weights in standardised coordinates, or convert the given raw ones."""
        net, partition = self.model.net, self.model.partition
        if self.warm is None:
            standard = net.init(key)
            raw = partition.split(self.scaling.fold(net, standard))
        else:
            raw = self.warm
            raw = jax.tree.map(lambda x: jnp.asarray(x)[restart], raw) if self.starts else raw
            standard = self.scaling.unfold(net, partition.merge(*raw))
        free, frozen = partition.split(standard)
        context = Context(frozen, None if self.scaling.changes_nothing else raw[1])
        given = self.warm is not None or holds_user_code(net)  # Our own draws are finite.
        faults = [
            ~jnp.asarray(self.valid),
            *(given and ~jnp.isfinite(x).all() for x in jax.tree.leaves(raw[0])),
        ]
        return Start(raw, self.model.encode(free), context, jnp.stack(faults))

    def parts(self, context: Context, point: Tree) -> Parts:
        """The parameters for raw data."""
        partition, free = self.model.partition, self.model.decode(point)
        if self.scaling.changes_nothing:
            return optax.tree.cast_like(free, partition.like), context.frozen
        raw = self.scaling.fold(self.model.net, partition.merge(free, context.frozen))
        return optax.tree.cast_like(partition.split(raw)[0], partition.like), context.raw

    def rows_at(self, key: Array, time: Array) -> Rows:
        """The rows of one step."""
        rows = self.rows
        if self.batch_size == rows.size:
            return rows
        return take(rows, batch_rows(noise.derive(key, 0), time, rows.size, self.batch_size))

    def problem(self, context: Context, key: Array, time: Array, horizon: Array | None) -> Problem:
        """This step's batch."""
        rows = self.rows_at(key, time)
        rows = self.model.with_keys(rows, noise.derive(noise.derive(key, 1), time))
        return Problem(
            loss=lambda point: self._loss(self.parts(context, point), rows),
            noisy=self.noisy,
            cost=self.batch_size,
            params=lambda point: self.model.partition.merge(*self.parts(context, point)),
            time=time,
            horizon=horizon,
            batch=lambda: self.scaling.batch(self.model, context.frozen, rows),
        )

    def _loss(self, parts: Parts, rows: Rows) -> Array:
        params = self.model.partition.merge(*parts)
        return self.model.mean_loss(params, rows, self.layout).astype(working_dtype(parts[0]))

    def score(self, parts: Parts, key: Array) -> Array:
        """The loss on all the data."""
        return self._loss(parts, self.rows)

    def estimate(self, parts: Parts, key: Array) -> Array:
        """The loss on all the data, or on one frozen sample of a large set."""
        if self.rows.size <= 4 * _ESTIMATE_ROWS:
            return self.score(parts, key)
        chosen = batch_rows(key, jnp.int32(0), self.rows.size, _ESTIMATE_ROWS)
        return self._loss(parts, take(self.rows, chosen))

    def validate(self, parts: Parts, key: Array) -> Array | None:
        """The loss on the validation data."""
        return None if self.validation is None else self._loss(parts, self.validation)


@own_settings()
def supervised(
    net: Network,
    x: Any,
    y: Any = None,
    *,
    loss: LossFunction = squared_error,
    batch_size: int | None = None,
    params: Tree = None,
    validation: tuple[Any, Any] | None = None,
    sample_weight: Any = None,
    trainable: Trainable = None,
    standardise: bool = True,
) -> Supervised:
    """The task of `fit`, as a value for `scan` and `study`. The arguments are the same.

    With ``standardise=False``, a built-in network trains on the data as they are.

    >>> task = ja.supervised(ja.mlp([1, 8, 1]), [0.0, 1.0, 2.0], [0.0, 1.0, 0.0])
    >>> state, info = ja.scan(jax.random.key(0), task, ja.neuron_search(0.1), 200)
    >>> bool(info.loss[-1] < info.loss[0] / 100)
    True
    """
    models.check_network(net, loss)
    if y is None:
        raise TypeError("a task needs x and y as arrays; only ja.fit itself takes batches")
    given, checks = samples.read(net, x, y), Checks()
    one, starts = models.one_start(net, params)
    shaped = models.read_model(net, loss, one, trainable, given.x)

    raw = samples.align(shaped.model, shaped.output.shape, given, checks)
    rows = models.rows_for(shaped, raw._replace(x=_on_device(raw.x, shaped)), sample_weight, checks)
    models.check_model(shaped, one, rows, checks)
    if standardise:
        coordinates = choose_scaling(
            shaped.model, (1, *shaped.output.shape)[-1], rows, raw.x, raw.y, checks
        )
    else:
        coordinates = Scaling()
        checks.finite(rows.patterns.x, "x")
    held_out = None if validation is None else _validation(shaped, one, validation, checks)

    partition = shaped.model.partition
    size = rows.size if batch_size is None else whole_number(batch_size, "batch_size")
    return Supervised(
        rows,
        held_out,
        coordinates,
        None if params is None else partition.split(params),
        checks.valid,
        shaped.model,
        min(size, rows.size),
        starts,
    )


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that XLA takes as it is on a CPU, with no copy."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _ALIGNMENT)


def _on_device(x: Any, shaped: ModelShapes) -> Array:
    """Move the patterns once, for both their statistics and the training."""
    x = data.cast(x, shaped.x_dtype)
    if isinstance(x, Array):
        return x
    if x.nbytes >= _HUGE_PAGES:
        aligned = aligned_empty(x.shape, x.dtype)  # NumPy copies into huge pages five times faster.
        aligned[...] = x
        x = aligned
    with jax.ensure_compile_time_eval():
        return jax.device_put(x)


def _validation(shaped: ModelShapes, params: Tree, validation: Any, checks: Checks) -> Rows:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a pair (x, y); join any batches with np.concatenate")
    given = samples.read(shaped.model.net, validation[0], validation[1], "validation ")
    shaped = shaped._replace(output=models.output_for(shaped, given.x))
    return models.checked_rows(shaped, params, given, checks, "validation ")
