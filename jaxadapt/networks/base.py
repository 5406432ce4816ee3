"""What every network offers. Each hook's default works through taps, on any model."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxadapt.engines.jaxpr import cache
from jaxadapt.engines.jaxpr.downstream import Downstream
from jaxadapt.engines.jaxpr.guards import Guarded
from jaxadapt.engines.scalars import scalarised
from jaxadapt.networks import padding
from jaxadapt.networks.taps import Known, RecordingTap, Tap
from jaxadapt.trees import Tree, is_array, is_traced, plain, working_dtype

if TYPE_CHECKING:
    from jaxadapt.networks.batch import Batch

Layer = dict[str, Array]
"""``{"w": (inputs, neurons), "b": (neurons,)}``."""


class Pattern(NamedTuple):
    """One input, or a batch of them, with whatever else the forward pass depends on."""

    x: Array
    key: Array | None = None
    """For dropout."""
    activity: Array | None = None
    """Where a recurrent network starts from."""
    length: Array | None = None
    """How many of a sequence's ticks are not padding."""


class Trace(NamedTuple):
    """One forward pass."""

    output: Array
    pre_activations: Tree
    """An array (a *site*) for each tap, offsets included."""


class Network(abc.ABC):
    """A model that jaxadapt can train. Users need only `init` and `apply`."""

    ndim: int
    """The rank of one pattern."""
    sequential = False
    """Whether the output's first axis is time, over which the loss is averaged."""
    warm_up = 0
    """How many first ticks of a sequence the loss ignores."""
    recurrent = False
    """Whether one layer feeds itself at every tick, and the rest only read it."""
    has_known_leaves = False
    """Whether its parameters are dense layers alone, which one learning rate suits."""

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

    def apply(self, params: Tree, x: ArrayLike | Sequence[ArrayLike]) -> Any:
        """The output for one pattern, or for a batch of patterns along leading axes.

        A list of sequences of unequal lengths gives a list.
        """
        self.check_params(params)
        if self.sequential and padding.is_ragged(x := padding.listed(x)):
            return self.apply_to_each(params, x)
        x = plain(x)
        x = x if isinstance(x, Array) else np.asarray(x)
        x = x.reshape(self.arrange(x.shape))
        return at_own_precision(lambda: _apply(self, params, self.read(params, x)), params, x)

    def apply_to_each(self, params: Tree, sequences: Any) -> list[Array]:
        """The outputs for sequences of unequal lengths. Those of one length run together."""
        groups: dict[int, list[int]] = {}
        for number, sequence in enumerate(sequences):
            groups.setdefault(len(sequence), []).append(number)
        outputs: dict[int, Array] = {}
        for numbers in groups.values():
            x, _ = padding.pad([sequences[number] for number in numbers], "x")
            outputs.update(zip(numbers, self.apply(params, x), strict=True))
        return [outputs[number] for number in range(len(sequences))]

    def read(self, params: Tree, x: Any) -> Array:
        """An input in the dtype in which the network reads it."""
        return jnp.asarray(x.astype(self.input_dtype(params, x.dtype), copy=False))

    def trace(self, params: Tree, pattern: Pattern, offsets: Tree = None) -> Trace:
        """Run one pattern, adding ``offsets`` at the taps."""
        tap = RecordingTap(offsets, pattern.key)
        return Trace(self.forward(params, pattern, tap), tap.records)

    def respond(
        self, params: Tree, pattern: Pattern, trace: Trace, site: int, offset: Array
    ) -> Array:
        """The output when one site is moved by ``offset``. Earlier ones are read from ``trace``."""
        offsets: list[Tree] = []
        for entry in trace.pre_activations:  # An array, or the sites of a scan.
            sites, structure = jax.tree.flatten(entry)
            moves = [offset if n == site else None for n in range(len(sites))]
            if is_array(entry) and site >= 0:
                offsets.append(Known(entry if site else entry + offset.astype(entry.dtype)))
            else:
                offsets.append(jax.tree.unflatten(structure, moves))
            site -= len(sites)
        return self.trace(params, pattern, offsets).output

    # Sweeping a site, one neuron at a time.

    def sweep_work(self, site: int, neurons: int, stepped: bool) -> float:
        """What a sweep costs, in trials of the whole site. Smooth sites gain more by exactness."""
        return neurons if stepped else neurons / 2

    def trial_loss(self, loss: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """The loss of one trial, in the form that is fastest to map over very many."""
        return lambda offset: scalarised(Downstream.of(loss, offset))(offset)

    def trial_width(self, site: int) -> int | None:
        """How many numbers a trial at a site holds, if fewer than a whole forward pass."""
        return None

    def shortcut(self, params: Tree, pattern: Pattern, trace: Trace, site: int) -> Shortcut | None:
        """A way to try all of a site's neurons for about the cost of one."""
        zeros = jnp.zeros_like(jax.tree.leaves(trace.pre_activations)[site])
        if zeros.ndim != 1:
            return None
        whole = Downstream.of(functools.partial(self.respond, params, pattern, trace, site), zeros)
        if (found := whole.around_a_matrix(len(zeros))) is None:
            return None
        activity, weights, onward = found
        following = jnp.tensordot(activity(zeros), weights, 1)
        width = max(following.size, onward.widest)
        work = len(zeros) * (following.size + onward.operations) / whole.operations
        return Shortcut(
            lambda step: activity(zeros + step), weights, following, onward, work, width
        )

    # Going backward, and updating the weights.

    def loss_and_gradient(self, batch: Batch, point: Tree) -> tuple[Array, Tree]:
        """A batch's mean loss and its gradient."""
        return jax.value_and_grad(batch.loss_at)(point)

    def is_smooth(self) -> bool | None:
        """Whether an error can pass back to every weight; ``None`` if only the jaxpr can tell."""
        return None

    def layer_inputs(self, pattern: Pattern, trace: Trace) -> list[Array]:
        """What each layer's weights multiplied, with a leading axis of ticks if its site has."""
        raise ValueError(
            "weight_fit and classic.neuron_search need ja.mlp or ja.recurrent; for your model, use "
            "ja.neuron_search() and leave weight_fit out"
        )

    def update_weights(self, batch: Batch, point: Tree, trace: Trace, deltas: Tree) -> Tree:
        """The delta rule: the transpose of whatever linear map feeds each tap."""

        def sites(point: Tree, pattern: Pattern) -> Tree:
            tap = RecordingTap(key=pattern.key, cut=True)
            self.forward(batch.params(point), pattern, tap)
            return tap.records

        rows = batch.rows
        records, transpose = jax.vjp(lambda p: jax.vmap(sites, (None, 0))(p, rows.patterns), point)
        means = jax.tree.map(lambda delta: rows.weigh(delta) / rows.size, deltas)
        return transpose(optax.tree.cast_like(means, records))[0]

    # Rescaling, and what else only some networks know of themselves.

    @property
    def first_input_row(self) -> int | None:
        """From which row on the first layer's weights multiply the input, if that is known."""
        return None

    @property
    def has_linear_output(self) -> bool:
        """Whether the output is known to be the last layer's pre-activation, and feed nothing."""
        return False

    def rescale(self, params: Tree, x: Any, y: Any) -> Tree:
        """The same network for raw data, given the ``(shift, scale)`` of its inputs and outputs."""
        return params

    def with_guards(self) -> Network:
        """The same network, safe to map over patterns though a ``cond`` in it guards a loop."""
        return self

    def check_params(self, params: Tree, trained: bool = False) -> None:  # noqa: B027
        """Refuse the weights of another network, which could otherwise give plausible outputs."""

    def example(self) -> np.ndarray:
        """A pattern of the right shape."""
        raise TypeError("a model from ja.network needs init(key, example=x[0])")


class Shortcut(NamedTuple):
    """One pattern's trials at a site where moving a neuron changes only its own activity.

    That changes the next layer by a multiple of the neuron's own row of weights, so a sweep of all
    the neurons costs no more than one matrix product.
    """

    activity: Callable[[Any], Array]
    """Of each neuron, when it is moved by a step."""
    weights: Array
    following: Array
    """The next layer's pre-activation."""
    onward: Callable[[Array], Array]
    """The output, from that."""
    work: float
    """What the sweep costs, in trials of the whole site."""
    width: int
    """How many numbers one trial holds."""

    def changes(self, step: Array) -> Array:
        """How each neuron's activity answers a step of its own."""
        return self.activity(step) - self.activity(0.0)

    def score_each(self, changes: Array, score: Callable[[Array], Array]) -> Array:
        """A score of the output, when each activity in turn is changed by so much."""

        def respond(change: Array, row: Array) -> Array:
            return score(self.onward(self.following + change * row))

        # The barrier makes XLA really transpose, so that the loop over neurons reads in order.
        columns = jnp.moveaxis(self.weights.astype(changes.dtype), 0, -1)
        return jax.vmap(scalarised(respond), (0, -1))(changes, lax.optimization_barrier(columns))


def at_own_precision(compute: Callable[[], Tree], params: Tree, x: Any) -> Tree:
    """Float64 weights, which may be far from unit size, are applied in float64 even if x64 is off.

    The result is then NumPy's, as JAX could not go on with it.
    """
    wide = any(is_array(leaf) and leaf.dtype == np.float64 for leaf in jax.tree.leaves(params))
    if not wide or jax.enable_x64.value or is_traced((params, x, jnp.zeros(()))):
        return compute()
    with jax.enable_x64():
        return jax.tree.map(np.asarray, compute())


@cache.jitted
def _apply(net: Network, params: Tree, x: Array) -> Array:
    def of_one(one: Array) -> Array:
        return net.forward(params, Pattern(one), Tap())

    forward: Callable[..., Array] = of_one
    for _ in range(x.ndim - net.ndim):
        forward = jax.vmap(Guarded(forward))
    return forward(x)
