"""The ridge fit, for the noisy slopes of `through_time`.

    S = (G + ridge)^-1 mean(z d)        z a layer's inputs, d its slopes, G the running mean of z z
    w -= distance S / rms(z S)          which moves the layer's pre-activations by a set distance

As the output's error falls, so do the ridge and the distance. Exact data are then fitted finely,
while on noisy data the ridge stays large and limits overfitting.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt.methods import descent
from jaxadapt.methods.neurons.offsets import Estimate, Offsets
from jaxadapt.networks.base import Layer
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.networks.delta_rule import Rule, fit_weights, solve_damped
from jaxadapt.trees import Tree, working_dtype


class Tuning(NamedTuple):
    """A layer's defaults, each with the power of the remaining error that multiplies it."""

    distance: float
    """In units of the learning rate."""
    distance_power: float
    ridge: float
    ridge_power: float


# The neurons' slopes are far noisier than the readout's, so they are damped more and anneal less.
_NEURONS = Tuning(distance=1.0, distance_power=0.5, ridge=0.2, ridge_power=1.25)
_READOUT = Tuning(distance=2.0, distance_power=0.8, ridge=0.02, ridge_power=2.0)
_RATE, _USUAL_NEURONS = 0.025, 16  # For as many patterns as neurons.
_GRAM_MEMORY = 150  # Patterns: several for each row of G, so that it has full rank.
_MOVEMENT_MEMORY = 70  # Patterns: a few batches, so that a rare large fit stays large.


class Averages(NamedTuple):
    """A layer's running averages."""

    gram: Array
    """Of z z, with z its inputs and a 1."""
    movement: Array
    """Of how far its unscaled fit would move its pre-activations."""


class RidgeFit(NamedTuple):
    """The settings of `neuron_search` that it reads."""

    rule: Rule | None
    ridge: float | None
    usual_rule: Rule = "least_squares"

    def rate(self, batch: Batch) -> np.ndarray:
        """The default rate. The noise of a step grows with the neurons and falls with the rows."""
        neurons = batch.model.net.neurons  # type: ignore[attr-defined]
        return np.array(_RATE * math.sqrt(batch.rows.size / max(neurons, _USUAL_NEURONS)))

    def init(self, batch: Batch, point: Tree) -> list[Averages]:
        """Nothing has been seen yet."""
        zero = jnp.zeros((), working_dtype(point))
        widths = [len(layer["w"]) + 1 for layer in batch.params(point)]
        return [Averages(jnp.zeros((width, width), zero.dtype), zero) for width in widths]

    def update(
        self, memory: list[Averages], batch: Batch, point: Tree, found: Estimate, offsets: Offsets
    ) -> tuple[Tree, list[Averages]]:
        """The update for a learning rate of one, and the new averages."""
        net, dtype = batch.model.net, offsets.sizes.dtype
        inputs = jax.vmap(net.layer_inputs)(batch.rows.patterns, found.trace)
        updates, layers = [], []
        for site, (z, slopes) in enumerate(zip(inputs, found.slopes, strict=True)):
            if site and net.warm_up:  # The readout plays no part in the warm-up.
                z, slopes = z[:, net.warm_up :], slopes[:, net.warm_up :]
            tuning, trained = (_NEURONS, _READOUT)[site], point[site]
            update, averages = self._fit(
                tuning, memory[site], trained, batch.rows, z.astype(dtype), slopes, offsets
            )
            updates.append(update)
            layers.append(averages)
        return optax.tree.cast_like(batch.model.partition.split(updates)[0], point), layers

    def _fit(
        self,
        tuning: Tuning,
        before: Averages,
        trained: Layer,
        rows: Rows,
        inputs: Array,
        slopes: Array,
        offsets: Offsets,
    ) -> tuple[Layer, Averages]:
        # Hiding the inputs of frozen weights fits the others as well as they can do alone.
        w, b = (float(trained[name] is not None) for name in "wb")
        z = jnp.concatenate([w * inputs, jnp.full_like(inputs[..., :1], b)], -1)
        gram = _mean_outer(rows.weigh(rows.weigh_ticks(z, tuning is _READOUT)), z)
        gram = before.gram + offsets.share(rows.size, _GRAM_MEMORY) * (gram - before.gram)
        if self.rule in (None, "least_squares"):
            ridge = tuning.ridge * offsets.remaining**tuning.ridge_power
            fit = solve_damped(
                gram, ridge if self.ridge is None else self.ridge, _mean_outer(z, slopes)
            )
        else:
            layer = fit_weights(z[..., :-1], slopes, self.rule)
            fit = jnp.concatenate([layer["w"], b * layer["b"][None]])

        movement = descent.root(fit, lambda fit: abs((fit * (gram @ fit)).sum(0)).mean())
        share = offsets.share(rows.size, _MOVEMENT_MEMORY)
        movement = jnp.hypot(jnp.sqrt(1 - share) * before.movement, jnp.sqrt(share) * movement)
        fit = jnp.where(movement > 0, fit / movement, 0)
        fit *= tuning.distance * offsets.remaining**tuning.distance_power
        return {"w": fit[:-1], "b": fit[-1]}, Averages(gram, movement)


def _mean_outer(left: Array, right: Array) -> Array:
    left, right = (values.reshape(-1, values.shape[-1]) for values in (left, right))
    return left.T @ right / len(left)
