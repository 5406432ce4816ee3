"""A user's iterable of ``(x, y)`` batches, as checked samples that all have one form."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.networks import padding
from jaxadapt.networks.base import Network
from jaxadapt.networks.losses import LossFunction
from jaxadapt.tasks import models, samples
from jaxadapt.tasks.data import Checks
from jaxadapt.tasks.models import ModelShapes, Trainable
from jaxadapt.tasks.samples import Samples
from jaxadapt.trees import Tree, is_traced

# The sample ends with the batch that reaches any of these.
_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_BATCHES = 8192, 2**25, 1024
_SMALL_BYTES, _GROUP = 2**17, 32  # Checking such a batch alone takes longer than copying it.

_USAGE = (
    "pass x and y as two arguments, or with no y, an iterable of (x, y) batches, such as a list or "
    "a generator"
)
UNDER_JIT = "batches cannot be read under jit or vmap; call from plain Python, or pass x and y"


class Loader:
    """Reads batches in the caller's thread. An iterator is read no further than its ``limit``."""

    def __init__(
        self,
        net: Network,
        loss: LossFunction,
        params: Tree,
        trainable: Trainable,
        source: Any,
        limit: int | None,
    ) -> None:
        self.net, self._loss, self._trainable, self._source = net, loss, trainable, source
        self._params = models.one_start(net, params)[0]
        self._shaped: ModelShapes | None = None
        self._first: Samples | None = None
        self._is_causal = net.recurrent
        if is_traced((params, jnp.zeros(()))):
            raise ValueError(UNDER_JIT)
        try:
            items = iter(source)
        except TypeError as error:
            advice = "; call it to get one" * callable(source)
            raise TypeError(f"{_USAGE}; got a {type(source).__name__}{advice}") from error
        self._repeats = items is not source
        first_pass = self._checked(
            enumerate(items if self._repeats else itertools.islice(items, limit))
        )
        read = _until_full(first_pass)
        if not read:
            raise ValueError(
                f"x gave no batch with a target; {_USAGE}, and not one that is used up"
            )
        self.sample = read
        """The first batches; of a list, which may be sorted, batches from all over it."""
        if isinstance(source, Sequence) and len(source) > len(read):
            numbers = np.linspace(0, len(source) - 1, len(read)).astype(int).tolist()
            self.sample = _until_full(self._checked((n, source[n]) for n in numbers)) or read
        # Each is let go once it has been learnt from.
        read = read[::-1]
        self.batches = itertools.chain(
            (read.pop() for _ in range(len(read))), first_pass, self._later_passes()
        )

    @property
    def shaped(self) -> ModelShapes:
        """The model, for patterns like those of the first batch."""
        assert self._shaped is not None
        return self._shaped

    def _later_passes(self) -> Iterator[Samples]:
        while self._repeats:
            self._repeats = False  # Until this pass proves not to be empty.
            for batch in self._checked(enumerate(self._source)):
                self._repeats = True
                yield batch

    def _checked(self, items: Iterable[tuple[int, Any]]) -> Iterator[Samples]:
        for group in _groups(items):
            (number, item), *others = group
            if (first := self._read(number, item)) is not None:
                yield first
            # A single pattern may pass for a batch, but would not once it is joined to others.
            has_rows = others and first and len(first.x) == len(item[0])
            joined = self._read_together(others) if has_rows else []
            yield from joined or filter(None, itertools.starmap(self._read, others))

    def _read(self, number: int, item: Any) -> Samples | None:
        """``None`` if every target is masked."""
        with _in_batch(number):
            given = samples.read(self.net, *_pair(item))
            if given.counted is not None and not given.counted.any():
                return None
            return self._check(jax.tree.map(np.asarray, given))

    def _read_together(self, group: list[tuple[int, Any]]) -> list[Samples]:
        """Batches of one shape, by one check. If it fails, each must be read alone to find why."""
        x, y = (np.concatenate([item[side] for _, item in group]) for side in (0, 1))
        try:
            whole = self._check(samples.read(self.net, x, y))
        except TypeError, ValueError:
            return []
        parts = (
            [None] * len(group) if part is None else part.reshape(len(group), -1, *part.shape[1:])
            for part in whole
        )
        return list(map(Samples, *parts, strict=True))

    def _check(self, given: Samples) -> Samples:
        if self._shaped is None:
            self._shaped = models.read_model(
                self.net, self._loss, self._params, self._trainable, given.x
            )
        shaped, checks = self._shaped_for(given), Checks()
        aligned = samples.align(shaped.model, shaped.output.shape, given, checks)
        rows = models.rows_for(shaped, aligned, None, checks)
        checks.finite(rows.patterns.x, "x")
        batch = _completed(self.net, aligned, rows.target_values)
        if self._first is None:
            models.check_model(shaped, self._params, rows, checks)
            self._first, self._target_dtype = (
                jax.tree.map(np.array, batch),
                rows.target_values.dtype,
            )
        self._check_like("y", batch.y, self._first.y, self._target_dtype)
        return batch

    def _shaped_for(self, given: Samples) -> ModelShapes:
        shaped, first = self.shaped, given if self._first is None else self._first
        self._check_like("x", given.x, first.x, shaped.x_dtype)
        if given.lengths is None and given.x.shape[1:] == first.x.shape[1:]:
            return shaped
        if not self._is_causal:
            longer = max(given.x, first.x, key=lambda x: x.shape[1])
            models.check_causal(shaped, self._params, longer[0], Checks())
            self._is_causal = True
        output = (given.x.shape[1], *shaped.output.shape[1:])
        return shaped._replace(output=jax.ShapeDtypeStruct(output, shaped.output.dtype))

    def _check_like(self, name: str, array: np.ndarray, first: np.ndarray, dtype: Any) -> None:
        free = 1 + self.net.sequential
        if array.shape[free:] != first.shape[free:]:
            raise ValueError(
                f"{name} has shape {array.shape}, but in the first batch it had {first.shape}; "
                f"batches may differ only in their rows{' and ticks' * self.net.sequential}"
            )
        if not jnp.issubdtype(dtype, jnp.floating) and (array != array.astype(dtype)).any():
            raise ValueError(f"{name} does not fit {dtype}, which it held in the first batch")

    def joined_sample(self) -> tuple[Any, Any]:
        """The sample as one ``x`` and one ``y``, masked where they are padded."""
        batches = self.sample
        if self.net.sequential:
            ticks = max(batch.x.shape[1] for batch in batches)
            batches = [stretched(batch, ticks) for batch in batches]
        x, y, lengths, counted = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        if lengths is None:
            return x, _masked(y, counted)
        counted[:, : self.net.warm_up] = True  # The warm-up needs no mask.
        return _masked(x, padding.within(lengths, x.shape[1])), _masked(y, counted)


def _completed(net: Network, aligned: Samples, targets: Any) -> Samples:
    """With no part left out, and the targets shaped like those that the loss takes."""
    x, y, lengths, counted = aligned
    if counted is None:
        counted = np.ones(targets.shape[: 1 + net.sequential], bool)
        if net.sequential:
            counted[:, : net.warm_up] = False
    if lengths is None and net.sequential:
        lengths = np.full(len(x), x.shape[1], np.int32)
    return Samples(x, y.reshape(targets.shape), lengths, counted)


def stretched(batch: Samples, ticks: int) -> Samples:
    """A batch of sequences, padded to so many ticks."""
    x, y, lengths, counted = batch
    if x.shape[1] == ticks:
        return batch
    x, y = (padding.repeat_last(values, lengths, ticks) for values in (x, y))
    return Samples(x, y, lengths, np.pad(counted, ((0, 0), (0, ticks - counted.shape[1]))))


def _masked(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    if kept.all():
        return values
    mask = ~kept.reshape(*kept.shape, *(1,) * (values.ndim - kept.ndim))
    return np.ma.masked_array(values, np.broadcast_to(mask, values.shape))


def _until_full(batches: Iterator[Samples]) -> list[Samples]:
    """Copies of the first batches, since a loader may write each one over the last."""
    kept, rows, size = [], 0, 0
    for batch in batches:
        kept.append(Samples(*(part if part is None else part.copy() for part in batch)))
        rows, size = rows + len(batch.x), size + batch.x.nbytes + batch.y.nbytes
        if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES or len(kept) >= _SAMPLE_BATCHES:
            break
    return kept


def _form(item: Any) -> tuple | None:
    """The shapes and dtypes of a small batch of plain arrays; ``None`` for any other."""
    if not isinstance(item, tuple | list) or [type(part) for part in item] != [np.ndarray] * 2:
        return None
    x, y = item
    is_small = x.ndim and y.ndim and x.nbytes + y.nbytes <= _SMALL_BYTES
    return (x.shape, x.dtype, y.shape, y.dtype) if is_small else None


def _groups(items: Iterable[tuple[int, Any]]) -> Iterator[list[tuple[int, Any]]]:
    """Numbered batches, with copies of small ones of one form in groups, and any other alone."""
    for form, alike in itertools.groupby(items, lambda numbered: _form(numbered[1])):
        if form is None:
            yield from ([one] for one in alike)
            continue
        copies = ((number, (x.copy(), y.copy())) for number, (x, y) in alike)
        while True:
            group: list = []
            try:
                group.extend(itertools.islice(copies, _GROUP))
            except Exception:  # The batches before a failure are still learnt from.
                yield from filter(None, [group])
                raise
            if not group:
                break
            yield group


def _pair(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        count = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise TypeError(f"{_USAGE}; it gave a {type(item).__name__}{count}")
    if is_traced(item):
        raise ValueError(UNDER_JIT)
    return item[0], item[1]


@contextlib.contextmanager
def _in_batch(number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note(
            f"This is batch {number}. With no y, each item of x is a pair (x, y), with the "
            "patterns along the first axis of both."
        )
        raise
