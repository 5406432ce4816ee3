import functools
import sys
import types

import chex
import jax
import jax.numpy as jnp
import made_up
import numpy as np
import optax
import pandas
import pytest
import runs
from evosax import algorithms
from matplotlib import pyplot
from scipy import stats

import jaxadapt as ja
from examples import evosax_study, parity_study
from jaxadapt import __main__ as command
from jaxadapt import core
from jaxadapt.runtime import eager

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
SMALL, LARGE = "fixed (step_size=0.003)", "fixed (step_size=0.1)"


@pytest.fixture(scope="module")
def study():
    return runs.study()


def test_a_cell_is_the_plain_call(study):
    plain = runs.minimize(restarts=20)
    for name in ("params", "loss", "status", "evaluations"):
        np.testing.assert_array_equal(getattr(study[LARGE], name), getattr(plain, name))
    np.testing.assert_array_equal(study[LARGE].best, plain.best)


def test_a_seed_has_one_start_and_ignores_other_seeds_and_methods(study):
    starts = [cell.result.params for cell in runs.study(steps=0).cells]
    assert np.all(np.equal(starts, starts[0][None])) and len(np.unique(starts[0])) == 60
    seeds = [*range(19, 0, -1), 2**31 - 1]
    other = runs.study(methods={"alone": ja.classic.weight_search(0.1)}, seeds=seeds)
    np.testing.assert_array_equal(other["alone"].params[:19], study[LARGE].params[:0:-1])
    assert [row["seed"] for row in other.rows()] == seeds


def test_methods_of_one_structure_share_a_run_across_names(calls):
    mixed = ja.grid(
        lambda size, adapt: ja.weight_search(size, 0) if adapt else ja.classic.weight_search(size),
        size=np.float32([0.1, 0.2]),
        adapt=(True, False),
    )
    found = runs.study(methods={"mixed": mixed, "one": ja.classic.weight_search(0.1)})
    assert calls == [40, 60]
    assert [cell.label for cell in found.cells][:2] == [
        "mixed (size=0.1, adapt=True)",
        "mixed (size=0.1, adapt=False)",
    ]
    np.testing.assert_array_equal(found.cells[1].result.loss, found["one"].loss)


def test_a_grid_holds_scalars_fixed_and_names_what_is_not_data():
    grid = ja.grid(ja.backprop, learning_rate=0.1, optimizer=[optax.sgd, optax.adam])
    assert grid.varied == ["optimizer"]
    assert grid.settings == [{"learning_rate": 0.1, "optimizer": x} for x in ("sgd", "adam")]
    grid = ja.grid(ja.classic.weight_search, step_size=[lambda t: 1, lambda t: 2], noise="normal")
    assert [cell["step_size"] for cell in grid.settings] == ["<lambda> #0", "<lambda> #1"]


def test_close_settings_keep_distinct_labels():
    close = ja.grid(ja.classic.weight_search, step_size=[0.1, 0.100001])
    labels = [cell.label for cell in runs.study(methods={"a": close}).cells]
    assert labels == ["a (step_size=0.1)", "a (step_size=0.100001)"]


def test_rows_make_a_data_frame(study):
    frame = pandas.DataFrame(study.rows())
    assert list(frame) == ["method", "step_size", "seed", "loss", "status", "evaluations"]
    assert len(frame) == 60 and frame.step_size.isna().sum() == 20
    np.testing.assert_array_equal(frame.status == "TARGET", frame.loss <= 1e-4)
    np.testing.assert_array_equal(frame.loss[frame.step_size == 0.1], study[LARGE].loss)


def test_the_summary_agrees_with_scipy(study):
    summary = study.summary()
    assert list(pandas.DataFrame(summary).cell) == ["adaptive", LARGE, SMALL]
    assert summary == study.summary()
    result, row = study[LARGE], summary[1]
    solved = int(np.sum(result.loss <= 1e-4))
    assert 0 < solved < 20
    interval = stats.binomtest(solved, 20).proportion_ci(method="wilson")
    assert row["success_rate"] == pytest.approx((solved / 20, *interval))
    assert row["expected_evaluations"].value == pytest.approx(result.evaluations.sum() / solved)
    assert row["median_loss"].value == pytest.approx(np.median(result.loss))
    assert row["iqm_loss"].value == pytest.approx(stats.trim_mean(result.loss, 0.25))


def test_failures_count_in_the_ranking(study):
    def cell(label, solved, cost):
        status = np.where(np.arange(20) < solved, ja.Status.TARGET, ja.Status.BUDGET)
        evaluations = np.where(np.arange(20) < solved, cost, 1000 if solved else 10)
        fields = vars(study[LARGE]) | {"status": status, "evaluations": evaluations}
        return study.cells[0]._replace(label=label, result=ja.Result(**fields), budget=1000)

    cells = [cell("never", 0, 0), cell("lucky", 1, 50), cell("steady", 20, 400)]
    made = ja.Study(cells, study.seeds, 1e-4)
    found = [(row["cell"], row["expected_evaluations"].value) for row in made.summary()]
    assert found == [("steady", 400), ("lucky", 19_050), ("never", 200)]
    verdict = made.compare("steady", "lucky")
    assert verdict.probability_of_improvement.value == 19 / 20
    assert verdict.mean_difference.value == pytest.approx((350 - 19 * 600) / 20)
    assert made.compare("never", "lucky").probability_of_improvement.value == 9.5 / 20


def test_no_success_and_equal_seeds_give_an_honest_summary(study):
    worst = study.summary()[-1]
    assert worst["success_rate"] == pytest.approx((0, 0, 0.1611), abs=1e-4)
    assert worst["expected_evaluations"].value == 20 * 301
    assert "> " in str(study).splitlines()[-1] and "nan" not in str(study.summary())
    flat = made_up.study([made_up.cell("a", [3] * 20)], 1e-4)
    assert flat.summary()[0]["iqm_loss"] == flat.summary()[0]["median_loss"] == (3, 3, 3)
    assert flat.compare("a", "a").probability_of_improvement.value == 0.5


def test_compare_is_paired_and_a_grids_name_is_its_best_cell(study):
    verdict = study.compare("adaptive", "fixed", "loss")
    assert verdict.second == LARGE and LARGE in repr(verdict)
    paired = stats.ttest_rel(*(study[name].loss.astype(float) for name in ("adaptive", LARGE)))
    (mean, low, high), student = verdict.mean_difference, paired.confidence_interval()
    assert mean == pytest.approx(np.mean(student))
    assert low <= student.low + 1e-12 and student.high - 1e-12 <= high  # Skew only widens it.
    assert high - low < 1.1 * (student.high - student.low)
    assert study.compare("adaptive", "fixed", "loss", higher_is_better=True).second == SMALL


@pytest.fixture(scope="module")
def mixed():
    """An objective with a target, beside a supervised task with metrics and no target."""
    x, y = runs.X, runs.X.prod(1)
    tasks = {
        "sphere": ja.objective(runs.sphere, runs.draw),
        "product": functools.partial(ja.fit, net=runs.NET, x=x, y=y, validation=(x, -y), steps=200),
    }
    metrics = {
        "output": lambda w: runs.NET.apply(w, x[0]),
        "error": lambda w: jnp.mean((runs.NET.apply(w, x)[:, 0] + y) ** 2) / 2,
    }
    options = {"steps": {"sphere": 300}, "target": {"sphere": 1e-4}}
    methods = {"a": ja.classic.weight_search(0.1)}
    return ja.study(KEY, tasks, methods, seeds=20, metrics={"product": metrics}, **options)


def test_each_task_runs_as_it_would_alone(mixed, study):
    runs.assert_identical(mixed["sphere"]["a"], study[LARGE])
    assert [one.target for one in mixed.studies.values()] == [1e-4, None]
    frame = pandas.DataFrame(mixed.rows())
    assert list(frame.task) == ["sphere"] * 20 + ["product"] * 20 and frame.columns[0] == "task"
    np.testing.assert_array_equal(frame.error.isna(), frame.task == "sphere")
    sphere, product = str(mixed.summary()).split("\n\n")
    assert sphere == f"sphere\n{mixed['sphere'].summary()}" and "median_error" in product
    assert mixed.ranking()[0]["mean_rank"] == (1, 1, 1)


def test_several_tasks_save_and_load(mixed, tmp_path):
    ja.save(tmp_path / "suite", mixed)
    for like in (None, mixed):
        loaded = ja.load(tmp_path / "suite", like=like)
        assert (loaded.rows(), str(loaded)) == (mixed.rows(), str(mixed))
        runs.assert_identical(loaded["product"], mixed["product"])


def test_several_tasks_resume_from_one_checkpoint(study, tmp_path, monkeypatch):
    path, run = tmp_path / "checkpoint", eager.run
    tasks = {"near": functools.partial(runs.SPHERE, target=0.1), "far": runs.SPHERE}
    race = functools.partial(ja.study, KEY, methods=runs.METHODS, seeds=20, checkpoint=path)

    def interrupted(plan, feed):
        if plan.options.checkpoint.place == 3:
            raise KeyboardInterrupt
        return run(plan)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(eager, "run", interrupted)
        race(tasks)
    assert len(ja.load(path).runs) == 3
    resumed = race(tasks)
    runs.assert_identical(resumed["far"], study)
    runs.assert_identical(resumed["near"], runs.study(target=0.1))
    with pytest.raises(ValueError, match="other methods or tasks"):
        race({"near": tasks["near"]})
    with pytest.raises(ValueError, match=r"(?s)other options.*task 'far'"):
        race(tasks | {"far": tasks["near"]})


def test_metrics_score_the_weights_that_validation_kept(mixed):
    found = mixed["product"]
    rows, last = pandas.DataFrame(found.rows()), found["a"].history["error"][:, -1]
    np.testing.assert_allclose(rows.error, rows.validation_loss, rtol=1e-5)
    assert np.all(rows.error < last) and np.shape(rows.output[0]) == (1,)
    assert "median_error" in str(found) and "success_rate" not in str(found)
    assert found.plot(metric="error").get_ylabel() == "error"
    with pytest.raises(ValueError, match="needs a task with target"):
        found.plot("solved")


def test_the_three_plots_show_the_studys_numbers(study):
    rates = {row["cell"]: row["success_rate"].value for row in study.summary()}
    ax = pyplot.subplots()[1]
    assert study.plot(ax=ax) is ax
    assert {line.get_label(): line.get_ydata()[-1] for line in ax.get_lines()} == rates
    curve = study.plot("curves").get_lines()[1]
    assert curve.get_ydata()[-1] == pytest.approx(np.median(study[LARGE].loss))
    line = study.plot("setting").get_lines()[0]
    assert line.get_xydata().tolist() == [[0.003, rates[SMALL]], [0.1, rates[LARGE]]]


def test_labels_stay_text(tmp_path):
    name = "_$\\bad{ %s {0} <b>"
    found = runs.study(methods={name: runs.METHODS["fixed"]})
    assert name in str(found) and found.rows()[0]["method"] == name
    for kind in ("solved", "setting"):
        ax = found.plot(kind)
        ax.figure.canvas.draw()
        assert ax.get_legend().get_texts()[0].get_text().startswith(name)


def test_a_study_saves_and_loads(study, tmp_path):
    ja.save(tmp_path / "study", study)
    for like in (None, study):
        loaded = ja.load(tmp_path / "study", like=like)
        runs.assert_identical(loaded, study)
        assert (loaded.rows(), str(loaded)) == (study.rows(), str(study))


def test_awkward_leaves_save_and_load(tmp_path):
    tree = {3: np.arange(6).reshape(2, 3).T, 4: jnp.ones(2, jnp.bfloat16), 5: np.array(1.5), 6: KEY}
    ja.save(tmp_path / "tree", tree)
    loaded = ja.load(tmp_path / "tree")
    assert loaded.pop(6) == tree.pop(6)
    runs.assert_identical(loaded, tree)


def task(**options):
    return {"task": functools.partial(runs.SPHERE, **options)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": functools.partial(ja.minimize, runs.sphere, runs.draw)}, "positional"),
        ({"task": ja.minimize}, "partial of ja.fit"),
        ({"task": functools.partial(ja.minimize, objective=runs.sphere)}, "missing.*start"),
        (task(method=ja.weight_search()), "must not set method"),
        (task(restarts=2), "must not set restarts"),
        (task(key=KEY), "must not set key"),
        (task(stepz=1), "stepz"),
        (task(progress=True) | {"progress": False}, "give it once"),
        (task(metrics={"a": abs}) | {"metrics": {"a": abs}}, "share a name"),
        ({"metrics": {"step_size": abs}}, "two columns"),
        ({"metrics": [abs]}, "must map names"),
        ({"methods": [ja.weight_search()]}, "must map names"),
        ({"methods": {}}, "at least one"),
        ({"methods": {"a": ja.weight_search}}, "made by a call"),
        ({"methods": {"a": ja.weight_search([0.1, 0.2])}}, "use ja.grid"),
        ({"methods": runs.METHODS | {"last": ja.backprop()}}, "trains networks"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": 10**12}, "limit"),
        ({"seeds": range(10**12)}, "limit"),
        *(({"seeds": seeds}, "distinct whole") for seeds in ([], [1, 1], [-1], [0.5], [2**31])),
        ({"key": 0}, "key must be"),
        ({"task": {}}, "at least one name"),
        ({"task": {1: runs.SPHERE}}, "at least one name"),
        ({"task": {"a": runs.SPHERE, "b": ja.minimize}}, "(?s)partial of ja.fit.*task 'b'"),
        ({"task": {"a": runs.SPHERE, "b": task(steps=-1)["task"]}}, "(?s)steps.*task 'b'"),
        ({"task": {"a": task(checkpoint="file")["task"]}}, "one for all its tasks"),
        ({"task": {"a": runs.SPHERE}, "patience": {"b": 1}}, "patience names 'b'"),
        ({"task": {"a": runs.SPHERE}, "metrics": {"task": abs}}, "two columns"),
        ({"task": dict.fromkeys("ab", runs.SPHERE), "seeds": 2 * 10**7}, "limit"),
    ],
)
def test_a_bad_study_is_refused_before_any_run(calls, change, message):
    arguments = {"key": KEY, "task": runs.SPHERE, "methods": runs.METHODS, "seeds": 2} | change
    with pytest.raises((TypeError, ValueError), match=message):
        ja.study(**arguments)
    assert not calls


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ja.grid(ja.weight_search()), "no brackets"),
        (lambda _: ja.grid(ja.weight_search, step_size=[]), "step_size needs"),
        (lambda _: ja.grid(ja.weight_search, step_size=[1, 1.0]), "repeats"),
        (lambda _: ja.grid(ja.weight_search, step_size={1, 2}), "no order"),
        (lambda _: ja.grid(ja.weight_search, step_size=[1, -1]), "positive"),
        (lambda _: ja.grid(ja.weight_search, a=range(1000), b=range(1000)), "limit"),
        (lambda _: jax.jit(lambda k: ja.study(k, runs.SPHERE, {}, seeds=1))(KEY), "under jit"),
        (lambda study: study.compare("adaptive", "other"), "names include 'fixed'"),
        (lambda study: study.summary("accuracy"), "metric must be"),
        (lambda study: study.summary(higher_is_better=True), "name one"),
        (lambda study: study.plot("pie"), "kind must be"),
        (lambda study: study.plot(setting="averages"), "step_size"),
    ],
)
def test_bad_grids_and_questions_are_refused(study, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(study)


def test_the_demonstration_learns(capsys, monkeypatch):
    monkeypatch.setattr(command, "sign_network", functools.partial(command.sign_network, 2))
    monkeypatch.setattr(command, "parity", functools.partial(command.parity, 20))
    with jax.numpy_dtype_promotion("standard"):  # A plain optax loop needs it.
        assert command.main([]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = {line.split("  ")[0]: line.split("  ", 1)[-1].split() for line in lines if line}
    plain, searched = (float(rows[n][-1][:-1]) for n in ("ja.sign", "ja.searched(ja.sign)"))
    assert searched > max(plain + 5, 85)
    assert float(rows["neuron search"][3]) > 0.85
    assert float(rows["weight search"][0].rstrip("%")) > 80


def test_bench_gets_the_remaining_arguments(monkeypatch):
    bench = types.SimpleNamespace(main=lambda argv: argv)
    monkeypatch.setitem(sys.modules, "jaxadapt.bench", bench)
    monkeypatch.setattr(ja, "bench", bench, raising=False)
    assert command.main(["bench", "--out", "f", "--help"]) == ["--out", "f", "--help"]
    with pytest.raises(SystemExit, match="2"):
        command.main(["other"])


def test_the_parity_example(tmp_path, monkeypatch):
    monkeypatch.delitem(parity_study.METHODS, "without its forecast")  # One compilation fewer.
    found = parity_study.main(seeds=20, steps=3000, path=tmp_path / "parity.png")
    assert found.summary()[0]["cell"] == "weight search"
    assert (tmp_path / "parity.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def lenient():
    """evosax mixes dtypes and ranks."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def test_the_evosax_example_has_our_starts_and_budget(tmp_path, lenient):
    found = evosax_study.main(20, 160, ["parity"], tmp_path / "race.png")["parity"]
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")
    assert {row["evaluations"] for row in found.rows()} == {161 * 16}
    starts = [cell.result.history["loss"][:, 0] for cell in found.cells]
    chex.assert_trees_all_close(*starts, rtol=1e-5)
    assert np.all(found["CMA-ES (std=0.1)"].loss < starts[0])


def test_the_wrapper_takes_evosaxs_own_steps(lenient):
    # CMA-ES's first eigenvectors are degenerate, so rounding would part the two runs.
    start, algorithm = jnp.arange(3.0), algorithms.SNES
    task, method = ja.objective(runs.sphere, start), evosax_study.Evosax(algorithm, 6, 0.5)

    @jax.jit
    def means():
        strategy = algorithm(6, start)
        params = strategy.default_params.replace(std_init=0.5)

        def generation(state, time):
            ask_key, tell_key = jax.random.split(core.step_key(KEY, time))
            population, state = strategy.ask(ask_key, state, params)
            losses = jax.vmap(runs.sphere)(population)
            return strategy.tell(tell_key, population, losses, state, params)[0], None

        end, _ = jax.lax.scan(generation, strategy.init(KEY, start, params), jnp.arange(0, 60, 6))
        return end.mean, ja.scan(KEY, task, method, 60)[0].method.point

    theirs, ours = means()
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert runs.sphere(ours) < 0.5


def test_a_newline_in_a_name_stays_in_its_row():
    lines = repr(runs.study(methods={"two\nlines": runs.METHODS["adaptive"]})).splitlines()
    assert len(lines) == 3 and lines[2].startswith("two\\nlines")


def test_an_error_names_the_method_that_does_not_suit_the_task():
    methods = {"weights": ja.weight_search(), "neurons": ja.neuron_search()}
    with pytest.raises(TypeError, match="concerns the method 'neurons'"):
        ja.study(jax.random.key(0), ja.objective(jnp.square, 1.0), methods, seeds=2, steps=1)
