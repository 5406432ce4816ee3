"""`online`: self-adaptation on a stream."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise, storage
from jaxadapt.losses import LossFunction, squared_error
from jaxadapt.methods.base import Method, Problem
from jaxadapt.methods.batch import Batch, Model, Rows
from jaxadapt.methods.neuron_search import neuron_search
from jaxadapt.networks.base import BuiltIn, Network, Pattern, whole_number
from jaxadapt.networks.recurrent import Recurrent
from jaxadapt.running import data, models
from jaxadapt.running.driver import full_precision
from jaxadapt.running.options import check_method
from jaxadapt.running.status import Status
from jaxadapt.tracing.snapshot import holds_user_code
from jaxadapt.trees import Tree, canonical, cast_like, is_array, select, working_dtype


class Past(NamedTuple):
    """The last ticks of an endless sequence."""

    inputs: Array
    activities: Array
    """From before the first of those inputs to after the last."""


class State(NamedTuple):
    """A learner between two samples. It saves and loads as it is."""

    params: Tree
    search: list[Array]
    """The leaves of the method's state."""
    key: Array
    steps: Array
    past: Past | None


storage.register(Past, "OnlinePast")
storage.register(State, "OnlineState")


class Info(NamedTuple):
    """What an update reports."""

    loss: Array
    """The mean loss on the sample, from before the update."""
    output: Array
    """The prediction for the sample, from before the update."""
    status: Array
    """``BUDGET`` if all is well. After ``DIVERGED`` or ``INVALID`` the state is unchanged."""


def _problem(method: Method, batch: Batch, time: Array) -> Problem:
    def params(point: Tree) -> Tree:
        return batch.params(batch.model.decode(point, method.monotone))

    def loss(point: Tree) -> Array:
        return batch.model.mean_loss(params(point), batch.rows).astype(working_dtype(point))

    return Problem(loss, False, batch.rows.size, params, time, batch=batch)


def _start(method: Method, batch: Batch, free: Tree) -> Any:
    point = batch.model.encode(free, method.monotone)
    return method.init(point, _problem(method, batch, jnp.int32(0)))


def _read(
    net: Network, loss: LossFunction, state: State, x: Any, y: Any, checks: data.Checks
) -> tuple[Model, Rows, bool]:
    """Check a sample. Also says whether it continues an endless sequence."""
    continues = state.past is not None and x.ndim < 3
    if continues and net.warm_up:
        raise ValueError("an endless sequence has no warm-up; make the network with warm_up=0")
    x, y = (x[None], y[None]) if continues else (x, y)
    x = data.patterns(net, x, "x")
    blank = models.blank(net, loss, state.params, None, x)
    rows = models.rows_for(blank, x, y, None, checks)
    checks.finite(rows.patterns.x, "x")
    return blank.model, rows, continues


def _continue(batch: Batch, params: Tree, past: Past) -> tuple[Array, Past, Batch]:
    """Run new ticks; return their outputs, the new past, and a batch to learn from.

    That batch replays the past as a warm-up, so that credit for the new losses can reach it.
    """
    net, [x], targets = batch.model.net, batch.rows.patterns.x, batch.rows.targets
    assert isinstance(net, Recurrent)
    output, activities = net.run(params, Pattern(x, activity=past.activities[-1]))
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), past, Past(x, activities))
    lookback = len(past.inputs)
    model = dataclasses.replace(batch.model, net=dataclasses.replace(net, warm_up=lookback))
    targets = jnp.concatenate([jnp.repeat(targets[:, :1], lookback, 1), targets], 1)
    rows = Rows(Pattern(both.inputs[None], activity=past.activities[:1]), targets)
    return output, jax.tree.map(lambda part: part[len(x) :], both), Batch(model, batch.fixed, rows)


@full_precision()
def _update(
    net: Network, loss: LossFunction, method: Method, state: State, x: Array, y: Array
) -> tuple[State, Info]:
    checks = data.Checks()
    model, rows, continues = _read(net, loss, state, x, y, checks)
    free, fixed = model.partition.split(state.params)
    key = noise.derive(noise.wrap(state.key), state.steps)
    batch = sample = Batch(model, fixed, model.with_keys(rows, noise.derive(key, 0)))
    past: Past | None = state.past
    if continues and past is not None:
        output, past, batch = _continue(sample, state.params, past)
    else:
        output = net.apply(state.params, rows.patterns.x)
    score = sample.mean_score(output[None] if continues else output)

    like = jax.eval_shape(lambda: _start(method, batch, free))
    if [np.shape(leaf) for leaf in state.search] != [leaf.shape for leaf in jax.tree.leaves(like)]:
        raise ValueError("state belongs to another method; call init(key, state.params) to switch")
    search = jax.tree.unflatten(jax.tree.structure(like), state.search)
    search, info = method.step(noise.derive(key, 1), search, _problem(method, batch, state.steps))

    status = jnp.select(
        [~jnp.asarray(checks.valid), info.diverged | ~jnp.isfinite(score)],
        [np.int32(Status.INVALID), np.int32(Status.DIVERGED)],
        np.int32(Status.BUDGET),
    )
    moved = cast_like(model.decode(search.point, method.monotone), free)
    free, leaves, steps, past = select(
        status == np.int32(Status.BUDGET),
        (moved, jax.tree.leaves(search), state.steps + 1, past),
        (free, state.search, state.steps, state.past),
    )
    new = State(model.partition.merge(free, fixed), leaves, state.key, steps, past)
    return new, Info(score, output, status)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Object:
    """A leaf of the parameters that is not an array, disguised so that it can pass ``jit``."""

    value: Any


def _hide(state: State) -> State:
    hidden = jax.tree.map(lambda leaf: leaf if is_array(leaf) else _Object(leaf), state.params)
    return state._replace(params=hidden)


def _show(state: State) -> State:
    params = jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, _Object) else leaf,
        state.params,
        is_leaf=lambda node: isinstance(node, _Object),
    )
    return state._replace(params=params)


def _compile(net: Network, loss: LossFunction) -> Callable:
    """One program does all the work of an update, checks included, so that a call is cheap."""
    if isinstance(net, BuiltIn):
        return jax.jit(functools.partial(_update, net, loss))

    @jax.jit
    def hidden(method: Method, state: State, x: Array, y: Array) -> tuple[State, Info]:
        state, info = _update(net, loss, method, _show(state), x, y)
        return _hide(state), info

    def update(method: Method, state: State, x: Any, y: Any) -> tuple[State, Info]:
        state, info = hidden(method, _hide(state), x, y)
        return _show(state), info

    return update


_compile_once = functools.lru_cache(maxsize=64)(_compile)


class Online:
    """See `online`."""

    def __init__(self, net: Network, loss: LossFunction, method: Method, lookback: int) -> None:
        self.net, self.loss, self.method, self.lookback = net, loss, method, lookback
        # A user's code is compiled for this learner alone, so that it is never stale.
        self._update = (_compile if holds_user_code((net, loss, method)) else _compile_once)(
            net, loss
        )

    def init(self, key: Array, params: Tree = None, example: Any = None) -> State:
        """Begin from ``params``, or from fresh weights.

        A model from `network` needs an ``example``: one pattern, to learn its shapes from.
        """
        key, net = noise.as_key(key), self.net
        if example is None:
            if not isinstance(net, BuiltIn):
                raise TypeError("a model from ja.network needs init(key, example=x[0])")
            example = np.zeros((net.warm_up + 1,) * net.sequential + net.pattern_shape[-1:])
        x = data.patterns(net, data.as_array(example, "example")[None], "example")
        params = net.init(noise.derive(key, 0)) if params is None else params
        blank = models.blank(net, self.loss, params, None, x)
        model, dtype = blank.model, blank.x_dtype
        free, fixed = model.partition.split(params)
        rows = model.with_keys(Rows(Pattern(jnp.asarray(x, dtype)), jnp.zeros(1)), key)
        search = _start(self.method, Batch(model, fixed, rows), free)
        past = None
        if isinstance(net, Recurrent) and net.sequential:
            past = Past(
                jnp.zeros((self.lookback, net.inputs), dtype),
                jnp.zeros((self.lookback + 1, net.neurons), dtype),
            )
        return State(
            model.partition.merge(free, fixed),
            list(map(canonical, jax.tree.leaves(search))),  # A scan's carry has no weak types.
            jax.random.key_data(noise.derive(key, 1)),
            jnp.int32(0),
            past,
        )

    def update(self, state: State, x: Any, y: Any) -> tuple[State, Info]:
        """Learn from a batch of one or more patterns.

        For a network of sequences, ``x`` of shape (ticks, inputs) continues one endless sequence,
        with the state carried on; (patterns, ticks, inputs) are separate sequences from rest.
        """
        if not isinstance(state, State):
            raise TypeError("state must come from init, or from `state, info = update(...)`")
        x, y = _numbers(x, "x"), _numbers(y, "y")
        new, info = self._update(self.method, state, x, y)
        if not isinstance(info.status, jax.core.Tracer) and int(info.status) == Status.INVALID:
            _read(self.net, self.loss, state, x, y, data.Checks())  # Raises, and names the row.
        return new, info


def _numbers(value: Any, name: str) -> Any:
    """The dtype is settled here, where a value that does not fit it can be noticed."""
    plain = type(value) is np.ndarray and value.dtype == np.float32
    return value if plain else canonical(data.as_array(value, name), name)


def online(
    net: Network,
    loss: LossFunction = squared_error,
    method: Method = neuron_search(),
    *,
    lookback: int = 8,
) -> Online:
    """A learner that adapts to each sample as it comes, at a constant rate.

    ``init`` and ``update`` are pure, so they work in a Python loop and in ``jax.lax.scan``. The
    data are taken as given: scale them to about unit size.

    Args:
        net: From `mlp`, `recurrent` or `network`.
        loss: ``loss(output, target) -> scalar`` for one pattern.
        method: Any method of `fit`.
        lookback: On an endless sequence, how many earlier ticks share the credit for a loss.

    >>> learner = ja.online(ja.mlp([3, 16, 1]))
    >>> state = learner.init(jax.random.key(0))
    >>> state, info = learner.update(state, [[0.1, 0.2, 0.3]], [1.0])
    >>> info.output.shape
    (1, 1)
    """
    models.check_network(net, loss)
    method = jax.tree.map(lambda setting: jnp.reshape(setting, ()), check_method(method))
    return Online(net, loss, method, whole_number(lookback, "lookback", 0))
