"""The protocols, as someone who writes a method or a loop of their own meets them."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import jaxadapt as ja
from jaxadapt.engines import lanes

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
PAGE = (Path(__file__).parent.parent / "docs" / "contributing.md").read_text()
[SOURCE] = re.findall(r"```python\n([^`]*class Annealing.*?)def rugged", PAGE, re.DOTALL)
exec(SOURCE, PAGE_SCOPE := {"__name__": __name__})
Annealing = PAGE_SCOPE["Annealing"]
HOT = Annealing(0.3, 5.0, 1.0)  # It never settles, so its last point is not its best.
START = np.full(3, 2.0, np.float32)
GAIN = 1.0


def anneal(objective=runs.sphere, **options):
    return ja.minimize(KEY, objective, START, **{"steps": 300, "method": HOT} | options)


def test_the_page_imports_only_public_names():
    assert "from jaxadapt" not in PAGE and set(re.findall(r"\bja\.(\w+)", SOURCE)) <= set(
        ja.__all__
    )


@pytest.mark.parametrize("engine", ["vmap", "lanes"])
def test_a_method_that_moves_uphill_returns_its_best_point(engine):
    run = anneal(restarts=16, engine=engine)
    task, keys = ja.objective(runs.sphere, START), ja.restart_keys(KEY, 16)
    state, info = jax.vmap(lambda key: ja.scan(key, task, HOT, 300))(keys)
    assert run.method == "Annealing" and (state.method.loss > info.loss[:, -1]).mean() > 0.9
    np.testing.assert_allclose(run.loss, info.loss.min(1), rtol=1e-4)
    np.testing.assert_allclose(run.loss, jax.vmap(runs.sphere)(run.params), rtol=1e-5)


def test_it_keeps_to_the_feasible_set_and_away_from_nan():
    run = anneal(lambda w: jnp.where(w[1] < 1, jnp.nan, w @ w), feasible=lambda w: w[0] > 1)
    assert run.best_loss < 6 and run.best[0] > 1 and run.best[1] >= 1


@pytest.mark.parametrize("batch_size", [None, 6])
def test_it_fits_a_network(batch_size):
    run = runs.fit(method=Annealing(0.05, 0.001), steps=1000, batch_size=batch_size)
    assert (run.loss < run.history["loss"][:, 0] / 2).all()


@pytest.mark.parametrize("candidates", [None, 4])
def test_it_is_asked_and_told(candidates):
    search = ja.ask_tell(START, HOT, candidates=candidates)
    state, lowest = search.init(KEY), np.inf
    for _ in range(200):
        losses = np.square(search.ask(state)).sum(-1)
        state, lowest = search.tell(state, losses), min(lowest, losses.min())
    assert state.loss == lowest == np.square(state.params).sum() < 6


def test_it_joins_a_study_of_a_task_and_resumes_from_a_checkpoint(tmp_path):
    methods = {"annealing": ja.grid(Annealing, step_size=[1e-3, 0.3]), "ours": ja.weight_search()}
    study = functools.partial(ja.study, KEY, ja.objective(runs.sphere, START), methods, seeds=4)
    study(steps=100, checkpoint=tmp_path / "file")
    resumed = study(steps=300, checkpoint=tmp_path / "file")
    runs.assert_identical(resumed, study(steps=300))
    assert resumed.summary()[-1]["cell"] == "annealing (step_size=0.001)"
    with pytest.raises(TypeError, match="steps"):
        study()


class Scaled(Annealing):
    def ask(self, key, state, problem):
        trial = super().ask(key, state, problem)
        return trial._replace(point=state.point + GAIN * (trial.point - state.point))


def test_a_changed_global_is_seen(monkeypatch):
    def moved():
        search = ja.ask_tell(START, Scaled())
        trial = search.ask(search.tell(search.init(KEY), 1.0))
        return [bool((x != START).any()) for x in (anneal(method=Scaled()).best, trial)]

    assert moved() == [True, True]
    monkeypatch.setitem(globals(), "GAIN", 0.0)
    assert moved() == [False, False]


class Point(NamedTuple):
    point: jax.Array


class Descent(ja.Method):
    rate: float
    repeats: int = 2

    def init(self, point, problem):
        return Point(point)

    def step(self, key, state, problem):
        for _ in range(self.repeats):
            loss, slope = jax.value_and_grad(problem.loss)(state.point)
            state = Point(state.point - self.rate * slope)
        return state, ja.Info(loss, evaluations=self.repeats)


def test_a_plain_method_with_a_setting_for_each_restart():
    rates = np.array([0.1, -0.01], np.float32)
    run = anneal(method=Descent(rates), steps=3, restarts=2)
    np.testing.assert_allclose(run.params[:, 0], 2 * (1 - 2 * rates) ** 6, rtol=1e-5)
    assert run.evaluations.tolist() == [6, 6]
    with pytest.raises(TypeError, match="BlackBox"):
        anneal(method=Descent(0.1), feasible=lambda w: w[0] > 0)
    with pytest.raises(TypeError, match="annotate it"):
        anneal(method=Descent("fast"))


@pytest.mark.parametrize(
    "method",
    [
        ja.weight_search(),
        ja.neuron_search(),
        ja.hybrid(),
        ja.backprop(),
        ja.classic.weight_search(),
        ja.classic.neuron_search(),
    ],
    ids=lambda method: method.name,
)
def test_a_step_keeps_the_shapes_of_the_state(method):
    point, problem = ja.supervised(runs.NET, runs.X, runs.X[:, 0], batch_size=4).begin(KEY)
    first = jax.eval_shape(lambda: method.init(point, problem(0)))
    second, info = jax.eval_shape(lambda state: method.step(KEY, state, problem(0)), first)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, second)
    assert info.loss.shape == ()


def test_scan_is_a_scan_over_keys_and_a_task_is_an_argument():
    run = jax.jit(lambda key, task: ja.scan(key, task, ja.weight_search(), 7))
    task = ja.objective(lambda p, c: jnp.square(p["w"] - c).sum(), {"w": START}, args=(1.0,))
    [loop] = [e for e in run.trace(KEY, task).jaxpr.eqns if e.primitive.name == "scan"]
    assert loop.params["length"] == 7 and "key<fry>[7]" in [str(x.aval) for x in loop.invars]
    state, info = run(KEY, task)
    assert info.loss[-1] == pytest.approx(float(jnp.square(state.params["w"] - 1).sum()))


def test_scan_refuses_a_bad_start_or_under_jit_gives_no_finite_loss():
    def run(start):
        return ja.scan(KEY, ja.objective(runs.sphere, start, bounds=(0, 1)), ja.weight_search(), 3)

    with pytest.raises(ValueError, match="outside its bounds"):
        run(START)
    assert not np.isfinite(jax.jit(run)(START)[1].loss).any()
    with pytest.raises(TypeError, match=r"ja\.objective"):
        ja.scan(KEY, runs.sphere, ja.weight_search(), 3)


def test_lanes_give_way_to_vmap_at_a_jaxpr_that_they_do_not_know(monkeypatch):
    monkeypatch.setitem(lanes._ARRAY_RULES, "mul", lambda _, equation, __: equation.params["gone"])
    np.testing.assert_array_equal(lanes.vmap(lambda x: x * x)(runs.X), runs.X**2)


def test_an_annotation_may_name_a_class_that_is_defined_later():
    class Shaped(Descent):
        shape: Callable[[Later], float] = abs

    class Later: ...

    assert jax.tree.leaves(Shaped(0.1)) == jax.tree.leaves(Descent(0.1))
