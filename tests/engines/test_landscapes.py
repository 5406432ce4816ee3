"""Whole searches, which every engine must get right."""

import jax
import numpy as np
import pytest
from landscapes import ROWS, SIZE, SPHERE, STEPS, landscape

import jaxadapt as ja

KEY = jax.random.key(0)
ENGINES = ["vmap", "lanes", "fused-interpret"]
RESTARTS = 32


def search(engine, kind=SPHERE, start=(1.0,) * SIZE, steps=STEPS):
    start = np.float32(start)
    return ja.minimize(
        KEY, landscape, start, steps=steps, args=(kind,), restarts=RESTARTS, engine=engine
    )


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("engine", ENGINES)
def test_hard_landscape(engine, name):
    row = ROWS[name]
    run = search(engine, row.kind, row.start)
    row.check(run.params, run.loss, run.status)


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_engines_draw_the_same_bits_and_agree(engine):
    def both(**options):
        return search(engine, **options), search("vmap", **options)

    # From zero, the first point is the step size times the draw, with one rounding.
    one, other = both(kind=ROWS["no lower bound"].kind, start=np.zeros(SIZE), steps=1)
    assert np.any(one.params)
    np.testing.assert_array_equal(one.params, other.params)
    one, other = both(steps=20)
    np.testing.assert_allclose(one.params, other.params, atol=1e-5)
    one, other = (np.log(run.loss) for run in both(steps=600))
    assert abs(one.mean() - other.mean()) < 4 * np.sqrt(2 * other.var() / RESTARTS)
