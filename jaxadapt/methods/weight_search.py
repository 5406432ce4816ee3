"""Random search with return on failure, over the parameters.

trial = point + gamma xi, and the point moves there only if the loss is no worse. With no other part
this is the first method of 1999. By default `step_control` adapts gamma and mirrors failed trials,
and `trends` forecasts xi.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxadapt import noise
from jaxadapt.methods import step_control, trends
from jaxadapt.methods.base import Info, Method, Problem, Setting, number, value_at
from jaxadapt.methods.forecast import Forecaster, forecaster
from jaxadapt.methods.step_control import Audit, Control, Mirror, Outcome
from jaxadapt.networks.base import whole_number
from jaxadapt.trees import Tree, record, select, static


class State(NamedTuple):
    """Where the search stands. A part that is switched off is ``None`` or empty."""

    point: Array
    loss: Array
    control: Control | None
    mirror: Mirror | None
    trends: trends.Trends
    memory: Any
    """The forecaster's."""
    audit: Audit | None


class Trial(NamedTuple):
    """A proposed point, and how it came about."""

    point: Array
    key: Array
    draw: Array
    direction: Array
    mirrored: Array
    following: tuple[Array, ...]
    audits: Array


def comparable(loss: Array) -> Array:
    """A loss that is not finite is worse than any that is."""
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf)


@record
class WeightSearch(Method):
    """See `weight_search` and `classic.weight_search`."""

    step_size: Setting
    forecast: Forecaster | None
    adaptive: bool = static()
    averages: int = static(default=0)
    law: noise.Law = static(default=noise.uniform)
    feasible: Callable[[Tree], Array] | None = static(default=None)
    monotone: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """The factory that made it."""
        return "weight_search" if self.adaptive else "classic.weight_search"

    @property
    def standardises(self) -> bool:
        """The classic search takes the data as given."""
        return self.adaptive

    def init(self, point: Array, problem: Problem) -> State:
        """Score the start, unless every step will score it again."""
        unknown = jnp.full((), jnp.inf, point.dtype)
        loss = self._loss(point, point, problem) if problem.fixed else unknown
        step_size = value_at(self.step_size, problem.time, point.dtype)
        in_units = point if problem.scale is None else point / problem.scale
        return State(
            point,
            loss,
            step_control.init_control(step_size, in_units) if self.adaptive else None,
            step_control.init_mirror(loss) if self.adaptive else None,
            trends.init(point, self.averages),
            None if self.forecast is None else self.forecast.init(point),
            Audit(point, jnp.zeros_like(loss)) if self.adaptive and not problem.fixed else None,
        )

    def propose(self, key: Array, state: State, time: Array, scale: Array | None) -> Trial:
        """The next point to try."""
        point, words = state.point, jax.random.key_data(key)
        mirrored = jnp.zeros((), bool) if state.mirror is None else state.mirror.due
        if state.mirror is not None:
            words = jnp.where(mirrored, state.mirror.key, words)
        draw = self.law(noise.wrap(words), point.shape, point.dtype)
        # Under noise, a long step along the forecast wins too often by luck.
        following = trends.due(state.trends, time, ~mirrored & (state.audit is None))
        if state.control is None:
            direction, step_size = draw, value_at(self.step_size, time, point.dtype)
        else:
            stretched = state.control.stretch * draw
            direction = trends.steer(noise.wrap(words), state.trends, following, stretched)
            direction = jnp.where(mirrored, -direction, direction)
            step_size = state.control.step_size
        step = step_size * (direction if scale is None else scale * direction)
        if self.forecast is not None:
            step = step + self.forecast.predict(state.memory, point)
        if state.audit is None:
            return Trial(point + step, words, draw, direction, mirrored, following, jnp.bool(False))
        audits = state.audit.successes > 0
        point = jnp.where(audits, state.audit.point, point + step)
        return Trial(point, words, draw, direction, mirrored, following, audits)

    def update(self, state: State, trial: Trial, loss: Array) -> State:
        """Keep the trial or return from it, and learn from how it went."""
        outcome = step_control.judge(state.loss, loss)
        new = self._learn(state, trial, loss, outcome)
        if state.audit is None or state.control is None:
            return new
        successes = state.audit.successes + outcome.better.astype(loss.dtype)
        new = new._replace(audit=Audit(state.point, successes))
        control = step_control.overturn(state.control, state.audit)
        undone = state._replace(point=trial.point, loss=loss, control=control)
        heard = select(outcome.better, undone, state)
        heard = heard._replace(audit=Audit(state.point, jnp.zeros_like(successes)))
        return select(trial.audits, heard, new)

    def _learn(self, state: State, trial: Trial, loss: Array, outcome: Outcome) -> State:
        accepted, control, mirror, memory = outcome.better, None, None, None
        if state.control is not None and state.mirror is not None:
            accepted |= outcome.rise == 0  # Moving on a tie is what crosses a plateau.
            random = ~trends.any_of(trial.following)
            adapted = step_control.adapt(state.control, outcome, trial.draw, trial.mirrored)
            control = select(random, adapted, state.control)
            mirror = step_control.reflect(state.mirror, outcome, trial.key, trial.mirrored, random)
        point = jnp.where(accepted, trial.point, state.point)
        if self.forecast is not None:
            memory = self.forecast.update(state.memory, point, accepted)
        return State(
            point,
            jnp.where(accepted, loss, state.loss),
            control,
            mirror,
            trends.update(state.trends, trial.following, trial.direction, outcome.better),
            memory,
            state.audit,
        )

    def step(self, key: Array, state: State, problem: Problem) -> tuple[State, Info]:
        """One trial. If the problem changes, both points are scored on this step's version."""
        if not problem.fixed:
            state = state._replace(loss=self._loss(state.point, state.point, problem))
        trial = self.propose(key, state, problem.time, problem.scale)
        loss = self._loss(trial.point, state.point, problem)
        new = self.update(state, trial, loss)
        cost = problem.cost * (1 if problem.fixed else 2)
        responded = ~step_control.judge(state.loss, loss).level & jnp.isfinite(loss)
        return new, Info(new.loss, responded, self.has_diverged(new), cost)

    def has_diverged(self, state: State) -> Array:
        """Whether the loss seems to have no lower bound."""
        fallen = state.loss < float(jnp.finfo(state.loss.dtype).min) * 1e-8
        return (
            fallen if state.control is None else fallen | step_control.has_run_away(state.control)
        )

    def _loss(self, point: Array, fallback: Array, problem: Problem) -> Array:
        """An infeasible point loses without being evaluated: ``fallback`` is, in its place."""
        verdicts = [] if problem.feasible is None else [problem.feasible(point)]
        if self.feasible is not None:
            verdicts.append(jnp.all(self.feasible(problem.params(point))))
        if not verdicts:
            return comparable(problem.loss(point))
        allowed = jnp.stack(verdicts).all()
        loss = problem.loss(jnp.where(allowed, point, fallback))
        return jnp.where(allowed, comparable(loss), jnp.inf)


def weight_search(
    step_size: ArrayLike = 0.1, averages: int = 3, *, forecast: Forecaster | None = None
) -> WeightSearch:
    """Hill climbing on the parameters: one trial a step, kept only if it is no worse.

    It needs nothing but the loss, and suits up to a few thousand parameters. The step size and each
    parameter's scale adapt, a failed trial may be mirrored, and exponential averages of the
    accepted steps forecast the next one. With minibatches or noise, a trial and the current point
    are scored on the same batch or key, and a move must win a second time on the next one.

    Args:
        step_size: The first trial moves each parameter by up to this much. It adapts from there.
        averages: How many averages to keep, each on a longer time scale; 0 turns the forecast off.
        forecast: A `Forecaster` of your own, whose prediction is added to every trial.

    >>> method = ja.weight_search(averages=1)
    >>> run = ja.minimize(jax.random.key(0), lambda w: w @ w, jnp.ones(5), steps=500, method=method)
    >>> bool(run.best_loss < 1e-6)
    True
    """
    return WeightSearch(
        number(step_size, "step_size"),
        forecaster(forecast),
        adaptive=True,
        averages=whole_number(averages, "averages", 0, 8),
    )
