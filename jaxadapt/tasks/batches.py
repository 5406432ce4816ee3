"""The task of `fit` on an iterable: `Supervised`, with its steps' rows in a window of batches.

The task holds a sample of the data, which sets the scaling and stands for all of it in scores. Step
t learns from slot ``t % slots`` of the window, which the host fills again between chunks of time.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxadapt.engines.compiler import own_settings
from jaxadapt.networks.base import Network, Pattern
from jaxadapt.networks.batch import Rows, Ticks
from jaxadapt.tasks import models
from jaxadapt.tasks.loader import Loader, stretched
from jaxadapt.tasks.samples import Samples
from jaxadapt.tasks.supervised import Supervised, aligned_empty, supervised
from jaxadapt.trees import pytree, size_in_bytes

_WINDOW_BYTES, _MOST_SLOTS = 2**24, 256  # Enough steps to hide the cost of a call.
_GROWTH = 1.25  # Room for still longer sequences, as each new length compiles anew.


@pytree
class Batched(Supervised):
    """A task whose ``rows`` are only a sample, and whose steps read the window."""

    window: Rows = dataclasses.field(kw_only=True)
    """With a leading axis of slots."""

    @property
    def noisy(self) -> bool:
        """Each step has a batch of its own."""
        return True

    def trace_user_code(self) -> None:
        """The window may hold longer sequences than the sample."""

    def rows_at(self, key: Array, time: Array) -> Rows:
        """The rows in this step's slot."""
        return jax.tree.map(
            lambda leaf: lax.dynamic_index_in_dim(leaf, time % len(leaf), keepdims=False),
            self.window,
        )


class Window:
    """The next batches on the host, in arrays that are written over again and again."""

    def __init__(self, loader: Loader, sample: Supervised) -> None:
        self.size = max(len(batch.x) for batch in loader.sample)
        self.stop = 0
        """The first step that has no batch yet."""
        self._net, self._like = loader.net, sample.rows
        self._pieces = _pieces(loader.batches, self.size)
        self._next: Samples | None = None
        self._ticks = sample.rows.patterns.x.shape[1] if loader.net.sequential else 0
        each = size_in_bytes((sample.rows.patterns.x, sample.rows.targets)) / sample.rows.size
        self._slots = max(1, min(int(_WINDOW_BYTES / (each * self.size)), _MOST_SLOTS))
        self.rows = self._allocated()

    def _allocated(self) -> Rows:
        def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
            array = aligned_empty((self._slots, self.size, *shape), dtype)
            array[...] = 0
            return array

        x, y = self._like.patterns.x, self._like.target_values
        weights = zeros((), jax.dtypes.canonicalize_dtype(float))
        if not self._net.sequential:
            return Rows(Pattern(zeros(x.shape[1:], x.dtype)), zeros(y.shape[1:], y.dtype), weights)
        outputs = y.shape[1] + self._ticks - x.shape[1]
        return Rows(
            Pattern(zeros((self._ticks, *x.shape[2:]), x.dtype), length=zeros((), np.int32)),
            Ticks(zeros((outputs, *y.shape[2:]), y.dtype), zeros((outputs,), bool)),
            weights,
        )

    def fill(self, horizon: float = math.inf) -> None:
        """Read on, until the last slot or the ``horizon``. Only the new slots are then valid."""
        first = self.stop
        while self.stop < min(horizon, (first // self._slots + 1) * self._slots):
            self._next = batch = self._next or next(self._pieces, None)
            if batch is None:
                return
            if self._net.sequential and batch.x.shape[1] > self._ticks:
                if self.stop > first:  # The slots before it are learnt from first.
                    return
                self._ticks = math.ceil(_GROWTH * batch.x.shape[1])
                self.rows = self._allocated()
            self._write(self.stop % self._slots, batch)
            self.stop, self._next = self.stop + 1, None

    def _write(self, slot: int, batch: Samples) -> None:
        """A short batch is made up with rows of no weight."""
        x, y, lengths, counted = stretched(batch, self._ticks) if self._net.sequential else batch
        if self._net.sequential:
            y, counted = Ticks(y, counted), counted.any(1)
        weights = counted * (self.size / np.count_nonzero(counted))
        rows = Rows(Pattern(x, length=lengths), y, weights)
        for slots, leaf in zip(*map(jax.tree.leaves, (self.rows, rows)), strict=True):
            slots[slot, : len(x)] = leaf
            if len(x) < self.size:
                slots[slot, len(x) :] = 0 if slots is self.rows.weights else leaf[:1]


def _pieces(batches: Iterator[Samples], size: int) -> Iterator[Samples]:
    """The batches, with any that has more than ``size`` rows cut into equal pieces."""
    for batch in batches:
        count = -(-len(batch.x) // size)
        if count == 1:
            yield batch
            continue
        for number in range(count):
            piece = Samples(*(None if part is None else part[number::count] for part in batch))
            if piece.counted.any():
                yield piece


@own_settings()
def on_batches(
    net: Network,
    source: Any,
    limit: int | None,
    *,
    batch_size: int | None,
    sample_weight: Any,
    **settings: Any,
) -> tuple[Supervised, Window]:
    """The task, and its window with the first batches. The ``settings`` are of `supervised`."""
    models.check_network(net, settings["loss"])
    loader = Loader(net, settings["loss"], settings["params"], settings["trainable"], source, limit)
    if batch_size is not None:
        raise ValueError("batch_size is for arrays; with batches, each is learnt from as it comes")
    if sample_weight is not None:
        raise ValueError(
            "sample_weight is for arrays; with batches, draw each row as often as its weight says, "
            "or mask its target"
        )
    task = supervised(net, *loader.joined_sample(), **settings)
    window = Window(loader, task)
    loader.sample.clear()
    window.fill()
    fields: dict[str, Any] = vars(task) | {"batch_size": window.size}
    return Batched(**fields, window=window.rows), window
