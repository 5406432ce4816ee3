"""The structure of programs compiled for an H100. It needs JAX's CUDA plugin, but no card."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import jaxadapt as ja
from jaxadapt.engines import choice
from jaxadapt.runtime import driver, eager, launches, programs
from jaxadapt.runtime.options import check_options

H100 = """
platform_name: "CUDA"
device_description_str: "H100"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 80000000000 memory_bandwidth: 3350000000000
}
"""
X = np.random.default_rng(0).normal(size=(512, 4)).astype(np.float32)
Y = X[:, :1] * X[:, 1:2]
NET = ja.mlp([4, 8, 1])


@pytest.fixture
def compile_for_card(monkeypatch):
    try:
        card = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    except RuntimeError, NotImplementedError:
        pytest.skip("JAX's CUDA plugin is not installed")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(choice, "local_devices", lambda: card.devices)
    monkeypatch.setattr(choice, "memory", lambda device: 80e9)

    def compile_(task, method, **options):
        plan = driver.plan(jax.random.key(0), task, method, check_options(1000, **options))
        if options.get("engine") == "fused":  # Its check against vmap would need the card.
            engine = choice.choose("fused", plan.signature.analysis.workload, 128, card.devices)
        else:
            engine = eager.engine_for(plan)
        return programs.programs_for(plan.signature, engine)

    return compile_


def batches():
    return ja.supervised(NET, X, Y, batch_size=8, validation=(X[:64], Y[:64]))


def noisy():
    return ja.objective(lambda w, key: w @ jax.random.normal(key, (9,)), jnp.ones(9), noisy=True)


@pytest.mark.parametrize(
    ("task", "method"),
    [
        (batches, ja.neuron_search()),
        (batches, ja.classic.neuron_search()),
        (lambda: ja.supervised(ja.mlp([4, 8, 8, 1], ja.sign), X, Y, batch_size=8), ja.hybrid()),
        (noisy, ja.weight_search()),
        (lambda: ja.supervised(NET, X[:16], Y[:16]), ja.weight_search()),
    ],
)
def test_no_program_waits_for_the_host_and_the_state_is_donated(task, method, compile_for_card):
    found = compile_for_card(task(), method, restarts=64, target=1e-3, patience=50)
    assert f'"known_trip_count":{{"n":"{programs.SCAN_LENGTH}"' in found.steps.compiled.as_text()
    for program in found.steps, found.single, *found.reviews:
        text, memory = program.compiled.as_text(), program.compiled.memory_analysis()
        assert " conditional(" not in text
        assert all("known_trip_count" in line for line in re.findall(r".* while\(.*", text))
        assert memory.alias_size_in_bytes > 0.9 * memory.output_size_in_bytes


@pytest.mark.parametrize("method", [ja.weight_search(), ja.classic.weight_search()])
def test_auto_takes_the_engine_that_launches_fewer_kernels(method, compile_for_card):
    task = ja.supervised(NET, X[:16], Y[:16])
    auto, *named = (
        launches.count(compile_for_card(task, method, restarts=2048, engine=engine).steps.compiled)
        for engine in ("auto", "vmap", "lanes")
    )
    assert programs.SCAN_LENGTH < auto == min(named) < max(named)


def test_the_kernel_keeps_parity_in_registers(compile_for_card, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    task, method = ja.supervised(NET, X[:16], Y[:16]), ja.classic.weight_search()
    assert compile_for_card(task, method, restarts=128, engine="fused").steps.compiled
    assert " 0 bytes spill stores" in "".join(capfd.readouterr())
