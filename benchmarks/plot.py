"""Draw the speed-ups in a Markdown file's race tables, as the races print them."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.timing import RACE_COLUMNS, figure

DOCS = Path(__file__).parent.parent / "docs"


def speed_ups(markdown):
    """Each race's name and speed-up. A race that one side never finished has none."""
    found, in_race = {}, False
    for line in markdown.splitlines():
        cells = tuple(cell.strip() for cell in line.strip().strip("|").split("|"))
        in_race = cells == RACE_COLUMNS or (in_race and line.startswith("|"))
        if in_race and cells[-1].endswith("x"):
            found[cells[0].replace("`", "")] = float(cells[-1][:-1].replace(",", ""))
    return found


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


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="?", type=Path, default=DOCS / "performance.md")
    parser.add_argument("--out", type=Path, default=DOCS / "images" / "speed.png")
    options = parser.parse_args(argv)
    ratios = speed_ups(options.tables.read_text(encoding="utf-8"))
    if not ratios:
        parser.error(f"{options.tables} holds no table from a race")
    draw(ratios).savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
