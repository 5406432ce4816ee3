"""What can be checked of GPUs and TPUs on a CPU."""

import functools
import re
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.engines import branches, choice, fused
from jaxadapt.pieces import trials
from jaxadapt.runtime import launches

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = X[:, :1] * X[:, 1:2]
LAYERED, RECURRENT = ja.mlp([4, 8, 1]), ja.recurrent(4, 6, 1, ticks=2)


def lowered(platforms, net, **options):
    def train(key):
        return ja.fit(key, net, X, Y, steps=10, restarts=3, **options).loss

    return jax.export.export(jax.jit(train), platforms=platforms)(KEY).mlir_module()


@pytest.mark.parametrize(
    ("net", "method"),
    [
        (LAYERED, ja.weight_search()),
        (LAYERED, ja.neuron_search()),
        (LAYERED, ja.neuron_search(trials="directions")),
        (LAYERED, ja.backprop()),
        (LAYERED, ja.classic.weight_search()),
        (LAYERED, ja.classic.neuron_search()),
        (RECURRENT, ja.neuron_search()),
        (RECURRENT, ja.backprop()),
    ],
)
def test_every_method_lowers_for_tpu_and_cuda_at_full_precision(net, method):
    text = lowered(["tpu", "cuda"], net, method=method, engine="vmap")
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("HIGHEST" in product for product in products)


def test_lanes_lower_for_tpu_and_cuda():
    assert "while" in lowered(["tpu", "cuda"], LAYERED, method=ja.weight_search(), engine="lanes")


@pytest.mark.parametrize("method", [ja.weight_search(), ja.classic.weight_search()])
def test_fit_lowers_to_one_fused_kernel(method, monkeypatch):
    monkeypatch.setattr(
        choice,
        "choose",
        lambda name, _, count, devices: choice.Engine(name, count, tuple(devices), 1),
    )
    text = lowered(["cuda"], LAYERED, method=method, engine="fused", target=1e-3)
    assert len(re.findall(r"custom_call @mosaic_gpu", text)) == 2  # The check, and the run.


def test_the_kernel_is_refused_without_a_gpu_or_for_a_primitive_that_it_lacks():
    def objective(w):
        return jnp.sort(w)[1] ** 2

    with pytest.raises(ValueError, match="GPU"):
        ja.minimize(KEY, objective, jnp.ones(3), steps=5, engine="fused")
    with pytest.raises(ValueError, match=r'sort.*engine="auto"'):
        ja.minimize(KEY, objective, jnp.ones(3), steps=5, engine="fused-interpret")


def test_a_kernel_that_disagrees_with_vmap_is_not_used(monkeypatch):
    def miscompiled(function, axis, interpret):
        def mapped(run):
            run = jax.vmap(function, axis, axis)(run)
            return run._replace(state=run.state._replace(point=run.state.point + 0.01))

        return mapped

    def search(engine):
        return ja.minimize(
            KEY, lambda w: abs(w).sum(), jnp.ones(7), steps=30, restarts=4, engine=engine
        )

    monkeypatch.setattr(fused, "vmap", miscompiled)
    with pytest.warns(UserWarning, match="disagrees"):
        run = search("fused-interpret")
    expected = search("vmap").params
    np.testing.assert_allclose(run.params, expected, atol=1e-6)
    traced = jax.jit(lambda: search("fused-interpret").params)()
    np.testing.assert_allclose(traced, expected, atol=1e-6)


def test_a_verdict_on_one_objective_does_not_pass_for_another():
    options = {"steps": 5, "engine": "fused-interpret", "method": ja.classic.weight_search()}
    assert ja.minimize(KEY, lambda w: abs(w).sum(), jnp.ones(2), **options).loss < 2
    with pytest.raises(ValueError, match=r'sort.*engine="auto"'):
        ja.minimize(KEY, lambda w: jnp.sort(w)[0], jnp.ones(2), **options)


@pytest.mark.parametrize(
    ("capability", "size", "words"),
    [("8.0", 5, "Hopper"), ("gfx90a", 5, "NVIDIA"), ("9.0", 676, r"keeps 4,\d\d\d")],
)
def test_the_kernel_refuses_an_old_card_or_a_large_state(capability, size, words, monkeypatch):
    card = SimpleNamespace(platform="gpu", device_kind="a card", compute_capability=capability)
    monkeypatch.setattr(choice, "local_devices", lambda: [card])
    monkeypatch.setattr(choice, "memory", lambda device: 1e10)
    with pytest.raises(ValueError, match=words):
        ja.minimize(KEY, jnp.sum, np.ones(size), steps=5, engine="fused")


def test_launches_are_counted_through_loops():
    def inner(x):
        return jax.lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x @ x), x)

    def count(turns):
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, turns, lambda _, x: inner(x), x))
        return launches.count(loop.lower(np.eye(64, dtype=np.float32)).compile())

    assert 2 * 7 <= count(4) - count(3) == count(3) - count(2) <= 6 * 7


@pytest.mark.parametrize("narrows", [False, True])
@pytest.mark.parametrize("rounds", [1, 6])
def test_all_rounds_at_once_find_the_width_that_the_loop_finds(rounds, narrows):
    tables = np.random.default_rng(0).choice(
        np.float32([0, 0.05, 0.1, 0.3, 0.7, 0.8, 1]), (3000, 13)
    )

    def width(at_once, table):
        def share_at(step):
            return table[6 + jnp.round(jnp.log2(step / trials.LADDER[1])).astype(int)]

        return trials.resize(jnp.float32(1), share_at, rounds, narrows, at_once)

    looped, at_once = (jax.vmap(functools.partial(width, flag))(tables) for flag in (False, True))
    assert len(np.unique(looped)) > rounds
    np.testing.assert_array_equal(at_once, looped)


def test_all_trials_at_once_make_the_classic_steps_that_the_loop_makes(monkeypatch):
    def run():
        task = ja.supervised(LAYERED, X, Y)
        return ja.scan(KEY, task, ja.classic.neuron_search(trials=3, forecast=True), 4)

    looped = run()
    monkeypatch.setattr(branches, "all_at_once", lambda numbers: True)
    chex.assert_trees_all_close(run(), looped, atol=1e-5)
