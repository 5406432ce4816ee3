"""Draw the manual's pictures of races and of surrogates, from its own tables."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.local_search import SURROGATE_COLUMNS
from benchmarks.timing import RACE_COLUMNS, figure

DOCS = Path(__file__).parent.parent / "docs"


def rows_under(columns, page):
    """The cells of every row of a page's tables that have these columns."""
    inside = False
    for line in (DOCS / page).read_text(encoding="utf-8").splitlines():
        cells = tuple(cell.strip() for cell in line.strip().strip("|").split("|"))
        inside = cells == columns or (inside and line.startswith("|"))
        if inside and cells != columns and cells[0] != "---":
            yield [cell.replace("`", "") for cell in cells]


def speed_ups():
    """Each race's name and speed-up. A race that one side never finished has none."""
    rows = rows_under(RACE_COLUMNS, "performance.md")
    return {row[0]: float(row[-1][:-1].replace(",", "")) for row in rows if row[-1].endswith("x")}


def draw_surrogates():
    """Each task's lead in points, with twice its standard error."""
    rows = list(rows_under(SURROGATE_COLUMNS, "local-search.md"))
    (ours, our_error), (theirs, their_error) = (
        np.array([row[side].split("±") for row in rows], float).T for side in (2, 3)
    )
    picture = Figure(figsize=(8, 0.9 + 0.3 * len(rows)), layout="constrained")
    ax, errors = picture.subplots(), 2 * np.hypot(our_error, their_error)
    names = [f"{row[0]}: {row[2].split()[0]}% against {row[3].split()[0]}%" for row in rows]
    ax.errorbar(ours - theirs, names, xerr=errors, fmt="o", color="#0072b2")
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("test accuracy: the lead in points, ± 2 standard errors")
    picture.suptitle("ja.searched, untuned, against each task's best hand-made surrogate gradient")
    ax.spines[["top", "right"]].set_visible(False)
    ax.invert_yaxis()
    return picture


def draw(ratios):
    """Bars that start from a tie, so that losses point left."""
    picture = Figure(figsize=(8.5, 0.9 + 0.3 * len(ratios)), layout="constrained")
    ax, values = picture.subplots(), list(ratios.values())
    colours = ["#0072b2" if value >= 1 else "#d55e00" for value in values]
    ax.barh(list(ratios), [value - 1 for value in values], 0.65, left=1, color=colours)
    for place, value in enumerate(values):
        ax.text(1.08 * max(value, 1), place, f"{figure(value)}x", va="center")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(min(*values, 1) / 1.5, max(*values, 1) * 3))
    ax.set_xlabel("the peer's time over jaxadapt's")
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.tick_params(which="minor", labelbottom=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.invert_yaxis()
    return picture


def main():
    draw(speed_ups()).savefig(DOCS / "images" / "speed.png", dpi=100)
    draw_surrogates().savefig(DOCS / "images" / "surrogates.png", dpi=100)


if __name__ == "__main__":
    main()
