"""Losses of one pattern, ``loss(output, target) -> scalar``, with hand-written derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

LossFunction = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """A built-in loss. Call it as ``loss(output, target)``."""

    name: str
    function: LossFunction
    derivative: LossFunction | None
    """Of the loss with respect to the output; ``None`` where it is zero or undefined."""
    targets: Literal["values", "classes", "flags"]

    def __call__(self, output: ArrayLike, target: ArrayLike) -> Array:
        """The loss of one pattern."""
        output = jnp.asarray(output)
        return self.function(
            output if jnp.issubdtype(output.dtype, jnp.floating) else output.astype(float),
            jnp.asarray(target),
        )

    def __repr__(self) -> str:
        return self.name


def _aligned(output: Array, target: Array) -> Array:
    """The target in the output's shape and dtype. Broadcasting would hide a mistake."""
    if output.squeeze().shape != target.squeeze().shape:
        raise ValueError(f"target has shape {target.shape}, but the output has {output.shape}")
    return target.reshape(output.shape).astype(output.dtype)


def _shares(logits: Array, target: Array) -> Array:
    """Each class's share of the target, which is a label or already a distribution."""
    if target.shape == logits.shape:
        return target.astype(logits.dtype)
    labels = _aligned(logits[..., :1].astype(jnp.int32), target)
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return (labels == classes).astype(logits.dtype)


def _squared_error(output: Array, target: Array) -> Array:
    return jnp.sum(jnp.square(output - _aligned(output, target))) / 2


def _squared_error_derivative(output: Array, target: Array) -> Array:
    return output - _aligned(output, target)


def _cross_entropy(logits: Array, target: Array) -> Array:
    shares, top = _shares(logits, target), jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jnp.where(shares > 0, shares * (logits - top), 0).sum(-1)
    return jnp.mean(jnp.log(jnp.exp(logits - top).sum(-1)) - chosen)


def _cross_entropy_derivative(logits: Array, target: Array) -> Array:
    positions = logits.size // logits.shape[-1]
    return (jax.nn.softmax(logits) - _shares(logits, target)) / positions


def _binary_cross_entropy(logits: Array, target: Array) -> Array:
    return jnp.sum(jax.nn.softplus(logits) - _aligned(logits, target) * logits)


def _binary_cross_entropy_derivative(logits: Array, target: Array) -> Array:
    return jax.nn.sigmoid(logits) - _aligned(logits, target)


def _zero_one(logits: Array, target: Array) -> Array:
    if logits.shape[-1:] in ((), (1,)):
        right = jnp.where(_aligned(logits, target) > 0, logits, -logits) > 0
    else:
        shares = _shares(logits, target)
        wanted = shares == shares.max(-1, keepdims=True)
        chosen = jnp.where(wanted, logits, -jnp.inf).max(-1, keepdims=True)
        right = (wanted & (logits > -jnp.inf) | (logits < chosen)).all(-1)  # NaN fails both tests.
    return jnp.mean((~right).astype(logits.dtype))


squared_error = Loss("squared_error", _squared_error, _squared_error_derivative, "values")
"""Half the sum of squared differences."""

cross_entropy = Loss("cross_entropy", _cross_entropy, _cross_entropy_derivative, "classes")
"""Softmax cross-entropy of logits, against an integer label or a distribution."""

binary_cross_entropy = Loss(
    "binary_cross_entropy", _binary_cross_entropy, _binary_cross_entropy_derivative, "flags"
)
"""Logistic cross-entropy of logits against 0 or 1, summed over the outputs."""

zero_one = Loss("zero_one", _zero_one, None, "classes")
"""0 if the label's logit is strictly the largest, else 1. A single logit votes by its sign."""


def output_error(loss: LossFunction, output: Array, target: Array) -> Array:
    """The derivative of a loss by the output: by hand if built in, otherwise by autodiff."""
    if isinstance(loss, Loss) and loss.derivative is not None:
        return loss.derivative(output, target)
    return jax.grad(lambda value: jnp.sum(loss(value, target)))(output)
