"""A legend that leaves the axes most of the figure, however many series there are."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxadapt.studies import looks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

_MOST_INSIDE = 4  # With more series, no corner of the frame is likely to be free.
_MOST_SINGLE = 10  # With more series, the eye cannot match a shade to its entry.
_MOST_ENTRIES = 48
_SWATCHES = 5
_SHARE = 0.36  # The legend's greatest height, over that of the axes.
_SCALES = 1.1 ** np.arange(12)
_GAP = 2.0  # Between columns, in font sizes.


class Entry(NamedTuple):
    """One item of a legend."""

    handle: Any
    text: str
    is_literal: bool = True
    """False for the user's own artists, whose labels matplotlib may read as mathematics."""


def add(axes: Sequence[Axes], *, own_figure: bool) -> None:
    """Give one legend to axes that show the same series.

    It stands below them, unless it is short or the figure cannot make room. A figure of our own
    grows to hold it. Entries that still do not fit are left out, and counted.
    """
    from matplotlib import layout_engine, transforms

    ax, figure = axes[0], axes[0].figure.figure
    entries = _entries(ax)
    if len(axes) == 1 and len(looks.drawn(ax)) <= _MOST_INSIDE:
        _legend(ax, entries, loc="best")
        return
    if (earlier := ax.get_legend()) is not None:
        earlier.remove()
    layout = figure.get_layout_engine()
    makes_room = isinstance(
        layout, layout_engine.ConstrainedLayoutEngine | layout_engine.TightLayoutEngine
    )
    if layout is not None and makes_room:
        layout.execute(figure)  # The axes have their true size only after this.
    spans = axes if own_figure else [ax]
    entries, columns = _fitted(entries, spans, own_figure)
    if len(spans) > 1:
        legend = _legend(figure, entries, ncols=columns, loc="outside lower center")
    elif not makes_room:
        legend = _legend(ax, entries, ncols=columns, loc="best")
    else:
        labels = ax.xaxis.get_tightbbox() or ax.bbox
        drop = min(labels.y0 - ax.bbox.y0, 0) / figure.dpi
        below = transforms.offset_copy(ax.transAxes, figure, y=drop)
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        legend = _legend(ax, entries, ncols=columns, **place)
    if own_figure:
        figure.set_figheight(
            figure.get_figheight() + legend.get_window_extent().height / figure.dpi
        )


def _entries(ax: Axes) -> list[Entry]:
    """One for each series, or in a crowd for each method; then the user's own."""
    series = looks.drawn(ax)
    groups: dict[Any, list] = {}
    for line, look in series.items():
        groups.setdefault(line if len(series) <= _MOST_SINGLE else look.hue, []).append(line)
    entries = [
        Entry(lines[0], lines[0].get_label())
        if len(lines) == 1
        else _family([series[line] for line in lines])
        for lines in groups.values()
    ]
    others = zip(*ax.get_legend_handles_labels(), strict=True)
    return entries + [Entry(handle, text, False) for handle, text in others if handle not in series]


def _family(members: list[looks.Look]) -> Entry:
    """A strip of one method's shades, from pale to dark."""
    from matplotlib.lines import Line2D

    members = sorted(members)
    places = np.linspace(0, len(members) - 1, min(len(members), _SWATCHES)).round().astype(int)
    dashes = members[0].dashes
    style = {"linestyle": dashes, "linewidth": 6 if dashes == "-" else 1.6}
    strip = (
        Line2D([], [], color=members[n].colour, solid_capstyle="butt", **style) for n in places
    )
    return Entry(tuple(strip), members[0].family)


def _fitted(
    entries: list[Entry], axes: Sequence[Axes], own_figure: bool
) -> tuple[list[Entry], int]:
    """The entries that there is room for, and their number of columns."""
    from matplotlib.lines import Line2D
    from matplotlib.transforms import Bbox

    figure, count = axes[0].figure.figure, min(len(entries), _MOST_ENTRIES)
    probe = _legend(axes[0], entries[:count], loc="center")
    size, room = probe.get_window_extent(), Bbox.union([ax.bbox for ax in axes])
    gap = _GAP * probe.prop.get_size_in_points() * figure.dpi / 72
    probe.remove()
    for scale in _SCALES if own_figure else [1.0]:
        columns = max(1, int((scale * room.width + gap) / (size.width + gap)))
        rows = max(1, int(scale * room.height * _SHARE / (size.height / count)))
        if columns * rows >= count and size.width <= scale * room.width:
            break
    if own_figure:
        figure.set_size_inches(*(scale * figure.get_size_inches()))
    count = min(count, max(2, columns * rows))
    if count < len(entries):
        rest = Entry(Line2D([], [], linestyle="none"), f"and {len(entries) - count + 1:,} more")
        entries = [*entries[: count - 1], rest]
    return entries, math.ceil(count / math.ceil(count / columns))


def _legend(parent: Any, entries: list[Entry], **place: Any) -> Legend:
    from matplotlib.legend_handler import HandlerTuple

    # The labels are set afterwards because matplotlib drops those that start with an underscore.
    legend = parent.legend(
        [entry.handle for entry in entries],
        [""] * len(entries),
        handler_map={tuple: HandlerTuple(ndivide=None, pad=0)},
        edgecolor="none",
        framealpha=0.7,
        fontsize="small",
        handlelength=3,
        columnspacing=_GAP,
        **place,
    )
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set(text=entry.text, parse_math=not entry.is_literal)
    return legend
