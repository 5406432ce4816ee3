"""Which engine serves a run axis, and in what blocks. The clock has no say in this."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxadapt.engines import lanes
from jaxadapt.engines.compiler import Compiling, cpu_options
from jaxadapt.trees import is_key, size_in_bytes

NAMES = ("auto", "vmap", "lanes", "fused", "fused-interpret")

_MOST_FOR_LANES = 1000  # Parameters; beyond this, matrix products win.
_LANES, _FEWEST_FOR_LANES = 64, 16  # Part-filled vectors are slower than one restart at a time.
_CACHE = 2**20
_MOST_BY_CALL = 2**12  # Bytes.
_HOPPER = 9.0
_MOST_IN_KERNEL = 512  # Twice a thread's registers. The rest spill, and compiling takes minutes.
_CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_MOST_IN_A_BLOCK = {"cpu": 256, "accelerator": 2**22}


class Workload(NamedTuple):
    """What one restart needs."""

    parameters: int
    elementwise: bool
    """Whether a step is mostly small elementwise work, rather than matrix products."""
    state_bytes: int
    step_bytes: int
    """What a step keeps touching."""
    peak_bytes: int
    calls_python: bool
    calls_lapack: bool
    guards_a_loop: bool
    """Whether a ``cond`` holds a ``while``. Under ``vmap`` it would run unguarded."""
    multiplies_matrices: bool


@dataclasses.dataclass(frozen=True)
class Engine:
    """A way to map over restarts. One call handles ``block`` of them on each device."""

    name: str
    block: int
    devices: tuple[Any, ...]
    threads: int

    @property
    def width(self) -> int:
        """The restarts in one call."""
        return self.block * len(self.devices)

    @property
    def is_fused(self) -> bool:
        """Whether loops run as one kernel."""
        return self.name.startswith("fused")

    @property
    def axis(self) -> int:
        """Where the engine likes the run axis to be."""
        return 0 if self.name == "vmap" else -1

    @property
    def waits_for_host(self) -> bool:
        """Whether each test of a loop or a branch is a round trip to the host."""
        return self.devices[0].platform != "cpu"

    def map(self, function: Callable, axis: int = 0) -> Callable:
        """``jax.vmap(function, axis, axis)`` for any function."""
        if self.name != "vmap":
            return lanes.vmap(function, axis)
        return _alone(function) if self.block == 1 else jax.vmap(function)

    def map_loop(self, function: Callable) -> Callable:
        """The same for the loop of steps, along `axis`."""
        if not self.is_fused:
            return self.map(function, self.axis)
        from jaxadapt.engines import fused  # Importing Pallas takes a while.

        return fused.vmap(function, self.axis, interpret=self.name == "fused-interpret")

    def sharding(self, split: bool) -> Any:
        """Where to put a block of restarts (``split``), or an array that they share."""
        return NamedSharding(
            _mesh(self.devices), PartitionSpec("run") if split else PartitionSpec()
        )

    def place(self, shared: list) -> list:
        """Put shared arrays on the devices. One CPU takes small ones sooner with each call."""
        on_one_cpu = len(self.devices) == 1 and not self.waits_for_host
        if on_one_cpu and size_in_bytes(shared) <= _MOST_BY_CALL and not any(map(is_key, shared)):
            return list(map(np.asarray, shared))
        return jax.device_put(shared, self.sharding(False))

    def compile(self, function: Callable, shared: Any, block: Any, donate: bool) -> Compiling:
        """Compile ``function(shared, block) -> block`` for the devices.

        Compiling ahead of time lets other threads call it, whatever their JAX settings.
        """
        if len(self.devices) > 1:
            run = PartitionSpec("run")
            function = jax.shard_map(
                function,
                mesh=_mesh(self.devices),
                in_specs=(PartitionSpec(), run),
                out_specs=run,
                check_vma=False,
            )
        split = self.sharding(True)
        jitted = jax.jit(
            function,
            in_shardings=(self.sharding(False), split),
            out_shardings=split,
            donate_argnums=(1,) * donate,
        )
        return Compiling(jitted.lower(shared, block), self._options())

    def _options(self) -> dict[str, Any] | None:
        if self.devices[0].platform != "cpu":
            return None
        return cpu_options(split_loops=self.name == "vmap" and self.threads == 1)


def _alone(function: Callable) -> Callable:
    """Map over one restart by dropping its axis: batched matrix products are slower."""

    def mapped(*args: Any) -> Any:
        results = function(*jax.tree.map(lambda leaf: leaf[0], args))
        return jax.tree.map(lambda leaf: leaf[None], results)

    return mapped


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(devices, ("run",), axis_types=(AxisType.Auto,))  # In any number.


def local_devices() -> list[Any]:
    """This process's devices, or the one that ``jax.default_device`` names."""
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory(device: Any) -> float:
    """A device's memory in bytes, as far as the platform tells."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    installed = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hasattr(os, "sysconf")
        else math.inf
    )
    return min(installed, _container_limit())


@functools.cache
def _container_limit() -> float:
    texts = (path.read_text().strip() for path in _CGROUP_LIMITS if path.exists())
    return min((int(text) for text in texts if text.isdigit()), default=math.inf)


class Unsuitable(ValueError):
    """The engine that was named cannot run this problem here."""


def candidates(name: str, workload: Workload, device: Any) -> list[str]:
    """The engines that ``name`` may stand for, the likelier first."""
    if name != "auto":  # It is never the fused kernel, which has not been run on a GPU.
        return [name]
    small = workload.elementwise and workload.parameters <= _MOST_FOR_LANES
    if not small or workload.calls_python:
        return ["vmap"]
    return ["lanes"] if device.platform == "cpu" else ["vmap", "lanes"]


def _check_kernel(workload: Workload, device: Any) -> None:
    capability = getattr(device, "compute_capability", None) if device.platform == "gpu" else None
    if not str(capability).replace(".", "").isdigit() or float(str(capability)) < _HOPPER:
        raise Unsuitable(
            f'engine="fused" needs an NVIDIA GPU, Hopper or later, and this is {device.device_kind}'
            '; use engine="auto", or "fused-interpret" to test the kernel anywhere'
        )
    if workload.state_bytes > 4 * _MOST_IN_KERNEL:
        raise Unsuitable(
            f'engine="fused" holds at most {_MOST_IN_KERNEL} numbers for each restart, and this '
            f'search keeps {workload.state_bytes // 4:,}; use engine="auto"'
        )


def choose(name: str, workload: Workload, restarts: int, devices: list[Any]) -> Engine:
    """The engine called ``name``, with blocks that suit the work and fit in memory."""
    is_free, on_cpu = name == "auto", devices[0].platform == "cpu"
    name = candidates(name, workload, devices[0])[0]
    if name == "fused":
        _check_kernel(workload, devices[0])
    # A user's Python code need not be safe to call from several threads.
    devices = devices[: 1 if workload.calls_python else restarts]
    fitting = max(1, int(min(memory(devices[0]) / 8 / workload.peak_bytes, 2**31)))
    threads = min(cores(), fitting) if on_cpu and len(devices) == 1 else 1
    threads = 1 if workload.calls_python or workload.calls_lapack else threads
    each = -(-restarts // len(devices))
    most = min(fitting // threads, _MOST_IN_A_BLOCK["cpu" if on_cpu else "accelerator"])
    if workload.guards_a_loop and not name.startswith("fused"):
        name, block = "vmap", 1
    elif on_cpu and workload.calls_lapack:  # Several LAPACK calls at once can deadlock XLA's pool.
        block = 1
    elif on_cpu and name == "lanes":
        block = _LANES if each >= _FEWEST_FOR_LANES and most >= _LANES else 1
        # Fewer, longer loops, as long as they stay in the cache and each thread has several.
        longest = min(most, _CACHE // 2 // workload.step_bytes, each // (2 * threads))
        while 1 < block <= longest // 2:
            block *= 2
        # With one lane and no product to write out, it would only take longer to compile.
        if is_free and block == 1 and not workload.multiplies_matrices:
            name = "vmap"
    else:
        if on_cpu and name == "vmap" and not workload.calls_python:
            most = min(most, max(1, _CACHE // workload.step_bytes), -(-each // threads))
        block = -(-each // -(-each // most))  # Equal blocks need the least padding.
    return Engine(name, block, tuple(devices), threads if each > block else 1)
