"""Small runs that tests share, so that each compiles once, and child processes that repeat them."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.runtime import checkpoints, progress, runner

ROOT = Path(__file__).parent.parent
X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
NET = ja.mlp([2, 3, 1])
METHODS = {
    "fixed": ja.grid(ja.classic.weight_search, step_size=[0.003, 0.1]),
    "adaptive": ja.weight_search(averages=0),
}


def sphere(w):
    return jnp.sum(w**2)


def draw(key):
    return jax.random.normal(key, (3,))


SPHERE = functools.partial(ja.minimize, objective=sphere, start=draw, steps=300, target=1e-4)


def minimize(seed=0, **options):
    options = {"method": ja.classic.weight_search(0.1), "restarts": 70} | options
    return SPHERE(jax.random.key(seed), **options)


def fit(seed=0, **options):
    options = {"x": X, "y": X.prod(1), "steps": 300, "batch_size": 4, "restarts": 2} | options
    return ja.fit(jax.random.key(seed), NET, **options)


def study(seed=0, methods=METHODS, seeds=20, checkpoint=None, **options):
    task = functools.partial(SPHERE, **options)
    return ja.study(jax.random.key(seed), task, methods, seeds=seeds, checkpoint=checkpoint)


def assert_identical(first, second):
    if isinstance(first, ja.Study):
        first, second = first.cells, second.cells
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@contextlib.contextmanager
def child(function, *arguments, **environment):
    """A process that calls a function of this module. It never outlives the block."""
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    with subprocess.Popen(
        [sys.executable, __file__, function.__name__, *map(str, arguments)],
        env=kept | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def keep_writing(name, path, place):
    """Write a checkpoint after every few steps, and never reach the end of the run at ``place``."""
    write = checkpoints.Checkpoint.write

    def announce(self, collect):
        write(self, collect)
        if self.place == int(place):
            print(self.runs[self.place].step, flush=True)
            if self.runs[self.place].step > 250:
                time.sleep(100)

    checkpoints.Checkpoint.write = announce
    checkpoints.Clock.remaining = lambda self: 0
    runner._FIRST_STEPS, runner._GROWTH = 16, 1
    globals()[name](checkpoint=path)


def run_until_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
    progress.Progress.show = lambda self, step, loss: print(step, flush=True)
    try:
        minimize(steps=2 * 10**9, target=-1.0, restarts=1000)
    except KeyboardInterrupt:
        print("interrupted", minimize(restarts=1000).loss.size)


def on_four_devices(path):
    assert jax.local_device_count() == 4
    widths, start = [], runner.Runner.start

    def note(self, *arguments):
        faults = start(self, *arguments)
        widths.append(len(self.blocks[0].state[0].sharding.device_set))
        return faults

    runner.Runner.start = note
    results = {count: minimize(restarts=count) for count in (1, 6, 101)}
    minimize(restarts=101, steps=37, checkpoint=f"{path}.checkpoint")
    resumed = minimize(restarts=101, checkpoint=f"{path}.checkpoint")
    mesh, expected = jax.make_mesh((4,), ("data",)), fit(restarts=3, steps=5)
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    assert_identical(fit(restarts=3, steps=5, x=sharded), expected)
    with jax.set_mesh(mesh):
        under_a_mesh = fit(restarts=3, steps=5, x=sharded), minimize(start=jnp.ones(3), restarts=1)
    assert_identical(under_a_mesh[0], expected)
    ja.save(path, (results, resumed, widths[:3]))


def as_one_of_two_hosts(index, port, path):
    from jaxlib import _jax

    # JAX has no option for this, and would listen on the address of the machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    options = {"methods": {"fixed": METHODS["fixed"]}, "checkpoint": f"{path}.checkpoint"}
    study(steps=37, **options)
    if index == "1":  # As if killed before its first write.
        os.remove(f"{path}.checkpoint.1")
    ja.save(f"{path}.{index}", (study(**options), minimize(restarts=71)))
    with pytest.raises(ValueError, match=r"another process .* another key"):
        minimize(seed=int(index), restarts=71)
    jax.distributed.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
