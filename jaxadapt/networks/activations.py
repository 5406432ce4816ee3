"""Activation functions, with hand-written derivatives."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.engines.jaxpr import dataflow
from jaxadapt.storage.nodes import CONSTANTS

Function = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """A function of a layer's pre-activations. Make one with `activation`."""

    function: Function
    derivative: Function | None = None

    def __call__(self, pre_activation: ArrayLike) -> Array:
        """The neurons' activity."""
        if self.derivative is None or self in BUILT_IN.values():
            return self.function(jnp.asarray(pre_activation))
        own = jax.custom_jvp(lambda a: self.activity(a))
        own.defjvps(lambda tangent, _, a: self.pull_back(a, tangent))
        return own(jnp.asarray(pre_activation, jnp.result_type(pre_activation, 1.0)))

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "activation").lstrip("_")

    def activity(self, pre_activation: Array) -> Array:
        """The function's value in the dtype of its input, even if it returns booleans."""
        value = jnp.asarray(self.function(pre_activation))
        if value.shape != pre_activation.shape:
            raise ValueError(
                f"activation must keep the shape {pre_activation.shape}, but gave {value.shape}"
            )
        return value.astype(pre_activation.dtype)

    def pull_back(self, pre_activation: Array, error: Array) -> Array:
        """Carry an error from the activity to the pre-activation: ``h'(a) * error``."""
        if self.derivative is None:
            return jax.vjp(self.activity, pre_activation)[1](error)[0]
        return jnp.asarray(self.derivative(pre_activation)).astype(error.dtype) * error

    def is_elementwise(self, layer: jax.ShapeDtypeStruct) -> bool:
        """Whether each neuron's activity provably depends on its own pre-activation alone."""
        built_in = self in BUILT_IN.values()
        return built_in or dataflow.is_elementwise(self.activity, layer)

    def is_smooth(self, layer: Array | jax.ShapeDtypeStruct) -> bool:
        """Whether an error can pass back through the function, on a layer shaped like this."""
        return self.derivative is not None or dataflow.has_derivative(self.activity, layer)


def activation(function: Function, derivative: Function | None = None) -> Activation:
    """An activation with an elementwise derivative of your own, for `backprop` and ``jax.grad``.

    A plain callable works as an activation too, and is then differentiated by JAX. A derivative
    that is not the true one gives a straight-through estimator:

    >>> surrogate = ja.activation(ja.sign, lambda a: abs(a) <= 1)
    """
    if isinstance(function, Activation) and derivative is None:
        return function
    if not callable(function) or not (derivative is None or callable(derivative)):
        raise TypeError(f"activation must be a function, such as ja.tanh; got {function!r}")
    return Activation(function, derivative)


def _tanh(a: Array) -> Array:
    return jnp.tanh(a)


def _tanh_derivative(a: Array) -> Array:
    return 1 - jnp.square(jnp.tanh(a))


def _logistic(a: Array) -> Array:
    return jax.nn.sigmoid(a)


def _logistic_derivative(a: Array) -> Array:
    return _logistic(a) * (1 - _logistic(a))


def _relu(a: Array) -> Array:
    return jnp.where(a <= 0, 0, a)


def _relu_derivative(a: Array) -> Array:
    return a > 0


def _identity(a: Array) -> Array:
    return a


def _identity_derivative(a: Array) -> Array:
    return jnp.ones_like(a)


def _step(a: Array, low: int) -> Array:
    """1 from zero up and ``low`` below it. NaN stays NaN, so that bad input shows."""
    one = jnp.ones_like(a)
    return jnp.where(a >= 0, one, jnp.where(a < 0, low * one, jax.lax.stop_gradient(a)))


def _sign(a: Array) -> Array:
    return _step(a, -1)


def _heaviside(a: Array) -> Array:
    return _step(a, 0)


tanh = Activation(_tanh, _tanh_derivative)
"""The hyperbolic tangent."""

logistic = Activation(_logistic, _logistic_derivative)
"""``1 / (1 + exp(-a))``."""

relu = Activation(_relu, _relu_derivative)
"""``max(a, 0)``."""

identity = Activation(_identity, _identity_derivative)
"""``a`` itself: a linear neuron."""

sign = Activation(_sign)
"""-1 below zero, and 1 from zero up."""

heaviside = Activation(_heaviside)
"""0 below zero, and 1 from zero up."""

BUILT_IN = {repr(one): one for one in (tanh, logistic, relu, identity, sign, heaviside)}
CONSTANTS.update(BUILT_IN)
