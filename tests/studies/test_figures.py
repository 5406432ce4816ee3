"""Colours, shades and legends."""

import colorsys

import made_up
import numpy as np
import pytest
from matplotlib import pyplot

from jaxadapt.studies.suite import Suite

SIZES = [0.1, 0.001, 1.0, 0.01]


def grids(methods, sizes):
    return [made_up.cell(f"method {m}", [0, 1], size=s) for m in range(methods) for s in sizes]


def hue_and_lightness(line):
    return colorsys.rgb_to_hls(*line.get_color())[:2]


def texts(legend):
    return [text.get_text() for text in legend.get_texts()]


def assert_roomy(figure):
    """The axes have most of the figure, and the legend is whole and covers no part of them."""
    figure.draw_without_rendering()
    assert sum(np.prod(ax.get_position().size) for ax in figure.axes) > 0.5
    (legend,) = filter(None, [*figure.legends, *(ax.get_legend() for ax in figure.axes)])
    box = legend.get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert all(box.y1 <= ax.xaxis.get_tightbbox().y0 for ax in figure.axes)
    return texts(legend)


def test_a_method_has_one_hue_and_darkens_as_its_setting_rises():
    ax = made_up.study(grids(2, SIZES)).plot()
    hues, lightness = np.array(list(map(hue_and_lightness, ax.lines))).T.reshape(2, 2, 4)
    assert np.ptp(hues, axis=1).max() < 1e-9 and abs(hues[0, 0] - hues[1, 0]) > 0.1
    assert np.all(np.diff(lightness[:, np.argsort(SIZES)]) < -0.05)
    assert texts(ax.get_legend()) == [line.get_label() for line in ax.lines]


def test_a_method_keeps_its_hue_in_a_plot_that_leaves_others_out():
    study = made_up.study([made_up.cell("plain", [0, 1]), *grids(1, SIZES)])
    (alone,), everything = study.plot("setting").lines, study.plot("curves").lines
    assert hue_and_lightness(alone)[0] == pytest.approx(hue_and_lightness(everything[1])[0])


def test_in_a_crowd_the_legend_gives_each_methods_range():
    broken = r"_$\nonsense{$"
    pairs = [made_up.cell(broken, [0, 1], size=s, law=w) for s in SIZES for w in ("b", None)]
    ax = made_up.study([*pairs, *grids(1, range(31)), made_up.cell("one", [0, 1])]).plot()
    assert len({line.get_color() for line in ax.lines}) == 40
    assert assert_roomy(ax.figure) == [
        f"{broken} (size=0.001 to 1, law=b / None)",
        "method 0 (size=0 to 30)",
        "one",
    ]


def test_forty_methods_are_all_named_and_all_differ():
    ax = made_up.study(grids(40, [0.001])).plot("curves")
    assert assert_roomy(ax.figure) == [f"method {m} (size=0.001)" for m in range(40)]
    styles = {(line.get_color(), str(line._unscaled_dash_pattern)) for line in ax.lines}
    assert len(styles) == 40


def test_a_users_figure_keeps_its_size_and_counts_what_the_legend_leaves_out():
    figure, ax = pyplot.subplots(figsize=(6, 4), layout="constrained")
    made_up.study(grids(40, [1])).plot(ax=ax)
    *named, rest = assert_roomy(figure)
    assert rest == f"and {40 - len(named)} more" and tuple(figure.get_size_inches()) == (6, 4)


def test_each_task_has_a_panel_in_the_same_colours_over_one_legend():
    cells, names = grids(4, range(10)), [r"_$\nonsense{$", "no target"]
    suite = Suite({names[0]: made_up.study(cells), names[1]: made_up.study(cells, None)})
    figure = suite.plot()
    assert assert_roomy(figure) == [f"method {m} (size=0 to 9)" for m in range(4)]
    assert [ax.get_title() for ax in figure.axes] == names
    assert [ax.get_ylabel() for ax in figure.axes] == ["Share of runs solved", "loss"]
    colours = [
        {line.get_label(): line.get_color() for line in ax.lines}
        for ax in (*figure.axes, suite.plot_ranking())
    ]
    assert colours[0] == colours[1] == colours[2] and len(colours[0]) == 40


def test_the_ranking_is_drawn_with_the_best_on_top():
    cells = [made_up.cell(r"$\nonsense{$", [2, 2, 1]), made_up.cell("b" * 60, [1, 1, 2])]
    suite = Suite({"task": made_up.study(cells)})
    ax, rows = suite.plot_ranking(), suite.ranking()
    ax.figure.draw_without_rendering()
    assert np.prod(ax.get_position().size) > 0.5 and ax.yaxis_inverted()
    assert [text.get_text() for text in ax.get_yticklabels()] == [cells[1].label, cells[0].label]
    for row, dot, bar in zip(rows, ax.lines, ax.collections, strict=True):
        assert (*dot.get_xdata(), *bar.get_segments()[0][:, 0]) == row["mean_rank"]
