"""The fixed workloads. Any change to them needs a new `VERSION`."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxadapt.core import Method
from jaxadapt.methods.backprop import backprop
from jaxadapt.methods.neurons.search import neuron_search
from jaxadapt.methods.weights.search import weight_search

VERSION = 1

METHODS: dict[str, Callable[[], Method]] = {
    "weight_search": weight_search,
    "neuron_search": neuron_search,
    "backprop": backprop,
}


class Workload(NamedTuple):
    """One call of `fit`: a tanh network learns a random teacher's outputs, by squared error."""

    method: str
    sizes: tuple[int, ...]
    rows: int
    batch_size: int
    restarts: int
    steps: int

    @property
    def name(self) -> str:
        """The method, the network and the number of restarts."""
        return f"{self.method} {'-'.join(map(str, self.sizes))} x{self.restarts}"

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Patterns and targets. NumPy promises never to change ``RandomState``'s stream."""
        inputs, outputs, draw = self.sizes[0], self.sizes[-1], np.random.RandomState(0).normal
        x = draw(size=(self.rows, inputs))
        y = np.tanh(x @ draw(0, inputs**-0.5, (inputs, 16))) @ draw(0, 0.25, (16, outputs))
        return x.astype(np.float32), y.astype(np.float32)

    @property
    def _weights(self) -> list[int]:
        return [inputs * neurons for inputs, neurons in itertools.pairwise(self.sizes)]

    @property
    def step_flops(self) -> int:
        """The matrix products that no step can avoid. Trials and activations are not counted."""
        forward = sum(self._weights)
        update = 0 if self.method == "weight_search" else forward
        backward = sum(self._weights[1:]) if self.method == "backprop" else 0
        return 2 * self.batch_size * (forward + update + backward)

    @property
    def step_numbers(self) -> int:
        """How many numbers a step reads and writes: the weights, and Adam's two moments."""
        copies = 1 if self.method == "weight_search" else 3
        return 2 * copies * (sum(self._weights) + sum(self.sizes[1:]))


QUICK = (
    Workload("weight_search", (4, 8, 1), 16, 16, 1024, 1000),
    Workload("weight_search", (16, 32, 4), 64, 64, 128, 300),
    Workload("neuron_search", (64, 64, 10), 2048, 64, 16, 100),
    Workload("neuron_search", (784, 128, 10), 4096, 512, 1, 100),
    Workload("backprop", (64, 64, 10), 2048, 64, 16, 100),
    Workload("backprop", (784, 128, 10), 4096, 512, 1, 100),
)

_FURTHER = (
    Workload("weight_search", (4, 8, 1), 16, 16, 1, 100_000),
    Workload("weight_search", (4, 8, 1), 16, 16, 32_768, 200),
    Workload("weight_search", (64, 64, 10), 256, 256, 16, 300),
    Workload("neuron_search", (64, 64, 10), 2048, 64, 1, 1000),
    Workload("neuron_search", (256, 512, 512, 10), 4096, 256, 1, 10),
    Workload("backprop", (64, 64, 10), 2048, 64, 1, 1000),
    Workload("backprop", (256, 512, 512, 10), 4096, 256, 1, 100),
)

FULL = tuple(sorted(QUICK + _FURTHER, key=lambda one: (list(METHODS).index(one.method), *one[1:])))
