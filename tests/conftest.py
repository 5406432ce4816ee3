import os

import hypothesis
import jax
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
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


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Thousands of compiled programs would exhaust a process's memory mappings."""
    yield
    jax.clear_caches()
