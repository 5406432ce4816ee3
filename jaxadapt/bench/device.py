"""What the device is, and the most that it can do."""

import importlib.metadata
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxadapt.engines import choice
from jaxadapt.engines.compiler import full_precision


class Ceilings(NamedTuple):
    """The best rates measured on one device."""

    flops_per_second: float
    bytes_per_second: float


def clock(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that a call takes, waiting for the device, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


@full_precision()
def measure_ceilings() -> Ceilings:
    """Time a large matrix product, and an update in place of an array that fits no cache."""
    side = 1024 if choice.local_devices()[0].platform == "cpu" else 8192
    square, multiply = jnp.ones((side, side)), jax.jit(jnp.matmul)
    multiplying = min(clock(lambda: multiply(square, square))[0] for _ in range(8))

    arrays, negate = [jnp.ones(2**26)], jax.jit(jnp.negative, donate_argnums=0)
    streaming = []
    for _ in range(8):
        seconds, array = clock(lambda: negate(arrays.pop()))
        arrays.append(array)
        streaming.append(seconds)
    return Ceilings(2 * side**3 / multiplying, 2 * array.nbytes / min(streaming))


def _processor() -> str:
    """JAX calls every processor "cpu"."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def describe() -> str:
    """The devices that `fit` uses, in words."""
    devices = choice.local_devices()
    if devices[0].platform == "cpu":
        return f"{choice.cores()} cores of {_processor()}"
    return f"{len(devices)} x {devices[0].device_kind}"


def versions() -> dict[str, str]:
    """The versions of Python and of the installed packages that decide the speed."""
    found = {"Python": platform.python_version()}
    for name in ("jaxadapt", "jax", "jaxlib", "optax"):
        for package in importlib.metadata.distributions(name=name):
            found[name] = package.version
    return found


@full_precision()
def precision() -> dict[str, str]:
    """The type of the numbers, and how matrix products round them."""
    return {"dtype": jnp.result_type(float).name, "matmul": jax.default_matmul_precision.value}
