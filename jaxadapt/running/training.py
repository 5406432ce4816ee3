"""The task that `fit` hands to the driver: a model and its data."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise
from jaxadapt.methods.base import Problem
from jaxadapt.methods.batch import Batch, Model, Rows
from jaxadapt.running.scaling import Scaling
from jaxadapt.running.task import Parts, Start, Task
from jaxadapt.trees import Tree, cast_like, record, static, working_dtype

_GLANCE_ROWS = 1024  # The history's loss is exact up to twice as many rows as this.


def batch_rows(key: Array, time: Array, count: int, size: int) -> Array:
    """The rows of one step's batch, with no stored permutation.

    The data are cut into ``size`` equal runs of rows, and a batch takes one row from each. So an
    epoch sees no row twice, and data sorted by class give balanced batches. Each epoch shifts the
    cuts, and the place at which each run is entered, at random.
    """
    length = count // size
    draws = (noise.bits(noise.derive(key, time // length), (size + 1,)) >> 1).astype(jnp.int32)
    within = (draws[1:] % length + time % length) % length
    return (draws[0] % count + length * jnp.arange(size, dtype=jnp.int32) + within) % count


def take(rows: Rows, chosen: Array | np.ndarray) -> Rows:
    """Some of the rows."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf).at[chosen].get(mode="promise_in_bounds"), rows
    )


class Context(NamedTuple):
    """One restart's untrained arrays."""

    fixed: Tree
    raw: Tree
    """The same for raw data, if the data are scaled."""


@record
class Training(Task):
    """A model, its data in raw units, and the coordinates to train in."""

    rows: Rows
    validation: Rows | None
    scaling: Scaling
    warm: Parts | None
    valid: Array
    model: Model = static()
    batch_size: int = static()
    flat: bool = static()
    """Whether the method works on one vector, and needs only the loss."""
    warm_for_each: bool = static()
    by_rows: bool = static(default=False)

    @property
    def fixed(self) -> bool:
        """Whether each step sees all the data, with no dropout."""
        return self.batch_size == self.rows.size and not self.model.stochastic

    @property
    def score_period(self) -> int:
        """A step costs about four forward passes of its batch."""
        return max(1, self.rows.size // (4 * self.batch_size))

    @property
    def validation_period(self) -> int | None:
        """Validation adds at most one forward pass of a batch to each step."""
        return None if self.validation is None else -(-self.validation.size // self.batch_size)

    @property
    def fault_messages(self) -> tuple[str, ...]:
        """Bad data are refused before this, except under ``jit``."""
        names = self.model.partition.names
        return "the data are not valid", *(f"params{name} holds NaN or inf" for name in names)

    def for_kernel(self) -> "Training":
        """A loop over the rows keeps few numbers in registers."""
        return dataclasses.replace(self, by_rows=True)

    def start(self, key: Array, restart: Array) -> Start:
        """Draw the weights in standardised coordinates, or convert the given raw ones."""
        net, partition = self.model.net, self.model.partition
        if self.warm is None:
            standard = net.init(key)
            raw = partition.split(self.scaling.fold(net, standard))
        else:
            raw = self.warm
            raw = (
                jax.tree.map(lambda x: jnp.asarray(x)[restart], raw) if self.warm_for_each else raw
            )
            standard = self.scaling.unfold(net, partition.merge(*raw))
        free, fixed = partition.split(standard)
        context = Context(fixed, None if self.scaling.changes_nothing else raw[1])
        faults = [
            ~jnp.asarray(self.valid),
            *(~jnp.isfinite(x).all() for x in jax.tree.leaves(raw[0])),
        ]
        return Start(raw, self.model.encode(free, self.flat), context, jnp.stack(faults))

    def parts(self, context: Context, point: Tree) -> Parts:
        """The parameters for raw data."""
        partition, free = self.model.partition, self.model.decode(point, self.flat)
        if self.scaling.changes_nothing:
            return cast_like(free, partition.like), context.fixed
        raw = self.scaling.fold(self.model.net, partition.merge(free, context.fixed))
        return cast_like(partition.split(raw)[0], partition.like), context.raw

    def problem(self, context: Context, key: Array, time: Array, horizon: Array) -> Problem:
        """This step's batch."""
        rows = self.rows
        if self.batch_size < rows.size:
            rows = take(rows, batch_rows(noise.derive(key, 0), time, rows.size, self.batch_size))
        rows = self.model.with_keys(rows, noise.derive(noise.derive(key, 1), time))
        return Problem(
            loss=lambda point: self._loss(self.parts(context, point), rows),
            fixed=self.fixed,
            cost=self.batch_size,
            params=lambda point: self.model.partition.merge(*self.parts(context, point)),
            time=time,
            horizon=horizon,
            batch=None
            if self.flat
            else Batch(self.model, context.fixed, self.scaling.standardise(rows)),
        )

    def _loss(self, parts: Parts, rows: Rows) -> Array:
        params = self.model.partition.merge(*parts)
        return self.model.mean_loss(params, rows, self.by_rows).astype(working_dtype(parts[0]))

    def score(self, parts: Parts, key: Array) -> Array:
        """The loss on all the data."""
        return self._loss(parts, self.rows)

    def glance(self, parts: Parts, key: Array) -> Array:
        """The loss on all the data, or on one fixed sample of a large set."""
        if self.rows.size <= 2 * _GLANCE_ROWS:
            return self.score(parts, key)
        chosen = batch_rows(key, jnp.int32(0), self.rows.size, _GLANCE_ROWS)
        return self._loss(parts, take(self.rows, chosen))

    def in_score_units(self, loss: Array) -> Array:
        """Undo the scaling of the targets."""
        if self.flat or self.scaling.y is None:
            return loss
        return loss * jnp.square(self.scaling.y.scale).astype(loss.dtype)

    def validate(self, parts: Parts, key: Array) -> Array | None:
        """The loss on the validation data."""
        return None if self.validation is None else self._loss(parts, self.validation)
