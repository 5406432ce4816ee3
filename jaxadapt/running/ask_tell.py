"""`ask_tell`: weight search for objectives that JAX cannot trace."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt import noise, storage
from jaxadapt.methods import weight_search as search
from jaxadapt.methods.base import Problem
from jaxadapt.methods.step_control import judge
from jaxadapt.methods.weight_search import Trial, WeightSearch, comparable, weight_search
from jaxadapt.networks.base import whole_number
from jaxadapt.running import stopping
from jaxadapt.running.options import check_method
from jaxadapt.running.space import Context, Space, make_space
from jaxadapt.running.status import Status
from jaxadapt.running.stopping import Watch
from jaxadapt.tracing.snapshot import holds_user_code
from jaxadapt.trees import Tree, is_traced, ravel, select, unravel, working_dtype

MAX_CANDIDATES = 2**16
_MOST_CHANGE = 2.0  # Of the step size in one round, however many candidates fail.


class Inner(NamedTuple):
    """All that a round needs."""

    space: Space
    method: WeightSearch
    context: Context
    start: Array
    key: Array
    search: search.State
    watch: Watch


class State(NamedTuple):
    """The search between a ``tell`` and the next ``ask``. It saves and loads as it is."""

    params: Tree
    """The best point so far."""
    loss: Any
    """Its loss; inf before the first ``tell``."""
    status: Any
    """What the run would be called if it ended now."""
    evaluations: int
    trial: Tree
    packed: tuple[Array, Array]
    """The inner state's floats and integers. Each array in a call costs microseconds."""


storage.register(State, "AskTellState")


class Form(NamedTuple):
    """The structure of a search."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    candidates: int
    noisy: bool


def _is_float(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _pack(inner: Inner) -> tuple[Array, Array]:
    leaves = jax.tree.leaves(inner)
    words = [jnp.ravel(x).astype(np.uint32) for x in leaves if not _is_float(x)]
    return ravel([x for x in leaves if _is_float(x)]), jnp.concatenate(words)


def _unpack(form: Form, packed: tuple[Array, Array]) -> Inner:
    floats, words = (
        iter(unravel(vector, [x for x in form.leaves if _is_float(x) == wanted]))
        for vector, wanted in zip(packed, (True, False), strict=True)
    )
    return form.tree.unflatten(
        next(floats if _is_float(x) else words).astype(x.dtype) for x in form.leaves
    )


def _propose(form: Form, inner: Inner) -> Trial:
    """A round's trials, along a leading axis. The first may be the current point itself."""
    state, time = inner.search, inner.watch.steps

    def one(index: Array) -> Trial:
        key, own = noise.derive(noise.derive(noise.wrap(inner.key), time), index), state
        if form.candidates - form.noisy > 1 and state.mirror is not None:
            # With no time to wait for a failure, every other trial mirrors the one before it.
            earlier = noise.derive(noise.derive(noise.wrap(inner.key), time), index - 1)
            due = (index - int(form.noisy)) % 2 == 1
            own = state._replace(
                mirror=state.mirror._replace(due=due, key=jax.random.key_data(earlier))
            )
        # Only a round's last unmirrored trial may follow the forecast.
        last = index == form.noisy + (form.candidates - form.noisy - 1) // 2 * 2
        trial = inner.method.propose(
            key, own, jnp.where(last, time, 0) if state.trends else time, inner.space.step_scale
        )
        rescored = (index == 0) & (form.noisy | (time == 0))
        return trial._replace(point=jnp.where(rescored, state.point, trial.point))

    return jax.vmap(one)(jnp.arange(form.candidates, dtype=jnp.int32))


def _report(form: Form, inner: Inner) -> tuple[Array, tuple[Array, Array]]:
    """The loss, the status, the best point and the trials as one vector; and the packed state."""
    flat = inner.watch.is_flat
    best = jnp.where(flat, inner.start, inner.search.point)
    loss = jnp.where(flat, inner.watch.best, inner.search.loss)
    status = inner.watch.label(jnp.where(inner.watch.steps > 0, loss, 0), not form.noisy)
    status = jnp.where(inner.watch.steps > 1, status, np.int32(Status.BUDGET))
    points = jnp.concatenate([best[None], _propose(form, inner).point])
    free = jax.vmap(lambda point: ravel(inner.space.parts(inner.context, point)[0]))(points)
    return jnp.concatenate([jnp.stack([loss, status.astype(loss.dtype)]), free.ravel()]), _pack(
        inner
    )


def _tell(
    form: Form, packed: tuple[Array, Array], losses: Array
) -> tuple[Array, tuple[Array, Array]]:
    inner = _unpack(form, packed)
    method, watch, losses = inner.method, inner.watch, comparable(losses.reshape(-1))
    rescored = form.noisy | (watch.steps == 0)
    before = inner.search._replace(loss=jnp.where(rescored, losses[0], inner.search.loss))
    counted = (jnp.arange(form.candidates) > 0) | ~rescored

    def learn(state: search.State, candidate: tuple) -> tuple[search.State, None]:
        """Judge each trial against the point that it came from, and keep the best."""
        trial, loss, counts = candidate
        new = method.update(state._replace(point=before.point, loss=before.loss), trial, loss)
        point, loss = select(
            new.loss <= state.loss, (new.point, new.loss), (state.point, state.loss)
        )
        return select(counts, new._replace(point=point, loss=loss), state), None

    state, _ = lax.scan(
        learn, before, (_propose(form, inner), losses, counted), unroll=form.candidates <= 2
    )
    if form.candidates > 2 and state.control is not None and before.control is not None:
        size = before.control.step_size
        limited = jnp.clip(state.control.step_size, size / _MOST_CHANGE, size * _MOST_CHANGE)
        state = state._replace(control=state.control._replace(step_size=limited))
    responded = (counted & ~judge(before.loss, losses).level).any()
    watch = watch._replace(best=jnp.where(watch.steps == 0, before.loss, watch.best))
    watch = watch._replace(steps=watch.steps + 1, responded=watch.responded | responded)
    watch = watch.stop(method.has_diverged(state), Status.DIVERGED)
    watch = watch if form.noisy else watch.note(state.loss)
    return _report(
        form, inner._replace(search=select(watch.running, state, inner.search), watch=watch)
    )


def _begin(space: Space, method: WeightSearch, key: Array) -> tuple[Inner, Tree, Array]:
    start = space.start(noise.derive(key, 0))
    problem = Problem(jnp.sum, False, 1, jnp.asarray, jnp.int32(0), scale=space.step_scale)
    state = method.init(start.point, problem)
    # The fixed leaves stay on the host, in the user's tree.
    context, space = start.context._replace(fixed=None), space.without_start()
    words = jax.random.key_data(noise.derive(key, 1))
    return (
        Inner(space, method, context, start.point, words, state, stopping.begin(state.loss)),
        start.parts[1],
        start.faults,
    )


_compiled: tuple[Callable, Callable] = jax.jit(_begin), jax.jit(_report, static_argnums=0)


@functools.lru_cache(maxsize=32)
def _compiled_tell(form: Form) -> Callable:
    return jax.jit(functools.partial(_tell, form))


class AskTell:
    """See `ask_tell`."""

    def __init__(
        self,
        start: Tree,
        method: WeightSearch,
        bounds: Any,
        scale: Tree,
        candidates: int | None,
        noisy: bool,
    ) -> None:
        self._space, self._partition, _ = make_space(start, bounds, scale)
        self._method, self._candidates = method, candidates
        self._dtype = working_dtype(self._partition.like)
        self._begin, self._report = (_begin, _report) if holds_user_code(method) else _compiled
        inner, _, faults = self._begin(self._space, method, noise.wrap(np.zeros(2, np.uint32)))
        self._check(faults)
        leaves, tree = jax.tree.flatten(inner)
        kinds = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        self._form = Form(tree, kinds, candidates or 1, noisy)
        self._sizes = tuple(
            sum(x.size for x in kinds if _is_float(x) == kind) for kind in (True, False)
        )
        self._tell = (_compiled_tell.__wrapped__ if holds_user_code(method) else _compiled_tell)(
            self._form
        )

    def _check(self, faults: Array) -> None:
        if not is_traced(faults) and faults.any():
            raise ValueError(self._space.fault_messages[int(faults.argmax())])

    def init(self, key: Array) -> State:
        """The state before the first trial, which is the start."""
        inner, fixed, faults = self._begin(self._space, self._method, noise.as_key(key))
        self._check(faults)
        return self._state(self._report(self._form, inner), fixed, 0)

    def ask(self, state: State) -> Tree:
        """The next point, as NumPy arrays; with ``candidates``, several along axis 0."""
        return state.trial

    def tell(self, state: State, loss: Any) -> State:
        """The state after hearing the loss of what `ask` gave. NaN or inf marks a failure."""
        shape = () if self._candidates is None else (self._candidates,)
        if not isinstance(loss, float) or shape:
            loss = loss if is_traced(loss) else np.asarray(loss)
            if loss.shape != shape or loss.dtype.kind not in "fiubV":
                wanted = f"{shape[0]} numbers, one for each candidate" if shape else "one number"
                raise TypeError(f"loss must be {wanted}; got {loss!r}")
            with np.errstate(over="ignore"):
                loss = loss.astype(self._dtype)
        else:
            loss = self._dtype.type(
                loss if abs(loss) <= np.finfo(self._dtype).max.item() else np.inf
            )
        if tuple(map(len, state.packed)) != self._sizes:
            raise ValueError("state comes from an ask_tell with another start, method or bounds")
        fixed = self._partition.split(state.params)[1] if self._partition.has_fixed else None
        return self._state(
            self._tell(state.packed, loss), fixed, state.evaluations + self._form.candidates
        )

    def _state(self, outcome: Any, fixed: Tree, evaluations: int) -> State:
        report, packed = outcome
        traced = isinstance(report, jax.core.Tracer)
        report = report if traced else np.array(report)
        points = report[2:].reshape(1 + self._form.candidates, -1)
        params, trial = (
            self._partition.from_vectors(vectors, fixed)
            for vectors in (points[0], points[1] if self._candidates is None else points[1:])
        )
        status = report[1].astype(np.int32) if traced else Status(int(report[1]))
        return State(params, report[0], status, evaluations, trial, packed)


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
    return AskTell(start, checked, bounds, scale, candidates, bool(noisy))
