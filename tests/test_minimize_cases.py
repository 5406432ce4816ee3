"""Hard inputs of `minimize` and `ask_tell`, eagerly and under a caller's jit and vmap."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from landscapes import CONSTANT, NAN, RAISED, ROWS, SIZE, SLOPE, SPHERE, STEPS, landscape

import jaxadapt as ja
from jaxadapt import Status

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
ONES = np.ones(SIZE, np.float32)


def search(kind, start=ONES, steps=STEPS, key=KEY, **options):
    return ja.minimize(key, landscape, start, steps=steps, args=(kind,), restarts=4, **options)


def by_hand(objective, start, steps, **options):
    """The last state of `ask_tell`, and every point that it asked for."""
    searcher, asked = ja.ask_tell(start, **options), []
    state = searcher.init(KEY)
    for _ in range(steps):
        asked.append(searcher.ask(state))
        state = searcher.tell(state, objective(asked[-1]))
    return state, asked


def sphere(w):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(w))


@pytest.fixture(scope="module")
def mapped_rows():
    kinds, starts = zip(*((row.kind, row.start) for row in ROWS.values()), strict=True)
    return jax.jit(jax.vmap(search))(np.array(kinds), np.array(starts))


@pytest.mark.parametrize("name", ROWS)
def test_hard_landscape_under_jit_and_vmap(name, mapped_rows):
    run = jax.tree.map(lambda leaf: leaf[list(ROWS).index(name)], mapped_rows)
    ROWS[name].check(run.params, run.loss, run.status)


@pytest.mark.parametrize("name", ROWS)
def test_hard_landscape_by_ask_and_tell(name):
    row = ROWS[name]
    with np.errstate(over="ignore"):
        state, asked = by_hand(lambda w: landscape(w, row.kind, np), row.start, 3000)
    row.check(state.params, state.loss, state.status)
    np.testing.assert_array_equal(asked[0], row.start)


@pytest.mark.parametrize("kind, status", [(SLOPE, Status.DIVERGED), (CONSTANT, Status.FLAT)])
def test_a_long_run_with_no_minimum_stays_finite(kind, status):
    run = search(kind, steps=100_000)
    assert (run.status == status).all()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run))


def test_a_stall_from_rounding_suggests_float64():
    assert "float64" in str(search(RAISED))


def test_float64_cures_that_stall(x64):
    run = search(RAISED, ONES.astype(np.float64))
    assert run.params.dtype == run.loss.dtype == np.float64
    assert sphere(run.best) < 1e-7


def test_best_is_the_lowest_finite_loss():
    losses = jnp.array([np.nan, 0.3, np.inf, 0.1])
    run = dataclasses.replace(search(SPHERE, steps=5), loss=losses, ranking=losses)
    for best, loss in (run.best, run.best_loss), jax.jit(lambda r: (r.best, r.best_loss))(run):
        np.testing.assert_array_equal(best, run.params[3])
        assert loss == losses[3]


def test_with_no_finite_loss_there_is_no_best():
    with pytest.raises(ValueError, match="no restart has a finite loss"):
        _ = search(NAN).best


def test_each_mapped_call_has_its_own_best(mapped_rows):
    run = jax.tree.map(lambda leaf: leaf[:7], mapped_rows)
    np.testing.assert_array_equal(run.best_loss, run.loss.min(1))
    np.testing.assert_array_equal(run.best, run.params[np.arange(7), run.loss.argmin(1)])


def test_zero_steps_score_the_start():
    run = search(SPHERE, ONES / 3, steps=0)
    np.testing.assert_array_equal(run.best, ONES / 3)
    np.testing.assert_allclose(run.loss, SIZE / 9, rtol=1e-6)
    assert (run.status == Status.BUDGET).all() and (run.evaluations == 1).all()


def test_a_hundred_thousand_parameters_make_steady_progress():
    run = ja.minimize(KEY, sphere, np.ones(100_000), steps=900, record_every=300)
    falls = -np.diff(run.history["loss"][0])
    assert (falls > 10).all()  # The best step size gains about 0.4 in each step.


@pytest.mark.parametrize("scaled", [True, False])
def test_parameters_of_very_different_sizes(scaled):
    sizes = np.logspace(-4, 4, 9, dtype=np.float32)
    scale = sizes if scaled else np.ones_like(sizes)
    run = ja.minimize(
        KEY, lambda w: sphere(w / sizes - 1), 0 * sizes, scale=scale, restarts=4,
        steps=2000 if scaled else 50_000,
    )  # fmt: skip
    np.testing.assert_allclose(run.params / sizes[None], 1, atol=1e-3)


BOXES = {
    "optimum outside": (0, -1, 1),
    "start in the far corner": (-1, -1, 1),
    "start at the optimum": (1, -1, 1),
    "only above": (0, -np.inf, 1),
    "only below": (7, 3, np.inf),
    "optimum inside": (0, 0, 1e30),
    "narrow": (0.1, 0.1, 0.1001),
    "one for each": (0, -1, np.linspace(0, 3, 20)),
    "the widest": (0, -3.4e38, 3.4e38),
}


def trapped(w, low, high, xp=jnp):
    """Any trial outside the box would win, and so would show."""
    return xp.where(((w < low) | (w > high)).any(), -1.0, xp.sum((w - 2) ** 2))


def boxed(start, low, high):
    return ja.minimize(KEY, trapped, start, steps=8000, bounds=(low, high), args=(low, high))


boxed_under_jit = jax.jit(boxed)


@pytest.mark.parametrize("call", ["eager", "jit", "ask_tell"])
@pytest.mark.parametrize("name", BOXES)
def test_the_optimum_of_a_box_is_reached_from_inside(name, call):
    start, low, high = (np.full(20, value, np.float32) for value in BOXES[name])
    if call == "ask_tell":
        run, _ = by_hand(lambda w: trapped(w, low, high, np), start, 2500, bounds=(low, high))
    else:
        run = (boxed if call == "eager" else boxed_under_jit)(start, low, high)
    assert run.loss >= 0
    np.testing.assert_allclose(np.ravel(run.params), np.clip(2, low, high), atol=0.03)


def test_bounds_for_each_leaf():
    start = {"a": pd.Series([0.0, 0.0]), "b": {"c": 0.0, "d": 0.0}, "name": "text"}
    bounds = None, {"a": np.array([1, 3]), "b": 0.5, "name": None}

    def objective(p):
        return sum(((leaf - 2) ** 2).sum() for leaf in (p["a"], *p["b"].values()))

    best = ja.minimize(KEY, objective, start, steps=1000, bounds=bounds).best
    np.testing.assert_allclose([*best["a"], *best["b"].values()], [1, 2, 0.5, 0.5], atol=5e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_bounds_that_the_dtype_cannot_spell_are_rounded_inwards(dtype):
    def objective(w):
        return float(w[0]) - float(w[1])

    _, asked = by_hand(objective, np.full(2, 0.05, dtype), 600, bounds=(1e-300, 0.1))
    asked = np.array(asked).astype(np.float64)
    assert 1e-300 <= asked.min() < 1e-3 and 0.099 < asked.max() <= 0.1


def test_unknown_bounds_are_rounded_inwards_too():
    def best(high):
        start = jnp.zeros((), jnp.bfloat16)
        return ja.minimize(KEY, lambda w: -w, start, steps=200, bounds=(-1, high)).best

    assert 0.099 < float(jax.jit(best)(0.1)) <= 0.1


BAD_BOXES = {
    "start outside": (5, -1, 1, r"start\['w'\] lies outside its bounds"),
    "low above high": (0, 1, -1, r"bounds for start\['w'\] have low above high"),
    "NaN bound": (0, np.nan, 1, r"bounds for start\['w'\]"),
    "NaN start": (np.nan, -1, 1, r"start\['w'\] holds NaN"),
}


@pytest.mark.parametrize("name", BAD_BOXES)
def test_a_bad_box_is_refused_or_invalid(name):
    value, low, high, message = BAD_BOXES[name]
    start, bounds = {"v": 0.0, "w": float(value)}, ({"v": -1, "w": low}, {"v": 1, "w": high})
    with pytest.raises(ValueError, match=message):
        ja.minimize(KEY, sphere, start, steps=10, bounds=bounds)
    with pytest.raises(ValueError, match=message):
        ja.ask_tell(start, bounds=bounds)
    run = boxed_under_jit(*(np.full(20, x, np.float32) for x in (value, low, high)))
    assert run.status == Status.INVALID and np.isnan(run.loss) and run.steps == 0


def test_only_feasible_points_are_evaluated():
    seen = []

    def objective(w):
        jax.debug.callback(seen.append, w)
        return (w - 2) ** 2

    run = functools.partial(ja.minimize, KEY, objective, steps=300, feasible=lambda w: w <= 0.3)
    assert 0.299 < run(0.0).best <= np.float32(0.3)
    assert len(seen) > 100 and max(seen) <= np.float32(0.3)
    with pytest.raises(ValueError, match="start is not feasible"):
        run(1.0)
    assert jax.jit(run)(1.0).status == Status.INVALID


def noisy_search(start, target):
    def objective(w, key):
        return sphere(w) + 10 * jax.random.normal(key)

    return ja.minimize(KEY, objective, start, steps=600, noisy=True, restarts=256, target=target)


def test_luck_does_not_stop_a_noisy_search_at_a_target_that_it_cannot_reach():
    assert np.mean(noisy_search(ONES[:4], -0.5).steps < 600) < 0.02
    run = noisy_search(10 * ONES[:4], 5.0)
    assert (run.status == Status.TARGET).all() and np.square(run.params).sum(1).max() < 5


def test_a_noisy_objective_converges_and_is_scored_honestly():
    run = noisy_search(ONES[:4], -np.inf)
    assert np.square(run.params).sum(1).max() < 1e-2
    error = 10 / np.sqrt(256)  # Of a mean over 256 keys. The luckiest restart is 2.8 errors low.
    assert abs(run.loss.mean()) < 4 * error / 16
    assert run.best_loss > np.sort(run.loss)[1] and abs(run.best_loss) < 3 * error


CENTRE = np.zeros(3, np.float32)


def test_a_second_call_sees_what_the_objective_reads_now(monkeypatch):
    settings = types.SimpleNamespace(shift=0.0, table=np.zeros(3, np.float32))

    def objective(w):
        return sphere(w - CENTRE - settings.shift - settings.table)

    def best():
        return ja.minimize(KEY, objective, ONES[:3], steps=600).best

    np.testing.assert_allclose(best(), 0, atol=1e-3)
    monkeypatch.setitem(globals(), "CENTRE", CENTRE + 1)
    np.testing.assert_allclose(best(), 1, atol=1e-3)
    settings.table += 2  # In place.
    np.testing.assert_allclose(best(), 3, atol=1e-3)
    settings.shift = 4.0
    np.testing.assert_allclose(best(), 7, atol=1e-3)


def test_an_integer_objective_works():
    run = ja.minimize(KEY, lambda w: jnp.sum(w < 3, dtype=int), ONES[:3], steps=500)
    assert run.best_loss == 0 and (run.best >= 3).all()


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"objective": lambda w: w}, TypeError, r"one real number.*shape \(10,\)"),
        ({"objective": lambda w: None}, TypeError, "one real number.*None"),
        ({"objective": lambda w: (w[0], w[1])}, TypeError, "one real number"),
        ({"objective": lambda w: w[0].astype(complex)}, TypeError, "one real number"),
        ({"objective": np.linalg.norm}, TypeError, "ask_tell"),
        ({"objective": lambda w: float(w[0])}, TypeError, "ask_tell"),
        ({"objective": lambda w: w[0] if w[0] > 0 else 0}, TypeError, "ask_tell"),
        ({"objective": lambda w: w[w > 0].sum()}, TypeError, "ask_tell"),
        ({"noisy": True}, TypeError, r"objective\(params, key, \*args\) with noisy=True"),
        ({"objective": 3}, TypeError, "objective must be a function"),
        ({"start": [0, 0.5]}, ValueError, r"start\[0\] is an integer without bounds"),
        ({"start": {"z": 1j, "w": 0.5}}, ValueError, r"start\['z'\] is complex"),
        ({"start": {"on": True, "w": 0.5}}, ValueError, r"start\['on'\] is boolean"),
        ({"start": np.int32(3), "bounds": (0, 2.5)}, ValueError, "start lies outside its bounds"),
        ({"validation": lambda w: w}, TypeError, "validation must return one real number"),
        ({"start": {"f": abs}}, ValueError, "start has no floating-point leaf"),
        ({"start": np.zeros(0)}, ValueError, "start has no floating-point leaf"),
        ({"start": (1.0, np.int64(2**40)), "bounds": (0, None)}, ValueError, "too large for int32"),
        (
            {"objective": lambda w, n: w[n], "args": np.int64(2**40)},
            ValueError,
            "args is too large for int32",
        ),
        ({"bounds": (0, 1, 2)}, ValueError, "bounds must be a pair"),
        ({"bounds": (np.zeros(3), 1)}, ValueError, r"bounds for start must .* \(10,\)"),
        ({"scale": {"a": 1}}, ValueError, "scale for start must be a number"),
        ({"feasible": lambda w: 5 - w.sum()}, TypeError, "feasible must return booleans"),
        ({"feasible": lambda w: w[0] > 0 and w[1] > 0}, TypeError, "feasible must be written"),
        ({"method": ja.backprop()}, TypeError, "use it in ja.fit"),
        ({"method": ja.weight_search(1e300)}, ValueError, "step_size is too large"),
        ({"key": 0}, TypeError, "key must be one JAX key"),
    ],
)
def test_what_cannot_be_meant_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ja.minimize(**{"key": KEY, "objective": sphere, "start": ONES, **arguments}, steps=10)


@pytest.mark.parametrize("wide", [False, True])
def test_dtypes_are_kept_and_other_leaves_pass_through(wide):
    floats = [ONES[:2], ONES[:2].astype(np.float16), jnp.ones(2, jnp.bfloat16), 1.0]
    start = {"floats": floats, "key": KEY, "f": jnp.square}
    start |= {"names": np.array(["a", "b"]), "none": None}

    def objective(p, centre):
        return sum(p["f"]((x - centre).astype(np.float32)).sum() for x in p["floats"])

    with jax.enable_x64(wide):
        run = ja.minimize(KEY, objective, start, steps=1500, args=(0.3,))
        told = by_hand(lambda p: objective(p, 0.3), start, 3)[0].params
        assert run.best_loss < 1e-3
        np.testing.assert_allclose(run.best_loss, objective(run.best, 0.3), rtol=1e-5, atol=1e-12)
        for best in run.best, told:
            dtypes = [np.float32, np.float16, jnp.bfloat16, np.float64 if wide else np.float32]
            assert [leaf.dtype for leaf in best["floats"]] == dtypes
            assert all(best[name] is start[name] for name in ("f", "names", "none"))
            assert best["key"] == KEY


def test_float32_stays_float32_with_x64_on(x64):
    run = ja.minimize(KEY, lambda w, centre: sphere(w - centre), ONES, steps=1500, args=(0.5,))
    assert run.params.dtype == np.float32 and run.best_loss < 1e-8


def test_half_precision_does_not_overflow():
    run = ja.minimize(
        KEY, lambda w: 1 / w.astype(np.float32), np.float16(1), steps=300, bounds=(1, None)
    )
    assert run.best == np.finfo(np.float16).max


@pytest.mark.parametrize("key", [jax.random.PRNGKey(7), jax.random.key(7, impl="rbg")])
def test_every_kind_of_key(key):
    run, again, typed = (search(SPHERE, steps=50, key=k) for k in (key, key, jax.random.key(7)))
    np.testing.assert_array_equal(run.params, again.params)
    assert len(set(run.loss.tolist())) == 4
    assert np.array_equal(run.params, typed.params) == (key.dtype == np.uint32)


@pytest.mark.parametrize(
    "call",
    [
        lambda c: ja.minimize(KEY, sphere, c, steps=5).best,
        lambda c: ja.minimize(KEY, lambda w: sphere(w - c), 0.0, steps=5).best_loss,
        lambda c: ja.minimize(KEY, sphere, 1.0, steps=5, method=ja.weight_search(c)).best_loss,
    ],
    ids=["start", "closure", "setting"],
)
def test_a_search_cannot_be_differentiated(call):
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(call)(1.0)


def test_an_integer_with_fractional_bounds_and_a_seed_for_numpy_are_told_the_cure():
    with pytest.raises(ValueError, match=r"write 12\.0"):
        ja.ask_tell({"rate": 12}, bounds=(0.5, 20.5))
    with pytest.raises(TypeError, match="ask_tell"):
        ja.objective(lambda w, seed: w + np.random.default_rng(seed).normal(), 1.0, noisy=True)
