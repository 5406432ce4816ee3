"""`ask_tell`: weight search for objectives that JAX cannot trace.

`rounds` holds the search. This is its host side, where the cost is that of calling compiled code:
so one vector of words goes in, and one comes out.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise, storage
from jaxadapt.methods.weight_search import WeightSearch, weight_search
from jaxadapt.networks.base import whole_number
from jaxadapt.running import rounds
from jaxadapt.running.options import check_method
from jaxadapt.running.packing import Layout, pack, unpack
from jaxadapt.running.space import Space, make_space
from jaxadapt.running.status import Status
from jaxadapt.tracing.snapshot import holds_user_code
from jaxadapt.trees import Partition, Tree, is_traced, ravel, working_dtype

MAX_CANDIDATES = 2**16

_OTHER_SEARCH = (
    "state comes from an ask_tell with other arguments; if it was loaded from a file, pass "
    "like=search.init(key) to ja.load"
)


class State(NamedTuple):
    """The search between a ``tell`` and the next ``ask``. It saves and loads as it is."""

    params: Tree
    """The best point so far."""
    loss: Any
    """Its loss; inf before the first ``tell``. If noisy, its one loss in the last round."""
    status: Any
    """The `Status` that the run would have if it ended now."""
    evaluations: int
    """How many losses have been told."""
    trial: Tree
    """What ``ask`` gives."""
    words: Any
    """All that the search remembers, packed."""


storage.register(State, "AskTellState")


def _reply(current: rounds.Round) -> Array:
    """The report as floats, then the round itself."""
    return pack((ravel(rounds.report(current)), current))[0]


def _begin(
    key: Array, space: Space, method: WeightSearch, candidates: int, noisy: bool
) -> tuple[Array, Layout, Tree, Array]:
    """The first reply, the layout of a message, the leaves that are not searched, and faults."""
    start = space.start(noise.derive(key, 0))
    first = rounds.begin(noise.derive(key, 1), space, start, method, candidates, noisy)
    _, layout = pack((jnp.zeros(candidates, start.point.dtype), first))
    return _reply(first), layout, start.parts[1], start.faults


def _answer(layout: Layout, message: Array) -> Array:
    """The reply to a message, which is the losses and then the round that they belong to."""
    losses, current = unpack(message, layout)
    return _reply(rounds.advance(current, losses))


def _compile_begin() -> Callable:
    # JAX caches traces by function, and a partial is a fresh one.
    return jax.jit(functools.partial(_begin), static_argnums=(3, 4))


def _compile_answer(layout: Layout) -> Callable:
    return jax.jit(functools.partial(_answer, layout))


_SHARED = functools.cache(_compile_begin), functools.lru_cache(maxsize=32)(_compile_answer)


class AskTell:
    """See `ask_tell`."""

    def __init__(
        self,
        space: Space,
        partition: Partition,
        method: WeightSearch,
        candidates: int | None,
        noisy: bool,
    ) -> None:
        self._space, self._partition = space, partition
        self._count, self._shape = candidates or 1, (candidates,) if candidates else ()
        self._dtype = working_dtype(partition.like)
        self._largest = float(np.finfo(self._dtype).max)
        # A user's schedule or forecaster may read changing state, so its code is never shared.
        begin, answer = (_compile_begin, _compile_answer) if holds_user_code(method) else _SHARED
        self._arguments, self._begin = (space, method, self._count, noisy), begin()
        reply, layout, _ = self._first_reply(noise.wrap(np.zeros(2, np.uint32)))
        self._answer = answer(layout)
        parameters = sum(leaf.size for leaf in partition.free_shapes)
        self._report_size = (2 + (1 + self._count) * parameters) * self._dtype.itemsize // 4
        self._words_shape = (len(reply) - self._report_size,)

    def init(self, key: Array) -> State:
        """The state before the first trial, which is the start."""
        reply, _, fixed = self._first_reply(noise.as_key(key))
        return self._read(reply, fixed, 0)

    def ask(self, state: State) -> Tree:
        """The next point, as NumPy arrays; with ``candidates``, several along axis 0."""
        return state.trial

    def tell(self, state: State, loss: Any) -> State:
        """The state after hearing the loss of what `ask` gave. NaN or inf marks a failure."""
        if not isinstance(state, State):
            raise TypeError(f"tell takes the state and then the loss; got {type(state).__name__}")
        if state.words.shape != self._words_shape:
            raise ValueError(_OTHER_SEARCH)
        parts = self._losses(loss).view(np.uint32), state.words
        on_host = isinstance(parts[0], np.ndarray) and isinstance(parts[1], np.ndarray)
        reply = self._answer(np.concatenate(parts) if on_host else jnp.concatenate(parts))
        return self._read(reply, self._fixed(state), state.evaluations + self._count)

    def _first_reply(self, key: Array) -> tuple[Array, Layout, Tree]:
        reply, layout, fixed, faults = self._begin(key, *self._arguments)
        if not is_traced(faults) and np.asarray(faults).any():
            raise ValueError(self._space.fault_messages[np.asarray(faults).argmax()])
        return reply, layout, fixed

    def _losses(self, loss: Any) -> Any:
        """A vector of the working dtype. What overflows it is a failure."""
        if isinstance(loss, float | np.float32) and not self._shape:  # The usual case, made quick.
            return np.array([loss if abs(float(loss)) <= self._largest else np.inf], self._dtype)
        losses = jnp.asarray(loss) if is_traced(loss) else np.asarray(loss)
        if losses.shape != self._shape or losses.dtype.kind not in "fiubV":
            wanted = f"{self._count} numbers, one a candidate" if self._shape else "one number"
            raise TypeError(f"loss must be {wanted}; got {loss!r}")
        with np.errstate(over="ignore"):
            return losses.astype(self._dtype).reshape(-1)

    def _fixed(self, state: State) -> Tree:
        """The arrays that are not searched, which travel in ``state.params``."""
        if not self._partition.has_fixed:
            return None
        try:
            return self._partition.split(state.params)[1]
        except ValueError:
            raise ValueError(_OTHER_SEARCH) from None

    def _read(self, reply: Any, fixed: Tree, evaluations: int) -> State:
        traced = isinstance(reply, jax.core.Tracer)
        reply = reply if traced else np.array(reply)
        report = reply[: self._report_size].view(self._dtype)
        points = report[2:].reshape(1 + self._count, -1)
        return State(
            self._partition.from_vectors(points[0], fixed),
            report[0],
            report[1].astype(np.int32) if traced else Status(int(report[1])),
            evaluations,
            self._partition.from_vectors(points[1:] if self._shape else points[1], fixed),
            reply[self._report_size :],
        )


def ask_tell(
    start: Tree | Callable[[Array], Tree],
    method: WeightSearch = weight_search(),
    bounds: tuple[Tree, Tree] | None = None,
    *,
    scale: Tree = None,
    candidates: int | None = None,
    noisy: bool = False,
) -> AskTell:
    """Weight search that you drive: ask for a point, evaluate it any way you like, tell the loss.

    Args:
        start: As in `minimize`.
        method: As in `minimize`.
        bounds: As in `minimize`.
        scale: As in `minimize`.
        candidates: Ask for this many points at a time, for parallel simulators. Each searched leaf
            then has a leading axis, and ``tell`` takes as many losses.
        noisy: Set this if the same point can give different losses, or one lucky draw will block
            all progress. The first candidate (of 2 by default) is then the current point again.
            Evaluate a round's candidates with the same seed, and take a new seed for each round.

    >>> search = ja.ask_tell(np.zeros(3), bounds=(-1, 1))
    >>> state = search.init(jax.random.key(0))
    >>> for _ in range(500):
    ...     state = search.tell(state, np.sum((search.ask(state) - [0.5, 2, -2]) ** 2))
    >>> np.allclose(state.params, [0.5, 1, -1], atol=1e-2)
    True
    """
    checked: Any = jax.tree.map(lambda x: x.reshape(()), check_method(method, networks=False))
    if checked.feasible is not None:
        raise ValueError("ask_tell takes no feasible set: tell it a loss of inf for such a point")
    if noisy or candidates is not None:
        candidates = whole_number(
            2 if candidates is None else candidates, "candidates", 1 + bool(noisy), MAX_CANDIDATES
        )
    space, partition, _ = make_space(start, bounds, scale)
    return AskTell(space, partition, checked, candidates, bool(noisy))
