"""When records are taken, and how they become a Result's history."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_RECORDS = 10**7
_PER_DOUBLING = 4


def record_steps(steps: int, every: int | None) -> np.ndarray:
    """The steps before the last at which a record is taken.

    By default there are four in each doubling of the step number, so that the start of a long run
    is as well seen as its end, and a longer run has the same records as a shorter one.
    """
    if every is not None:
        if steps // every > MAX_RECORDS:
            raise ValueError(
                f"record_every={every} would keep {steps // every:,} records of each restart; "
                f"the limit is {MAX_RECORDS:,}, so raise it or leave it out"
            )
        return np.arange(0, steps, every, dtype=np.int64).astype(np.int32)
    doublings = np.arange(_PER_DOUBLING, 2 * _PER_DOUBLING) << np.arange(30)[:, None]
    times = np.concatenate([np.arange(_PER_DOUBLING), doublings.ravel()])
    return times[times < steps].astype(np.int32)


def assemble(times: np.ndarray, records: dict, last: dict, steps: Any) -> dict[str, Any]:
    """Join the records with each restart's last one, wherever they are.

    Each is an array shaped (restarts, times, ...), or a list over time of arrays on a device. A
    restart that stopped early repeats its last record, at the step where it stopped.
    """
    if isinstance(records["loss"], list):
        return _assemble_lists(times, records, last, steps)
    xp: Any = jnp if isinstance(steps, Array) else np
    step = xp.minimum(xp.append(times, np.int32(2**31 - 1))[None], steps[:, None])
    ended = step >= steps[:, None]

    def join(earlier: Any, final: Any) -> Any:
        final = final[:, None]
        where = ended.reshape(*ended.shape, *(1,) * (final.ndim - 2))
        return xp.where(where, final, xp.concatenate([earlier[:, : len(times)], final], 1))

    return {"step": step, **jax.tree.map(join, records, last)}


@jax.jit
def _assemble_lists(times: Any, records: dict, last: dict, steps: Array) -> dict[str, Array]:
    stacked = {name: jnp.stack([*records[name], last[name]], 1) for name in records}
    return assemble(times, stacked, last, steps)
