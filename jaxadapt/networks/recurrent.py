"""The fully connected network: ``rho_t = [alpha_(t-1), input_t] w + b`` and ``alpha = f(rho)``."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxadapt import noise, storage
from jaxadapt.arguments import whole_number
from jaxadapt.networks import activations, padding
from jaxadapt.networks.activations import Activation, Function
from jaxadapt.networks.base import Layer, Pattern, Trace, at_own_precision
from jaxadapt.networks.built_in import BuiltIn, Initialiser, affine, check_initialiser, random_layer
from jaxadapt.networks.taps import Tap
from jaxadapt.trees import Tree, is_traced, plain

# A held pattern has few ticks in which to mix. On a sequence, a gain below 1 lets old inputs fade.
_HELD_GAIN, _SEQUENCE_GAIN = 1.5, 0.9
# With no bias, a tanh network is an odd function, and starts blind to any even part of the target.
_BIAS = 0.35
# A delay line keeps the past far longer than a rotation, if small biases keep it nearly linear.
_LINE_GAIN, _HEAD_GAIN, _LINE_BIAS, _SHORTEST_LINE = 1.05, 0.7, 0.1, 8


def _orthogonalise(rows: Array) -> Array:
    """Gram-Schmidt. Mapped over restarts, LAPACK's QR can hang on a CPU with few cores."""

    def add(index: Array, done: Array) -> Array:
        row = rows[index]
        for _ in range(2):  # The second pass removes the rounding errors of the first.
            row -= (done @ row) @ done
        return done.at[index].set(row / jnp.sqrt(row @ row))

    return lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))


@dataclasses.dataclass(frozen=True)
class Recurrent(BuiltIn):
    """See `recurrent`."""

    inputs: int
    neurons: int
    outputs: int
    activation: Activation
    ticks: int | None
    warm_up: int = dataclasses.field()  # With no default, though the base class has one.
    external: tuple[int, ...] | None
    readout: bool
    initialiser: Initialiser | None = None
    recurrent = True

    @property
    def sequential(self) -> bool:  # type: ignore[override]
        """Whether a pattern is a sequence."""
        return self.ticks is None

    @property
    def ndim(self) -> int:  # type: ignore[override]
        """The rank of one pattern."""
        return 2 if self.sequential else 1

    @property
    def first_input_row(self) -> int | None:
        """The rows for the input come after those for the neurons."""
        return self.neurons if self.external is None else None

    @property
    def has_linear_output(self) -> bool:
        """Whether a linear layer reads the neurons."""
        return self.readout

    @property
    def suits_neuron_search(self) -> bool:
        """One pair of trials serves every neuron and tick."""
        return True

    def init(self, key: Array) -> list[Layer]:
        """Draw first weights, in which the neurons form delay lines or rotate their activity."""
        first, second = (noise.derive(noise.as_key(key), index) for index in range(2))
        readout = [
            random_layer(second, self.neurons, self.outputs, self.initialiser)
        ] * self.readout
        if self.initialiser is not None:
            rows = self.neurons + self.inputs * (self.external is None)
            return [random_layer(first, rows, self.neurons, self.initialiser), *readout]
        weighted = self.external is None and self.readout
        lines = self.sequential and weighted and self.neurons >= _SHORTEST_LINE * self.inputs
        weights, spread = self._delay_lines() if lines else self._rotation(noise.derive(first, 0))
        bias = spread * noise.normal(noise.derive(first, 1), (self.neurons,), float)
        return [{"w": weights, "b": bias}, *readout]

    def _delay_lines(self) -> tuple[Array, float]:
        """Each input heads a line in which every neuron repeats the one before, a tick later."""
        shift, heads = jnp.eye(self.neurons, k=self.inputs), jnp.eye(self.inputs, self.neurons)
        return jnp.concatenate([_LINE_GAIN * shift, _HEAD_GAIN * heads]), _LINE_BIAS

    def _rotation(self, key: Array) -> tuple[Array, float]:
        """A random orthogonal block, and normal weights from the input."""
        first, second = (noise.derive(key, index) for index in range(2))
        rotation = _orthogonalise(random_layer(first, self.neurons, self.neurons)["w"])
        gain = _SEQUENCE_GAIN if self.sequential else _HELD_GAIN
        blocks = [gain * rotation]
        if self.external is None:
            blocks.append(random_layer(second, self.inputs, self.neurons)["w"])
        return jnp.concatenate(blocks), _BIAS

    def _start(self, pattern: Pattern) -> Array:
        at_rest = jnp.zeros(self.neurons, pattern.x.dtype)
        return at_rest if pattern.activity is None else pattern.activity

    def _signals(self, x: Array) -> Array:
        return x if self.ticks is None else jnp.tile(x, (self.ticks, 1))

    def _seen(self, activity: Array, signal: Array) -> Array:
        """What the neurons' weights multiply."""
        return jnp.concatenate([activity, signal], -1) if self.external is None else activity

    def _read(self, activities: Array) -> Array:
        """The activities that give an output: at every tick, or at a held pattern's last."""
        return activities if self.sequential else activities[-1]

    def run(
        self, params: list[Layer], pattern: Pattern, tap: Tap | None = None
    ) -> tuple[Array, Array]:
        """The output for one pattern, and the activity after each tick."""
        tap = tap or Tap()

        def tick(before: Array, now: tuple[Array, Array | None]) -> tuple[Array, Array]:
            signal, goes_on = now
            pre_activation = affine(params[0], self._seen(before, signal))
            if self.external is not None:
                pre_activation = pre_activation.at[np.array(self.external)].add(signal)
            activity = self.activation.activity(tap(pre_activation))
            return activity if goes_on is None else jnp.where(goes_on, activity, before), activity

        # Padding runs the last tick again and again, so that it cannot overflow.
        length, signals = pattern.length, self._signals(pattern.x)
        goes_on = None if length is None else padding.within(length - 1, len(signals))
        _, activities = tap.scan(tick, self._start(pattern), (signals, goes_on))
        read = self._read(activities)
        if not self.readout:
            return read[..., -self.outputs :], activities
        read_out = functools.partial(affine, params[1])
        return tap((jax.vmap(read_out) if self.sequential else read_out)(read)), activities

    def forward(self, params: list[Layer], pattern: Pattern, tap: Tap) -> Array:
        """The output for one pattern."""
        return self.run(params, pattern, tap)[0]

    def apply_to_each(self, params: Tree, sequences: Any) -> list[Array]:
        """No tick depends on later ones, so all run together, padded."""
        x, lengths = padding.pad(sequences, "x")
        if len(self.arrange(x.shape)) < 3:
            raise ValueError(f"each sequence of x needs the shape (ticks, {self.inputs})")
        outputs = self.apply(params, x)
        on_device = isinstance(outputs, Array) and not is_traced(outputs)
        rows: Any = np.asarray(outputs) if on_device else outputs  # JAX compiles each slice.
        cut = [rows[number, :length] for number, length in enumerate(lengths)]
        return jax.device_put(cut) if on_device else cut

    def resume(
        self, params: list[Layer], x: ArrayLike, activity: Array | None = None
    ) -> tuple[Array, Array]:
        """Run one pattern on from ``activity``; return the output and the activity at its end."""
        self.check_params(params)
        return at_own_precision(lambda: self._resume(params, x, activity), params, (x, activity))

    def _resume(
        self, params: list[Layer], x: ArrayLike, activity: Array | None
    ) -> tuple[Array, Array]:
        x = jnp.asarray(plain(x), self.input_dtype(params, None))
        x = x.reshape(self.arrange(x.shape))
        if x.ndim != self.ndim:
            raise ValueError(f"resume takes one pattern, not {x.shape}; map it with jax.vmap")
        if activity is not None:
            activity = jnp.asarray(activity, x.dtype)
            if activity.shape != (self.neurons,):
                raise ValueError(f"activity must have shape {(self.neurons,)}: {activity.shape}")
        output, activities = self.run(params, Pattern(x, activity=activity))
        return output, activities[-1]

    def layer_inputs(self, pattern: Pattern, trace: Trace) -> list[Array]:
        """The last activity and the input at each tick, then the activity that is read out."""
        activities = jax.vmap(self.activation.activity)(trace.pre_activations[0][0])
        before = jnp.concatenate([self._start(pattern)[None], activities[:-1]])
        seen = self._seen(before, self._signals(pattern.x))
        return [seen, self._read(activities)] if self.readout else [seen]

    def backward(self, params: list[Layer], trace: Trace, error: Array) -> Tree:
        """The delta rule through time: ``delta_t = f'(rho_t) (error_t + w delta_(t+1))``."""
        [pre_activations] = trace.pre_activations[0]
        if self.readout:
            arriving = error @ params[1]["w"].astype(error.dtype).T
        else:
            unread = jnp.zeros((*error.shape[:-1], self.neurons - self.outputs), error.dtype)
            arriving = jnp.concatenate([unread, error], -1)
        if not self.sequential:
            arriving = jnp.zeros_like(pre_activations).at[-1].set(arriving)
        weights = params[0]["w"][: self.neurons].astype(error.dtype)

        def tick(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            pre_activation, direct = now
            delta = self.activation.pull_back(pre_activation, direct + weights @ later)
            return delta, delta

        after = jnp.zeros_like(arriving[0])
        _, deltas = lax.scan(tick, after, (pre_activations, arriving), reverse=True)
        return [[deltas], error] if self.readout else [[deltas]]

    def is_smooth(self) -> bool:
        """Whether the activation is not a step."""
        return self.activation.is_smooth(jnp.zeros(self.neurons))


def recurrent(
    inputs: int,
    neurons: int,
    outputs: int,
    activation: Function = activations.tanh,
    ticks: int | None = None,
    *,
    warm_up: int = 0,
    external: Sequence[int] | None = None,
    readout: bool = True,
    initialiser: Initialiser | None = None,
) -> Recurrent:
    """A network in which every neuron feeds every neuron, starting from rest.

    Its parameters are ``[neurons, readout]``, each ``{"w": ..., "b": ...}``. The neurons' weights
    have a row for each neuron, then one for each input. ``net.resume`` carries the state on.

    Args:
        inputs: The width of the input.
        neurons: The number of neurons.
        outputs: The width of the output.
        activation: Any function of the vector of pre-activations.
        ticks: Hold each pattern for this many ticks and read the last. With ``None`` a pattern is a
            sequence ``(time, inputs)``, with an output at each tick. Sequences of unequal lengths
            come as a list. With one target for a whole sequence, its last tick is scored.
        warm_up: The loss ignores this many first ticks of a sequence.
        external: For each input, the neuron that it goes to unweighted, as in the 1999 paper.
        readout: Whether a linear layer reads the neurons. If not, the outputs are the activities of
            the last ``outputs`` neurons, as in the paper.
        initialiser: As in `mlp`. By default the neurons start as delay lines or as a rotation.

    >>> net = ja.recurrent(2, 16, 1)
    >>> net.apply(net.init(jax.random.key(0)), jnp.ones((5, 30, 2))).shape
    (5, 30, 1)
    """
    inputs, neurons = whole_number(inputs, "inputs"), whole_number(neurons, "neurons")
    if warm_up and ticks is not None:
        raise ValueError("warm_up is for sequences; leave it out, or pass ticks=None")
    if external is not None:
        external = tuple(whole_number(n, "each of external", 0, neurons - 1) for n in external)
        if len(external) != inputs:
            raise ValueError(f"external must name a neuron for each of the {inputs} inputs")
    return Recurrent(
        inputs,
        neurons,
        whole_number(outputs, "outputs", 1, None if readout else neurons),
        activations.activation(activation),
        None if ticks is None else whole_number(ticks, "ticks"),
        whole_number(warm_up, "warm_up", 0),
        external,
        bool(readout),
        check_initialiser(initialiser),
    )


storage.register(Recurrent, "recurrent", whole=True)
