"""`study`: many seeds of many methods, on one run axis for each structure of method."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from jax import Array

from jaxadapt.arguments import whole_number
from jaxadapt.core import Method, Task
from jaxadapt.engines.compiler import own_settings
from jaxadapt.fit import fit
from jaxadapt.minimize import minimize
from jaxadapt.runtime import driver, eager
from jaxadapt.runtime.checkpoints import Checkpoint
from jaxadapt.runtime.options import MAX_RESTARTS, Metrics, Options, Path, check_options
from jaxadapt.runtime.plan import Plan
from jaxadapt.search.result import Result
from jaxadapt.studies.cell import Cell, label
from jaxadapt.studies.grid import Grid, Settings
from jaxadapt.studies.outcome import Study
from jaxadapt.studies.suite import Suite, naming
from jaxadapt.tasks.objective import objective
from jaxadapt.tasks.supervised import supervised
from jaxadapt.trees import Tree, is_array, is_traced

_COLUMNS = ("cell", "method", "seed", "loss", "status", "evaluations")
_SUITE_COLUMNS = ("task", "mean_rank", "task_ranks")
_EXAMPLE = "functools.partial(ja.fit, net=net, x=x, y=y, steps=1000)"
_SET_BY_STUDY = {"key": "key", "method": "methods", "restarts": "seeds"}

GivenTask = Task | functools.partial
Methods = Mapping[str, Method | Grid]


class Entry(NamedTuple):
    """A cell that is yet to run."""

    label: str
    name: str
    settings: Settings
    method: Method


@overload
def study(key: Array, task: GivenTask, methods: Methods, **options: Any) -> Study: ...
@overload
def study(key: Array, task: Mapping[str, GivenTask], methods: Methods, **options: Any) -> Suite: ...
def study(  # type: ignore[misc]
    key: Array,
    task: GivenTask | Mapping[str, GivenTask],
    methods: Methods,
    *,
    seeds: int | Sequence[int],
    metrics: Metrics | Mapping[str, Metrics] | None = None,
    checkpoint: Path | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study | Suite:
    """Run each method on the same seeds, on one task or on several.

    Methods that differ only in numbers run together, from one compilation. Seed i draws as restart
    i of a plain call with this key does, whatever other seeds, methods and tasks there are.

    Args:
        key: A JAX key.
        task: From `objective` or `supervised`; or a ``functools.partial`` of `fit` or `minimize`,
            with its arguments as keywords. Names, each with such a task, give a `Suite`.
        methods: Names, each with a method or a `grid`.
        seeds: How many, or their numbers.
        metrics: Names and functions of the parameters, besides any that the task has.
        checkpoint: One file for the whole study, to save to and to resume from.
        progress: Whether to show a bar for each structure of method; see `minimize`.
        **options: ``steps`` and the other options of `minimize`, unless a partial has them. Give a
            ``target`` to get success rates. With several tasks, an option or ``metrics`` may be a
            dict from their names to values.

    >>> from functools import partial
    >>> task = partial(ja.minimize, objective=jnp.linalg.norm, start=jnp.ones(3), steps=300)
    >>> methods = {"fixed": ja.grid(ja.classic.weight_search, step_size=[0.001, 0.1])}
    >>> ja.study(jax.random.key(0), task, methods, seeds=16).summary()[0]["cell"]
    'fixed (step_size=0.1)'
    """
    options |= {"metrics": metrics, "checkpoint": checkpoint, "progress": progress}
    several = isinstance(task, Mapping)
    tasks = dict(task) if isinstance(task, Mapping) else {"": task}
    about = naming if several else contextlib.nullcontext
    keywords = {}
    for name, own in (_for_each(tasks, options) if several else {"": options}).items():
        with about(name):
            keywords[name] = _keywords(tasks[name], **own)
    if is_traced((key, list(tasks.values()), [list(own.values()) for own in keywords.values()])):
        raise TypeError("study cannot run under jit or vmap; call it from plain Python")
    entries = _entries(methods)
    for given in keywords.values():
        _check_columns(entries, [*given["metrics"], *(_SUITE_COLUMNS if several else ())])
    numbers = _seed_numbers(seeds, len(entries) * len(tasks))
    structures: dict[Any, list[Entry]] = {}
    for entry in entries:
        structures.setdefault(jax.tree.structure(entry.method), []).append(entry)
    groups = list(structures.values())
    path = checkpoint if several else keywords[""].get("checkpoint")
    places = _checkpoints(path, len(tasks) * len(groups))

    # A method that does not suit a task is refused now, not after the others have run.
    plans = {}
    for name, given in keywords.items():
        with about(name):
            plans[name] = _plans(key, tasks[name], given, groups, numbers, places)
    studies = {}
    for name, given in keywords.items():
        cells: dict[str, Cell] = {}
        with about(name):
            for group, plan in zip(groups, plans[name], strict=True):
                cells |= _cells(group, driver.run(plan), given)
        target = None if given.get("target") is None else float(given["target"])
        studies[name] = Study([cells[entry.label] for entry in entries], numbers, target)
    return Suite(studies) if several else studies[""]


def _for_each(tasks: dict[Any, Any], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each task's options. One that is a dict by task does not apply to a task that it omits."""
    if not tasks or not all(isinstance(name, str) for name in tasks):
        raise TypeError('task must map at least one name to a task, such as {"a": task}')
    for name, task in tasks.items():
        if isinstance(task, functools.partial) and task.keywords.get("checkpoint") is not None:
            raise TypeError(f"task {name!r} sets checkpoint; give the study one for all its tasks")
    each: dict[str, dict[str, Any]] = {name: {} for name in tasks}
    for option, value in options.items():
        by_task = option in Options._fields and option != "checkpoint"
        by_task &= isinstance(value, Mapping)
        if by_task and option == "metrics":
            by_task = all(isinstance(part, Mapping) for part in value.values())
        if by_task and (unknown := [name for name in value if name not in tasks]):
            raise ValueError(f"{option} names {unknown[0]!r}, but the tasks are {list(tasks)}")
        for name in tasks:
            each[name][option] = value.get(name) if by_task else value
    return each


def _checkpoints(path: Path | None, count: int) -> Iterator[Checkpoint | None]:
    """A place in the file for each run of the driver, in the order in which they run."""
    if path is None:
        return itertools.repeat(None)
    file = Checkpoint.open(path)
    if len(file.runs) > count:
        raise file.refuse("belongs to a study with other methods or tasks")
    return map(file.at, range(count))


def _plans(
    key: Array,
    task: GivenTask,
    given: dict[str, Any],
    groups: list[list[Entry]],
    seeds: np.ndarray,
    places: Iterator[Checkpoint | None],
) -> list[Plan]:
    """One task's plan for each structure of method. Each takes the next of the ``places``."""
    options = {name: value for name, value in given.items() if name in Options._fields}
    arguments = {name: value for name, value in given.items() if name not in options}

    @functools.cache
    def built(standardise: bool) -> Any:
        if isinstance(task, Task):
            return task
        if task.func is fit:
            return supervised(**arguments, standardise=standardise)
        return objective(**arguments)

    plans = []
    for group in groups:
        place, tiled = next(places), np.tile(seeds, len(group))
        options.update(restarts=len(tiled), checkpoint=place)
        checked = check_options(**options)
        method = _stack([entry.method for entry in group], len(seeds))
        problem = built(method.standardises)
        with naming(group[0].label, "method"):
            plans.append(driver.plan(key, problem, method, checked, seeds=tiled))
        if place is not None and place.place:  # The first is recalled as it starts to run.
            eager.recall(plans[-1])
    return plans


def _keywords(task: Any, metrics: Any, **options: Any) -> dict[str, Any]:
    """The task's arguments, joined with those given to the study."""
    is_partial = isinstance(task, functools.partial) and task.func in (fit, minimize)
    if not is_partial and not isinstance(task, Task):
        raise TypeError(
            "task must come from ja.objective or ja.supervised, or be a partial of ja.fit or "
            f"ja.minimize, such as {_EXAMPLE}. Give several as a dict, by name."
        )
    if is_partial and task.args:
        raise TypeError(
            f"task has positional arguments, which would take the key's place. Name them all, as "
            f"in {_EXAMPLE}"
        )
    given = dict(task.keywords) if is_partial else {}
    for name, value in options.items():
        if value is not None:
            if given.get(name) is not None:
                raise TypeError(f"{name} is given to both the task and the study; give it once")
            given[name] = value
    for name, argument in _SET_BY_STUDY.items():
        if name in given:
            raise TypeError(f"task must not set {name}: the study sets it, from {argument}")
    try:
        if is_partial:
            inspect.signature(task.func).bind(None, **given)
        else:
            inspect.signature(check_options).bind(**given)
    except TypeError as error:
        wrong = f"task does not fit ja.{task.func.__name__}" if is_partial else "ja.study"
        raise TypeError(f"{wrong}: {error}") from None
    both = [part for part in (given.get("metrics"), metrics) if part is not None]
    if not all(isinstance(part, Mapping) for part in both):
        raise TypeError("metrics must map names to functions of the parameters")
    given["metrics"] = {name: function for part in both for name, function in part.items()}
    if len(given["metrics"]) < sum(map(len, both)):
        raise ValueError("metrics of the task and of the study share a name; rename one")
    return given


def _entries(methods: Any) -> list[Entry]:
    if not isinstance(methods, Mapping) or not all(isinstance(name, str) for name in methods):
        raise TypeError('methods must map names to methods, such as {"a": ja.weight_search()}')
    entries = []
    for name, given in methods.items():
        grid = given if isinstance(given, Grid) else Grid([given], [{}], [])
        for method in grid.methods:
            if not isinstance(method, Method):
                raise TypeError(
                    f"methods[{name!r}] must be made by a call such as ja.weight_search(), or be "
                    f"a ja.grid of those; got {method!r}"
                )
            if any(map(np.ndim, jax.tree.leaves(method))):
                raise ValueError(f"methods[{name!r}] has a setting of several values; use ja.grid")
        cells = zip(_labels(name, grid), grid.settings, grid.methods, strict=True)
        entries += [Entry(text, name, settings, method) for text, settings, method in cells]
    if not entries or len({entry.label for entry in entries}) < len(entries):
        raise ValueError("methods must hold at least one method, and no two cells of one label")
    return entries


def _labels(name: str, grid: Grid) -> list[str]:
    """With as many digits as it takes to tell the cells apart."""
    varied = [{setting: cell[setting] for setting in grid.varied} for cell in grid.settings]
    for digits in (4, 8, 17):
        labels = [label(name, settings, digits) for settings in varied]
        if len(set(labels)) == len(labels):
            break
    return labels


def _check_columns(entries: list[Entry], others: list[str]) -> None:
    settings = {name for entry in entries for name in entry.settings}
    columns = [*_COLUMNS, "success_rate", "expected_evaluations", *settings, *others]
    for name in columns:
        if columns.count(name) > 1:
            raise ValueError(f"two columns would be called {name!r}; rename the metric or setting")


def _seed_numbers(seeds: Any, cells: int) -> np.ndarray:
    listed = isinstance(seeds, range) or np.ndim(seeds) > 0
    count = len(seeds) if listed else whole_number(seeds, "seeds")
    if count * cells > MAX_RESTARTS:
        raise ValueError(f"seeds would make {count * cells:,} runs; the limit is {MAX_RESTARTS:,}")
    if not listed:
        return np.arange(count, dtype=np.int32)
    numbers = np.asarray(seeds)
    whole = numbers.ndim == 1 and count and numbers.dtype.kind in "iu"
    if not whole or numbers.min() < 0 or numbers.max() >= 2**31 or len(np.unique(numbers)) < count:
        raise ValueError("seeds must be a count, or distinct whole numbers from 0 to 2**31 - 1")
    return numbers.astype(np.int32)


def _stack(methods: list[Method], seeds: int) -> Method:
    """One method with a value of each setting for each run."""
    return jax.tree.map(
        lambda *values: values[0] if len(values) == 1 else np.repeat(values, seeds), *methods
    )


def _cells(group: list[Entry], result: Result, given: dict[str, Any]) -> dict[str, Cell]:
    """Cut one run axis into its cells."""
    metrics: dict[str, Any] = {name: result.history[name] for name in given["metrics"]}
    if "validation_loss" in result.history:  # The weights kept need not be the last recorded.
        scored = {name: _score(given["metrics"][name], result.params) for name in metrics}
        metrics = {"validation_loss": result.ranking, **scored}
    else:
        metrics = {name: np.asarray(values)[:, -1] for name, values in metrics.items()}
    whole = jax.tree.map(_on_host, (result, metrics))
    seeds, cells = len(result.loss) // len(group), {}
    for place, entry in enumerate(group):
        rows = slice(place * seeds, (place + 1) * seeds)
        part, scores = jax.tree.map(lambda x, rows=rows: x[rows] if is_array(x) else x, whole)
        scores = {name: scores[name] for name in metrics}  # Mapping a tree sorts its keys.
        budget = _budget(part, given)
        cells[entry.label] = Cell(entry.label, entry.name, entry.settings, part, scores, budget)
    return cells


def _on_host(leaf: Any) -> Any:
    """NumPy's slices cost nothing, but it cannot hold a key."""
    plain = isinstance(leaf, Array) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(leaf) if plain else leaf


@own_settings()
def _score(metric: Callable[[Tree], Any], params: Tree) -> Array:
    leaves, structure = jax.tree.flatten(params)

    def one(arrays: dict[int, Array]) -> Array:
        merged = [arrays.get(place, leaf) for place, leaf in enumerate(leaves)]
        return jax.numpy.asarray(metric(jax.tree.unflatten(structure, merged)))

    return jax.lax.map(one, {place: leaf for place, leaf in enumerate(leaves) if is_array(leaf)})


def _budget(result: Result, given: dict[str, Any]) -> float:
    """What a run of full length would spend, judged by the longest."""
    longest = np.argmax(result.steps)
    full = float(result.evaluations[longest]) / max(int(result.steps[longest]), 1) * given["steps"]
    return float(max(min(full, given.get("max_evaluations") or full), result.evaluations.max()))
