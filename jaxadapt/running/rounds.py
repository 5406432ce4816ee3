"""Weight search in rounds: propose some trials, wait for all their losses, and learn from them.

A round of one trial is the step of `minimize`, cut in two where it would call the objective.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods.base import Problem
from jaxadapt.methods.step_control import judge
from jaxadapt.methods.weight_search import State, Trial, WeightSearch, comparable
from jaxadapt.running import stopping
from jaxadapt.running.space import Context, Space
from jaxadapt.running.status import Status
from jaxadapt.running.stopping import Watch
from jaxadapt.running.task import Start
from jaxadapt.trees import ravel, record, select, static

_MOST_CHANGE = 2.0  # Of the step size in one round, however many trials succeed or fail.


class Report(NamedTuple):
    """What the user sees of a search. Points are the user's parameters, as vectors."""

    loss: Array
    status: Array
    best: Array
    trials: Array


@record
class Setup:
    """What stays the same from round to round."""

    space: Space
    method: WeightSearch
    context: Context
    start: Array
    key: Array
    """As words."""
    candidates: int = static()
    noisy: bool = static()


class Round(NamedTuple):
    """A search that waits for the losses of ``trials``, which lie along a leading axis."""

    setup: Setup
    state: State
    watch: Watch
    trials: Trial


def begin(
    key: Array, space: Space, start: Start, method: WeightSearch, candidates: int, noisy: bool
) -> Round:
    """The first round, whose first candidate is the start."""
    setup = Setup(
        space.without_start(),
        method,
        start.context._replace(fixed=None),  # Leaves that are not searched stay with the user.
        start.point,
        jax.random.key_data(key),
        candidates,
        noisy,
    )
    unknown = Problem(
        lambda point: jnp.full((), jnp.inf, point.dtype),  # Until the first round is told.
        fixed=not noisy,
        cost=1,
        params=jnp.asarray,
        time=jnp.int32(0),
        scale=space.step_scale,
    )
    state = method.init(start.point, unknown)
    return _propose(setup, state, stopping.begin(state.loss))


def _rescores(setup: Setup, watch: Watch) -> Array:
    """For each candidate, whether it is the current point, whose loss is unknown or stale."""
    return (jnp.arange(setup.candidates) == 0) & (setup.noisy | (watch.steps == 0))


def _propose(setup: Setup, state: State, watch: Watch) -> Round:
    """Each trial is the one that the search would make if all before it in the round had failed.

    So a round holds mirrored pairs, and trials that follow the forecast to different lengths.
    """
    method, key = setup.method, noise.derive(noise.wrap(setup.key), watch.steps)
    trials_before = watch.steps * (setup.candidates - setup.noisy) - 1

    def propose(supposed: State, candidate: tuple[Array, Array]) -> tuple[State, Trial]:
        index, rescores = candidate
        time = jnp.maximum(trials_before + index, 0)
        trial = method.propose(noise.derive(key, index), supposed, time, setup.space.step_scale)
        failed = method.update(supposed, trial, jnp.full_like(state.loss, jnp.inf))
        return (
            select(rescores, supposed, failed._replace(control=state.control)),
            trial._replace(point=jnp.where(rescores, state.point, trial.point)),
        )

    candidates = jnp.arange(setup.candidates, dtype=jnp.int32), _rescores(setup, watch)
    _, trials = lax.scan(propose, state, candidates, unroll=setup.candidates == 1)
    return Round(setup, state, watch, trials)


def advance(current: Round, losses: Array) -> Round:
    """The next round, given a loss for each candidate of this one."""
    setup, state, watch, trials = current
    losses, rescores = comparable(losses), _rescores(setup, watch)
    state = state._replace(loss=jnp.where(rescores[0], losses[0], state.loss))
    new = _learn(setup.method, state, trials, losses, ~rescores)
    watch = watch._replace(
        steps=watch.steps + 1,
        responded=watch.responded | (~judge(state.loss, losses).level).any(),
        best=jnp.where(watch.steps == 0, state.loss, watch.best),
    ).stop(setup.method.has_diverged(new), Status.DIVERGED)
    watch = watch if setup.noisy else watch.note(new.loss)
    return _propose(setup, select(current.watch.running, new, current.state), watch)


def _learn(method: WeightSearch, origin: State, trials: Trial, losses: Array, real: Array) -> State:
    """Judge each ``real`` trial against the point that it came from, and move to the best."""

    def learn(state: State, candidate: tuple[Trial, Array, Array]) -> tuple[State, None]:
        trial, loss, is_real = candidate
        new = method.update(state._replace(point=origin.point, loss=origin.loss), trial, loss)
        keeps = new.loss <= state.loss
        point, loss = select(keeps, (new.point, new.loss), (state.point, state.loss))
        return select(is_real, new._replace(point=point, loss=loss), state), None

    state, _ = lax.scan(learn, origin, (trials, losses, real), unroll=len(losses) == 1)
    if state.control is None or origin.control is None:
        return state
    size = origin.control.step_size
    limited = jnp.clip(state.control.step_size, size / _MOST_CHANGE, size * _MOST_CHANGE)
    return state._replace(control=state.control._replace(step_size=limited))


def report(current: Round) -> Report:
    """The best point and the candidates, inside the bounds."""
    setup, state, watch, trials = current

    def seen(point: Array) -> Array:
        return ravel(setup.space.parts(setup.context, point)[0])

    # On level ground the search wanders, but the start is as good as anywhere that it has been.
    loss = jnp.where(watch.is_flat & (not setup.noisy), watch.best, state.loss)
    best = jnp.where(watch.is_flat, setup.start, state.point)
    status = jnp.where(watch.steps > 1, watch.label(loss, not setup.noisy), np.int32(Status.BUDGET))
    return Report(loss, status, seen(best), jax.vmap(seen)(trials.point))
