"""`minimize`: any function of any pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadapt import noise
from jaxadapt.methods.base import Method, Problem
from jaxadapt.methods.weight_search import weight_search
from jaxadapt.running import driver
from jaxadapt.running.options import (
    Metrics,
    Path,
    check_method,
    check_options,
    snapshot_metrics,
)
from jaxadapt.running.result import Result
from jaxadapt.running.space import KEY, Context, Space, make_space
from jaxadapt.running.task import Parts, Start, Task
from jaxadapt.tracing.snapshot import UNTRACEABLE, Snapshot, snapshot
from jaxadapt.trees import Partition, Tree, is_array, record, static, working_dtype

_SCORE_KEYS, _GLANCE_KEYS = 256, 16
_MARGIN = 3  # Standard errors.


@record
class Objective(Task):
    """A function on a space."""

    space: Space
    function: Snapshot
    feasible: Snapshot | None
    noisy: bool = static()

    @property
    def fixed(self) -> bool:
        """Whether the objective takes no key."""
        return not self.noisy

    @property
    def score_period(self) -> int:
        """A noisy step is two evaluations."""
        return _SCORE_KEYS // 2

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

    def problem(self, context: Context, key: Array, time: Array, horizon: Array) -> Problem:
        """The objective on this step's key."""
        feasible = self.feasible
        return Problem(
            loss=lambda point: self.function(self.parts(context, point), noise.derive(key, time)),
            fixed=self.fixed,
            cost=1,
            params=lambda point: self.space.outline.merge(*self.parts(context, point)),
            time=time,
            horizon=horizon,
            feasible=feasible and (lambda point: feasible(self.parts(context, point))),
            scale=self.space.step_scale,
        )

    def _sample(self, parts: Parts, key: Array, count: int) -> tuple[Array, Array]:
        """The mean over ``count`` keys and its standard error, by Welford's updates."""

        def add(totals: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
            (mean, squares), value = totals, self.function(parts, noise.derive(key, number))
            moved = mean + (value - mean) / (number + 1).astype(mean.dtype)
            return (moved, squares + (value - mean) * (value - moved)), None

        zero = jnp.zeros((), working_dtype(parts[0]))
        (mean, squares), _ = lax.scan(add, (zero, zero), jnp.arange(count))
        return mean, jnp.sqrt(squares) / count

    def score(self, parts: Parts, key: Array) -> Array:
        """The mean over many keys. Only a noisy objective is ever scored apart from its steps."""
        return self._sample(parts, key, _SCORE_KEYS)[0]

    def cautious_score(self, parts: Parts, key: Array) -> Array:
        """The target is checked again and again, so a plain mean would soon meet it by luck."""
        mean, error = self._sample(parts, key, _SCORE_KEYS)
        return mean + _MARGIN * error

    def glance(self, parts: Parts, key: Array) -> Array:
        """The mean over a few keys."""
        return self._sample(parts, key, _GLANCE_KEYS)[0]

    def validate(self, parts: Parts, key: Array) -> Array | None:
        """A second score: the winner of the reported one would be the luckiest."""
        return self.score(parts, key) if self.noisy else None


def _scalar(value: Any, dtype: Any) -> Array:
    if is_array(value) and (value.shape or jnp.iscomplexobj(value)):
        found = f"an array of shape {value.shape} and dtype {value.dtype}"
    elif not is_array(value) and not isinstance(value, int | float):
        found = repr(value)
    else:
        return jnp.asarray(value).astype(dtype)
    raise TypeError(f"objective must return one real number, such as a sum; it gave {found}")


def _snapshot_feasible(feasible: Callable, partition: Partition, like: Parts) -> Snapshot:
    """A number is refused: as a truth value, a violated constraint would pass."""

    def function(parts: Parts) -> Array:
        verdict = feasible(partition.merge(*parts))
        if not (isinstance(verdict, bool) or (is_array(verdict) and verdict.dtype == bool)):
            raise TypeError(f"feasible must return booleans, as g(w) >= 0 does; it gave {verdict}")
        return jnp.all(verdict)

    if not callable(feasible):
        raise TypeError(f"feasible must be a predicate of the parameters, got {feasible!r}")
    try:
        return snapshot(function, like)
    except UNTRACEABLE as error:
        raise TypeError(
            "feasible must be written in jax.numpy, with & and | in place of `and` and `or`"
        ) from error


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
        value = objective(partition.merge(*parts), *([key] if noisy else []), *extra)
        return _scalar(value, working_dtype(like[0]))

    try:
        return snapshot(function, like, KEY, bound=[leaves[n] for n in places])
    except UNTRACEABLE as error:
        raise TypeError(
            "JAX cannot trace the objective: it calls NumPy, float() or `if` on the parameters or "
            "on args. Write it in jax.numpy, or drive it from Python with ja.ask_tell."
        ) from error


@driver.full_precision()
def minimize(
    key: Array,
    objective: Callable[..., Any],
    start: Tree | Callable[[Array], Tree],
    *,
    steps: int,
    method: Method = weight_search(),
    args: tuple = (),
    noisy: bool = False,
    scale: Tree = None,
    bounds: tuple[Tree, Tree] | None = None,
    feasible: Callable[[Tree], Any] | None = None,
    restarts: int = 1,
    target: float | None = None,
    patience: int | None = None,
    max_evaluations: int | None = None,
    metrics: Metrics | None = None,
    record_every: int | None = None,
    progress: bool | None = None,
    checkpoint: Path | None = None,
    engine: str = "auto",
) -> Result:
    """Minimise a function by random search. One step is one trial.

    Args:
        key: A JAX key. Restart i draws the same numbers however many restarts there are.
        objective: ``objective(params, *args) -> scalar`` in ``jax.numpy``; if ``noisy``,
            ``objective(params, key, *args)``. A value that is not finite is a failed trial.
        start: A pytree, or a function of a key that draws one for each restart. Only floating
            leaves are searched; the rest pass through.
        steps: The most trials of each restart.
        method: `weight_search`, or `classic.weight_search`. A numeric setting may have one value
            for each restart.
        args: Further arguments of the objective.
        noisy: Whether the objective takes a key. A trial and the current point then get the same
            key, and the result's loss is a mean over 256 fresh ones.
        scale: The natural size of each parameter: a number or a pytree.
        bounds: ``(low, high)``, each a number, a pytree or ``None``. No point outside is evaluated.
        feasible: A predicate of the parameters. A trial that fails it is not evaluated.
        restarts: How many independent searches to run.
        target: Stop a restart once its loss is at most this; if ``noisy``, by a margin of three
            standard errors.
        patience: Stop a restart after this many steps with no progress.
        max_evaluations: The most evaluations of each restart.
        metrics: Names and functions of the parameters, for the history.
        record_every: The steps between records. By default there are four in each doubling of the
            step number.
        progress: Whether to show a bar. By default one appears after 2 s in a terminal or notebook.
        checkpoint: A file to save to every few seconds, and to resume from if it exists.
        engine: ``"auto"``, ``"vmap"``, ``"lanes"``, ``"fused"`` or ``"fused-interpret"``.

    >>> def objective(w):
    ...     return jnp.sum(jnp.round(w - 3) ** 2)  # Its gradient is zero everywhere.
    >>> run = ja.minimize(jax.random.key(0), objective, jnp.zeros(4), steps=2000, target=0)
    >>> jnp.round(run.best)
    Array([3., 3., 3., 3.], dtype=float32)
    """
    options = check_options(
        steps, restarts, target, patience, max_evaluations,
        metrics, record_every, progress, checkpoint, engine,
    )  # fmt: skip
    method = check_method(method, options.restarts, networks=False)
    space, partition, like = make_space(start, bounds, scale)
    allowed = None if feasible is None else _snapshot_feasible(feasible, partition, like)
    function = _snapshot_objective(objective, args, noisy, partition, like)
    task = Objective(space, function, allowed, bool(noisy))
    watched = snapshot_metrics(options.metrics, partition, like)
    return driver.run(key, task, partition, method, watched, options)
