"""Weight search on a loss that changes from step to step: `averaging`, with an `audit`."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxadapt.core import Trial
from jaxadapt.methods.weights import audit, averaging, rounds
from jaxadapt.methods.weights.domain import Domain


class State(NamedTuple):
    """Where the search stands."""

    search: averaging.State
    audit: audit.Audit
    magnitude: Array
    """The size of the start."""

    @property
    def has_run_away(self) -> Array:
        """Whether the steps have grown so large that the loss must have no lower bound."""
        return self.search.gain >= averaging.RUNAWAY


def init(point: Array, step_size: Array, domain: Domain) -> State:
    """The state before the first pair."""
    return State(averaging.init(point, step_size), audit.init(point), domain.magnitude(point))


def ask(
    key: Array, state: State, domain: Domain, offset: Array | None, index: Array | int
) -> Trial:
    """The ``index``-th pair of a round, with a forecaster's ``offset`` added."""
    pair, draw = averaging.ask(key, state.search, domain)
    pair = pair if offset is None else (pair[0] + offset, pair[1] + offset)
    audits = audit.is_due(state.audit, index)
    point, baseline = optax.tree.where(audits, (state.search.average, state.audit.start), pair)
    return Trial(point, (draw, audits), baseline)


def tell(state: State, trials: Trial, losses: Array, baselines: Array, domain: Domain) -> State:
    """Learn from each pair in turn. Those of a round share a centre, so each moves it less."""
    share = 1 / math.sqrt(len(losses))

    def learn(state: State, trial: Trial, ahead: Array, behind: Array) -> State:
        draw, audits = trial.memory
        moved = averaging.tell(state.search, draw, ahead, behind, domain, state.magnitude, share)
        evidence, failed = audit.hear(state.audit, audits, ahead, behind)
        again = averaging.init(evidence.start, audit.SHORTER * state.search.step_size)
        search = optax.tree.where(audits, optax.tree.where(failed, again, state.search), moved)
        return State(search, evidence, state.magnitude)

    return rounds.in_turn(learn, state, trials, losses, baselines)


def answer(state: State, averaged: bool) -> Array:
    """The average of the centres, or the last; but the start while the audits favour that."""
    point = state.search.average if averaged else state.search.centre
    return jnp.where(state.audit.total > 0, state.audit.start, point)
