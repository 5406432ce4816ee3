"""Search over the pre-activations, then the delta rule: the second method of 1999, made fast.

1. `trials` find, for each pattern, which way each pre-activation rho should move.
2. `weight_fit` turns those moves into a change of the weights.
3. An optimizer applies it. Adam's first moment is the exponential-average forecast.
"""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxadapt import noise
from jaxadapt.methods import descent, reach, through_time, trials, whitening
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
from jaxadapt.methods.whitening import Whitening
from jaxadapt.networks.base import BuiltIn, Trace, whole_number
from jaxadapt.networks.layered import Layered
from jaxadapt.networks.recurrent import Recurrent
from jaxadapt.tracing.dataflow import has_derivative
from jaxadapt.trees import Tree, record, static, working_dtype

_ADAM_RATE = 3e-3
_RIDGE, _STREAM_RIDGE = 0.1, 1.0
_ADAPTATION, _MOST_STEP = 0.2, 2.0


class State(NamedTuple):
    """The weights, their optimizer, and each site's step size."""

    point: Tree
    descent: Descent
    step_sizes: Array
    whitening: Whitening | None


class Tuning(NamedTuple):
    """How a site's step size adapts."""

    informative: float
    """The share of pairs whose two losses should differ."""
    least: float


# Where the loss is smooth, ties come from inactive neurons, and larger steps would only bias.
_SMOOTH = Tuning(0.01, 0.05)
_STEPPED = Tuning(0.3, 0.05)
# With all neurons moving at once some step always flips, so the share alone would mislead.
_STEPPED_TOGETHER = Tuning(0.3, 0.3)


@record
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

    def _through_time(self) -> through_time.ThroughTime:
        """The same settings, for a recurrent network."""
        numbers = self.learning_rate, self.step_size, self.discount
        return through_time.ThroughTime(
            *numbers, self.optimizer, self.decay, self.weight_fit, self.ridge
        )

    def init(self, point: Tree, problem: Problem) -> Any:
        """Refuse a network that is not properly tapped."""
        batch = problem.patterns()
        if isinstance(batch.model.net, Recurrent):
            return self._through_time().init(point, problem)
        if self.weight_fit not in (None, "delta") and not isinstance(batch.model.net, BuiltIn):
            raise ValueError("weight_fit needs ja.mlp or ja.recurrent; leave it out for your model")
        sites = len(reach.trained_sites(batch, point))
        step_sizes = jnp.full(sites, self.step_size, working_dtype(point))
        fits = self.weight_fit is None and problem.horizon is not None
        leading = whitening.init(batch, point) if self.whiten and fits else None
        return State(point, descent.init(self.optimizer or optax.adam, point), step_sizes, leading)

    def step(self, key: Array, state: Any, problem: Problem) -> tuple[Any, Info]:
        """Search the batch's pre-activations, and move the weights towards what was found."""
        if isinstance(state, through_time.State):
            return self._through_time().step(key, state, problem)
        batch, dtype = problem.patterns(), state.step_sizes.dtype
        params = batch.params(state.point)
        trace = batch.trace(params)
        searches = [
            self._search(
                noise.derive(key, site), batch, params, trace, site, state.step_sizes[site]
            )
            if trained
            else _unsearched(trace, site, dtype)
            for site, trained in enumerate(reach.trained_sites(batch, state.point))
        ]
        structure = jax.tree.structure(trace.pre_activations)
        deltas = jax.tree.unflatten(structure, [found.slopes for found, _ in searches])

        rule = self.weight_fit or "delta"
        ridge = self.ridge
        if ridge is None:
            ridge = _STREAM_RIDGE if problem.horizon is None else _RIDGE
        update = delta_rule(batch, state.point, trace, deltas, rule, ridge)
        update = whitening.apply(state.whitening, update)

        size = descent.largest(update)
        scale = jnp.maximum(size, state.descent.scale)
        first_rate = np.array(_ADAM_RATE) if self.learning_rate is None else self.learning_rate
        rate = descent.current_rate(first_rate, self.decay, problem, dtype)
        optimizer = self.optimizer or optax.adam
        new = descent.descend(optimizer, rate, state.point, update, state.descent, scale)

        lacking = jnp.stack([tuning.informative - found.informative for found, tuning in searches])
        least = jnp.array([tuning.least for _, tuning in searches], dtype)
        step_sizes = jnp.clip(state.step_sizes * jnp.exp(_ADAPTATION * lacking), least, _MOST_STEP)

        loss = batch.mean_score(trace.output)
        diverged = ~(jnp.isfinite(loss) & jnp.isfinite(size))
        cost = problem.cost * (1 + sum(found.evaluations for found, _ in searches))
        return State(*new, step_sizes, state.whitening), Info(loss, size > 0, diverged, cost)

    def _search(
        self, key: Array, batch: Batch, params: Tree, trace: Trace, site: int, step_size: Array
    ) -> tuple[Findings, Tuning]:
        """Search one site, in the cheapest good way."""
        net, arguments = batch.model.net, (batch, params, trace, site, step_size)
        shape = jax.tree.leaves(trace.pre_activations)[site].shape[1:]
        stepped = reach.is_stepped(batch, params, site)
        output, target = trace.output[0], batch.rows.targets[0]
        smooth = not stepped and has_derivative(lambda o: batch.model.score(o, target), output)
        tuning = _SMOOTH if smooth else _STEPPED
        dtype, neurons, discount = step_size.dtype, math.prod(shape), None

        def sweeps(neurons: int) -> bool:
            budget = self.directions or trials.direction_count(1)
            return trials.sweeps(net, site, neurons, self.trials, budget, stepped)

        if sweeps(neurons):
            if isinstance(net, Layered) and net.has_shortcut(site):
                return trials.by_rank_one(key, *arguments), tuning
            return trials.one_at_a_time(*arguments), tuning
        if net.sequential and len(shape) > 1 and shape[0] == len(output):
            neurons, discount = neurons // shape[0], jnp.asarray(self.discount, dtype)
        if sweeps(neurons):
            directions = jnp.eye(neurons, dtype=dtype)
        else:
            count = self.directions or trials.direction_count(neurons)
            directions = noise.hadamard(count, neurons, dtype)
            tuning = _STEPPED_TOGETHER if stepped else tuning
        return trials.along_directions(key, *arguments, directions, discount), tuning


def _unsearched(trace: Trace, site: int, dtype: Any) -> tuple[Findings, Tuning]:
    """A site that only frozen leaves feed."""
    slopes = jnp.zeros_like(jax.tree.leaves(trace.pre_activations)[site], dtype)
    return Findings(slopes, jnp.ones((), dtype), 0), _SMOOTH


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
        learning_rate: The first rate, or a function of the step number. By default Adam's 3e-3. On
            `recurrent` networks it is how far a step moves the pre-activations, by default about
            0.025; docs/recurrent.md says how it and the other settings adapt there.
        optimizer: An optax factory that takes the rate. It sees updates scaled to a size near 1.
        decay: Whether, in `fit`, the rate falls to zero along a cosine.
        step_size: The first size of a trial's offset. It adapts, within [0.05, 2].
        trials: ``"neurons"`` moves one neuron at a time; ``"directions"`` moves a whole layer along
            random orthogonal directions; ``"auto"`` chooses for each layer by cost.
        directions: How many directions, a power of two. By default one for every 16 neurons of a
            layer, from 32 to 1,024.
        weight_fit: A rule of `fit_weights`: by default ``"delta"``, or on recurrent networks
            ``"least_squares"``.
        ridge: The damping of least squares: by default 0.1, or 1 on a stream.
        whiten: Whether, in `fit` with at least 128 inputs and batches of 256, the first layer's
            update is damped along the directions in which the inputs vary most.
        discount: On sequences, the credit that a trial gets for the loss one tick later. Raise it
            to 0.97 for delays of about 20 ticks.

    >>> method = ja.neuron_search(learning_rate=1e-2, trials="directions")
    """
    directions = None if directions is None else whole_number(directions, "directions", 1, 4096)
    if directions and directions & (directions - 1):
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
        bool(whiten),
    )
