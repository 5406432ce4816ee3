"""`online` in a compiled loop over batches that the host has gathered.

No compiled shape depends on the number of rows, and the numeric settings are arguments. So one
program serves every fold and every point of a grid, and `fit` and `partial_fit` alike.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import expit

from jaxadapt import noise
from jaxadapt.methods import default
from jaxadapt.methods.backprop import backprop
from jaxadapt.methods.hybrid import hybrid
from jaxadapt.methods.neurons.search import neuron_search
from jaxadapt.methods.weights.search import weight_search
from jaxadapt.networks import activations, losses
from jaxadapt.networks.layered import Layered, mlp
from jaxadapt.online import online
from jaxadapt.search.stream import Online, OnlineState, migrate
from jaxadapt.sklearn.penalty import Penalised
from jaxadapt.sklearn.table import Arrays, Table
from jaxadapt.tasks.scaling import Scaling

_WIDTH_STEP = 16
_MOST_STEPS_IN_A_CALL = 32
_MOST_VALUES_IN_A_CALL = 2**22
_PENALTY = 0.01  # About what a unit of Adam's decay amounts to, at the usual noise of its updates.
_AVERAGED_SHARE, _LONGEST_AVERAGE = 0.1, 1000


class Neuron(NamedTuple):
    """An activation for training, and the same in NumPy, which predicts without compiling."""

    traced: activations.Activation
    plain: Callable[[np.ndarray], np.ndarray]


def _absolute_error(output: Array, target: Array) -> Array:
    return abs(output - target).sum()


def _wrong_flags(logits: Array, flags: Array) -> Array:
    return ((logits > 0) != (flags > 0)).astype(logits.dtype).sum()


ACTIVATIONS = {
    "relu": Neuron(activations.relu, lambda a: np.maximum(a, 0)),
    "tanh": Neuron(activations.tanh, np.tanh),
    "logistic": Neuron(activations.logistic, expit),
    "identity": Neuron(activations.identity, lambda a: a),
    "sign": Neuron(activations.sign, lambda a: np.where(a >= 0, 1.0, -1.0)),
    "heaviside": Neuron(activations.heaviside, lambda a: np.where(a >= 0, 1.0, 0.0)),
}
LOSSES: dict[str, losses.LossFunction] = {
    "log_loss": losses.cross_entropy,
    "zero_one": losses.zero_one,
    "squared_error": losses.squared_error,
    "absolute_error": _absolute_error,
}
_MULTILABEL_LOSSES: dict[str, losses.LossFunction] = {
    "log_loss": losses.binary_cross_entropy,
    "zero_one": _wrong_flags,
}
_DESCENTS: dict[str, Callable] = {
    "hybrid": hybrid,
    "neuron_search": neuron_search,
    "backprop": backprop,
}
METHODS = ("auto", *_DESCENTS, "weight_search")


class Recipe(NamedTuple):
    """All that decides the compiled program."""

    sizes: tuple[int, ...]
    activation: str
    loss: str
    method: str
    batch_size: int
    multilabel: bool = False


class Rates(NamedTuple):
    """The learning rate and the weight decay, in float32."""

    learning: Any
    decay: Any


class Progress(NamedTuple):
    """A learner's state, and the running average of its weights, which is what predicts."""

    state: OnlineState
    average: list[dict]


def padded_width(features: int) -> int:
    """The number of inputs of the network, so that tables of about one width share a program."""
    return -(-features // _WIDTH_STEP) * _WIDTH_STEP


def is_smooth(activation: str, loss: str) -> bool:
    """Whether neither is a step."""
    return ACTIVATIONS[activation].traced.derivative is not None and loss != "zero_one"


def chosen_method(sizes: tuple[int, ...], activation: str) -> str:
    """The method that `fit` would choose."""
    return default.candidates(mlp(sizes, ACTIVATIONS[activation].traced))[0].name


def _glorot(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
    """The initialiser of scikit-learn's networks, in float32 whatever JAX's default."""
    return np.float32(np.sqrt(6 / sum(shape))) * noise.uniform(key, shape, np.float32)


def _network(recipe: Recipe) -> Layered:
    return mlp(recipe.sizes, ACTIVATIONS[recipe.activation].traced, initialiser=_glorot)


def _learner(recipe: Recipe, rates: Rates) -> Online:
    def adam(rate: Array) -> optax.GradientTransformation:
        decay = rates.decay / (1 + rate * rates.decay)  # The implicit step never overshoots zero.
        weights_only = [{"w": True, "b": False}] * (len(recipe.sizes) - 1)
        # Adam's usual memory of 1,000 steps is longer than most fits.
        return optax.adamw(rate, b2=0.99, weight_decay=decay, mask=weights_only)

    net, loss = _network(recipe), (_MULTILABEL_LOSSES if recipe.multilabel else LOSSES)[recipe.loss]
    if recipe.method == "weight_search":
        # A step does not see the weights' size, so a penalty would shrink them without end.
        strength = _PENALTY * rates.decay * float(is_smooth(recipe.activation, recipe.loss))
        return online(net, loss, Penalised(weight_search(), strength))
    return online(net, loss, _DESCENTS[recipe.method](rates.learning, adam))


@functools.partial(jax.jit, static_argnums=0)
def _begin(recipe: Recipe, rates: Rates, seed: Array, params: list[dict] | None) -> Progress:
    state = _learner(recipe, rates).init(jax.random.key(seed), params)
    return Progress(state._replace(owner=None), state.params)  # A `Recipe` tells what it is for.


def begin(
    recipe: Recipe, rates: Rates, random: np.random.Generator, params: list[dict] | None = None
) -> Progress:
    """Start from ``params``, or draw the first weights."""
    return _begin(recipe, rates, random.integers(2**32, dtype=np.uint32), params)


@functools.partial(jax.jit, static_argnums=0)
def _advance(
    recipe: Recipe, rates: Rates, progress: Progress, x: Array, y: Array, steps: Array
) -> tuple[Progress, Array]:
    """Learn from the first ``steps`` batches. Gives the sum of their losses too."""
    learner = _learner(recipe, rates)
    progress = progress._replace(state=migrate(learner.method, progress.state))

    def step(index: Array, carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        (state, average), total = carry
        state, info = learner.update(state, x[index], y[index])
        # Averaging the latest steps removes the noise of a constant rate, as a falling rate
        # would, but needs no end to be known in advance.
        span = jnp.clip(_AVERAGED_SHARE * state.steps.astype(jnp.float32), 1, _LONGEST_AVERAGE)
        average = optax.incremental_update(state.params, average, 1 / span)
        return Progress(state, average), total + info.loss

    return jax.lax.fori_loop(0, steps, step, (progress, jnp.float32(0)))


def advance(
    recipe: Recipe,
    rates: Rates,
    progress: Progress,
    table: Table,
    steps: int,
    random: np.random.Generator,
) -> tuple[Progress, float]:
    """Take ``steps`` steps on a standardised table. Gives the mean loss of their batches too."""
    if recipe.method == "weight_search" and table.size <= recipe.batch_size:
        # One unchanging batch is one fixed loss, on which no lucky draw can mislead.
        batches = table.draw(np.random.default_rng(0), recipe.batch_size)[None]
    else:
        batches = table.draw(random, steps * recipe.batch_size).reshape(steps, -1)
    room = _MOST_VALUES_IN_A_CALL // (recipe.batch_size * recipe.sizes[0])
    length, loss, total = min(max(room, 1), _MOST_STEPS_IN_A_CALL), 0.0, np.float32(0)
    for first in range(0, steps, length):
        rows = batches.take(np.arange(first, first + length), 0, mode="wrap")
        x, y = table.x.take(rows, 0), table.y.take(rows, 0)
        loss += float(total)  # Waits for the last call, which ran while these rows were gathered.
        progress, total = _advance(recipe, rates, progress, x, y, min(length, steps - first))
    loss += float(total)
    if not np.isfinite(loss):
        raise ValueError(
            "the loss is not finite: lower learning_rate_init, or look for a value that is "
            "far too large"
        )
    return progress, loss / steps


def layers(
    recipe: Recipe, progress: Progress, scaling: Scaling | None = None
) -> tuple[Arrays, Arrays]:
    """The averaged weights and biases in float64; with a ``scaling``, for raw and unpadded data."""
    params = jax.tree.map(lambda leaf: np.array(leaf, float), progress.average)
    if scaling is not None and scaling.x is not None:
        params[0]["w"] = params[0]["w"][: len(scaling.x.shift)]
        params = scaling.fold(_network(recipe), params)
    return [layer["w"] for layer in params], [layer["b"] for layer in params]


def adopted(recipe: Recipe, scaling: Scaling, weights: Arrays, biases: Arrays) -> list[dict]:
    """The network's parameters, from weights and biases for raw data."""
    raw = [
        {"w": np.asarray(w, float), "b": np.asarray(b, float)}
        for w, b in zip(weights, biases, strict=True)
    ]
    params = scaling.unfold(_network(recipe), raw)
    params[0]["w"] = np.pad(params[0]["w"], ((0, recipe.sizes[0] - len(params[0]["w"])), (0, 0)))
    return jax.tree.map(lambda leaf: leaf.astype(np.float32), params)


def forward(weights: Arrays, biases: Arrays, activation: str, x: np.ndarray) -> np.ndarray:
    """The network's outputs, in NumPy."""
    for w, b in zip(weights[:-1], biases[:-1], strict=True):
        x = ACTIVATIONS[activation].plain(x @ w + b)
    return x @ weights[-1] + biases[-1]
