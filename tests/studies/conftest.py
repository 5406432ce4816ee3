import pytest
from matplotlib import pyplot

from jaxadapt.runtime import eager


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def calls(monkeypatch):
    """How many restarts each run of the driver has."""
    counts, run = [], eager.run
    monkeypatch.setattr(eager, "run", lambda *a: counts.append(a[0].options.restarts) or run(*a))
    return counts
