"""A learner on a stream: each sample is the problem of one step, and there is no end."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt import noise, storage
from jaxadapt.core import BlackBox, Method, Problem
from jaxadapt.engines.compiler import full_precision
from jaxadapt.engines.jaxpr import cache
from jaxadapt.networks.activations import BUILT_IN, Activation
from jaxadapt.networks.base import Network, Pattern
from jaxadapt.networks.batch import Batch, Model, Rows, Ticks
from jaxadapt.networks.losses import Loss, LossFunction
from jaxadapt.networks.padding import is_ragged, listed
from jaxadapt.search.status import Status
from jaxadapt.storage.pickles import moved
from jaxadapt.tasks import data, models, samples
from jaxadapt.tasks.samples import Samples
from jaxadapt.tasks.trainable import Trainable
from jaxadapt.trees import Tree, canonical, is_array, shapes, working_dtype

_FOREIGN_STATE = (
    "state belongs to another method, network, loss or trainable; call init(key, state.params) to "
    "switch"
)
_ENDLESS_TARGETS = (
    "an endless sequence needs a target at each tick; for fewer, pass separate sequences, of shape "
    "(patterns, ticks, inputs)"
)


class Past(NamedTuple):
    """The last ticks of an endless sequence."""

    inputs: Array
    activities: Array
    """From before the first of those inputs to after the last."""


class OnlineState(NamedTuple):
    """A learner between two samples. It saves and loads as it is."""

    params: Tree
    search: list[Array]
    """The leaves of the method's state."""
    key: Array
    steps: Array
    past: Past | None
    owner: Array | None = None
    """A hash of the network, loss, kind of method and trained leaves; format 1 lacks it."""


storage.register(Past, "OnlinePast")
storage.register(OnlineState, "OnlineState", as_saved=("owner",))
moved("jaxadapt.running.online", State=OnlineState, Past=Past)


class OnlineInfo(NamedTuple):
    """What an update reports."""

    loss: Array
    """The mean loss on the sample, from before the update."""
    output: Array
    """The prediction for the sample, from before the update."""
    status: Array
    """``BUDGET`` if all is well. After ``DIVERGED`` or ``INVALID`` the state is unchanged."""


def _problem(method: Method, batch: Batch, time: Array) -> Problem:
    def params(point: Tree) -> Tree:
        return batch.params(batch.model.decode(point))

    def loss(point: Tree) -> Array:
        return batch.model.mean_loss(params(point), batch.rows, layout).astype(working_dtype(point))

    layout: Any = "scalars" if isinstance(method, BlackBox) else "arrays"
    return Problem(loss, params, time, noisy=True, cost=batch.rows.size, batch=lambda: batch)


def _start(method: Method, batch: Batch, free: Tree) -> Any:
    point = batch.model.encode(free)
    return method.init(point, _problem(method, batch, jnp.int32(0)))


class _Lesson(NamedTuple):
    """What is learnt, whatever the method."""

    net: Network
    loss: LossFunction
    trainable: tuple[Any, tuple]
    """The structure and the leaves of ``trainable``, which can be hashed."""

    def read_model(self, params: Tree, x: Any) -> models.ModelShapes:
        """The model, for patterns like ``x``."""
        return models.read_model(
            self.net, self.loss, params, jax.tree.unflatten(*self.trainable), x
        )


def _owner(lesson: _Lesson, model: Model, method: Method) -> np.uint32:
    """By names alone, which outlast an upgrade and an edit of a user's function."""

    def name(part: Any) -> str:
        if isinstance(part, Activation):
            return repr(part) if part in BUILT_IN.values() else "own"
        return repr(part) if isinstance(part, Loss | int | tuple | None) else "own"

    fields = [value for field, value in vars(lesson.net).items() if field != "initialiser"]
    trained = model.partition.names if lesson.trainable[1] else ()
    names = [*map(name, [*fields, lesson.loss]), method.name, *trained]
    return np.uint32(zlib.crc32(" ".join(names).encode()))


def migrate(method: Method, state: OnlineState) -> OnlineState:
    """Go on from a state of 0.1.0's weight search: from its point, with the step size learnt anew.

    Its leaves began with the point, its loss, the step's control, and the key of the last trial.
    """
    shapes = [np.shape(leaf) for leaf in state.search[:8]]
    if method.name != "weight_search" or shapes[1:] != [(), (), *shapes[:1], (), (), (), (2,)]:
        return state
    unknown = Problem(jnp.sum, jnp.asarray, state.steps, noisy=True)  # No loss is called.
    return state._replace(search=jax.tree.leaves(method.init(state.search[0], unknown)))


def _read(
    lesson: _Lesson, state: OnlineState, given: Samples, checks: data.Checks
) -> tuple[Model, Rows, bool]:
    """Check a sample. Also says whether it continues an endless sequence."""
    net, (x, y, *_) = lesson.net, given
    continues = state.past is not None and x.ndim < 3
    if continues and net.warm_up:
        raise ValueError("an endless sequence has no warm-up; make the network with warm_up=0")
    x, y = (x[None], y[None]) if continues else (x, y)
    given = given._replace(x=data.patterns(net, x, "x"), y=y)
    shaped = lesson.read_model(state.params, given.x)
    rows = models.checked_rows(shaped, state.params, given, checks)
    if continues and isinstance(rows.targets, Ticks):
        raise ValueError(_ENDLESS_TARGETS)
    return shaped.model, rows, continues


def _continue(batch: Batch, params: Tree, past: Past) -> tuple[Array, Past, Batch]:
    """Run new ticks; return their outputs, the new past, and a batch to learn from.

    That batch replays the past as a warm-up, so that credit for the new losses can reach it.
    """
    net: Any = batch.model.net  # A recurrent one, since there is a past.
    [x], targets = batch.rows.patterns.x, batch.rows.targets
    output, activities = net.run(params, Pattern(x, activity=past.activities[-1]))
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), past, Past(x, activities))
    lookback = len(past.inputs)
    model = dataclasses.replace(batch.model, net=dataclasses.replace(net, warm_up=lookback))
    targets = jnp.concatenate([jnp.repeat(targets[:, :1], lookback, 1), targets], 1)
    rows = Rows(Pattern(both.inputs[None], activity=past.activities[:1]), targets)
    return output, jax.tree.map(lambda part: part[len(x) :], both), Batch(model, batch.frozen, rows)


@full_precision()
def _update(
    lesson: _Lesson, method: Method, state: OnlineState, given: Samples
) -> tuple[OnlineState, OnlineInfo]:
    checks, state = data.Checks(), migrate(method, state)
    model, rows, continues = _read(lesson, state, given, checks)
    if state.owner is not None:
        checks.valid &= state.owner == _owner(lesson, model, method)
    free, frozen = model.partition.split(state.params)
    key = noise.derive(noise.wrap(state.key), state.steps)
    batch = sample = Batch(model, frozen, model.with_keys(rows, noise.derive(key, 0)))
    past: Past | None = state.past
    if continues and past is not None:
        output, past, batch = _continue(sample, state.params, past)
    else:
        output = lesson.net.apply(state.params, rows.patterns.x)
    score = sample.mean_score(output[None] if continues else output)

    like = jax.eval_shape(lambda: _start(method, batch, free))
    if [np.shape(leaf) for leaf in state.search] != [leaf.shape for leaf in jax.tree.leaves(like)]:
        raise ValueError(_FOREIGN_STATE)
    search = jax.tree.unflatten(jax.tree.structure(like), state.search)
    search, info = method.step(noise.derive(key, 1), search, _problem(method, batch, state.steps))

    status = jnp.select(
        [~jnp.asarray(checks.valid), info.diverged | ~jnp.isfinite(score)],
        [np.int32(Status.INVALID), np.int32(Status.DIVERGED)],
        np.int32(Status.BUDGET),
    )
    moved = optax.tree.cast_like(model.decode(method.answer(search)), free)
    free, leaves, steps, past = optax.tree.where(
        status == np.int32(Status.BUDGET),
        (moved, jax.tree.leaves(search), state.steps + 1, past),
        (free, state.search, state.steps, state.past),
    )
    # `Online.update` puts back what never changes, as each result of a call costs microseconds.
    new = OnlineState(model.partition.merge(free, frozen), leaves, None, steps, past)  # type: ignore[arg-type]
    return new, OnlineInfo(score, output, status)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Object:
    """A leaf of the parameters that is not an array, disguised so that it can pass ``jit``."""

    value: Any


def _hide(state: OnlineState) -> OnlineState:
    hidden = jax.tree.map(lambda leaf: leaf if is_array(leaf) else _Object(leaf), state.params)
    return state._replace(params=hidden)


def _show(state: OnlineState) -> OnlineState:
    params = jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, _Object) else leaf,
        state.params,
        is_leaf=lambda node: isinstance(node, _Object),
    )
    return state._replace(params=params)


@cache.reused
def _compile(lesson: _Lesson, method: Method) -> Callable:
    """One program does all the work of an update, checks included, so that a call is cheap.

    The method is only a key of the cache, so that one that holds users' code is compiled afresh.
    """
    if not cache.holds_user_code(lesson.net):  # Then every leaf of the parameters is an array.
        return jax.jit(functools.partial(_update, lesson))

    @jax.jit
    def hidden(method: Method, state: OnlineState, given: Samples) -> tuple[Any, OnlineInfo]:
        state, info = _update(lesson, method, _show(state), given)
        return _hide(state), info

    def update(method: Method, state: OnlineState, given: Samples) -> tuple[Any, OnlineInfo]:
        state, info = hidden(method, _hide(state), given)
        return _show(state), info

    return update


class Online:
    """See `online`."""

    def __init__(
        self,
        net: Network,
        loss: LossFunction,
        method: Method,
        lookback: int,
        trainable: Trainable = None,
    ) -> None:
        self.net, self.loss, self.method, self.lookback = net, loss, method, lookback
        self.trainable, (flags, structure) = trainable, jax.tree.flatten(trainable)
        self._lesson = _Lesson(net, loss, (structure, tuple(flags)))
        self._update = _compile(self._lesson, shapes(method))

    def __reduce__(self) -> tuple:
        return Online, (self.net, self.loss, self.method, self.lookback, self.trainable)

    def init(self, key: Array, params: Tree = None, example: Any = None) -> OnlineState:
        """Begin from ``params``, or from fresh weights.

        A model from `network` needs an ``example``: one pattern, to learn its shapes from.
        """
        key, net = noise.as_key(key), self.net
        example = net.example() if example is None else example
        x = data.patterns(net, data.as_array(example, "example")[None], "example")
        params = net.init(noise.derive(key, 0)) if params is None else params
        shaped = self._lesson.read_model(params, x)
        model, dtype = shaped.model, shaped.x_dtype
        free, frozen = model.partition.split(params)
        rows = model.with_keys(Rows(Pattern(jnp.asarray(x, dtype)), jnp.zeros(1)), key)
        search = _start(self.method, Batch(model, frozen, rows), free)
        past = None
        if net.recurrent and net.sequential:
            past = Past(
                jnp.zeros((self.lookback, x.shape[-1]), dtype),
                jnp.zeros((self.lookback + 1, len(params[0]["b"])), dtype),
            )
        return OnlineState(
            model.partition.merge(free, frozen),
            list(map(canonical, jax.tree.leaves(search))),  # A scan's carry has no weak types.
            jax.random.key_data(noise.derive(key, 1)),
            jnp.int32(0),
            past,
            jnp.asarray(_owner(self._lesson, model, self.method)),
        )

    def update(self, state: OnlineState, x: Any, y: Any) -> tuple[OnlineState, OnlineInfo]:
        """Learn from a batch of one or more patterns.

        For a network of sequences, ``x`` of shape (ticks, inputs) continues one endless sequence,
        with the state carried on; (patterns, ticks, inputs) are separate sequences from rest.
        So is a list of sequences of unequal lengths, whose ``info.output`` is padded.
        """
        if not isinstance(state, OnlineState):
            raise TypeError("state must come from init, or from `state, info = update(...)`")
        given = _given(self.net, state, x, y)
        new, info = self._update(self.method, state, given)
        if not isinstance(info.status, jax.core.Tracer) and int(info.status) == Status.INVALID:
            _read(self._lesson, state, given, data.Checks())  # Raises if a row is bad.
            raise ValueError(_FOREIGN_STATE)
        return new._replace(key=state.key, owner=state.owner), info


def _given(net: Network, state: OnlineState, x: Any, y: Any) -> Samples:
    """A sample as arrays that can pass ``jit``."""
    if (_is_dense(x) and _is_dense(y)) or (
        state.past is not None and not is_ragged(listed(x)) and _numbers(listed(x), "x").ndim < 3
    ):
        if np.ma.is_masked(y):
            raise ValueError(_ENDLESS_TARGETS)
        return Samples(_numbers(x, "x"), _numbers(y, "y"))
    given = samples.read(net, x, y)
    return given._replace(x=_numbers(given.x, "x"), y=_numbers(given.y, "y"))


def _is_dense(value: Any) -> bool:
    return is_array(value) if type(value) is np.ndarray else isinstance(value, Array)


def _numbers(value: Any, name: str) -> Any:
    """The dtype is settled here, where a value that does not fit it can be noticed."""
    plain = type(value) is np.ndarray and value.dtype == np.float32
    return value if plain else canonical(data.as_array(value, name), name)
