"""A run on an iterable of batches: the usual run, with the task's window filled between chunks."""

import dataclasses
import warnings
from typing import Any

import jax

from jaxadapt.runtime import driver
from jaxadapt.runtime.options import Options
from jaxadapt.runtime.plan import Plan
from jaxadapt.runtime.programs import programs_for
from jaxadapt.runtime.runner import Runner
from jaxadapt.runtime.signatures import Signature
from jaxadapt.search.result import Result
from jaxadapt.tasks.batches import Window
from jaxadapt.tasks.loader import UNDER_JIT
from jaxadapt.trees import shapes


def reading_limit(options: Options) -> int | None:
    """How many batches to take from an iterator, which may serve another call afterwards.

    A checkpoint knows its data by the first batches, so those must not depend on ``steps``.
    """
    return max(options.steps, 1) if options.checkpoint is None else None


@dataclasses.dataclass
class _Feeder:
    """The runner's `Feed`."""

    plan: Plan
    window: Window
    error: Exception | None = None
    """What ended the batches, unless they simply ran out."""
    ran_out: bool = False

    def __call__(self, runner: Runner) -> int:
        window, job = self.window, self.plan.job
        if runner.step < window.stop:
            return window.stop
        # On a CPU, the programs read the window's own memory.
        jax.block_until_ready([block.state for block in runner.blocks])
        before = shapes(window.rows)
        self._read_past(runner.step)
        shared = jax.tree.unflatten(jax.tree.structure(job), runner.shared)
        task: Any = shared.task
        job = dataclasses.replace(shared, task=dataclasses.replace(task, window=window.rows))
        runner.shared = runner.engine.place(jax.tree.leaves(job))
        if shapes(window.rows) != before:
            runner.programs = programs_for(Signature.of(job, self.plan.method), runner.engine)
            runner.programs.prepare()
        return window.stop

    def _read_past(self, step: int) -> None:
        """A run that resumes from a checkpoint passes over the batches that it has had."""
        while self.window.stop <= step and not self.ran_out:
            stop = self.window.stop
            try:
                if self.error is None:
                    self.window.fill(self.plan.horizon)
            except Exception as error:  # It is raised once the result is safe.
                self.error = error
            self.ran_out = self.window.stop == stop


def run(plan: Plan, window: Window) -> Result:
    """Run every restart on the same batches, for as long as there are any."""
    if plan.is_traced:
        raise ValueError(UNDER_JIT)
    feeder = _Feeder(plan, window)
    result = driver.run(plan, feeder)
    if not feeder.ran_out:
        return result
    ended = f"after {window.stop:,} of {plan.horizon:,} steps"
    if feeder.error is not None:
        feeder.error.result = result  # type: ignore[attr-defined]
        feeder.error.add_note(f"The batches failed {ended}. This error's .result has the Result.")
        raise feeder.error
    decay = ", and the learning rate had not yet fallen to zero" * plan.method.uses_horizon
    warnings.warn(
        f"the batches ran out {ended}{decay}. The result so far is kept. Ask for fewer steps, or "
        "pass a list, a loader or an endless generator.",
        stacklevel=3,
    )
    return result
