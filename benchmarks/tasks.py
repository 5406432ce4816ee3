"""The problems that the benchmarks share."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_iris

import jaxadapt as ja


class Regression(NamedTuple):
    """Squared error of a tanh network with one hidden layer, and the loss that solves it."""

    name: str
    sizes: tuple[int, int, int]
    x: np.ndarray
    y: np.ndarray
    target: float

    def search(self, key, **options):
        """Our side of a race; by default with `ja.weight_search`."""
        options = {"method": ja.weight_search()} | options
        return ja.fit(key, ja.mlp(self.sizes), self.x, self.y, **options)

    def start(self, key):
        """A peer's start: the same law as ours, as one vector."""
        layers = ja.mlp(self.sizes).init(key)
        return jnp.concatenate([layer[name].ravel() for layer in layers for name in "wb"])

    def loss(self, vector):
        """A peer's objective, in JAX or NumPy. Patterns go last, which vectorises best."""
        xp = vector.__array_namespace__()
        inputs, hidden, outputs = self.sizes
        cut = (inputs + 1) * hidden
        first, second = vector[:cut].reshape(-1, hidden), vector[cut:].reshape(-1, outputs)
        values = xp.tanh(first[:-1].T @ self.x.T + first[-1][:, None])
        errors = second[:-1].T @ values + second[-1][:, None] - self.y.T
        return xp.sum(errors**2) / (2 * len(self.x))


class Function(NamedTuple):
    """A function of a vector, with the same members as `Regression`."""

    name: str
    loss: Callable[[Any], Any]
    start: Callable[[Any], Any]
    target: float

    def search(self, key, **options):
        """Our side of a race."""
        return ja.minimize(key, self.loss, self.start, **options)


def parity():
    """The product of four signs, on a 4-8-1 network."""
    x = np.array(list(itertools.product([-1, 1], repeat=4)), np.float32)
    return Regression("parity", (4, 8, 1), x, x.prod(1, keepdims=True), 1e-3)


def iris():
    """Standardised iris with one-hot targets, on a 4-8-3 network."""
    x, labels = load_iris(return_X_y=True)
    x = ((x - x.mean(0)) / x.std(0)).astype(np.float32)
    return Regression("iris", (4, 8, 3), x, np.eye(3, dtype=np.float32)[labels], 0.02)


def sine():
    """sin 3x at 64 points of [-2, 2], on a 1-16-1 network."""
    x = np.linspace(-2, 2, 64, dtype=np.float32)[:, None]
    return Regression("sine", (1, 16, 1), x, np.sin(3 * x), 1e-3)


def rosenbrock(size=20):
    """Rosenbrock's valley, from N(0, 0.01)."""

    def loss(point):
        return (100 * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2).sum()

    return Function("Rosenbrock", loss, lambda key: 0.1 * jax.random.normal(key, (size,)), 1.0)


def accuracy(net, params, x, y):
    """The share of patterns whose largest output is at their label."""
    return (net.apply(params, x).argmax(-1) == y).mean()
