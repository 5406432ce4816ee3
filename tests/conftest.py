import os

import hypothesis
import jax
import pytest

from jaxadapt.runtime import programs

os.environ.setdefault("MPLBACKEND", "Agg")
# The tests already use every core, so compiling in pieces only adds work.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
).strip()
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module")
def unoptimised():
    """For short runs, in which compiling takes most of the time.

    The cache of programs does not know this setting, so it is emptied on both sides.
    """
    before = jax.config.read("jax_disable_most_optimizations")
    programs.compile_programs.cache_clear()
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    programs.compile_programs.cache_clear()


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Thousands of compiled programs would exhaust a process's memory mappings."""
    yield
    jax.clear_caches()
