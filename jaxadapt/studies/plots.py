"""Figures of many runs, from plain arrays.

Each function takes a mapping from labels to series, draws on ``ax`` or on a new figure, and
returns the Axes. Each series has a colour of its own, unless ``looks`` says otherwise. An axis is
logarithmic when its values are not negative and span over a decade. Labels are shown as typed.
Over 12 curves are drawn without their bands.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.studies import legends
from jaxadapt.studies.looks import Look, Looks, line, unused
from jaxadapt.studies.proportions import wilson

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_RUNS = 10_000
_MAX_POINTS = 400
_LARGEST = 1e100  # Beyond this a value counts as infinite, or the ticks of a log axis overflow.
_SHARES = (-0.02, 1.02)
_INCHES = (6.4, 4.0)
_PANEL_INCHES = (4.2, 3.4)
_ROW_INCHES = 0.24
_MOST_ROWS = 50
_MOST_BANDS = 12  # More would merge into one grey area.


def learning_curves(
    series: Mapping[Any, tuple[ArrayLike, ArrayLike]],
    *,
    xlabel: str = "Evaluations",
    ylabel: str = "Loss",
    looks: Looks | None = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The median over runs against evaluations, in a band from the lower to the upper quartile.

    Each series is ``(evaluations, values)``, with ``values`` shaped (runs, records), and
    ``evaluations`` (records,) or (runs, records). A run keeps its last value once it ends, and a
    non-finite value counts as the highest. Of over 10,000 runs, a fixed random 10,000 are used.
    """
    curves = {label: _quartiles(label, *arrays) for label, arrays in series.items()}
    own_figure, ax = ax is None, _axes(ax, curves)
    looks = unused(ax, curves, looks)
    top = max(
        quartiles[np.isfinite(quartiles)].max(initial=-np.inf) for _, quartiles in curves.values()
    )
    for label, (counts, (low, middle, high)) in curves.items():
        marker = "o" if len(counts) == 1 else None
        line(ax, label, looks[label], counts, middle, marker=marker)
        _band(ax, counts, low, np.minimum(high, top), looks[label], len(curves))
    _choose_scales(ax, "xy")
    return _finish(ax, xlabel, ylabel, legend, own_figure)


def share_solved(
    series: Mapping[Any, tuple[ArrayLike, ArrayLike]],
    *,
    confidence: float = 0.95,
    looks: Looks | None = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The share of runs that met the target within a number of evaluations, in a Wilson band.

    Each series is ``(evaluations, solved)``: what each run spent, and whether it met the target.
    """
    runs = {label: _outcomes(label, *arrays) for label, arrays in series.items()}
    own_figure, ax = ax is None, _axes(ax, runs)
    looks = unused(ax, runs, looks)
    first = min(spent.min() for spent, _ in runs.values())
    last = max(spent.max() for spent, _ in runs.values())
    for label, (spent, solved) in runs.items():
        times = np.sort(spent[solved])
        # A curve ends where its unsolved runs were stopped: what comes later is unknown.
        end = last if solved.all() else spent.max()
        steps = times[np.linspace(0, len(times) - 1, min(len(times), 2000)).astype(int)]
        counts = np.unique([0.8 * first, *steps, end])
        successes = np.searchsorted(times, counts, side="right")
        line(ax, label, looks[label], counts, successes / len(spent), drawstyle="steps-post")
        low, high = wilson(successes, len(spent), confidence)
        _band(ax, counts, low, high, looks[label], len(runs), step="post")
    _choose_scales(ax, "x")
    ax.set_ylim(_SHARES)
    return _finish(ax, "Evaluations", "Share of runs solved", legend, own_figure)


def against_setting(
    series: Mapping[Any, tuple[Sequence[Any], ArrayLike]],
    *,
    xlabel: str = "Setting",
    ylabel: str = "Loss",
    is_share: bool = False,
    looks: Looks | None = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """A metric with its intervals against a setting: numbers along a line, the rest as categories.

    Each series is ``(settings, estimates)``, with one ``(value, low, high)`` for each setting.
    An unbounded interval ends in an arrow at the frame, and a non-finite value is a cross there.
    """
    points = {label: _estimates(label, *arrays) for label, arrays in series.items()}
    own_figure, ax = ax is None, _axes(ax, points)
    looks = unused(ax, points, looks)
    every = [setting for settings, _ in points.values() for setting in settings]
    numeric = all(map(is_number, every))
    names = list(dict.fromkeys(map(str, every)))
    drawn = []
    for index, (label, (settings, estimates)) in enumerate(points.items()):
        if numeric:
            order = np.argsort(settings)
            places, estimates = np.asarray(settings, float)[order], estimates[order]
        else:
            shift = (index - (len(points) - 1) / 2) * min(0.15, 0.7 / len(points))
            places = np.array([names.index(str(setting)) + shift for setting in settings])
        style: dict[str, Any] = {} if numeric else {"linestyle": "none"}
        look = looks[label]
        line(ax, label, look, places, estimates[:, 0], marker=look.marker, markersize=4.5, **style)
        ends = np.column_stack([np.repeat(places, 2), estimates[:, 1:].ravel()])
        ax.update_datalim(ends[np.isfinite(ends[:, 1])])
        drawn.append((places, estimates, look.colour))
    _choose_scales(ax, "xy" if numeric else "y")
    if is_share:
        ax.set(yscale="linear", ylim=_SHARES)
    if not numeric:
        slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
        crowded = len(names) * max(map(len, names), default=0) > 50
        ax.set_xticks(range(len(names)), names, parse_math=False, **(slant if crowded else {}))
        ax.set_xlim(-0.5, len(names) - 0.5)
    for places, estimates, colour in drawn:
        _intervals(ax, places, estimates, colour)
    return _finish(ax, xlabel, ylabel, legend, own_figure)


def mean_ranks(
    series: Mapping[Any, Sequence[float]], *, looks: Looks | None = None, ax: Axes | None = None
) -> Axes:
    """A row for each of the first 50 labels, with its ``(value, low, high)`` as a dot on a bar."""
    rows = dict(itertools.islice(series.items(), _MOST_ROWS))
    own_figure, ax = ax is None, _axes(ax, rows)
    looks = unused(ax, rows, looks)
    for place, (label, (value, low, high)) in enumerate(rows.items()):
        ax.hlines(place, low, high, color=looks[label].colour, linewidth=1.6)
        line(ax, label, looks[label], np.array([value]), np.array([place]), marker="o")
    ax.set_yticks(range(len(rows)), list(map(str, rows)), parse_math=False, fontsize="small")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    if own_figure:
        figure = ax.figure.figure
        labels = max(text.get_window_extent().width for text in ax.get_yticklabels()) / figure.dpi
        height = max(2.4, 0.8 + _ROW_INCHES * len(rows))
        figure.set_size_inches(max(_INCHES[0], 3.5 * labels), height)
    cut = f", of the first {len(rows)} of {len(series):,}" if len(rows) < len(series) else ""
    return _finish(ax, f"Mean rank{cut} (1 is best)", "", False, own_figure)


def panels(drawings: Mapping[str, Callable[..., Axes]]) -> Figure:
    """A titled panel for each plot, over one legend. The plots show the same series."""
    count = len(drawings)
    rows = math.ceil(count / max(3, math.ceil(math.sqrt(count))))
    columns = math.ceil(count / rows)
    figure = _figure(np.multiply(_PANEL_INCHES, (columns, rows)) if count > 1 else _INCHES)
    for place, (title, draw) in enumerate(drawings.items(), start=1):
        ax = draw(ax=figure.add_subplot(rows, columns, place), legend=False)
        ax.set_title(title, parse_math=False)
    legends.add(figure.axes, own_figure=True)
    return figure


def _quartiles(
    label: Any, evaluations: ArrayLike, values: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Numbers of evaluations, and the three quartiles over the runs at each."""
    counts, values = np.atleast_2d(evaluations), np.atleast_2d(values)
    shapes = (values.shape, (1, values.shape[1]))
    if values.ndim != 2 or values.size == 0 or counts.shape not in shapes:
        raise ValueError(
            f"Series {label!r} needs values shaped (runs, records) and evaluations shaped alike or "
            f"(records,), got {values.shape} and {np.shape(evaluations)}."
        )
    if len(values) > _MAX_RUNS:
        kept = np.sort(np.random.default_rng(0).choice(len(values), _MAX_RUNS, replace=False))
        counts, values = counts[kept] if len(counts) > 1 else counts, values[kept]
    if not np.all(np.isfinite(counts)) or np.any(counts[:, 1:] < counts[:, :-1]):
        raise ValueError(f"The evaluations of series {label!r} must be finite and never fall.")
    first = counts[:, 0].max()
    grid = np.unique(np.maximum(counts, first))
    if len(grid) > _MAX_POINTS:  # Most are then the ends of runs, which would only draw stairs.
        grid = np.unique(np.maximum(counts[counts[:, -1].argmax()], first))
    if len(grid) > _MAX_POINTS:  # Half are spaced for a linear axis, and half for a log axis.
        ranks = [space(1, len(grid), _MAX_POINTS // 2) for space in (np.linspace, np.geomspace)]
        grid = grid[np.unique(np.round(ranks).astype(int)) - 1]
    latest = np.array([np.searchsorted(row, grid, side="right") - 1 for row in counts])
    values = np.take_along_axis(values, latest, axis=1).astype(float)
    # Interpolating with a true infinity gives NaN.
    values[~(np.abs(values) <= _LARGEST)] = _LARGEST**2
    return grid, _cap(np.quantile(values, [0.25, 0.5, 0.75], axis=0))


def _outcomes(
    label: Any, evaluations: ArrayLike, solved: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    spent, solved = np.asarray(evaluations, float), np.asarray(solved, bool)
    if spent.ndim != 1 or spent.shape != solved.shape or not spent.size:
        raise ValueError(
            f"Series {label!r} needs evaluations and solved both shaped (runs,), "
            f"got {spent.shape} and {solved.shape}."
        )
    if not np.all(np.isfinite(spent)):
        raise ValueError(
            f"The evaluations of series {label!r} must be finite: give what was spent."
        )
    return spent, solved


def _estimates(
    label: Any, settings: Sequence[Any], estimates: ArrayLike
) -> tuple[list[Any], np.ndarray]:
    estimates = np.asarray(estimates, float)
    if estimates.shape != (len(settings), 3):
        raise ValueError(
            f"Series {label!r} needs one (value, low, high) for each of its {len(settings)} "
            f"settings, got shape {estimates.shape}."
        )
    plain = [one.item() if getattr(one, "shape", None) == () else one for one in settings]
    return plain, _cap(estimates)


def _cap(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > _LARGEST, np.copysign(np.inf, values), values)


def is_number(setting: Any) -> bool:
    """Whether a setting has a place on a line."""
    is_real = isinstance(setting, numbers.Real) and not isinstance(setting, bool)
    return is_real and math.isfinite(setting)


def _axes(ax: Axes | None, series: Mapping[Any, Any]) -> Axes:
    if not series:
        raise ValueError("series is empty. Map at least one label to its arrays.")
    return _figure(_INCHES).add_subplot() if ax is None else ax


def _figure(inches: Any) -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Run pip install ".[plot]" in a clone of jaxadapt, '
            "or pip install matplotlib."
        ) from error
    return pyplot.figure(figsize=inches, layout="constrained")


def _band(
    ax: Axes, x: np.ndarray, low: Any, high: Any, look: Look, crowd: int, **style: Any
) -> None:
    if crowd > _MOST_BANDS:
        return
    opacity = min(0.2, 0.8 / crowd)  # Bands that overlap must not hide the lines.
    ax.fill_between(x, low, high, color=look.colour, alpha=opacity, linewidth=0, **style)


def _intervals(ax: Axes, places: np.ndarray, estimates: np.ndarray, colour: Any) -> None:
    """Error bars. It needs the final limits, as unbounded ones run to the frame."""
    bottom, top = ax.set_ylim(ax.get_ylim())
    value, low, high = estimates.T
    ax.vlines(places, low.clip(bottom, top), high.clip(bottom, top), color=colour, linewidth=1.1)
    finite = np.isfinite(value)
    for marked, edge, marker in [
        (finite & (high == np.inf), top, "^"),
        (finite & (low == -np.inf), bottom, "v"),
        (~finite & (value != -np.inf), top, "x"),
        (value == -np.inf, bottom, "x"),
    ]:
        if marked.any():
            heights = np.full(marked.sum(), edge)
            ax.plot(places[marked], heights, marker, color=colour, markersize=5, clip_on=False)


def _at_threes(value: float, _: Any) -> str:
    digit, power = f"{value:.0e}".split("e")
    return rf"$\mathdefault{{3\times10^{{{int(power)}}}}}$" if digit == "3" else ""


def _choose_scales(ax: Axes, names: str) -> None:
    """Judge by all that the Axes holds, so that a second call hides nothing of the first."""
    for name in names:
        low, high = getattr(ax.dataLim, f"interval{name}")
        least = getattr(ax.dataLim, f"minpos{name}")
        set_scale = getattr(ax, f"set_{name}scale")
        if low < 0 or not high > 10 * least:
            set_scale("linear")
        elif low > 0:
            set_scale("log")
            if name == "x" and high < 100 * least:  # The usual labels between decades overlap.
                ax.xaxis.set_minor_formatter(_at_threes)
        else:  # Logarithmic, with room for an exact zero.
            decade = 10.0 ** math.floor(math.log10(max(least, high * 1e-30)))
            set_scale("symlog", linthresh=decade, linscale=max(0.3, math.log10(high / decade) / 8))
    ax.autoscale_view()


def _finish(ax: Axes, xlabel: str, ylabel: str, legend: bool, own_figure: bool) -> Axes:
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="0.9", linewidth=0.6)
    ax.set_axisbelow(True)
    if legend:
        legends.add([ax], own_figure=own_figure)
    return ax
