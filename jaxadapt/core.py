"""A task is a value, a method is `init` and `step`, and a run is a scan.

Everything else in jaxadapt computes `scan` faster, for many restarts at once, or stops it early.
"""

import abc
import dataclasses
import enum
import typing
from annotationlib import Format, get_annotations
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.arguments import whole_number
from jaxadapt.engines.compiler import full_precision
from jaxadapt.networks.batch import Batch
from jaxadapt.trees import Partition, Parts, Tree, is_traced, pytree, ravel, static


class State(NamedTuple):
    """The end of a `scan`."""

    params: Tree
    """The method's answer, as the user's pytree."""
    method: Any
    """The method's own state."""


@full_precision()
def scan(key: Array, task: Task, method: Method, steps: int) -> tuple[State, Info]:
    """One restart, as a ``lax.scan`` over keys. It is pure, so ``jit`` and ``vmap`` it freely.

    Returns the last state, and an `Info` with a value for each step. A bad start raises an error,
    or under ``jit`` gives no finite loss.

    >>> task = ja.objective(lambda w: w @ w, jnp.ones(3))
    >>> keys = ja.restart_keys(jax.random.key(0), 8)
    >>> state, info = jax.vmap(lambda key: ja.scan(key, task, ja.weight_search(), 300))(keys)
    >>> state.params.shape, info.loss.shape, bool(info.loss[:, -1].max() < 1e-6)
    ((8, 3), (8, 300), True)
    """
    check_task(task)
    check_method(method)
    key, steps = noise.as_key(key), whole_number(steps, "steps", 0)
    point, problem = task.for_method(method).begin(key, steps)

    def step(state: Any, now: tuple[Array, Array]) -> tuple[Any, Info]:
        key, time = now
        return method.step(key, state, problem(time))

    times = jnp.arange(steps, dtype=jnp.int32)
    keys = jax.vmap(step_key, (None, 0))(key, times)
    state, info = lax.scan(step, method.init(point, problem(0)), (keys, times))
    return State(problem(steps).params(method.answer(state)), state), info


# Methods.


def _no_batch() -> Batch:
    raise TypeError("method trains networks: use it in ja.fit, or pass ja.weight_search()")


class Problem(NamedTuple):
    """The task as one step sees it. A *point* is shaped like the start, or is that as a vector."""

    loss: Callable[[Tree], Array]
    """Of a point, on this step's batch or key."""
    params: Callable[[Tree], Tree]
    """The user's parameters at a point."""
    time: Array
    """The number of steps before this one."""
    horizon: Array | None = None
    """How many steps there will be, if that is known."""
    noisy: bool = False
    """Whether ``loss`` changes from step to step."""
    cost: int = 1
    """How many evaluations one call of ``loss`` counts as."""
    feasible: Callable[[Tree], Array] | None = None
    scale: Array | None = None
    """The natural size of each coordinate."""
    batch: Callable[[], Batch] = _no_batch
    """The network and this step's patterns."""
    span: Array | None = None
    """As ``scale``, but where the user gave none, finite bounds set it however wide they are."""
    whole: np.ndarray | None = None
    """Which coordinates are rounded to integers."""
    costly: bool = False
    """Whether ``loss`` costs far more than a product of an n by n matrix and the point."""


class Info(NamedTuple):
    """What a step reports."""

    loss: Array
    """A `BlackBox`'s lowest loss so far, unless the task is noisy; otherwise this step's."""
    responded: Array | bool = True
    """Whether any trial changed the loss."""
    diverged: Array | bool = False
    evaluations: Array | int = 1
    """A Python integer, unless the method's ``varying_cost`` is true."""
    feasible: Array | bool = True
    """Whether the trial met the constraints, other than by being all but the current point."""


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Method(abc.ABC):
    """A way to improve a point: subclass it with `init` and `step`, and annotate its settings.

    A subclass is made a frozen dataclass and a pytree. A setting that is annotated as ``int``,
    ``bool``, ``str`` or ``Callable`` is structure, and changing it compiles anew. Any other is a
    number, which may have one value for each restart.
    """

    standardises: ClassVar[bool] = True
    """Whether a network may be trained in standardised coordinates."""
    varying_cost: ClassVar[bool] = False
    """Whether steps differ in their number of evaluations."""

    def __init_subclass__(cls) -> None:
        for name, kind in get_annotations(cls, format=Format.FORWARDREF).items():
            default = vars(cls).get(name, dataclasses.MISSING)
            if _is_structure(kind) and not isinstance(default, dataclasses.Field):
                setattr(cls, name, static(default=default))
        pytree(cls)

    @abc.abstractmethod
    def init(self, point: Tree, problem: Problem) -> Any:
        """The state at the start: a pytree of arrays, with the current point as ``state.point``."""

    @abc.abstractmethod
    def step(self, key: Array, state: Any, problem: Problem) -> tuple[Any, Info]:
        """The state after one step."""

    def answer(self, state: Any) -> Tree:
        """The point to return if the run ends now."""
        return state.point

    @property
    def name(self) -> str:
        """What a Result calls it."""
        return type(self).__name__

    @property
    def uses_horizon(self) -> bool:
        """Whether the steps depend on how many there will be, so that a run cannot be extended."""
        return False

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = {field.name: getattr(self, field.name) for field in fields}
        shown = (
            f"{name}={value if isinstance(value, np.ndarray) else repr(value)}"
            for name, value in values.items()
            if value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _is_structure(kind: Any) -> bool:
    if isinstance(kind, str):  # Under `from __future__ import annotations`.
        return kind.partition("[")[0] in ("int", "bool", "str", "Callable")
    return (typing.get_origin(kind) or kind) in (int, bool, str, Callable)


class Scored(NamedTuple):
    """A point and its loss."""

    point: Array
    loss: Array


class BlackBoxState(NamedTuple):
    """Where a `BlackBox` stands."""

    point: Array
    """One flat vector."""
    loss: Array
    best: Scored | None
    """The best point so far, unless that is always ``point`` or noise would pick it."""
    memory: Any = None
    """Whatever else the method keeps."""


class Trial(NamedTuple):
    """A point that a `BlackBox` wants scored."""

    point: Array
    memory: Any = None
    """Whatever ``tell`` needs to know of how it was drawn."""
    baseline: Array | None = None
    """Under noise, the point that is scored on the same key; by default the current one."""


class BlackBox(Method):
    """A method that needs only losses: subclass it with `ask` and `tell`.

    It sees one flat vector, and a loss of inf for a trial that is infeasible or not finite. It may
    move uphill, since the best point is kept for it. To remember more, extend `init`.
    """

    greedy: ClassVar[bool] = False
    """Whether its point is always the best so far, so that no copy need be kept."""

    def init(self, point: Tree, problem: Problem) -> BlackBoxState:
        """Score the start, unless every step will score it again."""
        point = ravel(point)
        if problem.noisy:
            return BlackBoxState(point, jnp.full((), jnp.inf, point.dtype), None)
        loss = self.score(point, point, problem)
        return BlackBoxState(point, loss, None if self.greedy else Scored(point, loss))

    @abc.abstractmethod
    def ask(self, key: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """The next trial."""

    @abc.abstractmethod
    def tell(
        self, state: BlackBoxState, trial: Trial, loss: Array, problem: Problem
    ) -> BlackBoxState:
        """The state after a trial. Under noise, ``state.loss`` is the baseline's, on its key."""

    def step(self, key: Array, state: BlackBoxState, problem: Problem) -> tuple[Any, Info]:
        """Ask, score and tell."""
        trial = self.ask(key, state, problem)
        if problem.noisy:
            baseline = state.point if trial.baseline is None else trial.baseline
            state = state._replace(loss=self.score(baseline, state.point, problem))
        loss = self.score(trial.point, state.point, problem)
        new = keep_best(self.tell(state, trial, loss, problem), Scored(trial.point, loss))
        responded = ~is_level(state.loss, loss) & jnp.isfinite(loss)
        cost = problem.cost * (1 + problem.noisy)
        if (feasible := self.allows(trial.point, problem)) is not True:
            feasible &= _differ(trial.point, state.point) | _differ(loss, state.loss)
        return new, Info(best_of(new).loss, responded, self.has_diverged(new), cost, feasible)

    def answer(self, state: BlackBoxState) -> Array:
        """The best point so far; under noise, the current one."""
        return best_of(state).point

    def ask_many(self, keys: Array, state: BlackBoxState, problem: Problem) -> Trial:
        """A trial for each key, along a leading axis, for `ask_tell` with ``candidates``."""
        return jax.vmap(lambda key: self.ask(key, state, problem))(keys)

    def tell_many(
        self, state: BlackBoxState, trials: Trial, losses: Array, baselines: Array, problem: Problem
    ) -> BlackBoxState:
        """The state after all of those, told in turn, each with the loss of its baseline."""

        def tell(state: BlackBoxState, one: tuple[Trial, Array, Array]) -> tuple[Any, None]:
            trial, loss, baseline = one
            state = state if trial.baseline is None else state._replace(loss=baseline)
            return self.tell(state, trial, loss, problem), None

        return lax.scan(tell, state, (trials, losses, baselines))[0]

    def has_diverged(self, state: BlackBoxState) -> Array:
        """Whether the loss seems to have no lower bound."""
        return state.loss < float(jnp.finfo(state.loss.dtype).min) * 1e-8

    def constraints(self, problem: Problem) -> list[Callable[[Array], Array]]:
        """The predicates that a point must meet."""
        return [] if problem.feasible is None else [problem.feasible]

    def allows(self, point: Array, problem: Problem) -> Array | bool:
        """Whether a point meets them all; plain True if there are none."""
        verdicts = [meets(point) for meets in self.constraints(problem)]
        return jnp.stack(verdicts).all() if verdicts else True

    def score(self, point: Array, fallback: Array, problem: Problem) -> Array:
        """An infeasible point loses without being evaluated: ``fallback`` is, in its place."""
        if (allowed := self.allows(point, problem)) is True:
            loss = comparable(problem.loss(point))
        else:
            loss = comparable(problem.loss(jnp.where(allowed, point, fallback)))
            loss = jnp.where(allowed, loss, jnp.inf)
        return lax.optimization_barrier(loss)  # Or XLA compiles the objective for each use of it.


def _differ(new: Array, old: Array) -> Array:
    """By more than a thousandth. A trial much nearer may meet an equality through rounding."""
    return (jnp.max(abs(new - old)) > 1e-3 * jnp.max(abs(old))) & jnp.isfinite(old).all()


def best_of(state: BlackBoxState) -> Scored:
    """The best point so far, and its loss."""
    return Scored(state.point, state.loss) if state.best is None else state.best


def keep_best(state: BlackBoxState, tried: Scored) -> BlackBoxState:
    """Note a point that has been scored."""
    if state.best is None:
        return state
    return state._replace(best=optax.tree.where(tried.loss < state.best.loss, tried, state.best))


def comparable(loss: Array) -> Array:
    """A loss that is not finite is worse than any that is."""
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf)


def is_level(loss: Array, other: Array) -> Array:
    """Whether two losses, neither of which is NaN, are equal to within rounding."""
    rounding = 4 * float(jnp.finfo(loss.dtype).eps) * jnp.minimum(abs(loss), abs(other))
    return (other == loss) | (abs(other - loss) <= rounding)


# Tasks.


class Start(NamedTuple):
    """Where one restart begins."""

    parts: Parts
    point: Tree
    """The searched part, in the method's coordinates."""
    context: Tree
    """The restart's constants."""
    faults: Array
    """For each of the task's ``fault_messages``, whether it applies."""


class Task(abc.ABC):
    """A pytree of what all restarts share, from `objective` or `supervised`."""

    if typing.TYPE_CHECKING:

        @property
        def partition(self) -> Partition:
            """How the user's parameters split into the searched part and the rest."""

        @property
        def noisy(self) -> bool:
            """Whether the loss changes from step to step."""

    def begin(self, key: Array, steps: int | None = None) -> tuple[Tree, Callable[[Any], Problem]]:
        """One restart's first point, and its problem as a function of the step number."""
        key, horizon = noise.as_key(key), None if steps is None else jnp.int32(steps)
        start = self.start(stream(key, Stream.START), jnp.int32(0))
        self.refuse(start.faults)
        point = jax.tree.map(lambda leaf: jnp.where(start.faults.any(), jnp.nan, leaf), start.point)
        shared = stream(key, Stream.PROBLEM)
        return point, lambda time: self.problem(start.context, shared, jnp.int32(time), horizon)

    def leaves(self, parts: Parts) -> Parts:
        """The parts as `partition` merges them, if the task keeps them in another form."""
        return parts

    def refuse(self, faults: Any) -> None:
        """Raise the first of the faults that is known to apply."""
        if not is_traced(faults) and np.asarray(faults).any():
            raise ValueError(self.fault_messages[np.asarray(faults).argmax()])

    def for_method(self, method: Method) -> Task:
        """The task as this method needs it. Raises if the method cannot serve it."""
        return self

    @property
    @abc.abstractmethod
    def fault_messages(self) -> tuple[str, ...]:
        """What can be wrong with a start."""

    @abc.abstractmethod
    def start(self, key: Array, restart: Array) -> Start:
        """Begin a restart."""

    @abc.abstractmethod
    def problem(self, context: Tree, key: Array, time: Array, horizon: Array | None) -> Problem:
        """The problem at one step. ``key`` is the same at every step."""


def check_task(task: Any) -> None:
    """Refuse a wrong kind of object."""
    if not isinstance(task, Task):
        raise TypeError(f"task must come from ja.objective or ja.supervised; got {task!r}")


def check_method(method: Any) -> None:
    """Refuse a wrong kind of object."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be made by a call such as ja.weight_search(); got {method!r}")


# Keys. A step's key depends only on the restart and the step number, so that a run can be cut into
# chunks anywhere.


class Stream(enum.IntEnum):
    """The independent streams of random numbers below a restart's key."""

    START, TRIALS, PROBLEM, SCORE, CONFIRM, ESTIMATE = range(6)


def stream(key: Array, which: Stream) -> Array:
    """One of a restart's streams."""
    return noise.derive(key, np.uint32(which))


def step_key(key: Array, time: Array) -> Array:
    """The key of a restart's step."""
    return noise.derive(stream(key, Stream.TRIALS), time)


def restart_keys(key: Array, restarts: int) -> Array:
    """The keys with which `scan` repeats the restarts of `fit`, `minimize` or `study`."""
    numbers = jnp.arange(whole_number(restarts, "restarts"))
    return jax.vmap(noise.derive, (None, 0))(noise.as_key(key), numbers)
