"""One restart: `core.scan` in pieces, with stopping rules and records. Engines map it over many."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxadapt import core, noise
from jaxadapt.core import BlackBox, Info, Method, Problem, Scored, Stream, best_of, comparable
from jaxadapt.engines.blend import blend
from jaxadapt.engines.jaxpr.snapshot import Snapshot
from jaxadapt.search import stopping, walls
from jaxadapt.search.status import Status
from jaxadapt.search.stopping import Count, StopState
from jaxadapt.tasks.base import ScoredTask
from jaxadapt.trees import Parts, Tree, pytree, static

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
    checked_at: Array | None
    """When the target was last checked on all the data."""
    spent: Count | None
    """Evaluations, if they do not follow from the number of steps."""
    last_loss: Array | None
    """The last step's loss, if the job is ``metered``."""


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

    def _parts(self, run: Run) -> Parts:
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
        run = Run(
            seed,
            method,
            start.context,
            state,
            stopping.begin(unknown, allowed is not True).stop(invalid, Status.INVALID),
            None if self.task.validation_period is None else Kept(method.answer(state), unknown),
            None if exact or self.target is None else time - _LONGEST_WAIT * self.task.score_period,
            Count(time, time) if method.varying_cost else None,
            unknown if self.metered else None,
        )
        return self._supervise(run, best_of(state).loss if exact else unknown, time), faults

    def step(self, run: Run, time: Array) -> tuple[Run, Info]:
        """One step of the method, unless the restart has stopped."""
        key = core.step_key(self._restart_key(run.seed), time)
        state, info = run.method.step(key, run.state, self._problem(run.seed, run.context, time))
        stop_state, spent = run.stop_state, run.spent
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
            state=blend(stop_state.running, state, run.state),
            stop_state=stop_state,
            spent=optax.tree.where(counted, spent, run.spent),
        )
        loss = best_of(run.state).loss if self.is_exact(run.method) else info.loss
        if run.last_loss is not None:
            run = run._replace(
                last_loss=jnp.where(counted, loss.astype(run.last_loss.dtype), run.last_loss)
            )
        return self._supervise(run, loss, time + 1), info

    def run_steps(self, run: Run, start: Array, stop: Array, length: int) -> Run:
        """The steps from ``start`` to ``stop``, in scans of a fixed ``length``.

        An accelerator waits for the host to test a loop of unknown length, but runs a scan alone.
        The last scan may pass ``stop``, and those steps are dropped.
        """
        if length == 1:
            return lax.fori_loop(start, stop, lambda time, run: self.step(run, time)[0], run)

        def step(run: Run, time: Array) -> tuple[Run, None]:
            return optax.tree.where(time < stop, self.step(run, time)[0], run), None

        def scan(index: Array, run: Run) -> Run:
            return lax.scan(step, run, start + index * length + jnp.arange(length, dtype=np.int32))[
                0
            ]

        return lax.fori_loop(np.int32(0), (stop - start + length - 1) // length, scan, run)

    def _supervise(self, run: Run, loss: Array, steps: Array) -> Run:
        """Apply the stopping rules. They go by the step number, never by when a record is taken."""
        exact, period = self.is_exact(run.method), self.task.validation_period
        if self.target is not None and exact:
            run = run._replace(
                stop_state=run.stop_state.stop(self._meets_target(loss), Status.TARGET)
            )
        elif self.target is not None:
            run = self._confirm_target(run, loss, steps)
        if period is None and exact:
            return self._monitor(run, loss)
        if period is None and self.patience is None:
            return run
        every: Any = self.task.score_period if period is None else period
        every = every if self.patience is None else jnp.minimum(every, self.patience)
        return lax.cond(
            steps % every == 0,
            lambda run: self._monitor(run, self._monitored(run)),
            lambda r: r,
            run,
        )

    def _meets_target(self, loss: Array) -> Array:
        return loss <= jnp.asarray(self.target).astype(loss.dtype)

    def _confirm_target(self, run: Run, estimate: Array, steps: Array) -> Run:
        """Score all the data when a batch looks good enough, at a bounded share of the cost."""
        assert run.checked_at is not None
        period, wait = self.task.score_period, steps - run.checked_at
        hopeful = self._meets_target(estimate) | (wait >= _LONGEST_WAIT * period) | (period == 1)
        due = run.stop_state.running & hopeful & (wait >= period)

        def confirm(_: tuple[Array, Array]) -> tuple[Array, Array]:
            key = noise.derive(self._key(run.seed, Stream.CONFIRM), steps)
            loss = self.task.cautious_score(self._parts(run), key)
            return jnp.bool(False), self._meets_target(loss)

        # Mapped over restarts, a cond would always run; this loop runs only if one of them is due.
        _, met = lax.while_loop(lambda carry: carry[0], confirm, (due, jnp.bool(False)))
        return run._replace(
            stop_state=run.stop_state.stop(met, Status.TARGET),
            checked_at=jnp.where(due, steps, run.checked_at),
        )

    def _monitored(self, run: Run) -> Array:
        """The loss whose progress ``patience`` follows."""
        judge = self.task.score if run.kept is None else self.task.validate
        return comparable(judge(self._parts(run), self._shared_key()))  # type: ignore[arg-type]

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
            **{n: f(self._parts(run)) for n, f in self.metrics.items()},
        }

    def _measured(self, run: Run) -> dict[str, Array]:
        parts, key = self._parts(run), self._key(run.seed, Stream.ESTIMATE)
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
        if not (self.task.may_have_walls and isinstance(method, BlackBox)):
            return best
        problem = self._problem(run.seed, run.context, run.stop_state.steps)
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
        parts = self._parts(run)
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
                else self._record(run, self._parts(run), run.last_loss)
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
