"""How programs are compiled: at full precision, and on a CPU with options that keep IEEE rules."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

_MOST_AT_ONCE = 8  # As many programs as a run has.


def cpu_options(*, split_loops: bool) -> dict[str, Any]:
    """Wide vectors. Only large arrays repay ``split_loops``, sharing each loop among the cores."""
    disabled = {} if split_loops else {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return {"xla_cpu_prefer_vector_width": 512, **disabled}


CPU_OPTIONS = cpu_options(split_loops=False)
"""For small problems."""


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keep float32 products in float32, unless the user has chosen otherwise.

    Accelerators default to TF32 or bfloat16, whose rounding can swamp the effect of a trial.
    """
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """At full precision, compiled, and on our own mesh, whatever the caller has set.

    Inside a caller's ``jit`` the mesh stays theirs.
    """
    on_a_mesh = not jax.sharding.get_abstract_mesh().empty
    leaves_mesh = on_a_mesh and not isinstance(jnp.zeros(()), jax.core.Tracer)
    mesh = jax.set_mesh(None) if leaves_mesh else contextlib.nullcontext()
    with full_precision(), jax.disable_jit(False), mesh:
        yield


class Compiling:
    """A program that another thread compiles, while this one traces the next. A call waits."""

    def __init__(self, lowered: jax.stages.Lowered, options: dict[str, Any] | None) -> None:
        self._future = _compilers().submit(lowered.compile, options)

    @property
    def compiled(self) -> jax.stages.Compiled:
        """The program, once it is ready."""
        return self._future.result()

    def __call__(self, *args: Any) -> Any:
        """Run it."""
        return self.compiled(*args)


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_AT_ONCE, "jaxadapt-compiler")
