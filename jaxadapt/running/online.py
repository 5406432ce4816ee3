"""`online`: self-adaptation on a stream."""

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
from jaxadapt.networks.base import BuiltIn, Network, Pattern
from jaxadapt.networks.recurrent import Recurrent
from jaxadapt.running import data, models
from jaxadapt.running.driver import full_precision
from jaxadapt.running.models import Blank
from jaxadapt.running.options import check_method
from jaxadapt.running.status import Status
from jaxadapt.tracing.snapshot import holds_user_code
from jaxadapt.trees import Tree, cast_like, select, working_dtype


class State(NamedTuple):
    """A learner between two samples. It saves and loads as it is."""

    params: Tree
    search: list[Array]
    """The leaves of the method's state."""
    key: Array
    steps: Array
    activity: Array | None
    """Where a recurrent network's stream has got to."""


storage.register(State, "OnlineState")


class Info(NamedTuple):
    """What an update reports."""

    loss: Array
    """The mean loss on the sample, from before the update."""
    output: Array
    """The prediction for the sample, from before the update."""
    status: Array
    """``BUDGET`` if all is well. After ``DIVERGED`` or ``INVALID`` the state is unchanged."""


def _problem(model: Model, flat: bool, fixed: Tree, rows: Rows, time: Array) -> Problem:
    batch = Batch(model, fixed, rows)

    def params(point: Tree) -> Tree:
        return batch.params(model.decode(point, flat))

    def loss(point: Tree) -> Array:
        return model.mean_loss(params(point), rows).astype(working_dtype(point))

    return Problem(loss, False, rows.size, params, time, batch=batch)


def _start(model: Model, method: Method, free: Tree, fixed: Tree, rows: Rows) -> Any:
    problem = _problem(model, method.monotone, fixed, rows, jnp.int32(0))
    return method.init(model.encode(free, method.monotone), problem)


@full_precision()
def _update(
    model: Model, carried: bool, method: Method, state: State, rows: Rows, valid: Array
) -> tuple[State, Info]:
    """``state.params`` holds the two parts of the parameters here."""
    net, (free, fixed) = model.net, state.params
    params, key = (
        model.partition.merge(free, fixed),
        noise.derive(noise.wrap(state.key), state.steps),
    )
    activity = state.activity
    if carried and isinstance(net, Recurrent) and activity is not None:
        rows = rows._replace(patterns=Pattern(rows.patterns.x, activity=activity[None]))
        output, activity = net.resume(params, rows.patterns.x[0], activity)
        outputs = output[None]
    else:
        output = outputs = net.apply(params, rows.patterns.x)
    loss = Batch(model, fixed, rows).mean_score(outputs)

    rows = model.with_keys(rows, noise.derive(key, 0))
    structure = jax.tree.structure(
        jax.eval_shape(functools.partial(_start, model), method, free, fixed, rows)
    )
    problem = _problem(model, method.monotone, fixed, rows, state.steps)
    search, info = method.step(
        noise.derive(key, 1), jax.tree.unflatten(structure, state.search), problem
    )
    free = cast_like(model.decode(search.point, method.monotone), free)
    new = State((free, fixed), jax.tree.leaves(search), state.key, state.steps + 1, activity)
    status = jnp.where(
        info.diverged | ~jnp.isfinite(loss), np.int32(Status.DIVERGED), np.int32(Status.BUDGET)
    )
    status = jnp.where(valid, status, np.int32(Status.INVALID))
    return select(status == np.int32(Status.BUDGET), new, state), Info(loss, output, status)


_compiled_update = jax.jit(_update, static_argnums=(0, 1))


class Online:
    """See `online`."""

    def __init__(self, net: Network, loss: LossFunction, method: Method) -> None:
        self.net, self.loss, self.method = net, loss, jax.device_put(method)
        self._blanks: dict[Any, Blank] = {}
        self._update: Callable = _compiled_update
        if holds_user_code((net, loss, method)):  # Compiled for this learner alone, so never stale.
            self._update = jax.jit(lambda *args: _update(*args), static_argnums=(0, 1))

    def _blank(self, params: Tree, x: Any) -> Blank:
        case = x.shape[1:], x.dtype, getattr(jax.tree.leaves(params)[0], "dtype", None)
        if case not in self._blanks:
            self._blanks[case] = models.blank(self.net, self.loss, params, None, x)
        return self._blanks[case]

    def init(self, key: Array, params: Tree = None, example: Any = None) -> State:
        """Begin from ``params``, or from fresh weights.

        A model from `network` needs an ``example``: one pattern, to learn its shapes from.
        """
        key = noise.as_key(key)
        net: Any = self.net
        if example is None and not isinstance(net, BuiltIn):
            raise TypeError("a model from ja.network needs init(key, example=x[0])")
        example = (
            np.zeros(net.pattern_shape) if example is None else data.as_array(example, "example")
        )
        x = data.patterns(net, example[None], "example")
        params = net.init(noise.derive(key, 0)) if params is None else params
        model, _, dtype, _ = self._blank(params, x)
        free, fixed = model.partition.split(params)
        rows = model.with_keys(Rows(Pattern(jnp.asarray(x, dtype)), jnp.zeros(1)), key)
        search = jax.tree.leaves(_start(model, self.method, free, fixed, rows))
        streams = isinstance(net, Recurrent) and net.sequential
        return State(
            model.partition.merge(free, fixed),
            [
                leaf.astype(leaf.dtype) for leaf in search
            ],  # A scan's carry must not be weakly typed.
            jax.random.key_data(noise.derive(key, 1)),
            jnp.int32(0),
            jnp.zeros(net.neurons, dtype) if streams else None,
        )

    def update(self, state: State, x: Any, y: Any) -> tuple[State, Info]:
        """Learn from a batch of one or more patterns.

        For a network of sequences, ``x`` of shape (ticks, inputs) continues one endless sequence,
        with the state carried on; (patterns, ticks, inputs) are separate sequences from rest.
        """
        x, y, checks = data.as_array(x, "x"), data.as_array(y, "y"), data.Checks()
        carried = state.activity is not None and x.ndim < 3
        if carried and self.net.warm_up:
            raise ValueError("an endless sequence has no warm-up; make the network with warm_up=0")
        x, y = (x[None], y[None]) if carried else (x, y)
        x = data.patterns(self.net, x, "x")
        blank = self._blank(state.params, x)
        rows = models.rows_for(blank, x, y, None, checks)
        checks.finite(rows.patterns.x, "x")
        partition = blank.model.partition
        state = state._replace(params=partition.split(state.params))
        state, info = self._update(blank.model, carried, self.method, state, rows, checks.valid)
        return state._replace(params=partition.merge(*state.params)), info


def online(
    net: Network, loss: LossFunction = squared_error, method: Method = neuron_search()
) -> Online:
    """A learner that adapts to each sample as it comes, at a constant rate.

    ``init`` and ``update`` are pure, so they work in a Python loop and in ``jax.lax.scan``. The
    data are taken as given: scale them to about unit size.

    >>> learner = ja.online(ja.mlp([3, 16, 1]))
    >>> state = learner.init(jax.random.key(0))
    >>> state, info = learner.update(state, [[0.1, 0.2, 0.3]], [1.0])
    >>> info.output.shape
    (1, 1)
    """
    models.check_network(net, loss)
    return Online(net, loss, jax.tree.map(lambda x: x.reshape(()), check_method(method)))
