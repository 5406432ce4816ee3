"""What every network offers, and what the built-in ones add."""

import abc
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.networks.taps import RecordingTap, Tap
from jaxadapt.tracing.snapshot import holds_user_code
from jaxadapt.trees import Tree, is_array, working_dtype

Layer = dict[str, Array]
"""``{"w": (inputs, neurons), "b": (neurons,)}``."""


class Pattern(NamedTuple):
    """One input, or a batch of them, with whatever else the forward pass depends on."""

    x: Array
    key: Array | None = None
    """For dropout."""
    activity: Array | None = None
    """Where a recurrent network starts from."""


class Trace(NamedTuple):
    """One forward pass."""

    output: Array
    pre_activations: Tree
    """An array (a *site*) for each tap, offsets included."""


def whole_number(value: Any, argument: str, least: int = 1, most: int | None = None) -> int:
    """An integer argument within its limits. ``1e5`` counts as one."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be a Python integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{argument} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{argument} must be at most {most:,}, got {number:,}")
    return number


class Network(abc.ABC):
    """A model that jaxadapt can train. Users need only `init` and `apply`."""

    ndim: int
    """The rank of one pattern."""
    sequential = False
    """Whether the output's first axis is time, over which the loss is averaged."""
    warm_up = 0
    """How many first ticks of a sequence the loss ignores."""

    @property
    def suits_neuron_search(self) -> bool:
        """Whether neuron search trains it as well as `hybrid` does, at a like cost."""
        return False

    @abc.abstractmethod
    def init(self, key: Array) -> Tree:
        """Draw fresh parameters."""

    @abc.abstractmethod
    def forward(self, params: Tree, pattern: Pattern, tap: Tap) -> Array:
        """The output for one pattern."""

    @abc.abstractmethod
    def arrange(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which the network reads an input of this shape. Raises if there is none."""

    def input_dtype(self, params: Tree, dtype: Any) -> Any:
        """The dtype in which the network reads data that come as ``dtype``."""
        return working_dtype([leaf for leaf in jax.tree.leaves(params) if is_array(leaf)])

    def apply(self, params: Tree, x: ArrayLike) -> Array:
        """The output for one pattern, or for a batch of patterns along leading axes."""
        x = x if isinstance(x, Array) else np.asarray(x)
        x = x.reshape(self.arrange(x.shape))
        x = jnp.asarray(x.astype(self.input_dtype(params, x.dtype), copy=False))
        return (_apply if holds_user_code(self) else _compiled_apply)(self, params, x)

    def trace(self, params: Tree, pattern: Pattern, offsets: Tree = None) -> Trace:
        """Run one pattern, adding ``offsets`` at the taps."""
        tap = RecordingTap(offsets, pattern.key)
        return Trace(self.forward(params, pattern, tap), tap.records)

    def respond(
        self, params: Tree, pattern: Pattern, trace: Trace, site: int, offset: Array
    ) -> Array:
        """The output when one site is moved by ``offset``. Override this to answer faster."""
        sites, structure = jax.tree.flatten(trace.pre_activations)
        offsets = jax.tree.unflatten(
            structure, [offset if n == site else None for n in range(len(sites))]
        )
        return self.trace(params, pattern, offsets).output


def _apply(net: Network, params: Tree, x: Array) -> Array:
    def forward(one: Array) -> Array:
        return net.forward(params, Pattern(one), Tap())

    for _ in range(x.ndim - net.ndim):
        forward = jax.vmap(forward)
    return forward(x)


_compiled_apply = functools.partial(jax.jit, static_argnums=0)(_apply)


class BuiltIn(Network):
    """A network whose parameters are a list of layers, each of which feeds one site."""

    @abc.abstractmethod
    def layer_inputs(self, pattern: Pattern, trace: Trace) -> list[Array]:
        """What each layer's weights multiplied, with a leading axis of ticks if its site has."""

    @abc.abstractmethod
    def backward(self, params: list[Layer], trace: Trace, error: Array) -> Tree:
        """The loss's derivative at each site, from ``error``, its derivative at the output."""

    @abc.abstractmethod
    def is_smooth(self) -> bool:
        """Whether `backward` can reach every layer."""

    @property
    @abc.abstractmethod
    def pattern_shape(self) -> tuple[int, ...]:
        """The shape of a pattern; for sequences, of one that lasts a single tick."""

    def check_params(self, params: Tree) -> None:
        """Refuse the weights of another network, which could otherwise give plausible outputs."""
        expected = _shapes(self)
        given = jax.tree.map(np.shape, params) if isinstance(params, list | tuple) else None
        if given is None or list(given) != expected:
            found = f"is a {type(params).__name__}" if given is None else f"has the shapes {given}"
            raise ValueError(
                f"params {found}, but the network needs {expected}. Build it with the same sizes; "
                "of a Result, pass result.best, or map over result.params with jax.vmap."
            )

    def apply(self, params: Tree, x: ArrayLike) -> Array:
        """The output for one pattern, or for a batch of patterns along leading axes."""
        self.check_params(params)
        return super().apply(params, x)

    def arrange(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Flatten images to vectors, and give a single input the axis that it lacks."""
        inputs = self.pattern_shape[-1]
        for axes in (*range(1, len(shape) + 1), 0):
            leading = shape[: len(shape) - axes]
            if math.prod(shape[len(leading) :]) == inputs and len(leading) >= self.ndim - 1:
                return (*leading, inputs)
        wanted = f"(patterns, {'ticks, ' * self.sequential}{inputs})"
        raise ValueError(f"x has shape {shape}, but the network needs the shape {wanted}")

    @property
    def first_input_row(self) -> int | None:
        """From which row on the first layer's weights multiply the input; ``None`` if none do."""
        return 0

    @property
    @abc.abstractmethod
    def has_linear_output(self) -> bool:
        """Whether the output is the last layer's pre-activation, and feeds nothing else."""


@functools.lru_cache(maxsize=64)
def _shapes(net: BuiltIn) -> list[dict[str, tuple[int, ...]]]:
    return jax.tree.map(np.shape, jax.eval_shape(lambda: net.init(jax.random.key(0))))


def affine(layer: Layer, inputs: Array) -> Array:
    """``inputs @ w + b`` at full precision: TF32 or bfloat16 would swamp a small trial."""
    precision = jax.default_matmul_precision.value or "highest"
    weights, bias = (layer[name].astype(inputs.dtype) for name in "wb")
    return jnp.matmul(inputs, weights, precision=precision) + bias
