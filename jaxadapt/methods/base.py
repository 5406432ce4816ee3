"""What a method is given, and what it gives back."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxadapt.methods.batch import Batch
from jaxadapt.trees import Tree, is_traced, record, static


class Problem(NamedTuple):
    """The objective as one step sees it."""

    loss: Callable[[Tree], Array]
    """Of a point, on this step's batch or key, in the point's dtype."""
    fixed: bool
    """Whether ``loss`` is the same function at every step."""
    cost: int
    """How many evaluations one call of ``loss`` counts as."""
    params: Callable[[Tree], Tree]
    """The user's parameters at a point."""
    time: Array
    """The number of steps before this one."""
    horizon: Array | None = None
    """How many steps there will be; ``None`` on a stream."""
    feasible: Callable[[Tree], Array] | None = None
    scale: Array | None = None
    """The natural size of each coordinate."""
    batch: Batch | None = None
    """The network and this step's patterns, when there is a network."""

    def patterns(self) -> Batch:
        """The batch, for a method that cannot do without one."""
        assert self.batch is not None
        return self.batch


class Info(NamedTuple):
    """What a step reports."""

    loss: Array
    """The point's loss after a monotone step on a fixed problem; otherwise an estimate."""
    responded: Array
    """Whether any trial changed the loss."""
    diverged: Array
    evaluations: int | Array
    """A Python integer, unless the method's ``varying_cost`` is true."""


class Method(abc.ABC):
    """A way to improve a point. It is a frozen pytree: numbers are leaves, structure is static.

    Its state is a NamedTuple whose field ``point`` holds the current point.
    """

    monotone: ClassVar[bool] = False
    """Whether it needs only ``problem.loss`` of a flat vector, and never lets that rise."""
    varying_cost: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """What a Result calls it."""
        return type(self).__name__

    @property
    def standardises(self) -> bool:
        """Whether `fit` may train in standardised coordinates."""
        return True

    @property
    def uses_horizon(self) -> bool:
        """Whether the steps depend on how many there will be."""
        return False

    @abc.abstractmethod
    def init(self, point: Tree, problem: Problem) -> Any:
        """The state at the start."""

    @abc.abstractmethod
    def step(self, key: Array, state: Any, problem: Problem) -> tuple[Any, Info]:
        """One step."""

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = {field.name: getattr(self, field.name) for field in fields}
        shown = (
            f"{name}={value if isinstance(value, np.ndarray) else repr(value)}"
            for name, value in values.items()
            if value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


@record
class Schedule:
    """A setting that is a function of the step number."""

    function: Callable[[Array], ArrayLike] = static()


Setting = Array | np.ndarray | Schedule
Scheduled = ArrayLike | Callable[[Array], ArrayLike]
"""A number, one number for each restart, or a function of the step number."""


def number(value: Any, argument: str, *, zero: bool = False, most: float = np.inf) -> Any:
    """A numeric setting as an array: one positive number, or one for each restart."""
    if is_traced(value):
        return jnp.asarray(value, float)
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{argument} must be a number, got {value!r}") from None
    low_enough = np.isfinite(array) & (array <= most)
    if array.ndim > 1 or not np.all(low_enough & (array >= 0 if zero else array > 0)):
        limit = "finite" if most == np.inf else f"at most {most:g}"
        raise ValueError(
            f"{argument} must be {'non-negative' if zero else 'positive'} and {limit}: one number, "
            f"or one for each restart; got {value!r}"
        )
    return array


def setting(value: Scheduled, argument: str, *, zero: bool = False) -> Setting:
    """A `number`, or a `Schedule` if the value is a function."""
    return Schedule(value) if callable(value) else number(value, argument, zero=zero)


def value_at(setting: Setting, time: Array, dtype: DTypeLike) -> Array:
    """A setting's value at a step."""
    if not isinstance(setting, Schedule):
        return jnp.asarray(setting).astype(dtype)
    with jax.numpy_dtype_promotion("standard"):  # Schedules mix the integer step with floats.
        return jnp.asarray(setting.function(time)).astype(dtype)


def choice(value: Any, argument: str, options: Any) -> Any:
    """A setting that must be one of a few names."""
    if not isinstance(value, str) or value not in options:
        names = ", ".join(map(repr, options))
        raise ValueError(f"{argument} must be one of the strings {names}; got {value!r}")
    return value
