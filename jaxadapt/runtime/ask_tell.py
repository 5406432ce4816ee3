"""The host's side of `ask_tell`; `search.rounds` has the search.

Each array in a compiled call costs microseconds, so one vector of 32-bit words goes in, and one
comes out.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise, storage
from jaxadapt.core import BlackBox
from jaxadapt.engines.jaxpr import cache
from jaxadapt.runtime.packing import Layout, pack, unpack
from jaxadapt.search import rounds
from jaxadapt.search.status import Status
from jaxadapt.storage.pickles import moved
from jaxadapt.tasks.space import Space
from jaxadapt.trees import Partition, Tree, is_traced, plain, ravel, shapes, working_dtype

_VERSION = np.uint32(0x7FC00002)
"""The first of a state's words, from version 2 on. As a float it is NaN, which none began with."""

_OTHER_SEARCH = (
    "state comes from an ask_tell with other arguments; if it was loaded from a file, pass "
    "like=search.init(key) to ja.load"
)


class AskTellState(NamedTuple):
    """The search between a ``tell`` and the next ``ask``. It saves and loads as it is."""

    params: Tree
    """The best point so far; if noisy, the search's estimate of it."""
    loss: Any
    """Its loss; inf before the first ``tell``. If noisy, the last candidate's loss."""
    status: Any
    """The `Status` that the run would have if it ended now."""
    evaluations: int
    """How many losses have been told."""
    trial: Tree
    """What ``ask`` gives."""
    words: Any
    """All that the search remembers, packed."""

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self._fields[:4])
        return f"AskTellState({', '.join(shown)})"


storage.register(AskTellState, "AskTellState")
moved("jaxadapt.running.ask_tell", State=AskTellState)


def _fingerprint(current: rounds.Round) -> Array:
    """A word that differs between searches, unless only their starts do."""
    setup, (_, layout) = current.setup, pack(current)
    form = [type(setup.method).__name__, setup.space.outline.names, setup.candidates, setup.noisy]
    form += [(leaf.shape, leaf.dtype.name) for leaf in layout.leaves]
    words, _ = pack((np.uint32(zlib.crc32(repr(form).encode())), setup.space, setup.method))
    multipliers = noise.bits(noise.wrap(np.zeros(2, np.uint32)), words.shape) | np.uint32(1)
    return jnp.sum((words ^ (words >> 16)) * multipliers, dtype=np.uint32)


def _reply(current: rounds.Round, fingerprint: Array) -> Array:
    """The report as floats, then the round itself."""
    return pack((ravel(rounds.report(current)), _VERSION, fingerprint, current))[0]


def _begin(
    key: Array, space: Space, method: BlackBox, candidates: int, noisy: bool
) -> tuple[Array, Layout, Tree, Array]:
    """The first reply, the layout of a message, the leaves that are not searched, and faults."""
    start = space.start(noise.derive(key, 0))
    first = rounds.begin(noise.derive(key, 1), space, start, method, candidates, noisy)
    fingerprint = _fingerprint(first)
    _, layout = pack((jnp.zeros(candidates, start.point.dtype), _VERSION, fingerprint, first))
    return _reply(first, fingerprint), layout, start.parts[1], start.faults


def _answer(layout: Layout, message: Array) -> Array:
    """The reply to a message, which is the losses and then the round that they belong to."""
    losses, _, fingerprint, current = unpack(message, layout)
    return _reply(rounds.tell(current, losses), fingerprint)


# The method is only a key of the cache, so that one that holds users' code is compiled afresh.
@cache.reused
def _compile_begin(method: BlackBox) -> Callable:
    return jax.jit(functools.partial(_begin), static_argnums=(3, 4))


@cache.reused
def _compile_answer(method: BlackBox, layout: Any) -> Callable:
    return jax.jit(functools.partial(_answer, layout))


class AskTell:
    """See `ask_tell`."""

    def __init__(
        self,
        space: Space,
        partition: Partition,
        method: BlackBox,
        candidates: int | None,
        noisy: bool,
        remake: Callable[[], AskTell],
    ) -> None:
        self._space, self._partition, self._remake = space, partition, remake
        self._count, self._shape = candidates or 1, (candidates,) if candidates else ()
        self._dtype = working_dtype(partition.like)
        self._largest = float(np.finfo(self._dtype).max)
        method = jax.tree.map(lambda setting: setting.reshape(()), method)
        self._settings, self._noisy = (method, self._count, noisy), noisy
        self._begin = _compile_begin(shapes(method))
        reply, layout, _ = self._first_reply(noise.wrap(np.zeros(2, np.uint32)), space)
        self._answer = _compile_answer(shapes(method), layout)
        self._parameters = parameters = sum(leaf.size for leaf in partition.free_shapes)
        self._report_size = (2 + (1 + self._count) * parameters) * self._dtype.itemsize // 4
        self._words_shape = (len(reply) - self._report_size,)
        self._fingerprint = None if is_traced(reply) else np.asarray(reply)[self._report_size + 1]
        # The words of the state that was last asked, and of one that was asked more than once.
        self._asked: Any = None
        self._repeated: Any = None
        self._unasked: Any = None  # Those of the state that followed it, until that is asked.

    def __reduce__(self) -> tuple[Callable, tuple]:
        return self._remake, ()

    def init(self, key: Array) -> AskTellState:
        """The state before the first trial, which is the start."""
        reply, _, frozen = self._first_reply(noise.as_key(key), self._space)
        return self._read(reply, frozen, 0)

    def ask(self, state: AskTellState) -> Tree:
        """The next point, as NumPy arrays; with ``candidates``, several along axis 0."""
        if not isinstance(state.words, jax.core.Tracer):
            self._repeated = state.words if state.words is self._asked else None
            self._asked, self._unasked = state.words, None
        return state.trial

    def tell(self, state: AskTellState, loss: Any) -> AskTellState:
        """The state after hearing the loss of what `ask` gave. NaN or inf marks a failure."""
        if not isinstance(state, AskTellState):
            raise TypeError(f"tell takes the state and then the loss; got {type(state).__name__}")
        if not isinstance(state.words, jax.core.Tracer) and state.words[0] != _VERSION:
            return self._migrate(state, self._losses(loss))
        if state.words.shape != self._words_shape or self._is_foreign(state.words):
            raise ValueError(_OTHER_SEARCH)
        if state.words is self._unasked:
            raise ValueError(
                "ask gives the same point until its loss is told, so this loss belongs to an "
                "earlier trial. To evaluate several points at once, pass candidates= to ask_tell."
            )
        parts = self._losses(loss).view(np.uint32), state.words
        on_host = isinstance(parts[0], np.ndarray) and isinstance(parts[1], np.ndarray)
        reply = self._answer(np.concatenate(parts) if on_host else jnp.concatenate(parts))
        new = self._read(reply, self._frozen(state), state.evaluations + self._count)
        if state.words is self._repeated and isinstance(new.words, np.ndarray):
            self._unasked = new.words
        return new

    def _is_foreign(self, words: Any) -> bool:
        known = self._fingerprint is not None and not isinstance(words, jax.core.Tracer)
        return known and words[1] != self._fingerprint

    def _migrate(self, state: AskTellState, losses: np.ndarray) -> AskTellState:
        """Go on from a state of version 1: from its best point, with the step size learnt anew."""
        key = noise.derive(noise.wrap(np.asarray(state.words[-2:])), state.evaluations)
        try:
            frozen = self._partition.split(state.params)[1]
            best, trials = (ravel(self._partition.split(t)[0]) for t in (state.params, state.trial))
        except ValueError:
            raise ValueError(_OTHER_SEARCH) from None
        if trials.size != self._count * best.size or best.size != self._parameters:
            raise ValueError(_OTHER_SEARCH)
        losses = np.where(np.isfinite(losses), losses, np.inf)
        free, lowest = self._partition.split(state.params)[0], np.asarray(state.loss)
        if not self._noisy and losses.min() < lowest:
            index, lowest = losses.argmin() if self._shape else ..., losses.min()
            free = jax.tree.map(lambda leaf: leaf[index], self._partition.split(state.trial)[0])
        reply, _, _ = self._first_reply(
            key, dataclasses.replace(self._space, initial=(ravel(free), frozen))
        )
        new = self._read(reply, frozen, state.evaluations)
        if self._noisy:
            return new._replace(loss=losses[0], evaluations=state.evaluations + self._count)
        known = np.where(np.arange(self._count) == 0, lowest, np.inf)
        return self.tell(new, known.reshape(self._shape))

    def _first_reply(self, key: Array, space: Space) -> tuple[Array, Layout, Tree]:
        reply, layout, frozen, faults = self._begin(key, space, *self._settings)
        if not is_traced(faults) and np.asarray(faults).any():
            raise ValueError(self._space.fault_messages[np.asarray(faults).argmax()])
        return reply, layout, frozen

    def _losses(self, loss: Any) -> Any:
        """A vector of the working dtype. What overflows it is a failure."""
        if isinstance(loss, float | np.float32) and not self._shape:  # The usual case, made quick.
            return np.array([loss if abs(float(loss)) <= self._largest else np.inf], self._dtype)
        losses = jnp.asarray(loss) if is_traced(loss) else np.asarray(plain(loss))
        if losses.shape != self._shape or losses.dtype.kind not in "fiubV":
            wanted = f"{self._count} numbers, one a candidate" if self._shape else "one number"
            raise TypeError(f"loss must be {wanted}; got {loss!r}")
        with np.errstate(over="ignore"):
            return losses.astype(self._dtype).reshape(-1)

    def _frozen(self, state: AskTellState) -> Tree:
        """The arrays that are not searched, which travel in ``state.params``."""
        if not self._partition.has_frozen:
            return None
        try:
            return self._partition.split(state.params)[1]
        except ValueError:
            raise ValueError(_OTHER_SEARCH) from None

    def _read(self, reply: Any, frozen: Tree, evaluations: int) -> AskTellState:
        traced = isinstance(reply, jax.core.Tracer)
        reply = reply if traced else np.array(reply)
        report = reply[: self._report_size].view(self._dtype)
        points = report[2:].reshape(1 + self._count, -1)
        return AskTellState(
            self._partition.from_vectors(points[0], frozen),
            report[0],
            report[1].astype(np.int32) if traced else Status(int(report[1])),
            evaluations,
            self._partition.from_vectors(points[1:] if self._shape else points[1], frozen),
            reply[self._report_size :],
        )
