"""A function of a pytree, as a task."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.core import BlackBox, Method, Problem, Start
from jaxadapt.engines.compiler import own_settings
from jaxadapt.engines.jaxpr.cost import operations
from jaxadapt.engines.jaxpr.dataflow import is_continuous
from jaxadapt.engines.jaxpr.snapshot import UNTRACEABLE, Snapshot, snapshot
from jaxadapt.tasks.base import ScoredTask
from jaxadapt.tasks.space import KEY, Context, Space, make_space
from jaxadapt.trees import Partition, Parts, Tree, is_array, pytree, static, working_dtype

_SCORE_KEYS, _ESTIMATE_KEYS = 256, 16
_MARGIN = 3  # Standard errors.
_MOST_FAILURES = 0.25  # Of the keys of a score. With more, the mean of the rest would mislead.
_VALIDATION_PERIOD = 16  # Steps. A validation that costs as much as the objective adds 6%.
_COSTLY = 30  # Operations for each of n^2: several times what learning a covariance takes.
_NOT_JAX = (
    "JAX cannot trace the objective: it calls NumPy, float() or `if` on the parameters or on args. "
    "Write it in jax.numpy, or drive it from Python with ja.ask_tell."
)


@pytree
class Objective(ScoredTask):
    """A function on a space."""

    space: Space
    function: Snapshot
    feasible: Snapshot | None
    validation: Snapshot | None
    noisy: bool = static()
    costly: bool = static()
    partition: Partition = static()

    @property
    def shapes(self) -> Parts:
        """Those of the start."""
        return jax.eval_shape(self.space.start, KEY).parts

    def leaves(self, parts: Parts) -> Parts:
        """The free part is kept as one vector."""
        return self.partition.cut(parts[0]), parts[1]

    def for_method(self, method: Method) -> Objective:
        """Only a `BlackBox` is known to keep to the feasible set."""
        if self.feasible is not None and not isinstance(method, BlackBox):
            raise TypeError(
                "feasible needs a method that subclasses ja.BlackBox, as ja.weight_search() does"
            )
        return self

    def for_engine(self, engine: str, restarts: int) -> Objective:
        """The objective's snapshot no longer needs the leaves that are not arrays."""
        return dataclasses.replace(self, partition=self.space.outline)

    def may_have_walls(self, constrained: bool) -> bool:
        """Python code rounds the same way whoever calls it, and its calls are precious."""
        code = self.function.code
        return not code.callbacks and (constrained or not is_continuous(code.jaxpr))

    @property
    def score_period(self) -> int:
        """A noisy step is two evaluations."""
        return _SCORE_KEYS // 2

    @property
    def score_cost(self) -> int:
        """One evaluation for each key."""
        return _SCORE_KEYS if self.noisy else 1

    @property
    def validation_cost(self) -> int:
        """The user's own is taken for one evaluation."""
        return self.score_cost if self.validation is None else 1

    @property
    def fault_messages(self) -> tuple[str, ...]:
        """The space's, and an infeasible start."""
        return *self.space.fault_messages, "start is not feasible; give one that feasible accepts"

    def start(self, key: Array, restart: Array) -> Start:
        """Begin a restart."""
        start = self.space.start(key)
        allowed = jnp.bool(True) if self.feasible is None else self.feasible(start.parts)
        return start._replace(faults=jnp.append(start.faults, ~allowed))

    def parts(self, context: Context, point: Array) -> Parts:
        """The user's parameters at a point."""
        return self.space.parts(context, point)

    def problem(self, context: Context, key: Array, time: Array, horizon: Array | None) -> Problem:
        """The objective on this step's key."""
        feasible = self.feasible
        return Problem(
            loss=lambda point: self.function(self.parts(context, point), noise.derive(key, time)),
            noisy=self.noisy,
            params=lambda point: self.partition.from_vectors(*self.parts(context, point)),
            time=time,
            horizon=horizon,
            feasible=feasible and (lambda point: feasible(self.parts(context, point))),
            costly=self.costly,
            **self.space.geometry(context),
        )

    def _sample(self, parts: Parts, key: Array, count: int) -> tuple[Array, Array]:
        """The mean over ``count`` keys and its standard error, by Welford's updates.

        Values that are not finite are left out, unless there are many; then the mean is NaN.
        """

        def add(totals: Any, number: Array) -> tuple[Any, None]:
            (seen, mean, squares), value = totals, self.function(parts, noise.derive(key, number))
            moved = mean + (value - mean) / (seen + 1)
            new = seen + 1, moved, squares + (value - mean) * (value - moved)
            return optax.tree.where(jnp.isfinite(value), new, totals), None

        zero = jnp.zeros((), working_dtype(parts[0]))
        (seen, mean, squares), _ = lax.scan(add, (zero, zero, zero), jnp.arange(count))
        mean = jnp.where(seen < (1 - _MOST_FAILURES) * count, jnp.nan, mean)
        return mean, jnp.sqrt(squares) / seen

    def score(self, parts: Parts, key: Array) -> Array:
        """The objective; if it is noisy, its mean over many keys."""
        return self._sample(parts, key, _SCORE_KEYS)[0] if self.noisy else self.function(parts, key)

    def cautious_score(self, parts: Parts, key: Array) -> Array:
        """The target is checked again and again, so a plain mean would soon meet it by luck."""
        mean, error = self._sample(parts, key, _SCORE_KEYS)
        return mean + _MARGIN * error

    def estimate(self, parts: Parts, key: Array) -> Array:
        """The mean over a few keys."""
        return self._sample(parts, key, _ESTIMATE_KEYS)[0]

    @property
    def validation_period(self) -> int | None:
        """A noisy objective's validation is likely to be a mean over many keys, like its score."""
        if self.validation is None:
            return None
        return self.score_period if self.noisy else _VALIDATION_PERIOD

    def validate(self, parts: Parts, key: Array) -> Array | None:
        """The user's, or a second score: the winner of the reported one would be the luckiest."""
        if self.validation is not None:
            return self.validation(parts)
        return self.score(parts, key) if self.noisy else None


def _scalar(value: Any, dtype: Any, name: str = "objective") -> Array:
    if is_array(value) and (value.shape or jnp.iscomplexobj(value)):
        found = f"an array of shape {value.shape} and dtype {value.dtype}"
    elif not is_array(value) and not isinstance(value, int | float):
        found = repr(value)
    else:
        return jnp.asarray(value).astype(dtype)
    raise TypeError(f"{name} must return one real number, such as a sum; it gave {found}")


def _snapshot_feasible(feasible: Callable, partition: Partition, like: Parts) -> Snapshot:
    """A number is refused: as a truth value, a violated constraint would pass."""

    def function(parts: Parts) -> Array:
        verdict = feasible(partition.from_vectors(*parts))
        if not (isinstance(verdict, bool) or (is_array(verdict) and verdict.dtype == bool)):
            raise TypeError(f"feasible must return booleans, as g(w) >= 0 does; it gave {verdict}")
        return jnp.all(verdict)

    if not callable(feasible):
        raise TypeError(f"feasible must be a predicate of the parameters, got {feasible!r}")
    try:
        return snapshot(function, like, name="feasible")
    except UNTRACEABLE as error:
        raise TypeError(
            "feasible must be written in jax.numpy, with & and | in place of `and` and `or`"
        ) from error


def _snapshot_validation(validation: Callable, partition: Partition, like: Parts) -> Snapshot:
    def function(parts: Parts) -> Array:
        value = validation(partition.from_vectors(*parts))
        return _scalar(value, working_dtype(like[0]), "validation")

    if not callable(validation):
        raise TypeError(f"validation must be a function of the parameters, got {validation!r}")
    try:
        return snapshot(function, like, name="validation")
    except UNTRACEABLE as error:
        raise TypeError("JAX cannot trace validation; write it in jax.numpy") from error


def _snapshot_objective(
    objective: Callable, args: Any, noisy: bool, partition: Partition, like: Parts
) -> Snapshot:
    """Arrays and floats in ``args`` stay arguments, so that new values do not compile anew."""
    if not callable(objective):
        raise TypeError(f"objective must be a function of the parameters, got {objective!r}")
    leaves, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
    places = [n for n, leaf in enumerate(leaves) if is_array(leaf) or isinstance(leaf, float)]

    def function(bound: list[Array], parts: Parts, key: Array) -> Array:
        given = dict(zip(places, bound, strict=True))
        extra = jax.tree.unflatten(structure, [given.get(n, leaf) for n, leaf in enumerate(leaves)])
        try:
            value = objective(partition.from_vectors(*parts), *([key] if noisy else []), *extra)
        except TypeError as error:
            if "Tracer" in str(error):  # NumPy's own words, for a size or a seed that is traced.
                raise TypeError(_NOT_JAX) from error
            error.add_note(
                "The call is objective(params, key, *args) with noisy=True, and otherwise "
                "objective(params, *args)."
            )
            raise
        return _scalar(value, working_dtype(like[0]))

    try:
        return snapshot(function, like, KEY, bound=[leaves[n] for n in places], name="objective")
    except UNTRACEABLE as error:
        raise TypeError(_NOT_JAX) from error


@own_settings()
def objective(
    objective: Callable[..., Any],
    start: Tree | Callable[[Array], Tree],
    *,
    args: tuple = (),
    noisy: bool = False,
    scale: Tree = None,
    bounds: tuple[Tree, Tree] | None = None,
    feasible: Callable[[Tree], Any] | None = None,
    validation: Callable[[Tree], Any] | None = None,
) -> Objective:
    """The task of `minimize`, as a value for `scan` and `study`. The arguments are the same.

    The functions are traced now, so the task does not change when a global does.

    >>> task = ja.objective(lambda w: abs(w - 3), 0.0, bounds=(0, 2))
    >>> round(float(ja.scan(jax.random.key(0), task, ja.weight_search(), 200)[0].params), 2)
    2.0
    """
    space, partition, like = make_space(start, bounds, scale)
    allowed = None if feasible is None else _snapshot_feasible(feasible, partition, like)
    function = _snapshot_objective(objective, args, noisy, partition, like)
    held_out = None if validation is None else _snapshot_validation(validation, partition, like)
    size = sum(leaf.size for leaf in partition.free_shapes)
    costly = bool(function.code.callbacks) or operations(function.code.jaxpr) > _COSTLY * size**2
    return Objective(space, function, allowed, held_out, bool(noisy), costly, partition)
