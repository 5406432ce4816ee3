"""The manual's code runs, and the manual covers the library."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxadapt as ja

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(ja.__path__, "jaxadapt.")]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def as_a_user_runs_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page):
    namespace = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ja.__all__ if not re.search(rf"\b{name}\b", reference)] == []
    assert [name for name in ja.__all__ if not getattr(ja, name).__doc__] == []


@pytest.mark.usefixtures("unoptimised")  # It lasts to the end of the file.
def test_docstring_examples_are_true():
    scope = {"ja": ja, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs=scope)
        for name in ["jaxadapt", *MODULES]
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
