"""The life of one restart: start, step, observe, finish. Engines map these over the run axis."""

import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods.base import Info, Method
from jaxadapt.methods.weight_search import comparable
from jaxadapt.running import stopping
from jaxadapt.running.status import Status
from jaxadapt.running.stopping import Count, Watch
from jaxadapt.running.task import Parts, Task
from jaxadapt.tracing.snapshot import Snapshot
from jaxadapt.trees import Tree, record, select

_LONGEST_WAIT = 8  # Scoring periods after which the target is checked whatever the batch says.


class Stream(enum.IntEnum):
    """The independent streams of random numbers below a restart's key."""

    START, TRIALS, PROBLEM, SCORE, CONFIRM, GLANCE = range(6)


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
    watch: Watch
    kept: Kept | None
    checked_at: Array | None
    """When the target was last checked on all the data."""
    spent: Count | None
    """Evaluations, if they do not follow from the number of steps."""


class End(NamedTuple):
    """What a restart leaves."""

    parts: Parts
    loss: Array
    ranking: Array
    status: Array
    steps: Array
    spent: Count | None
    record: dict[str, Array]


@record
class Job:
    """What all restarts share."""

    task: Task
    key: Array
    """The words of the user's key."""
    horizon: Array
    target: Array | None
    patience: Array | None
    max_evaluations: Count | None
    metrics: dict[str, Snapshot]

    def is_exact(self, method: Method) -> bool:
        """Whether the method always knows its point's true loss."""
        return self.task.fixed and method.monotone

    def _key(self, seed: Array, stream: Stream) -> Array:
        return noise.derive(noise.derive(noise.wrap(self.key), seed), np.uint32(stream))

    def _judge_key(self) -> Array:
        """One key for all restarts, so that luck does not pick the winner."""
        return noise.derive(noise.wrap(self.key), np.uint32(2**32 - 1))

    def _parts(self, run: Run) -> Parts:
        return self.task.parts(run.context, run.state.point)

    def start(self, seed: Array, method: Method) -> tuple[Run, Array]:
        """A restart before its first step, and what is wrong with its start."""
        start = self.task.start(self._key(seed, Stream.START), seed)
        time = jnp.zeros((), jnp.int32)
        problem = self.task.problem(
            start.context, self._key(seed, Stream.PROBLEM), time, self.horizon
        )
        state, exact = method.init(start.point, problem), self.is_exact(method)
        dtype = jax.tree.leaves(start.point)[0].dtype
        unknown = jnp.full((), jnp.inf, dtype)
        bad_settings = [~jnp.all(jnp.isfinite(x) & (x >= 0)) for x in jax.tree.leaves(method)]
        bad_settings += [] if self.target is None else [jnp.isnan(self.target)]
        invalid = functools.reduce(jnp.logical_or, bad_settings, start.faults.any())
        run = Run(
            seed,
            method,
            start.context,
            state,
            stopping.begin(unknown).stop(invalid, Status.INVALID),
            None if self.task.validation_period is None else Kept(start.point, unknown),
            None if exact or self.target is None else time - _LONGEST_WAIT * self.task.score_period,
            Count(time, time) if method.varying_cost else None,
        )
        return self._supervise(run, state.loss if exact else unknown, time), start.faults

    def step(self, run: Run, time: Array) -> tuple[Run, Info]:
        """One step of the method, unless the restart has stopped."""
        key = noise.derive(self._key(run.seed, Stream.TRIALS), time)
        problem = self.task.problem(
            run.context, self._key(run.seed, Stream.PROBLEM), time, self.horizon
        )
        state, info = run.method.step(key, run.state, problem)
        watch, spent = run.watch, run.spent
        if spent is not None:
            spent = spent.plus(jnp.asarray(info.evaluations))
            if self.max_evaluations is not None:
                watch = watch.stop(spent.exceeds(self.max_evaluations), Status.BUDGET)
        counted = watch.running
        watch = watch._replace(
            steps=jnp.where(counted, time + 1, watch.steps),
            responded=watch.responded | counted & info.responded,
        ).stop(info.diverged, Status.DIVERGED)
        run = run._replace(
            state=select(watch.running, state, run.state),
            watch=watch,
            spent=select(counted, spent, run.spent),
        )
        loss = run.state.loss if self.is_exact(run.method) else self.task.in_score_units(info.loss)
        return self._supervise(run, loss, time + 1), info

    def advance(self, run: Run, start: Array, stop: Array) -> Run:
        """The steps from ``start`` to ``stop``: a scan over keys that depend only on the step."""
        return lax.fori_loop(start, stop, lambda time, run: self.step(run, time)[0], run)

    def _supervise(self, run: Run, loss: Array, steps: Array) -> Run:
        """Apply the stopping rules. They go by the step number, never by when a record is taken."""
        exact, period = self.is_exact(run.method), self.task.validation_period
        if self.target is not None and exact:
            run = run._replace(watch=run.watch.stop(self._meets_target(loss), Status.TARGET))
        elif self.target is not None:
            run = self._confirm_target(run, loss, steps)
        if period is None and exact:
            return self._monitor(run, loss)
        if period is None and self.patience is None:
            return run
        every: Any = self.task.score_period if period is None else period
        every = every if self.patience is None else jnp.minimum(every, self.patience)
        return lax.cond(
            steps % every == 0, lambda run: self._monitor(run, self._watched(run)), lambda r: r, run
        )

    def _meets_target(self, loss: Array) -> Array:
        return loss <= jnp.asarray(self.target).astype(loss.dtype)

    def _confirm_target(self, run: Run, estimate: Array, steps: Array) -> Run:
        """Score all the data when a batch looks good enough, at a bounded share of the cost."""
        assert run.checked_at is not None
        period, wait = self.task.score_period, steps - run.checked_at
        hopeful = self._meets_target(estimate) | (wait >= _LONGEST_WAIT * period) | (period == 1)
        due = run.watch.running & hopeful & (wait >= period)

        def confirm(_: tuple[Array, Array]) -> tuple[Array, Array]:
            key = noise.derive(self._key(run.seed, Stream.CONFIRM), steps)
            loss = self.task.cautious_score(self._parts(run), key)
            return jnp.bool(False), self._meets_target(loss)

        # Mapped over restarts, a cond would always run; this loop runs only if one of them is due.
        _, met = lax.while_loop(lambda carry: carry[0], confirm, (due, jnp.bool(False)))
        return run._replace(
            watch=run.watch.stop(met, Status.TARGET),
            checked_at=jnp.where(due, steps, run.checked_at),
        )

    def _watched(self, run: Run) -> Array:
        """The loss whose progress ``patience`` follows."""
        judge = self.task.score if run.kept is None else self.task.validate
        return comparable(judge(self._parts(run), self._judge_key()))  # type: ignore[arg-type]

    def _monitor(self, run: Run, loss: Array) -> Run:
        watch, kept = run.watch.note(loss), run.kept
        if self.patience is not None:
            watch = watch.lose_patience(self.patience)
        if kept is not None:
            kept = select(run.watch.running & (loss < kept.loss), Kept(run.state.point, loss), kept)
        return run._replace(watch=select(run.watch.running, watch, run.watch), kept=kept)

    def observe(self, run: Run) -> dict[str, Array]:
        """One record of the history."""
        parts, key = self._parts(run), self._key(run.seed, Stream.GLANCE)
        loss = run.state.loss if self.is_exact(run.method) else self.task.glance(parts, key)
        return self._record(run, parts, loss)

    def _record(self, run: Run, parts: Parts, loss: Array) -> dict[str, Array]:
        held_out = {} if run.kept is None else {"validation_loss": self._watched(run)}
        return {"loss": loss, **held_out, **{name: f(parts) for name, f in self.metrics.items()}}

    def finish(self, run: Run) -> End:
        """Choose the restart's parameters, and score them."""
        watch, exact = run.watch, self.is_exact(run.method)
        start = self.task.start(self._key(run.seed, Stream.START), run.seed).parts
        parts = select(watch.is_flat, start, self._parts(run))
        key = self._key(run.seed, Stream.SCORE)
        if run.kept is None:
            if exact:
                loss = jnp.where(watch.is_flat, watch.best, run.state.loss)
            else:
                loss = self.task.score(parts, key)
            record = self._record(run, parts, loss)
        else:
            record = self.observe(run)
            met = watch.status == np.int32(Status.TARGET)
            latest = met | (record["validation_loss"] < run.kept.loss)
            first = watch.improved_at == 0
            kept = select(first, start, self.task.parts(run.context, run.kept.point))
            parts = select(latest, parts, kept)
            loss = self.task.score(parts, key)
        if self.target is not None:
            watch = watch.succeed(self._meets_target(loss))
        ranking = self.task.validate(parts, self._judge_key())
        invalid = watch.status == np.int32(Status.INVALID)
        loss, ranking = (
            jnp.where(invalid, jnp.nan, loss if x is None else x) for x in (loss, ranking)
        )
        return End(parts, loss, ranking, watch.label(loss, exact), watch.steps, run.spent, record)
