"""`minimize`: any function of any pytree. `core` has the loop, `methods.weights` the formulas."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxadapt.core import Method
from jaxadapt.methods.weights.search import weight_search
from jaxadapt.runtime import driver
from jaxadapt.runtime.options import Metrics, Path, check_options
from jaxadapt.search.result import Result
from jaxadapt.tasks import objective as tasks
from jaxadapt.trees import Tree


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
    validation: Callable[[Tree], Any] | None = None,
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
        start: A pytree, or a function of a key that draws one for each restart. Floats are
            searched, and so are integers that have ``bounds``. A module's settings, counters and
            keys pass through, as does anything that is not a number.
        steps: The most trials of each restart.
        method: `weight_search`, `classic.weight_search`, or a `BlackBox` of your own. A numeric
            setting may have one value for each restart.
        args: Further arguments of the objective.
        noisy: Whether the objective takes a key. A step then scores two points on the same key,
            and the result's loss is a mean over 256 fresh ones.
        scale: The natural size of each parameter: a number or a pytree. By default it is half the
            width of its bounds, or else one.
        bounds: ``(low, high)``, each a number, a pytree or ``None``. No point outside is evaluated.
        feasible: A predicate of the parameters. A trial that fails it is not evaluated.
        validation: ``validation(params) -> scalar``, called every 16 steps, or 128 if ``noisy``. It
            picks the point that each restart keeps, and ``best``, and ``patience`` follows it.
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
    task = tasks.objective(
        objective, start, args=args, noisy=noisy,
        scale=scale, bounds=bounds, feasible=feasible, validation=validation,
    )  # fmt: skip
    return driver.run(driver.plan(key, task, method, options))  # `core.scan`, for each restart.
