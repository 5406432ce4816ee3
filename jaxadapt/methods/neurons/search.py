"""Search over the pre-activations, then the delta rule: the second method of 1999, made fast.

1. An *estimator* tries offsets, to find which way each pattern's pre-activations should move. This
   is node perturbation, with mirrored sampling: `sweeps`, or on a recurrent network `through_time`.
2. A *fit* turns those moves into a change of the weights: `delta`, or `ridge`.
3. An optax optimizer applies it. Adam's first moment is the exponential-average forecast.
4. `offsets` adapts the size of the trials.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxadapt import noise
from jaxadapt.arguments import choice, number, whole_number
from jaxadapt.core import Info, Method, Problem
from jaxadapt.methods import descent, rates
from jaxadapt.methods.descent import Chain, Descent, Optimizer
from jaxadapt.methods.neurons.delta import DeltaFit
from jaxadapt.methods.neurons.offsets import Estimator, Offsets, adapt
from jaxadapt.methods.neurons.ridge import RidgeFit
from jaxadapt.methods.neurons.shrinking import within_reach
from jaxadapt.methods.neurons.sweeps import Kind, Sweeps
from jaxadapt.methods.neurons.through_time import ThroughTime
from jaxadapt.methods.settings import Scheduled, Setting, setting
from jaxadapt.networks.batch import Batch, Rows
from jaxadapt.networks.delta_rule import RULES, Rule
from jaxadapt.trees import Tree, static

_LARGEST_GROUP = 32  # A ridge step moves a set distance, so one step would waste a larger batch.


class NeuronState(NamedTuple):
    """The weights, and the memory of each part of the search."""

    point: Tree
    descent: Descent
    fit: Any
    offsets: Offsets


class Parts(NamedTuple):
    """What the settings amount to on one batch."""

    estimator: Estimator
    fit: DeltaFit | RidgeFit
    chain: Chain
    groups: int = 1
    """Into how many groups the batch is dealt, to be learnt in turn."""


class NeuronSearch(Method):
    """See `neuron_search`."""

    learning_rate: Setting | None
    step_size: Array
    discount: Array
    optimizer: Optimizer | None = static()
    decay: bool = static()
    trials: Kind = static()
    directions: int | None = static()
    weight_fit: Rule | None = static()
    ridge: float | None = static()
    whiten: bool = static()
    name: ClassVar[str] = "neuron_search"

    @property
    def uses_horizon(self) -> bool:
        """Whether the rate decays over the run."""
        return descent.decays(self.learning_rate, self.decay)

    def _parts(self, batch: Batch, problem: Problem) -> Parts:
        given = self.learning_rate
        optimizer, rate = self.optimizer or optax.adam, rates.STEADY if given is None else given
        if given is None and self.optimizer is None and not batch.model.net.has_known_leaves:
            optimizer, rate = rates.default(optimizer, self.decay, problem)
        if not batch.model.net.recurrent or self.trials != "auto" or self.directions:
            return Parts(
                Sweeps(self.step_size, self.discount, self.trials, self.directions),
                DeltaFit(self.weight_fit, self.ridge, self.whiten, problem.horizon is None),
                Chain(optimizer, rate, self.decay, normalises=True),
            )
        estimator = ThroughTime(self.step_size, self.discount)
        fit = RidgeFit(self.weight_fit, self.ridge)
        if self.optimizer is not None:
            return Parts(estimator, fit, Chain(self.optimizer, rate, self.decay, normalises=False))
        chain = Chain(optax.sgd, fit.rate(batch) if given is None else given, self.decay, False)
        return Parts(estimator, fit, chain, -(-batch.rows.size // _LARGEST_GROUP))

    def init(self, point: Tree, problem: Problem) -> NeuronState:
        """Refuse a network that is not properly tapped."""
        batch = problem.batch()
        estimator, fit, chain, _ = self._parts(batch, problem)
        if self.ridge is not None and (self.weight_fit or fit.usual_rule) != "least_squares":
            raise ValueError('ridge has no effect here without weight_fit="least_squares"')
        offsets = estimator.init(batch, point)
        return NeuronState(point, chain.init(point, problem), fit.init(batch, point), offsets)

    def step(self, key: Array, state: NeuronState, problem: Problem) -> tuple[NeuronState, Info]:
        """Learn from the batch, or from each of its groups in turn."""
        batch = problem.batch()
        count = self._parts(batch, problem).groups
        if count == 1:
            state, (loss, size, trials) = self._learn(key, state, batch, problem)
            return state, descent.report(batch, loss, size, trials * problem.cost)
        costs = []

        def learn(state: NeuronState, group: tuple[Array, Rows]) -> tuple[NeuronState, Any]:
            some = batch._replace(rows=group[1])
            state, (loss, size, trials) = self._learn(
                noise.derive(key, group[0]), state, some, problem
            )
            costs.append(trials * problem.cost)
            return state, (loss, size)

        groups = _deal(noise.derive(key, count), batch.rows, count)
        state, (losses, sizes) = lax.scan(learn, state, (jnp.arange(count), groups))
        loss = losses.mean() * (groups.patterns.x.shape[1] * count / batch.rows.size)
        return state, descent.report(batch, loss, sizes.max(), costs[0])

    def _learn(
        self, key: Array, state: NeuronState, batch: Batch, problem: Problem
    ) -> tuple[NeuronState, tuple[Array, Array, int]]:
        """The search itself. Gives the loss, the update's size and each pattern's evaluations."""
        estimator, fit, chain, _ = self._parts(batch, problem)
        found = estimator.estimate(key, batch, state.point, state.offsets)
        update, memory = fit.update(state.fit, batch, state.point, found, state.offsets)
        point, moments, size = chain.descend(state.point, update, state.descent, problem)
        if chain.optimizer is rates.adam_by_leaf_size:
            point = rates.shortened(state.point, point, found.noisy_leaves)
        if problem.horizon is None:
            point = within_reach(batch, point, found, state.offsets)
        offsets = adapt(state.offsets, found, batch.rows.size)
        loss = batch.mean_score(found.trace.output)
        return NeuronState(point, moments, memory, offsets), (loss, size, found.evaluations)


def _deal(key: Array, rows: Rows, count: int) -> Rows:
    """Shuffle the rows into ``count`` equal groups, filled up with rows of no weight."""
    places = np.arange(-(-rows.size // count) * count).reshape(-1, count).T
    chosen = jnp.argsort(noise.bits(key, (rows.size,)))[places % rows.size]
    groups = jax.tree.map(lambda leaf: leaf[chosen], rows)
    return groups._replace(
        weights=jnp.where(places < rows.size, 1.0 if rows.weights is None else groups.weights, 0)
    )


def neuron_search(
    learning_rate: Scheduled | None = None,
    optimizer: Optimizer | None = None,
    *,
    decay: bool = True,
    step_size: ArrayLike = 0.1,
    trials: Kind = "auto",
    directions: int | None = None,
    weight_fit: Rule | None = None,
    ridge: float | None = None,
    whiten: bool = True,
    discount: ArrayLike = 0.9,
) -> NeuronSearch:
    """Search over the neurons' pre-activations, then fit the weights by the delta rule.

    It differentiates no activation and no loss, and with smooth ones matches backpropagation.

    Args:
        learning_rate: The first rate, or a function of the step number. By default Adam's 3e-3, or
            on a model of your own, that of `hybrid`. On `recurrent` networks it is how far a step
            moves the pre-activations, by default about 0.025; docs/recurrent.md says how it and the
            other settings adapt there.
        optimizer: An optax factory that takes the rate. It sees updates scaled to a size near 1.
        decay: Whether, in `fit`, the rate falls to zero along a cosine.
        step_size: The first size of a trial's offset. It adapts, within [0.05, 2].
        trials: ``"neurons"`` moves one neuron at a time; ``"directions"`` moves a whole layer along
            random orthogonal directions; ``"auto"`` chooses for each layer by cost. On `recurrent`,
            naming this or ``directions`` replaces the search through time with that of `mlp`.
        directions: How many directions, a power of two. By default one for every 16 neurons of a
            layer, from 32 to 1,024.
        weight_fit: A rule of `fit_weights`: by default ``"delta"``, or on recurrent networks
            ``"least_squares"``.
        ridge: The damping of least squares: by default 0.1, or 1 on a stream.
        whiten: Whether, in `fit` with at least 128 inputs and batches of 256, the first layer's
            update is damped along the directions in which the inputs vary most.
        discount: On sequences, the credit that a trial gets for the loss one tick later. Raise it
            for delays of over 10 ticks.

    >>> method = ja.neuron_search(learning_rate=1e-2, trials="directions")
    """
    directions = None if directions is None else whole_number(directions, "directions", 1, 4096)
    if directions and directions & (directions - 1):
        raise ValueError(f"directions must be a power of two, got {directions}")
    if directions and trials == "neurons":
        raise ValueError('directions has no effect with trials="neurons"; leave one of them out')
    return NeuronSearch(
        None if learning_rate is None else setting(learning_rate, "learning_rate", zero=True),
        number(step_size, "step_size"),
        number(discount, "discount", zero=True, most=1),
        None if optimizer is None else descent.check_optimizer(optimizer),
        bool(decay),
        choice(trials, "trials", ("auto", "neurons", "directions")),
        directions,
        None if weight_fit is None else choice(weight_fit, "weight_fit", RULES),
        None if ridge is None else float(number(ridge, "ridge", zero=True)),
        bool(whiten),
    )
