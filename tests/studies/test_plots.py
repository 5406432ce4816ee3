import sys

import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

from jaxadapt.studies.plots import against_setting, learning_curves, share_solved

inf, nan = np.inf, np.nan


def band_at(ax, x):
    corners = ax.collections[0].get_paths()[0].vertices
    heights = corners[corners[:, 0] == x, 1]
    return heights.min(), heights.max()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_learning_curve_is_the_median_between_the_quartiles():
    values = np.random.default_rng(0).lognormal(size=(9, 3)) * [1, 0.1, 0.01]
    ax = learning_curves({"a": ([1, 10, 100], values)})
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.median(values, axis=0))
    np.testing.assert_allclose(band_at(ax, 10), np.percentile(values[:, 1], [25, 75]))
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")


def test_runs_are_aligned_by_their_own_evaluations():
    evaluations = [[0, 10, 10], [0, 20, 40], [0, 30, 60]]
    ax = learning_curves({"a": (evaluations, [[9, 5, 5], [9, 4, 2], [9, 3, nan]])})
    expected = [[0, 9], [10, 9], [20, 5], [30, 4], [40, 3], [60, 5]]
    assert ax.lines[0].get_xydata().tolist() == expected


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1, 1e-3, 0], "symlog"),
        ([1, 1e-320, 0], "symlog"),
        ([100, 1, -1], "linear"),
        ([0, 0, 0], "linear"),
        ([nan, inf, -inf], "linear"),
        ([1, 1e30, 1e308], "log"),
    ],
)
def test_awkward_values_stay_in_view(values, scale):
    ax = learning_curves({"a": ([0, 1, 2], values)})
    ax.figure.draw_without_rendering()
    bottom, top = ax.get_ylim()
    assert ax.get_yscale() == scale
    assert all(bottom <= value <= top for value in values if abs(value) < 1e100)


def test_the_share_solved_counts_failed_runs_and_has_a_wilson_band():
    ax = share_solved({"a": ([10, 30, 30, 100], [1, 1, 1, 0]), "none": ([50], [False])})
    assert ax.lines[0].get_xydata().tolist() == [[8, 0], [10, 0.25], [30, 0.75], [100, 0.75]]
    assert ax.lines[1].get_xydata().tolist() == [[8, 0], [50, 0]]
    assert band_at(ax, 100) == pytest.approx(stats.binomtest(3, 4).proportion_ci(method="wilson"))


def test_a_million_runs_draw_few_points_and_stay_accurate():
    spent = np.random.default_rng(0).uniform(1, 1001, 10**6)
    x, y = share_solved({"a": (spent, spent > 0)}).lines[0].get_data()
    assert len(x) < 2100
    np.testing.assert_allclose(y, (x - 1) / 1000, atol=3e-3)
    ax = learning_curves({"a": ([1], np.sort(spent)[:, None])})
    assert ax.lines[0].get_ydata() == pytest.approx([501], abs=20)
    ax = learning_curves({"a": (np.arange(10**5), np.ones(10**5))})
    x = ax.lines[0].get_xdata()
    assert (x[0], x[-1], len(x) <= 400) == (0, 10**5 - 1, True)


def test_numeric_settings_are_sorted_and_unbounded_ends_reach_the_frame():
    estimates = [(2, 1, inf), (5, 4, 7), (nan, nan, nan)]
    ax = against_setting({"a": (np.array([0.1, 0.001, 10]), estimates)})
    top = ax.get_ylim()[1]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0.001, 5], [0.1, 2], [10, nan]])
    bars = [bar[:, 1].tolist() for bar in ax.collections[0].get_segments()[:2]]
    assert bars == [[4, 7], [1, top]]
    marks = {line.get_marker(): line.get_xydata().tolist() for line in ax.lines[1:]}
    assert marks == {"^": [[0.1, top]], "x": [[10, top]]}
    assert ax.get_xscale() == "log"
    assert ax.get_xlim()[1] > 10


def test_labels_stay_text():
    broken = r"$\nonsense{$"
    series = {broken: ([broken, None], [(1, 0, 2)] * 2), "_hidden": ([None], [(1, 1, 1)])}
    ax = against_setting(series, xlabel=broken, ylabel=broken)
    ax.figure.draw_without_rendering()
    assert legend(ax) == [broken, "_hidden"]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == [broken, "None"]


def test_calls_on_one_axes_add_up_in_distinct_styles():
    _, ax = pyplot.subplots()
    ax.axhline(1, label="target")
    learning_curves({"_first": ([1, 2], [1, -1])}, ax=ax)
    assert learning_curves({k: ([1, 2], [100, 1]) for k in range(11)}, ax=ax) is ax
    assert legend(ax) == ["_first", *map(str, range(11)), "target"]
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines[1:]}) == 12
    assert ax.get_ylim()[0] < -1


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        share_solved({"a": ([1], [True])})


@pytest.mark.parametrize(
    ("plot", "series", "message"),
    [
        (learning_curves, {}, "series is empty"),
        (learning_curves, {"a": ([1, 2], [[1, 2, 3]])}, "'a' needs values"),
        (learning_curves, {"a": ([2, 1], [1, 2])}, "never fall"),
        (share_solved, {"a": ([1, 2], [True])}, "'a' needs evaluations"),
        (share_solved, {"a": ([inf], [False])}, "finite"),
        (against_setting, {"a": ([1, 2], [1, 2])}, "'a' needs one"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(plot, series, message):
    with pytest.raises(ValueError, match=message):
        plot(series)
    assert not pyplot.get_fignums()
