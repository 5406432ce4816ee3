"""Search over the pre-activations, then the delta rule: the second method of 1999, made fast.

1. `trials` find, for each pattern, which way each pre-activation rho should move.
2. `weight_fit` turns those moves into a change of the weights.
3. An optimizer applies it. Adam's first moment is the exponential-average forecast.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxadapt import noise
from jaxadapt.methods import descent, reach, through_time, trials
from jaxadapt.methods.base import (
    Info,
    Method,
    Problem,
    Scheduled,
    Setting,
    choice,
    number,
    setting,
)
from jaxadapt.methods.batch import Batch
from jaxadapt.methods.descent import Descent, Optimizer
from jaxadapt.methods.trials import Findings, Kind
from jaxadapt.methods.weight_fit import RULES, Rule, delta_rule
from jaxadapt.networks.base import BuiltIn, Trace, whole_number
from jaxadapt.networks.recurrent import Recurrent
from jaxadapt.trees import Tree, record, static, working_dtype

_ADAM_RATE = 3e-3
_INFORMATIVE, _ADAPTATION = 0.3, 0.2
_LEAST_STEP, _LEAST_STEP_THROUGH_STEPS, _MOST_STEP = 0.05, 0.3, 2.0


class State(NamedTuple):
    """The weights, their optimizer, and each site's step size."""

    point: Tree
    descent: Descent
    step_sizes: Array


class Search(NamedTuple):
    """The outcome of all the trials on a batch."""

    trace: Trace
    findings: list[Findings]
    loss: Array
    least_steps: list[float]
    evaluations: int
    """For each pattern."""


@record
class NeuronSearch(Method):
    """See `neuron_search`."""

    learning_rate: Setting | None
    step_size: Array
    discount: Array
    optimizer: Optimizer | None = static()
    decay: bool = static()
    trials: Kind = static()
    directions: int = static()
    weight_fit: Rule | None = static()
    ridge: float | None = static()

    @property
    def uses_horizon(self) -> bool:
        """Whether the rate decays over the run."""
        return descent.decays(self.learning_rate, self.decay)

    def _moves_neurons(self, batch: Batch) -> bool:
        """Whether the rate is how far a step moves the pre-activations, with no optimizer."""
        return self.optimizer is None and isinstance(batch.model.net, Recurrent)

    def _optimizer(self, batch: Batch) -> Optimizer:
        return self.optimizer or (optax.sgd if self._moves_neurons(batch) else optax.adam)

    def init(self, point: Tree, problem: Problem) -> State:
        """Refuse a network that is not properly tapped."""
        batch = problem.patterns()
        if self.weight_fit not in (None, "delta") and not isinstance(batch.model.net, BuiltIn):
            raise ValueError("weight_fit needs ja.mlp or ja.recurrent; leave it out for your model")
        sites = len(reach.trained_sites(batch, point))
        step_sizes = jnp.full(sites, self.step_size, working_dtype(point))
        return State(point, descent.init(self._optimizer(batch), point), step_sizes)

    def step(self, key: Array, state: State, problem: Problem) -> tuple[State, Info]:
        """Search the batch's pre-activations, and move the weights towards what was found."""
        batch, dtype = problem.patterns(), state.step_sizes.dtype
        recurrent = isinstance(batch.model.net, Recurrent)
        search = (self._search_ticks if recurrent else self._search_sites)(key, state, batch)
        structure = jax.tree.structure(search.trace.pre_activations)
        deltas = jax.tree.unflatten(structure, [found.slopes for found in search.findings])

        defaults = through_time.STREAM if problem.horizon is None else through_time.FIT
        rule = self.weight_fit or ("least_squares" if recurrent else "delta")
        ridge = defaults.ridge if self.ridge is None else self.ridge
        update = delta_rule(batch, state.point, search.trace, deltas, rule, ridge)

        if self._moves_neurons(batch):
            size = through_time.movement(batch, search.trace, update)
            scale = jnp.maximum(size, defaults.memory * state.descent.scale)
            default_rate = defaults.rate
        else:
            size = descent.largest(update)
            scale, default_rate = jnp.maximum(size, state.descent.scale), _ADAM_RATE
        first_rate = np.array(default_rate) if self.learning_rate is None else self.learning_rate
        rate = descent.current_rate(first_rate, self.decay, problem, dtype)
        optimizer = self._optimizer(batch)
        new = descent.descend(optimizer, rate, state.point, update, state.descent, scale)

        informative = jnp.stack([found.informative for found in search.findings])
        step_sizes = jnp.clip(
            state.step_sizes * jnp.exp(_ADAPTATION * (_INFORMATIVE - informative)),
            jnp.array(search.least_steps, dtype),
            _MOST_STEP,
        )
        diverged = ~(jnp.isfinite(search.loss) & jnp.isfinite(size))
        info = Info(search.loss, informative.max() > 0, diverged, search.evaluations * problem.cost)
        return State(*new, step_sizes), info

    def _search_sites(self, key: Array, state: State, batch: Batch) -> Search:
        """Search one site at a time, each in the cheapest good way."""
        params = batch.params(state.point)
        trace = batch.trace(params)
        findings, least_steps, evaluations = [], [], 1
        sites = jax.tree.leaves(trace.pre_activations)
        for site, trained in enumerate(reach.trained_sites(batch, state.point)):
            step_size, neurons = state.step_sizes[site], math.prod(sites[site].shape[1:])
            least = _LEAST_STEP
            if not trained:
                found = Findings(jnp.zeros_like(sites[site], step_size.dtype), 0 * step_size)
            elif trials.sweeps(batch.model.net, site, neurons, self.trials, self.directions):
                found = trials.one_at_a_time(batch, params, trace, site, step_size)
                evaluations += 2 * neurons
            else:
                found = trials.random_directions(
                    noise.derive(key, site), batch, params, trace, site, step_size, self.directions
                )
                evaluations += 2 * self.directions
                # With all neurons moving, some step always flips, so adaptation alone is misled.
                least = (
                    _LEAST_STEP_THROUGH_STEPS if reach.is_stepped(batch, params, site) else least
                )
            findings.append(found)
            least_steps.append(least)
        return Search(trace, findings, batch.mean_score(trace.output), least_steps, evaluations)

    def _search_ticks(self, key: Array, state: State, batch: Batch) -> Search:
        """Search all neurons and ticks of a recurrent network at once."""
        params = batch.params(state.point)
        discount = jnp.asarray(self.discount, state.step_sizes.dtype)
        trace, findings, loss = through_time.search(key, batch, params, state.step_sizes, discount)
        least = [
            _LEAST_STEP_THROUGH_STEPS if reach.is_stepped(batch, params, site) else _LEAST_STEP
            for site in range(len(findings))
        ]
        return Search(trace, findings, loss, least, 2)


def neuron_search(
    learning_rate: Scheduled | None = None,
    optimizer: Optimizer | None = None,
    *,
    decay: bool = True,
    step_size: ArrayLike = 0.1,
    trials: Kind = "auto",
    directions: int = 32,
    weight_fit: Rule | None = None,
    ridge: float | None = None,
    discount: ArrayLike = 0.9,
) -> NeuronSearch:
    """Search over the neurons' pre-activations, then fit the weights by the delta rule.

    It differentiates no activation and no loss, and with smooth ones matches backpropagation.

    Args:
        learning_rate: The first rate, or a function of the step number. By default Adam's 3e-3. On
            `recurrent` networks it is how far a step moves the pre-activations, by default 0.03.
        optimizer: An optax factory that takes the rate. It sees updates scaled to at most 1.
        decay: Whether, in `fit`, the rate falls to zero along a cosine.
        step_size: The first size of a trial's offset. It adapts, within [0.05, 2].
        trials: ``"neurons"`` moves one neuron at a time; ``"directions"`` moves a whole layer along
            random orthogonal directions; ``"auto"`` chooses for each layer by cost.
        directions: How many directions, a power of two.
        weight_fit: A rule of `fit_weights`: by default ``"delta"``, or on recurrent networks
            ``"least_squares"``.
        ridge: The damping of least squares: by default 0.1, or 1 on a stream.
        discount: On sequences, the credit that a trial gets for the loss one tick later.

    >>> method = ja.neuron_search(learning_rate=1e-2, trials="directions")
    """
    directions = whole_number(directions, "directions", 1, 4096)
    if directions & (directions - 1):
        raise ValueError(f"directions must be a power of two, got {directions}")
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
    )
