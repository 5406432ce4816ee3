import jax
import pytest
from matplotlib import pyplot

from jaxadapt.runtime import eager, programs


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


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


@pytest.fixture
def calls(monkeypatch):
    """How many restarts each run of the driver has."""
    counts, run = [], eager.run
    monkeypatch.setattr(eager, "run", lambda *a: counts.append(a[0].options.restarts) or run(*a))
    return counts
