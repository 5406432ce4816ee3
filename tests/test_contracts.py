"""What every engine and every method must do alike."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import Status
from jaxadapt.engines import blocks, choice
from jaxadapt.runtime import eager, programs

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
ENGINES = ["vmap", "lanes", "fused-interpret"]


METHODS = {
    "weight search": ja.weight_search,
    "neuron search": lambda size: ja.neuron_search(size / 3),
    "backprop": lambda size: ja.backprop(size / 3),
    "hybrid": lambda size: ja.hybrid(size / 3),
    "classic weight search": ja.classic.weight_search,
    "classic neuron search": ja.classic.neuron_search,
}
NET = ja.mlp([2, 4, 1])
X = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
Y = np.tanh(X[:, 0] - X[:, 1])


def error(params):
    return jnp.mean((NET.apply(params, X)[:, 0] - Y) ** 2) / 2


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
def test_method(make):
    def fit(size=0.1, key=KEY, **options):
        options = {"steps": 400, "target": 0.0, "max_evaluations": 10**9, "restarts": 2} | options
        return ja.fit(key, NET, X, Y, method=make(size), **options)

    start, run = fit(steps=0), fit()
    assert jax.tree.structure(run.best) == jax.tree.structure(NET.init(KEY))
    np.testing.assert_allclose(run.loss, jax.vmap(error)(run.params), rtol=1e-4)
    assert (run.loss < start.loss / 5).all() and (run.steps == 400).all()
    np.testing.assert_allclose(run.history["loss"][:, 0], start.loss, rtol=1e-5)

    np.testing.assert_array_equal(fit().loss, run.loss)
    assert (fit(key=jax.random.key(1)).loss != run.loss).all()
    each = fit(np.array([0.1, 0.05])).loss
    assert each[0] == run.loss[0] and each[1] == fit(0.05).loss[1] != run.loss[1]

    target = float(start.loss.min()) / 2
    early = fit(target=target)
    assert (early.status == Status.TARGET).all() and (early.loss <= target).all()
    assert (early.evaluations < run.evaluations).all()
    limit = int(run.evaluations.min()) // 2
    spent = fit(max_evaluations=limit).evaluations
    assert ((0.95 * limit < spent) & (spent <= limit)).all()


def assert_is_the_scan(call, task, method, engines):
    """Over a few steps, before rounding can flip the verdict on a trial."""
    scan = jax.jit(jax.vmap(lambda key: ja.scan(key, task, method, 12)[0].params))
    expected = scan(ja.restart_keys(KEY, 3))
    for engine in engines:
        run = call(steps=12, method=method, restarts=3, engine=engine, record_every=5)
        chex.assert_trees_all_close(run.params, expected, atol=1e-5)


@pytest.mark.parametrize("name", METHODS)
def test_fit_is_the_scan_on_every_engine(name):
    method, data = METHODS[name](0.1), {"net": NET, "x": 3 * X + 1, "y": Y}
    fit, black_box = functools.partial(ja.fit, KEY, **data), isinstance(method, ja.BlackBox)
    assert_is_the_scan(fit, ja.supervised(**data), method, ENGINES[: 2 + black_box])
    batched = ja.supervised(**data, batch_size=4)
    assert_is_the_scan(functools.partial(fit, batch_size=4), batched, method, ["auto"])


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("name", ["weight search", "classic weight search"])
def test_minimize_is_the_scan_on_every_engine(name, noisy):
    def objective(w, key=None):
        return abs(w - (0.3 if key is None else jax.random.uniform(key))).sum()

    task = {"objective": objective, "start": np.ones(3), "bounds": (0, 2), "noisy": noisy}
    minimize = functools.partial(ja.minimize, KEY, **task)
    assert_is_the_scan(minimize, ja.objective(**task), METHODS[name](0.1), ENGINES)


OPTIONS = {
    "exact": {"method": ja.weight_search(), "target": 0.02, "patience": 40, "engine": "lanes"},
    "batches": {"batch_size": 1, "target": 0.2, "patience": 40, "validation": (X[:5], Y[:5])},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_an_accelerators_queue_of_scans_changes_nothing(options, monkeypatch):
    def run(key):
        result = ja.fit(key, NET, X, Y, steps=170, restarts=4, **options)
        return result.params, result.steps, result.status, result.history["loss"][:, :15]

    expected = run(KEY)
    assert len(set(expected[1].tolist())) > 1
    monkeypatch.setattr(choice.Engine, "waits_for_host", True)
    monkeypatch.setattr(programs, "compile_programs", programs.Queued)
    traced = jax.jit(run).trace(KEY)
    assert "length=16" in str(traced.jaxpr)
    for found in run(KEY), traced.lower().compile()(KEY):
        chex.assert_trees_all_close(found, expected, atol=1e-4)


@pytest.mark.parametrize("steps", [0, 170])
def test_an_outcome_that_stays_on_the_accelerator_is_the_same(steps, monkeypatch):
    def run():
        options = OPTIONS["exact"] | {"engine": "vmap", "metrics": {"b": lambda p: p[0]["b"]}}
        return ja.fit(KEY, NET, X, Y, steps=steps, restarts=4, progress=True, **options)

    monkeypatch.setattr(choice, "cores", lambda: 1)
    monkeypatch.setattr(choice.Engine, "waits_for_host", True)
    monkeypatch.setattr(programs, "compile_programs", functools.cache(programs.Queued))
    expected = run()
    monkeypatch.setattr(eager, "_MOST_THROUGH_HOST", 0)
    monkeypatch.delattr(blocks, "gather")
    found = run()
    chex.assert_trees_all_equal(found, expected, strict=True)
    assert found.loss.sharding == expected.loss.sharding
