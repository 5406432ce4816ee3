"""Hard objectives in one function, so that one compilation serves them all."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxadapt import Status

SIZE, STEPS = 10, 4000
SPHERE, NAN_AT_ONES, CONSTANT, SLOPE, TERRACES, RAISED, NAN, ABYSS = map(np.int32, range(8))


def landscape(w, kind, xp=jnp):
    sphere = xp.sum(w * w)
    others = {
        NAN_AT_ONES: xp.where(xp.sum(abs(w - 1)) == 0, np.nan, sphere),
        CONSTANT: 3.0,
        SLOPE: -w[0],
        TERRACES: xp.sum(xp.floor(w + 0.5) ** 2),
        RAISED: sphere + 1e6,
        NAN: np.nan,
        ABYSS: xp.where(w[0] > 1.1, -np.inf, sphere),
    }
    value = sphere
    for name, other in others.items():
        value = xp.where(kind == name, other, value)
    return value


class Row(NamedTuple):
    kind: np.int32
    level: float
    holds: Callable
    """Of the params, the loss and the status."""

    @property
    def start(self):
        return np.full(SIZE, self.level, np.float32)

    def check(self, params, loss, status):
        params, loss, status = map(np.asarray, (params, loss, status))
        assert np.isfinite(params).all()
        assert np.all(self.holds(params, loss, status)), (params, loss, status)


ROWS = {
    "NaN at the start": Row(NAN_AT_ONES, 1, lambda w, loss, _: loss < 1e-10),
    "constant": Row(
        CONSTANT, 0.7, lambda w, loss, s: (w == np.float32(0.7)).all(-1) & (s == Status.FLAT)
    ),
    "no lower bound": Row(SLOPE, 1, lambda w, loss, s: (s == Status.DIVERGED) & (loss < -1e9)),
    "far start": Row(SPHERE, 1e6, lambda w, loss, _: loss < 1e-10),
    "tiny start": Row(SPHERE, 1e-9, lambda w, loss, _: loss < 1e-27),
    "terraces": Row(TERRACES, 5, lambda w, loss, _: (loss == 0) & (abs(w) <= 0.5).all(-1)),
    "large offset": Row(RAISED, 1, lambda w, loss, s: (s == Status.STALLED) & (loss < 1e6 + 1)),
    "NaN everywhere": Row(NAN, 1, lambda w, loss, s: (s == Status.DIVERGED) & ~np.isfinite(loss)),
    "minus infinity nearby": Row(ABYSS, 1, lambda w, loss, _: (loss >= 0) & (loss < 1e-10)),
}
