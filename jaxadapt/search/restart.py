"""One restart: `core.scan` in pieces, with stopping rules and records. Engines map it over many."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt import core, noise
from jaxadapt.core import BlackBox, Info, Method, Problem, Scored, Stream, best_of, comparable
from jaxadapt.engines import branches
from jaxadapt.engines.jaxpr.snapshot import Snapshot
from jaxadapt.search import stopped, stopping, walls
from jaxadapt.search.status import Status
from jaxadapt.search.stopping import Count, StopState
from jaxadapt.tasks.base import ScoredTask
from jaxadapt.trees import Parts, Tree, is_traced, pytree, static

_LONGEST_WAIT = 8  # Scoring periods after which the target is checked whatever the batch says.


class Kept(NamedTuple):
    """The point with the best validation loss so far."""

    point: Tree
    loss: Array


class Run(NamedTuple):
    """All of one restart."""

    seed: Array
    """Which of the keys below the user's key it draws from."""
    method: Method
    context: Tree
    state: Any
    stop_state: StopState
    kept: Kept | None
    check_at: Array | None
    """The step from which the target is due to be checked on all the data."""
    spent: Count | None
    """Evaluations, if they do not follow from the number of steps."""
    last_loss: Array | None
    """The last step's loss, if the job is ``metered``."""


class Review(NamedTuple):
    """A stopping rule that is applied whenever the number of steps is a multiple of its period."""

    period: Any
    apply: Callable[[Run], Run]

    @property
    def is_at_every_step(self) -> bool:
        """Whether the period is one, whatever the options' values."""
        return isinstance(self.period, int) and self.period == 1


class End(NamedTuple):
    """What a restart leaves."""

    parts: Parts
    loss: Array
    ranking: Array
    status: Array
    steps: Array
    spent: Count | None
    record: dict[str, Array]


@pytree
class Job:
    """What all restarts share."""

    task: ScoredTask
    key: Array
    """The data of the user's key."""
    horizon: Array
    target: Array | None
    patience: Array | None
    max_evaluations: Count | None
    metrics: dict[str, Snapshot]
    metered: bool = static(default=False)
    """Whether each pass calls the user's device under a budget, so that records make none."""

    @property
    def fault_messages(self) -> tuple[str, ...]:
        """What can be wrong with a start: the task's faults, and the method's own constraint."""
        return (
            *self.task.fault_messages,
            "the start is not feasible; give one that feasible accepts",
        )

    def is_exact(self, method: Method) -> bool:
        """Whether the method always knows its point's true loss."""
        return isinstance(method, BlackBox) and not self.task.noisy

    def supervision_cost(self, method: Method) -> tuple[float, int]:
        """The most evaluations that the stopping rules add: to each step, and once."""
        task, exact = self.task, self.is_exact(method)
        confirms = self.target is not None and not exact
        each, once = confirms * task.score_cost / task.score_period, confirms * task.score_cost
        patience = np.inf if self.patience is None else int(self.patience)
        if task.validation_period is not None:  # At the start too, and twice at the end.
            each += task.validation_cost / min(task.validation_period, patience)
            return each, once + 3 * task.validation_cost
        if self.patience is not None and not exact:
            return each + task.score_cost / min(task.score_period, patience), once + task.score_cost
        return each, once

    def _restart_key(self, seed: Array) -> Array:
        return noise.derive(noise.wrap(self.key), seed)

    def _key(self, seed: Array, stream: Stream) -> Array:
        return core.stream(self._restart_key(seed), stream)

    def _problem(self, seed: Array, context: Tree, time: Array) -> Problem:
        return self.task.problem(context, self._key(seed, Stream.PROBLEM), time, self.horizon)

    def _shared_key(self) -> Array:
        """One key for all restarts, so that luck does not pick the winner."""
        return noise.derive(noise.wrap(self.key), np.uint32(2**32 - 1))

    def parts(self, run: Run) -> Parts:
        """The parameters if the restart ends now."""
        return self.task.parts(run.context, run.method.answer(run.state))

    def start(self, seed: Array, method: Method) -> tuple[Run, Array]:
        """A restart before its first step, and what is wrong with its start."""
        start = self.task.start(self._key(seed, Stream.START), seed)
        time = jnp.zeros((), jnp.int32)
        problem = self._problem(seed, start.context, time)
        state, exact = method.init(start.point, problem), self.is_exact(method)
        dtype = jax.tree.leaves(start.point)[0].dtype
        unknown = jnp.full((), jnp.inf, dtype)
        bad_settings = [~jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(method)]
        bad_settings += [] if self.target is None else [jnp.isnan(self.target)]
        allowed = method.allows(state.point, problem) if isinstance(method, BlackBox) else True
        faults = jnp.append(start.faults, jnp.logical_not(allowed))
        invalid = functools.reduce(jnp.logical_or, bad_settings, faults.any())
        loss = best_of(state).loss if exact else unknown
        first = loss if self.task.validation_period is None else unknown
        run = Run(
            seed,
            method,
            start.context,
            state,
            stopping.begin(first, allowed is not True).stop(invalid, Status.INVALID),
            None if self.task.validation_period is None else Kept(method.answer(state), unknown),
            None if exact or self.target is None else time,
            Count(time, time) if method.varying_cost else None,
            unknown if self.metered else None,
        )
        run = self._supervise(run, loss)
        for review in self.reviews(method):
            run = review.apply(run)
        return run, faults

    def step(self, run: Run, time: Array) -> tuple[Run, Info]:
        """One step of the method, unless the restart has stopped."""
        key = core.step_key(self._restart_key(run.seed), time)
        problem = self._problem(run.seed, run.context, time)
        stop_state, spent = run.stop_state, run.spent
        state, info = stopped.step(key, run.method, run.state, problem, stop_state.running)
        if spent is not None:
            spent = spent.plus(jnp.asarray(info.evaluations))
            if self.max_evaluations is not None:
                stop_state = stop_state.stop(spent.exceeds(self.max_evaluations), Status.BUDGET)
        counted = stop_state.running
        if stop_state.blocked is not None:
            blocked = stop_state.blocked & ~(counted & info.feasible)
            stop_state = stop_state._replace(blocked=blocked)
        stop_state = stop_state._replace(
            steps=jnp.where(counted, time + 1, stop_state.steps),
            responded=stop_state.responded | counted & info.responded,
        ).stop(jnp.asarray(info.diverged), Status.DIVERGED)
        run = run._replace(
            state=stopped.hold(run.method, state, run.state, stop_state.running),
            stop_state=stop_state,
            spent=optax.tree.where(counted, spent, run.spent),
        )
        loss = best_of(run.state).loss if self.is_exact(run.method) else info.loss
        if run.last_loss is not None:
            run = run._replace(
                last_loss=jnp.where(counted, loss.astype(run.last_loss.dtype), run.last_loss)
            )
        return self._supervise(run, loss), info

    def _rules(self, method: Method) -> list[Review]:
        """The stopping rules that need a score beyond the step's own loss."""
        rules, exact, period = [], self.is_exact(method), self.task.validation_period
        if self.target is not None and not exact:
            rules.append(Review(self.task.score_period, self._confirm_target))
        if period is not None or (self.patience is not None and not exact):
            every: Any = self.task.score_period if period is None else period
            if every > 1 and self.patience is not None:
                every = _shorter(every, self.patience)
            rules.append(Review(every, lambda run: self._monitor(run, self._monitored(run))))
        return rules

    def reviews(self, method: Method) -> list[Review]:
        """The rules that `step` leaves to its caller, because most steps skip them."""
        return [rule for rule in self._rules(method) if not rule.is_at_every_step]

    def _supervise(self, run: Run, loss: Array) -> Run:
        """The rules for every step. All go by the step number, never by when a record is taken."""
        exact = self.is_exact(run.method)
        if run.check_at is not None:
            soon = jnp.where(self._meets_target(loss), run.stop_state.steps, run.check_at)
            run = run._replace(check_at=soon)
        elif self.target is not None:
            met = self._meets_target(loss)
            run = run._replace(stop_state=run.stop_state.stop(met, Status.TARGET))
        for rule in self._rules(run.method):
            run = rule.apply(run) if rule.is_at_every_step else run
        return self._monitor(run, loss) if exact and run.kept is None else run

    def _meets_target(self, loss: Array) -> Array:
        return loss <= jnp.asarray(self.target).astype(loss.dtype)

    def _confirm_target(self, run: Run) -> Run:
        """Score all the data if a batch has looked good enough, or after a long wait."""
        assert run.check_at is not None
        period, steps = self.task.score_period, run.stop_state.steps
        due = run.stop_state.running & ((steps >= run.check_at) | (period == 1))

        def confirm() -> Array:
            key = noise.derive(self._key(run.seed, Stream.CONFIRM), steps)
            return self._meets_target(self.task.cautious_score(self.parts(run), key))

        return run._replace(
            stop_state=run.stop_state.stop(branches.both(due, confirm), Status.TARGET),
            check_at=jnp.where(due, steps + _LONGEST_WAIT * period, run.check_at),
        )

    def _monitored(self, run: Run) -> Array:
        """The loss whose progress ``patience`` follows."""
        judge = self.task.score if run.kept is None else self.task.validate
        return comparable(judge(self.parts(run), self._shared_key()))  # type: ignore[arg-type]

    def _monitor(self, run: Run, loss: Array) -> Run:
        stop_state, kept = run.stop_state.note(loss), run.kept
        if self.patience is not None:
            stop_state = stop_state.lose_patience(self.patience)
        if kept is not None:
            kept = optax.tree.where(
                run.stop_state.running & (loss < kept.loss),
                Kept(run.method.answer(run.state), loss),
                kept,
            )
        return run._replace(
            stop_state=optax.tree.where(run.stop_state.running, stop_state, run.stop_state),
            kept=kept,
        )

    def observe(self, run: Run) -> dict[str, Array]:
        """One record of the history."""
        if run.last_loss is None:
            return self._measured(run)
        loss = best_of(run.state).loss if self.is_exact(run.method) else run.last_loss
        held_out = {} if run.kept is None else {"validation_loss": run.kept.loss}
        return {
            "loss": loss,
            **held_out,
            **{n: f(self.parts(run)) for n, f in self.metrics.items()},
        }

    def _measured(self, run: Run) -> dict[str, Array]:
        parts, key = self.parts(run), self._key(run.seed, Stream.ESTIMATE)
        loss = (
            best_of(run.state).loss if self.is_exact(run.method) else self.task.estimate(parts, key)
        )
        return self._record(run, parts, loss)

    def _record(self, run: Run, parts: Parts, loss: Array) -> dict[str, Array]:
        held_out = {} if run.kept is None else {"validation_loss": self._monitored(run)}
        return {"loss": loss, **held_out, **{name: f(parts) for name, f in self.metrics.items()}}

    def _best(self, run: Run, start: Array) -> Scored:
        """The best point of an exact search, a little back from any wall if the target allows."""
        best, method = best_of(run.state), run.method
        problem = self._problem(run.seed, run.context, run.stop_state.steps)
        assert isinstance(method, BlackBox)
        if not self.task.may_have_walls(constrained=bool(method.constraints(problem))):
            return best
        safe = walls.step_back(best, start, lambda point: method.score(point, best.point, problem))
        if self.target is None:
            return safe
        return optax.tree.where(
            self._meets_target(best.loss) & ~self._meets_target(safe.loss), best, safe
        )

    def finish(self, run: Run) -> End:
        """Choose the restart's parameters, and score them."""
        stop_state, exact = run.stop_state, self.is_exact(run.method)
        start, origin, _, _ = self.task.start(self._key(run.seed, Stream.START), run.seed)
        parts = self.parts(run)
        if exact:
            point, loss = self._best(run, origin)
            parts = self.task.parts(run.context, point)
        parts = optax.tree.where(stop_state.is_flat, start, parts)
        key = self._key(run.seed, Stream.SCORE)
        if run.kept is None:
            if exact:
                loss = jnp.where(stop_state.is_flat, stop_state.best, loss)
            else:
                loss = self.task.score(parts, key)
            record = self._record(run, parts, loss)
        else:
            record = (
                self._measured(run)
                if run.last_loss is None
                else self._record(run, self.parts(run), run.last_loss)
            )
            met = stop_state.status == np.int32(Status.TARGET)
            latest = met | (record["validation_loss"] < run.kept.loss)
            first = stop_state.improved_at == 0
            kept = optax.tree.where(first, start, self.task.parts(run.context, run.kept.point))
            parts = optax.tree.where(latest, parts, kept)
            loss = self.task.score(parts, key)
        if self.target is not None:
            stop_state = stop_state.succeed(self._meets_target(loss))
        ranking = self.task.validate(parts, self._shared_key())
        invalid = stop_state.status == np.int32(Status.INVALID)
        loss, ranking = (
            jnp.where(invalid, jnp.nan, loss if x is None else x) for x in (loss, ranking)
        )
        return End(
            parts, loss, ranking, stop_state.label(loss, exact), stop_state.steps, run.spent, record
        )


def _shorter(period: int, patience: Any) -> Any:
    """Their minimum. The shapes of a job stand for any patience."""
    if isinstance(patience, jax.ShapeDtypeStruct):
        return patience
    return (jnp if is_traced(patience) else np).minimum(np.int32(period), patience)
