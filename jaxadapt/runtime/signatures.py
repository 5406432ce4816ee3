"""A job's traced code, and the identity by which two jobs share their compiled programs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxadapt.core import BlackBox, Method
from jaxadapt.engines.choice import Workload
from jaxadapt.engines.jaxpr import cache, snapshot
from jaxadapt.engines.jaxpr.guards import guards_a_loop
from jaxadapt.engines.jaxpr.interpreter import equations
from jaxadapt.engines.jaxpr.primitives import LAPACK, LOOPS, PRODUCTS
from jaxadapt.search.restart import End, Job, Run
from jaxadapt.trees import Tree, is_traced, shapes, size_in_bytes

TIME = jax.ShapeDtypeStruct((), np.int32)
_MOST_REMEMBERED = 64
_MOST_REMEMBERED_BYTES = 2**20  # Of the arrays that users' code closes over.

_identified: dict[tuple, tuple[Any, Analysis]] = {}


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function that is evaluated from its jaxpr, which is several times faster than tracing."""

    program: Any
    result: Tree
    """Its shapes."""

    def __call__(self, *args: Tree) -> Any:
        """The function's result."""
        program, structure = self.program, jax.tree.structure(self.result)
        leaves = jax.core.eval_jaxpr(program.jaxpr, program.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)


class Analysis(NamedTuple):
    """One restart's code, as functions of the job, and what it reveals."""

    start: Traced
    step: Traced
    finish: Traced
    workload: Workload
    first_cost: int
    step_cost: int | None
    """Evaluations in a step, or ``None`` if that varies."""
    quick: bool
    """Whether the sizes of its arrays bound the time of a step."""

    @property
    def run(self) -> Run:
        """The shapes of a restart."""
        return self.start.result[0]

    @property
    def end(self) -> End:
        """The shapes of what it leaves."""
        return self.finish.result

    @property
    def code(self) -> tuple[Any, ...]:
        """The three jaxprs."""
        return self.start.program, self.step.program, self.finish.program

    @property
    def callbacks(self) -> tuple[Any, ...]:
        """The Python functions that it calls."""
        return tuple(call for program in self.code for call in snapshot.callbacks(program))

    @property
    def digest(self) -> str:
        """What the restart computes, with any array that users' code closes over."""
        return snapshot.digest([snapshot.describe(program) for program in self.code])


def analyse(job: Job, method: Method) -> Analysis:
    """Trace one restart, from shapes. An unsuitable network or method is refused here."""
    costs = []

    def one_step(job: Job, run: Run, time: Array) -> Run:
        run, info = job.step(run, time)
        if not method.varying_cost and not isinstance(info.evaluations, int):
            raise TypeError(
                "Info.evaluations must be a Python integer, unless varying_cost is true"
            )
        costs.append(None if method.varying_cost else info.evaluations)
        return run

    start = Traced(*snapshot.trace(Job.start, job, TIME, method))
    run = start.result[0]
    step = Traced(*snapshot.trace(one_step, job, run, TIME))
    finish = Traced(*snapshot.trace(Job.finish, job, run))
    code = start.program, step.program, finish.program
    names = [{e.primitive.name for e in equations(program)} for program in code]
    workload = Workload(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(run.method.answer(run.state))),
        elementwise=isinstance(method, BlackBox),
        state_bytes=size_in_bytes(run),
        step_bytes=size_in_bytes(run) + _largest_array(step.program),
        peak_bytes=2 * size_in_bytes(run) + 3 * max(map(_largest_array, code)),
        calls_python=any(map(snapshot.callbacks, code)),
        calls_lapack=any(found & LAPACK for found in names),
        guards_a_loop=any(map(guards_a_loop, code)),
        multiplies_matrices=bool(names[1] & PRODUCTS),
    )
    # The start makes every review that the steps will.
    repeated = names[1] | names[0] if job.reviews(method) else names[1]
    quick = not repeated & LOOPS and not workload.calls_python
    first_cost = costs[0] if job.is_exact(method) else 0
    return Analysis(start, step, finish, workload, first_cost, costs[0], quick)  # type: ignore[arg-type]


def _largest_array(program: Any) -> int:
    results = (var.aval for equation in equations(program) for var in equation.outvars)
    return max(4 * getattr(aval, "size", 0) for aval in results)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure of a job. Two that are equal can share compiled code."""

    identity: Any
    job: Job = dataclasses.field(compare=False)
    method: Method = dataclasses.field(compare=False)
    known: Analysis | None = dataclasses.field(compare=False)
    programs: dict = dataclasses.field(compare=False, default_factory=dict)
    """For each engine, if they are too large for the cache."""

    @classmethod
    def of(cls, job: Job, method: Method) -> Signature:
        """Our own code is known by its structure; users' code by what it computes now."""
        job = shapes(job)
        method = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), method)
        leaves, structure = jax.tree.flatten((job, method))
        settings = cache.configuration()
        if not cache.holds_user_code((job.task, method)):
            return cls((structure, tuple(leaves), settings), job, method, None)
        outline = snapshot.digest(structure), tuple(leaves), settings
        code = _user_code(job, method)
        identity, found = _identified.get((outline, code)) or _identify(outline, job, method)
        if code is not None:
            if len(_identified) >= _MOST_REMEMBERED:
                _identified.clear()
            _identified[outline, code] = identity, found
        return cls(identity, job, method, found)

    @functools.cached_property
    def analysis(self) -> Analysis:
        """The analysis of this job."""
        return self.known or _cached_analysis(self)


def _identify(outline: tuple, job: Job, method: Method) -> tuple[Any, Analysis]:
    found = analyse(job, method)
    if is_traced([program.consts for program in found.code]):
        return None, found
    return (outline, found.digest, found.callbacks), found


def _user_code(job: Job, method: Method) -> tuple | None:
    """What the user's code computes now, if a trace far shorter than the analysis tells that."""
    program = None if cache.holds_user_code(method) else job.task.trace_user_code()
    if program is None:
        return None
    try:
        programs = [program, *snapshot.custom_derivatives(program)]
    except Exception:  # A rule that cannot run alone. If the method needs it, the analysis says so.
        return None
    constants = [one.consts for one in programs]
    if is_traced(constants) or size_in_bytes(constants) > _MOST_REMEMBERED_BYTES:
        return None
    return tuple((snapshot.describe(one), snapshot.callbacks(one)) for one in programs)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _cached_analysis(signature: Signature) -> Analysis:
    return analyse(signature.job, signature.method)
