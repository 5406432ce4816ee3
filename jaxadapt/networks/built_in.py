"""What `mlp` and `recurrent` share: parameters that are a list of dense layers."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise
from jaxadapt.engines.jaxpr import cache
from jaxadapt.networks.base import Layer, Network, Trace
from jaxadapt.networks.batch import Batch
from jaxadapt.networks.delta_rule import fit_layers
from jaxadapt.trees import Tree

Initialiser = Callable[[Array, tuple[int, int], Any], Array]
"""``initialiser(key, (inputs, neurons), dtype)``, as in ``jax.nn.initializers``."""


class BuiltIn(Network):
    """A network whose parameters are a list of layers, each of which feeds one site."""

    has_known_leaves = True
    inputs: int
    """The width of a pattern."""

    @abc.abstractmethod
    def backward(self, params: list[Layer], trace: Trace, error: Array) -> Tree:
        """The loss's derivative at each site, from ``error``, its derivative at the output."""

    def check_params(self, params: Tree, trained: bool = False) -> None:
        """Refuse the weights of another network, which could otherwise give plausible outputs."""
        expected = _shapes(self)
        given = jax.tree.map(np.shape, params) if isinstance(params, list | tuple) else None
        if given is None or list(given) != expected:
            found = f"is a {type(params).__name__}" if given is None else f"has the shapes {given}"
            raise ValueError(
                f"params {found}, but the network needs {expected}. Build it with the same sizes; "
                "of a Result, pass result.best, or map over result.params with jax.vmap."
            )
        for path, leaf in jax.tree.leaves_with_path(params) if trained else ():
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                name = jax.tree_util.keystr(path)
                raise ValueError(f"params{name} holds {leaf.dtype}; cast it with astype(float)")

    def example(self) -> np.ndarray:
        """A pattern of zeros; for sequences, one that lasts a tick beyond the warm-up."""
        return np.zeros((self.warm_up + 1,) * self.sequential + (self.inputs,))

    def loss_and_gradient(self, batch: Batch, point: Tree) -> tuple[Array, Tree]:
        """By hand, with no automatic differentiation."""
        params = batch.params(point)
        trace = batch.trace(params)
        errors = jax.vmap(batch.model.error)(trace.output, batch.rows.targets)
        deltas = jax.vmap(lambda *one: self.backward(params, *one))(trace, errors)
        return batch.mean_score(trace.output), self.update_weights(batch, point, trace, deltas)

    def update_weights(self, batch: Batch, point: Tree, trace: Trace, deltas: Tree) -> Tree:
        """The delta rule, from each layer's inputs."""
        return fit_layers(batch, trace, deltas)

    def rescale(self, params: list[Layer], x: Any, y: Any) -> list[Layer]:
        """Fold the inputs' units into the first layer, and the outputs' into the last."""
        params = list(params) if x or y else params
        if x is not None:
            w, b = (params[0][name].astype(x.scale.dtype) for name in "wb")
            others, own = w[: self.first_input_row], w[self.first_input_row :] / x.scale[:, None]
            joined = own.__array_namespace__().concatenate([others, own])
            params[0] = {"w": joined, "b": b - x.shift @ own}
        if y is not None:
            w, b = (params[-1][name].astype(y.scale.dtype) for name in "wb")
            params[-1] = {"w": w * y.scale, "b": b * y.scale + y.shift}
        return params

    def arrange(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Flatten images to vectors, and give a single input the axis that it lacks."""
        inputs = self.inputs
        for axes in (*range(1, len(shape) + 1), 0):
            leading = shape[: len(shape) - axes]
            if math.prod(shape[len(leading) :]) == inputs and len(leading) >= self.ndim - 1:
                return (*leading, inputs)
        wanted = f"(patterns, {'ticks, ' * self.sequential}{inputs})"
        raise ValueError(f"x has shape {shape}, but the network needs the shape {wanted}")


@cache.reused
def _shapes(net: BuiltIn) -> list[dict[str, tuple[int, ...]]]:
    return jax.tree.map(np.shape, jax.eval_shape(lambda: net.init(jax.random.key(0))))


def affine(layer: Layer, inputs: Array) -> Array:
    """``inputs @ w + b`` at full precision: TF32 or bfloat16 would swamp a small trial."""
    precision = jax.default_matmul_precision.value or "highest"
    weights, bias = (layer[name].astype(inputs.dtype) for name in "wb")
    return jnp.matmul(inputs, weights, precision=precision) + bias


def check_initialiser(initialiser: Any) -> Initialiser | None:
    """Refuse a wrong kind of object."""
    if initialiser is not None and not callable(initialiser):
        raise TypeError(
            "initialiser must be a function of a key, a shape and a dtype, such as "
            f"jax.nn.initializers.he_normal(); got {initialiser!r}"
        )
    return initialiser


@functools.partial(jax.jit, static_argnums=(1, 2))  # So that it is traced only once.
def _usual_weights(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
    weights = noise.normal(key, shape, dtype) / math.sqrt(shape[0])
    return jax.lax.optimization_barrier(weights)  # Or XLA compiles the draw anew for each use.


def random_layer(
    key: Array, inputs: int, neurons: int, initialiser: Initialiser | None = None
) -> Layer:
    """Weights from the initialiser, or from N(0, 1 / inputs), and zero biases."""
    shape, dtype = (inputs, neurons), jnp.result_type(float)
    if initialiser is None:
        weights = _usual_weights(key, shape, dtype)
    elif getattr(weights := initialiser(key, shape, dtype), "shape", None) != shape:
        raise TypeError(
            f"initialiser(key, {shape}, dtype) must give an array of that shape. Those of "
            "jax.nn.initializers are made by a call, such as he_normal()."
        )
    return {"w": jnp.asarray(weights), "b": jnp.zeros(neurons, weights.dtype)}
