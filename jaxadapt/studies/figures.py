"""What each kind of plot shows of a study's cells."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from jaxadapt.arguments import choice
from jaxadapt.studies import looks, plots, statistics
from jaxadapt.studies.cell import RATES, Cell, label, shown
from jaxadapt.studies.grid import Settings
from jaxadapt.studies.statistics import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LISTED = 3


def drawing(
    cells: list[Cell], has_target: bool, kind: str | None, metric: str | None, setting: str | None
) -> Callable[..., Axes]:
    """A function of `plots` with one task's series. The arguments are those of `Study.plot`."""
    if kind is None:
        against_setting = setting is not None or metric in RATES
        has_rates = has_target and metric is None
        kind = "setting" if against_setting else "solved" if has_rates else "curves"
    choice(kind, "kind", ("solved", "curves", "setting"))
    if not has_target and (kind == "solved" or (kind == "setting" and metric in RATES)):
        what = 'kind="solved"' if kind == "solved" else f"metric={metric!r}"
        raise ValueError(f"{what} needs a task with target=, and this one had none")
    if kind == "setting":
        return _against_setting(
            cells, metric or ("success_rate" if has_target else "loss"), setting
        )
    styles = cell_looks(cells)
    if kind == "solved":
        runs = {cell.label: (cell.result.evaluations, cell.solved) for cell in cells}
        return functools.partial(plots.share_solved, runs, looks=styles)
    curves = {cell.label: cell.result.curves(metric or "loss") for cell in cells}
    return functools.partial(plots.learning_curves, curves, ylabel=metric or "loss", looks=styles)


def cell_looks(cells: list[Cell]) -> looks.Looks:
    """The colour and shade of each label."""
    return _looks(cells, {cell.label: (cell.method, cell.settings) for cell in cells})


def _against_setting(cells: list[Cell], metric: str, setting: str | None) -> Callable[..., Axes]:
    grids: dict[str, list[Settings]] = {}
    for cell in cells:
        grids.setdefault(cell.method, []).append(cell.settings)
    varied = {method: _varied(settings) for method, settings in grids.items()}
    names = list(dict.fromkeys(name for some in varied.values() for name in some))
    if setting is None and len(names) == 1:
        setting = names[0]
    if setting is None or setting not in names:
        raise ValueError(f"setting must be one that a grid varies, {names}; got {setting!r}")
    series: dict[str, tuple[list, list[Estimate]]] = {}
    members = {}
    for cell in (cell for cell in cells if setting in cell.settings):
        others = {name: cell.settings[name] for name in varied[cell.method] if name != setting}
        text = label(cell.method, others)
        members[text] = cell.method, others
        places, estimates = series.setdefault(text, ([], []))
        places.append(cell.settings[setting])
        estimates.append(
            cell.rates()[metric] if metric in RATES else statistics.median(cell.measure(metric))
        )
    return functools.partial(
        plots.against_setting,
        series,
        xlabel=setting,
        ylabel=metric.replace("_", " ") if metric in RATES else f"median {metric}",
        is_share=metric == "success_rate",
        looks=_looks(cells, members),
    )


def _looks(cells: list[Cell], series: dict[str, tuple[str, Settings]]) -> looks.Looks:
    """Of series that each have a method and settings. A method's hue is its place in the study."""
    grids: dict[str, dict[str, Settings]] = {cell.method: {} for cell in cells}
    for text, (method, settings) in series.items():
        grids[method][text] = settings
    found: dict[str, looks.Look] = {}
    for hue, (method, grid) in enumerate(grids.items()):
        varied = _varied(grid.values())
        places = {name: {v: n for n, v in enumerate(values)} for name, values in varied.items()}
        order = {text: [places[name][grid[text][name]] for name in varied] for text in grid}
        family = label(method, {name: _span(values) for name, values in varied.items()})
        shades = looks.shades(hue, len(grid), family)
        found |= zip(sorted(grid, key=order.__getitem__), shades, strict=True)
    return found


def _varied(grid: Iterable[Settings]) -> dict[str, list]:
    """The values of each setting that has several: numbers rising, and others as they come."""
    seen: dict[str, dict[Any, None]] = {}
    for settings in grid:
        for name, value in settings.items():
            seen.setdefault(name, {})[value] = None
    return {
        name: sorted(values) if all(map(plots.is_number, values)) else list(values)
        for name, values in seen.items()
        if len(values) > 1
    }


def _span(values: list) -> str:
    texts = [shown(value) for value in values]
    return " / ".join(texts) if len(texts) <= _MOST_LISTED else f"{texts[0]} to {texts[-1]}"
