"""A method's numeric settings, which may follow a schedule."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxadapt.arguments import number
from jaxadapt.trees import pytree, static


@pytree
class Schedule:
    """A setting that is a function of the step number."""

    function: Callable[[Array], ArrayLike] = static()


Setting = Array | np.ndarray | Schedule
Scheduled = ArrayLike | Callable[[Array], ArrayLike]
"""A number, one number for each restart, or a function of the step number."""


def setting(value: Scheduled, argument: str, *, zero: bool = False) -> Setting:
    """A `number`, or a `Schedule` if the value is a function."""
    return Schedule(value) if callable(value) else number(value, argument, zero=zero)


def value_at(setting: Setting, time: Array, dtype: DTypeLike) -> Array:
    """A setting's value at a step."""
    if not isinstance(setting, Schedule):
        return jnp.asarray(setting).astype(dtype)
    with jax.numpy_dtype_promotion("standard"):  # Schedules mix the integer step with floats.
        return jnp.asarray(setting.function(time)).astype(dtype)
