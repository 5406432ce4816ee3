"""A `BlackBox` in rounds: ask for some trials, wait for all their losses, and tell them.

A round of one trial is `BlackBox.step`, cut in two where it would call the objective.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt import noise
from jaxadapt.core import (
    BlackBox,
    BlackBoxState,
    Problem,
    Scored,
    Start,
    Trial,
    best_of,
    comparable,
    is_level,
    keep_best,
)
from jaxadapt.search import stopping
from jaxadapt.search.status import Status
from jaxadapt.search.stopping import StopState
from jaxadapt.tasks.space import Context, Space
from jaxadapt.trees import pytree, static


class Report(NamedTuple):
    """What the user sees of a search. Points are the user's parameters, as vectors."""

    loss: Array
    status: Array
    best: Array
    trials: Array


@pytree
class Setup:
    """What stays the same from round to round."""

    space: Space
    method: BlackBox
    context: Context
    start: Array
    key_data: Array
    candidates: int = static()
    noisy: bool = static()

    def problem(self, rounds: Array, loss: Array | float = np.inf) -> Problem:
        """The problem after so many rounds. Of the objective it knows only the start's loss."""
        trials = rounds * (self.candidates - self.noisy) - int(not self.noisy)
        return Problem(
            loss=lambda point: jnp.asarray(loss, point.dtype),
            params=lambda point: self.space.outline.cut(self.space.parts(self.context, point)[0]),
            time=jnp.maximum(trials, 0),
            noisy=self.noisy,
            costly=True,
            **self.space.geometry(self.context),
        )


class Round(NamedTuple):
    """A search that waits for the losses of ``trials``, which lie along a leading axis."""

    setup: Setup
    state: BlackBoxState
    stop_state: StopState
    trials: Trial


def begin(
    key: Array, space: Space, start: Start, method: BlackBox, candidates: int, noisy: bool
) -> Round:
    """The first round, whose first candidate is the start."""
    # Leaves that are not searched stay with the user.
    context = start.context._replace(frozen=None)
    key_data = jax.random.key_data(key)
    setup = Setup(space.without_start(), method, context, start.point, key_data, candidates, noisy)
    state = method.init(start.point, setup.problem(jnp.int32(0)))
    return _ask(setup, state, stopping.begin(state.loss))


def _ask(setup: Setup, state: BlackBoxState, stop_state: StopState) -> Round:
    key = noise.derive(noise.wrap(setup.key_data), stop_state.steps)
    problem, count = setup.problem(stop_state.steps), setup.candidates
    if setup.noisy:
        one = jax.eval_shape(lambda: setup.method.ask(key, state, problem))
        count = count - 1 if one.baseline is None else count // 2
    keys = jax.vmap(noise.derive, (None, 0))(key, jnp.arange(count) + int(setup.noisy))
    return Round(setup, state, stop_state, setup.method.ask_many(keys, state, problem))


def _candidates(current: Round) -> Array:
    """The points to score. Without noise the very first is the start.

    Under noise the baselines come first: the current point, or one for each trial. If that leaves
    an odd place, the current point takes it.
    """
    setup, state, stop_state, trials = current
    if not setup.noisy:
        first = jnp.where(stop_state.steps == 0, state.point, trials.point[0])
        return trials.point.at[0].set(first)
    own = [] if trials.baseline is None else [trials.baseline]
    return jnp.concatenate([state.point[None], *own, trials.point])[-setup.candidates :]


def tell(current: Round, losses: Array) -> Round:
    """The next round, given a loss for each candidate of this one."""
    setup, state, stop_state, trials = current
    losses, first, count = comparable(losses), stop_state.steps == 0, len(trials.point)
    method, problem = setup.method, setup.problem(stop_state.steps, losses[0])
    if setup.noisy:
        state, told = state._replace(loss=losses[0]), losses[-count:]
    else:  # The trial whose place the start took counts as a failure.
        state = optax.tree.where(first, method.init(setup.start, problem), state)
        told = losses.at[0].set(jnp.where(first, jnp.inf, losses[0]))
    paired = setup.noisy and trials.baseline is not None
    baselines = losses[-2 * count : -count] if paired else jnp.full_like(told, state.loss)
    new = method.tell_many(state, trials, told, baselines, problem)
    new = keep_best(new, Scored(trials.point[told.argmin()], told.min()))
    if setup.candidates == 1:
        new = optax.tree.where(first, state, new)
    stop_state = stop_state._replace(
        steps=stop_state.steps + 1,
        responded=stop_state.responded | (~is_level(state.loss, losses)).any(),
        best=jnp.where(first, state.loss, stop_state.best),
    ).stop(method.has_diverged(new), Status.DIVERGED)
    stop_state = stop_state if setup.noisy else stop_state.note(best_of(new).loss)
    return _ask(setup, optax.tree.where(current.stop_state.running, new, current.state), stop_state)


def report(current: Round) -> Report:
    """The best point and the candidates, inside the bounds."""
    setup, state, stop_state, _ = current

    def seen(point: Array) -> Array:
        return setup.space.parts(setup.context, point)[0]

    # On level ground the search wanders, but the start is as good as anywhere that it has been.
    loss = jnp.where(stop_state.is_flat & (not setup.noisy), stop_state.best, best_of(state).loss)
    best = jnp.where(stop_state.is_flat, setup.start, setup.method.answer(state))
    status = jnp.where(
        stop_state.steps > 1, stop_state.label(loss, not setup.noisy), np.int32(Status.BUDGET)
    )
    return Report(loss, status, seen(best), jax.vmap(seen)(_candidates(current)))
