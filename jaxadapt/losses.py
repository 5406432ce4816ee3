"""Losses of one pattern, ``loss(output, target) -> scalar``, with hand-written derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

LossFunction = Callable[[Array, Array], Array]

# Up to this many outputs, a loss works on each output as a scalar of its own. Mapped over many
# trials it then compiles to one loop over the trials, several times faster than short reductions.
_FEW = 32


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
        return self.function(jnp.asarray(output), jnp.asarray(target))

    def __repr__(self) -> str:
        return self.name


def _parts(values: Array) -> list[Array]:
    """The last axis as separate scalars if it is short, or else whole."""
    count = values.shape[-1]
    return [values[..., k : k + 1] for k in range(count)] if count <= _FEW else [values]


def _sum(parts: list[Array]) -> Array:
    return functools.reduce(jnp.add, parts).sum(-1, keepdims=True)


def _max(parts: list[Array]) -> Array:
    return functools.reduce(jnp.maximum, parts).max(-1, keepdims=True)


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


def _pairs(output: Array, target: Array) -> list[tuple[Array, Array]]:
    return list(zip(_parts(output), _parts(target), strict=True))


def _squared_error(output: Array, target: Array) -> Array:
    pairs = _pairs(output.ravel(), _aligned(output, target).ravel())
    return _sum([jnp.square(value - wanted) for value, wanted in pairs])[0] / 2


def _squared_error_derivative(output: Array, target: Array) -> Array:
    return output - _aligned(output, target)


def _cross_entropy(logits: Array, target: Array) -> Array:
    top = _max(_parts(logits))
    pairs = _pairs(logits, _shares(logits, target))
    total = _sum([jnp.exp(logit - top) for logit, _ in pairs])
    chosen = _sum([jnp.where(share > 0, share * (logit - top), 0) for logit, share in pairs])
    return jnp.mean(jnp.log(total) - chosen)


def _cross_entropy_derivative(logits: Array, target: Array) -> Array:
    positions = logits.size // logits.shape[-1]
    return (jax.nn.softmax(logits) - _shares(logits, target)) / positions


def _binary_cross_entropy(logits: Array, target: Array) -> Array:
    pairs = _pairs(logits.ravel(), _aligned(logits, target).ravel())
    return _sum([jax.nn.softplus(logit) - flag * logit for logit, flag in pairs])[0]


def _binary_cross_entropy_derivative(logits: Array, target: Array) -> Array:
    return jax.nn.sigmoid(logits) - _aligned(logits, target)


def _zero_one(logits: Array, target: Array) -> Array:
    if logits.shape[-1:] in ((), (1,)):
        right = jnp.where(_aligned(logits, target) > 0, logits, -logits) > 0
    else:
        shares = _shares(logits, target)
        best = _max(_parts(shares))
        pairs = _pairs(logits, shares)
        chosen = _max([jnp.where(share == best, logit, -jnp.inf) for logit, share in pairs])
        rival = _max([jnp.where(share == best, -jnp.inf, logit) for logit, share in pairs])
        # The sum is NaN if any logit is, which a fast maximum need not be.
        right = (chosen > rival) & ~jnp.isnan(_sum([jnp.abs(logit) for logit, _ in pairs]))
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
