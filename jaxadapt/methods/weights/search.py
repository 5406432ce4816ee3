"""Random search with return on failure, over the parameters.

trial = point + gamma xi, and the point moves there only if the loss is no worse. With no other part
this is the first method of 1999. By default `step_control` adapts gamma and mirrors failed trials,
and `trends` forecasts xi.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxadapt import noise
from jaxadapt.arguments import number, whole_number
from jaxadapt.core import BlackBox, BlackBoxState, Problem, Trial
from jaxadapt.methods.forecast import Forecaster, forecaster
from jaxadapt.methods.settings import Setting, value_at
from jaxadapt.methods.weights import step_control, trends
from jaxadapt.methods.weights.step_control import Audit, Control, Mirror, Outcome
from jaxadapt.trees import Tree, static

_MOST_CHANGE = 2.0  # Of the step size in one round, however many trials succeed or fail.


class Memory(NamedTuple):
    """What the search has learnt. A part that is switched off is ``None`` or empty."""

    control: Control | None
    mirror: Mirror | None
    trends: trends.Trends
    forecast: Any
    audit: Audit | None


class Draw(NamedTuple):
    """How a trial came about."""

    key_data: Array
    noise: Array
    direction: Array
    mirrored: Array
    following: tuple[Array, ...]
    audits: Array


class WeightSearch(BlackBox):
    """See `weight_search` and `classic.weight_search`."""

    step_size: Setting
    forecast: Forecaster | None
    adaptive: bool = static()
    averages: int = static(default=0)
    law: noise.Law = static(default=noise.uniform)
    feasible: Callable[[Tree], Array] | None = static(default=None)
    greedy: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """The factory that made it."""
        return "weight_search" if self.adaptive else "classic.weight_search"

    @property
    def standardises(self) -> bool:  # type: ignore[override]
        """The classic search takes the data as given."""
        return self.adaptive

    def init(self, point: Tree, problem: Problem) -> BlackBoxState:
        """Nothing has been learnt yet."""
        state = super().init(point, problem)
        point, loss = state.point, state.loss
        step_size = value_at(self.step_size, problem.time, point.dtype)
        in_units = point if problem.scale is None else point / problem.scale
        memory = Memory(
            step_control.init_control(step_size, in_units) if self.adaptive else None,
            step_control.init_mirror(loss) if self.adaptive else None,
            trends.init(point, self.averages),
            None if self.forecast is None else self.forecast.init(point),
            Audit(point, jnp.zeros_like(loss)) if self.adaptive and problem.noisy else None,
        )
        return state._replace(memory=memory)

    def ask(self, key: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """trial = point + gamma xi."""
        point, memory, key_data = state.point, state.memory, jax.random.key_data(key)
        mirrored = jnp.zeros((), bool) if memory.mirror is None else memory.mirror.due
        if memory.mirror is not None:
            key_data = jnp.where(mirrored, memory.mirror.key, key_data)
        xi = self.law(noise.wrap(key_data), point.shape, point.dtype)
        # Under noise, a long step along the forecast wins too often by luck.
        following = trends.due(memory.trends, problem.time, ~mirrored & (memory.audit is None))
        if memory.control is None:
            direction, step_size = xi, value_at(self.step_size, problem.time, point.dtype)
        else:
            stretched = memory.control.stretch * xi
            direction = trends.steer(noise.wrap(key_data), memory.trends, following, stretched)
            direction = jnp.where(mirrored, -direction, direction)
            step_size = memory.control.step_size
        step = step_size * (direction if problem.scale is None else problem.scale * direction)
        if self.forecast is not None:
            step = step + self.forecast.predict(memory.forecast, point)
        draw = Draw(key_data, xi, direction, mirrored, following, jnp.bool(False))
        if memory.audit is None:
            return Trial(point + step, draw)
        audits = memory.audit.successes > 0
        return Trial(
            jnp.where(audits, memory.audit.point, point + step), draw._replace(audits=audits)
        )

    def tell(
        self, state: BlackBoxState, trial: Trial, loss: Array, problem: Problem
    ) -> BlackBoxState:
        """Keep the trial or return from it, and learn from how it went."""
        outcome, memory = step_control.judge(state.loss, loss), state.memory
        new = self._learn(state, trial, loss, outcome)
        if memory.audit is None:
            return new
        successes = memory.audit.successes + outcome.better.astype(loss.dtype)
        control = step_control.overturn(memory.control, memory.audit)
        undone = _remember(state._replace(point=trial.point, loss=loss), control=control)
        audited = optax.tree.where(outcome.better, undone, state)
        return optax.tree.where(
            trial.memory.audits,
            _remember(audited, audit=Audit(state.point, jnp.zeros_like(successes))),
            _remember(new, audit=Audit(state.point, successes)),
        )

    def _learn(
        self, state: BlackBoxState, trial: Trial, loss: Array, outcome: Outcome
    ) -> BlackBoxState:
        (control, mirror, averages, forecast, audit), draw = state.memory, trial.memory
        accepted = outcome.better
        if self.adaptive:
            accepted |= outcome.rise == 0  # Moving on a tie is what crosses a plateau.
            random = ~trends.any_of(draw.following)
            adapted = step_control.adapt(control, outcome, draw.noise, draw.mirrored)
            control = optax.tree.where(random, adapted, control)
            mirror = step_control.reflect(mirror, outcome, draw.key_data, draw.mirrored, random)
        point, loss = optax.tree.where(accepted, (trial.point, loss), (state.point, state.loss))
        if self.forecast is not None:
            forecast = self.forecast.update(forecast, point, accepted)
        averages = trends.update(averages, draw.following, draw.direction, outcome.better)
        return BlackBoxState(point, loss, None, Memory(control, mirror, averages, forecast, audit))

    def ask_many(self, keys: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """Each trial is the one that the search would make if all before it had failed.

        So a round holds mirrored pairs, and trials that follow the forecast to different lengths.
        """

        def ask(supposed: BlackBoxState, now: tuple[Array, Array]) -> tuple[BlackBoxState, Trial]:
            trial = self.ask(now[0], supposed, problem._replace(time=now[1]))
            failed = self.tell(supposed, trial, jnp.full_like(state.loss, jnp.inf), problem)
            return _remember(failed, control=state.memory.control), trial

        times = problem.time + jnp.arange(len(keys), dtype=jnp.int32)
        return lax.scan(ask, state, (keys, times), unroll=len(keys) == 1)[1]

    def tell_many(
        self, state: BlackBoxState, trials: Trial, losses: Array, problem: Problem
    ) -> BlackBoxState:
        """Judge each trial against the point that it came from, and move to the best."""

        def tell(last: BlackBoxState, one: tuple[Trial, Array]) -> tuple[BlackBoxState, None]:
            new = self.tell(state._replace(memory=last.memory), *one, problem)
            return optax.tree.where(
                new.loss <= last.loss, new, last._replace(memory=new.memory)
            ), None

        new = lax.scan(tell, state, (trials, losses), unroll=len(losses) == 1)[0]
        if not self.adaptive:
            return new
        size, control = state.memory.control.step_size, new.memory.control
        limited = jnp.clip(control.step_size, size / _MOST_CHANGE, size * _MOST_CHANGE)
        return _remember(new, control=control._replace(step_size=limited))

    def has_diverged(self, state: BlackBoxState) -> Array:
        """The steps may run away before the loss does."""
        fallen = super().has_diverged(state)
        return fallen | step_control.has_run_away(state.memory.control) if self.adaptive else fallen

    def constraints(self, problem: Problem) -> list[Callable[[Array], Array]]:
        """The classic search has a feasible set of its own."""
        own, given = self.feasible, super().constraints(problem)
        return given if own is None else [*given, lambda x: jnp.all(own(problem.params(x)))]


def _remember(state: BlackBoxState, **changes: Any) -> BlackBoxState:
    return state._replace(memory=state.memory._replace(**changes))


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
