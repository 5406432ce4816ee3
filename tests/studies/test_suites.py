"""Rankings and comparisons across tasks."""

from pathlib import Path

import made_up
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import jaxadapt as ja
from jaxadapt.studies.suite import Suite

inf, nan = np.inf, np.nan
LOSSES = arrays(
    float, (2, 3, 5), elements=st.sampled_from([1, 2, 3, 4, nan, inf]), fill=st.nothing()
)


def mean_ranks(suite, *arguments, **options):
    return {row["cell"]: row["mean_rank"].value for row in suite.ranking(*arguments, **options)}


def test_mean_ranks_give_friedmans_statistic():
    losses = np.random.default_rng(0).normal(size=(2, 4, 9)) + np.arange(4)[:, None]
    rows = made_up.suite(one=losses[0], two=losses[1]).ranking()
    means = np.array([row["mean_rank"].value for row in rows])
    expected = stats.friedmanchisquare(*np.hstack(losses)).statistic
    assert 12 * 18 / (4 * 5) * np.sum((means - 2.5) ** 2) == pytest.approx(expected)
    assert [row["cell"] for row in rows] == list("abcd")
    assert [np.mean(list(row["task_ranks"].values())) for row in rows] == pytest.approx(means)


@given(LOSSES, st.floats(1e-30, 1e30))
def test_units_change_nothing_and_ranks_add_up(losses, unit):
    plain = made_up.suite(one=losses[0], two=losses[1])
    other = made_up.suite(one=unit * losses[0], two=np.log(losses[1]) - 9)
    assert plain.ranking() == other.ranking()
    assert plain.compare("a", "b") == other.compare("a", "b")
    assert sum(mean_ranks(plain).values()) == pytest.approx(1 + 2 + 3)
    negated = made_up.suite(one=-losses[0], two=-losses[1])
    assert negated.ranking("loss", higher_is_better=True) == plain.ranking()


def test_successes_rank_by_cost_then_failures_by_loss_and_nan_last():
    runs = {
        "slow": (0, 90),
        "minus inf": (-inf, 1),
        "far": (5, 1),
        "fast": (0, 20),
        "nan": (nan, 2),
        "near": (1, 100),
    }
    cells = [made_up.cell(name, [loss], [spent]) for name, (loss, spent) in runs.items()]
    suite = Suite({"task": made_up.study(cells)})
    rest = {"near": 3, "far": 4, "minus inf": 5.5, "nan": 5.5}
    assert mean_ranks(suite) == {"fast": 1, "slow": 2, **rest}
    assert mean_ranks(suite, "loss") == {"fast": 1.5, "slow": 1.5, **rest}


@pytest.mark.parametrize(
    ("seeds", "gap", "failures", "shared"),
    [(10, 0.5, 0, 0), (40, 0.5, 0, 0.9), (10, 9, 0.08, 1), (100, 1, 0.05, 0.5)],
)
def test_intervals_across_tasks_cover(seeds, gap, failures, shared):
    """Normal losses, correlated across tasks by ``shared``; a fails on all tasks of some seeds."""
    rng, count = np.random.default_rng(seeds), 200
    losses = gap * np.arange(3)[:, None] + sum(
        np.sqrt(share) * rng.normal(size=(count, tasks, 3, seeds))
        for share, tasks in [(shared, 1), (1 - shared, 2)]
    )
    losses[:, :, 0] += np.where(rng.random((count, 1, seeds)) < failures, nan, 0)
    beats = (1 - failures) * stats.norm.cdf(gap * np.array([1, 2]) / np.sqrt(2))
    covered = []
    for one, two in losses:
        suite = made_up.suite(one=one, two=1e6 * two)
        (rank,) = (row["mean_rank"] for row in suite.ranking() if row["cell"] == "a")
        chance = suite.compare("a", "b").probability_of_improvement
        covered.append(
            [rank.low <= 3 - beats.sum() <= rank.high, chance.low <= beats[0] <= chance.high]
        )
    shares = np.mean(covered, axis=0)
    assert np.all(shares >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / count))
    assert seeds < 40 or np.all(shares <= 0.995)


def test_a_comparison_takes_the_grids_best_cell_across_tasks():
    def task(*losses):
        grid = [made_up.cell("grid", loss, size=size) for size, loss in enumerate(losses[1:])]
        return made_up.study([made_up.cell("a", losses[0]), *grid], None)

    one, two = task([3] * 4, [1, 1, 1, 4], [2] * 4), task([3] * 4, [9] * 4, [1, 4, 4, 1])
    verdict = Suite({"one": one, "two": two}).compare("a", "grid")
    assert verdict.second == "grid (size=1)" and verdict.probability_of_improvement.value == 0.25
    wilson = stats.binomtest(2, 4).proportion_ci(method="wilson")
    assert verdict.tasks["two"] == pytest.approx((0.5, *wilson))
    assert "on two: 50.0% [15.0%, 85.0%]" in str(verdict)


def test_names_stay_text_in_tables():
    suite = made_up.suite(**{"cell": [[1], [2]], "two\n{0} %s": [[1], [nan]]})
    assert str(suite).splitlines()[1:] == [
        "cell  mean_rank    cell  two\\n{0} %s",
        "a     1 [1, 1.79]  1     1",
        "b     2 [1.21, 2]  2     2",
    ]
    assert len(str(suite.summary()).splitlines()) == 9
    assert len(str(suite.compare("a", "b")).splitlines()) == 4


def test_a_long_ranking_is_cut_short():
    study = made_up.study([made_up.cell("a", [size], size=size) for size in range(32)])
    lines = str(Suite(dict.fromkeys("abcdefghi", study))).splitlines()
    assert lines[1].split() == ["cell", "mean_rank"]
    assert lines[32:] == ["... and 2 more in ranking()."]


def test_a_saved_suite_opens_whole():
    suite = ja.load(Path(__file__).parent.parent / "fixtures" / "suite-2.safetensors")
    assert [(task, one.target) for task, one in suite.studies.items()] == [("z", 0), ("a", None)]
    assert [tuple(row.values()) for row in suite.rows()] == [
        ("z", "grid", 0.1, 0, 0, "TARGET", 7),
        ("z", "grid", 0.1, 1, 2, "BUDGET", 100),
        ("z", "plain", 0, 0, "TARGET", 9),
        ("z", "plain", 1, inf, "BUDGET", 100),
        ("a", "grid", 0.1, 0, 3, "BUDGET", 100),
        ("a", "grid", 0.1, 1, 4, "BUDGET", 100),
        ("a", "plain", 0, 5, "BUDGET", 100),
        ("a", "plain", 1, 1, "BUDGET", 100),
    ]
    assert mean_ranks(suite) == {"grid (size=0.1)": 1.25, "plain": 1.75}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda suite: suite["a"], r"no task is called 'a'; the tasks are \['one'\]"),
        (lambda suite: suite.compare("a", "c"), "no cell is called 'c'"),
        (lambda suite: suite.ranking("accuracy"), "(?s)metric must be.*task 'one'"),
        (lambda suite: suite.ranking(higher_is_better=True), "name one"),
        (lambda suite: suite.ranking(confidence=95), "confidence"),
        (lambda suite: suite.plot("solved"), "(?s)needs a task with target.*task 'one'"),
        (lambda suite: Suite([suite["one"]]), "must be a dict"),
        (lambda _: Suite({}), "at least one"),
        (lambda _: made_up.suite(one=[[1]], two=[[1], [2]]), "differ in their cells"),
        (lambda _: made_up.suite(one=[[1]], two=[[1, 2]]), "differ in their seeds"),
    ],
)
def test_bad_questions_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(made_up.suite(one=[[1], [2]]))
