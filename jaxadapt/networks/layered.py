"""The layered network: ``a = z w + b`` and ``z = h(a)``, layer after layer."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import noise, storage
from jaxadapt.arguments import whole_number
from jaxadapt.engines.scalars import scalarised
from jaxadapt.networks import activations
from jaxadapt.networks.activations import Activation, Function
from jaxadapt.networks.base import Layer, Pattern, Shortcut, Trace
from jaxadapt.networks.built_in import BuiltIn, Initialiser, affine, check_initialiser, random_layer
from jaxadapt.networks.taps import Tap

_FEW_OUTPUTS = 32  # With more, a sweep costs well over the two products of backpropagation.
_ACTIVATION_WORK = 40  # An activation costs about as much as this many multiply-adds.


@dataclasses.dataclass(frozen=True)
class Layered(BuiltIn):
    """See `mlp`."""

    sizes: tuple[int, ...]
    activation: Activation
    output: Activation
    initialiser: Initialiser | None = None
    ndim = 1

    def init(self, key: Array) -> list[Layer]:
        """Draw the weights, with zero biases."""
        key = noise.as_key(key)
        return [
            random_layer(noise.derive(key, index), inputs, neurons, self.initialiser)
            for index, (inputs, neurons) in enumerate(itertools.pairwise(self.sizes))
        ]

    @property
    def inputs(self) -> int:  # type: ignore[override]
        """The width of a pattern."""
        return self.sizes[0]

    @property
    def first_input_row(self) -> int:
        """All of the first layer's weights multiply the input."""
        return 0

    @property
    def suits_neuron_search(self) -> bool:
        """With one hidden layer and few outputs, a sweep of every neuron is one matrix product."""
        shallow = len(self.sizes) == 2 or (len(self.sizes) == 3 and self.has_shortcut(0))
        return shallow and self.sizes[-1] <= _FEW_OUTPUTS

    def _function(self, site: int) -> Activation:
        return self.output if site == len(self.sizes) - 2 else self.activation

    def _site(self, site: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.sizes[site + 1],), jnp.float32)

    def _onward(self, params: list[Layer], site: int, pre_activation: Array, tap: Tap) -> Array:
        """The output, from one site's pre-activation."""
        activity = self._function(site).activity(tap(pre_activation))
        if site == len(params) - 1:
            return activity
        return self._onward(params, site + 1, affine(params[site + 1], activity), tap)

    def forward(self, params: list[Layer], pattern: Pattern, tap: Tap) -> Array:
        """The output for one pattern."""
        return self._onward(params, 0, affine(params[0], pattern.x), tap)

    def respond(
        self, params: list[Layer], pattern: Pattern, trace: Trace, site: int, offset: Array
    ) -> Array:
        """The output when one site is moved, without running the layers before it again."""
        return self._onward(params, site, trace.pre_activations[site] + offset, Tap())

    def has_shortcut(self, site: int) -> bool:
        """Whether moving one neuron of a hidden layer leaves the activity of the others alone."""
        hidden = site < len(self.sizes) - 2
        return hidden and self.activation.is_elementwise(self._site(site))

    def sweep_work(self, site: int, neurons: int, stepped: bool) -> float:
        """Directions are cheap here, since no trial runs the layers before its site."""
        return neurons

    def trial_loss(self, loss: Function) -> Function:
        """A few outputs are best kept as separate scalars."""
        return scalarised(loss)

    def trial_width(self, site: int) -> int:
        """The widest layer that a trial runs."""
        return max(self.sizes[site + 1 :])

    def shortcut(
        self, params: list[Layer], pattern: Pattern, trace: Trace, site: int
    ) -> Shortcut | None:
        """It is known without reading a jaxpr."""
        if not self.has_shortcut(site):
            return None

        def work(first: int) -> int:
            widths = self.sizes[first + 1 :]
            pairs = zip(widths, (*widths[1:], 0), strict=True)
            return sum(n * (m + _ACTIVATION_WORK) for n, m in pairs)

        here, following = trace.pre_activations[site : site + 2]
        return Shortcut(
            lambda step: self.activation.activity(here + step),
            params[site + 1]["w"],
            following,
            lambda following: self._onward(params, site + 1, following, Tap()),
            len(here) * work(site + 1) / work(site),
            self.trial_width(site + 1),
        )

    def layer_inputs(self, pattern: Pattern, trace: Trace) -> list[Array]:
        """The pattern, then each hidden layer's activity."""
        return [pattern.x, *map(self.activation.activity, trace.pre_activations[:-1])]

    def backward(self, params: list[Layer], trace: Trace, error: Array) -> list[Array]:
        """``delta_j = h'(a_j) sum_k delta_k w_kj``, from the output down."""
        deltas = [self.output.pull_back(trace.pre_activations[-1], error)]
        for site in reversed(range(len(params) - 1)):
            error = params[site + 1]["w"].astype(error.dtype) @ deltas[0]
            deltas.insert(0, self.activation.pull_back(trace.pre_activations[site], error))
        return deltas

    def is_smooth(self) -> bool:
        """Whether no activation is a step."""
        sites = range(len(self.sizes) - 1)
        return all(self._function(site).is_smooth(self._site(site)) for site in sites)

    @property
    def has_linear_output(self) -> bool:
        """Whether the output's activation is the identity."""
        return self.output == activations.identity


def mlp(
    sizes: Sequence[int],
    activation: Function = activations.tanh,
    output: Function = activations.identity,
    *,
    initialiser: Initialiser | None = None,
) -> Layered:
    """A layered network with a bias in every layer.

    Its parameters are a list of ``{"w": (inputs, neurons), "b": (neurons,)}``.

    Args:
        sizes: The number of inputs, of neurons in each hidden layer, and of outputs.
        activation: Any function of a hidden layer's vector of pre-activations.
        output: The same for the last layer.
        initialiser: Draws each layer's weights, as ``jax.nn.initializers.he_normal()`` does. By
            default they come from N(0, 1 / fan-in). Biases start at zero.

    >>> net = ja.mlp([4, 8, 3], activation=ja.sign)
    >>> net.apply(net.init(jax.random.key(0)), jnp.ones((5, 4))).shape
    (5, 3)
    """
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"sizes must list the inputs, any hidden layers and the outputs: {sizes}")
    return Layered(
        tuple(whole_number(size, "each of sizes") for size in sizes),
        activations.activation(activation),
        activations.activation(output),
        check_initialiser(initialiser),
    )


storage.register(Layered, "mlp", whole=True)
