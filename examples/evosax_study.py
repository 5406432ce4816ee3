"""Race evosax against weight search, on the same tasks, seeds and budget of evaluations."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from evosax import algorithms

import jaxadapt as ja

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8))).Q.astype(np.float32)


class Generation(NamedTuple):
    strategy: Any
    """evosax's own state."""
    population: jax.Array
    losses: jax.Array


class Evosax(ja.BlackBox):
    """A strategy of evosax that has a mean and a ``std_init``.

    A step scores one member of a generation, so it costs one evaluation, as weight search's does.
    """

    algorithm: Callable = algorithms.CMA_ES
    population_size: int = 16
    std: float = 0.3

    def _strategy(self, point):
        strategy = self.algorithm(self.population_size, point)
        return strategy, strategy.default_params.replace(std_init=self.std)

    def init(self, point, problem):
        state = super().init(point, problem)
        strategy, params = self._strategy(state.point)
        # The key is unused by a strategy whose first mean is given.
        first = strategy.init(jax.random.key(0), state.point, params)
        population = jnp.tile(state.point, (self.population_size, 1))
        losses = jnp.zeros(self.population_size, state.loss.dtype)
        return state._replace(memory=Generation(first, population, losses))

    def ask(self, key, state, problem):
        strategy, params = self._strategy(state.point)
        member, (ask_key, tell_key) = problem.time % self.population_size, jax.random.split(key)

        def draw(old):
            population, new = strategy.ask(ask_key, old.strategy, params)
            return Generation(new, population, old.losses)

        generation = jax.lax.cond(member == 0, draw, lambda old: old, state.memory)
        return ja.Trial(generation.population[member], memory=(generation, tell_key))

    def tell(self, state, trial, loss, problem):
        strategy, params = self._strategy(state.point)
        member, (generation, key) = problem.time % self.population_size, trial.memory
        generation = generation._replace(losses=generation.losses.at[member].set(loss))

        def update(old):
            new, _ = strategy.tell(key, old.population, old.losses, old.strategy, params)
            return old._replace(strategy=new)

        is_last = member == self.population_size - 1
        generation = jax.lax.cond(is_last, update, lambda old: old, generation)
        # A noisy task is judged at the current point, and any other at the best one tried.
        mean = generation.strategy.mean
        point = jnp.where(self.allows(mean, problem), mean, state.point)
        return state._replace(point=point, loss=loss, memory=generation)


def rosenbrock(w):
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def rastrigin(w):
    """Rotated, so that no method gains by moving along the axes."""
    z = ROTATION @ w
    return jnp.sum(z**2 + 10 - 10 * jnp.cos(2 * jnp.pi * z))


def start(key):
    return jax.random.uniform(key, (8,), minval=-2, maxval=2)


BITS = np.array(list(itertools.product([-1.0, 1.0], repeat=4)))
TASKS = {
    "Rosenbrock": ja.objective(rosenbrock, start),
    "Rastrigin": ja.objective(rastrigin, start),
    "parity": ja.supervised(ja.mlp([4, 8, 1]), BITS, BITS.prod(1)),
}


def main(seeds=64, steps=5000, names=tuple(TASKS), path="race.png"):
    methods = {
        "weight search": ja.weight_search(),
        "CMA-ES": ja.grid(Evosax, std=[0.1, 0.3, 1.0]),
    }
    tasks = {name: TASKS[name] for name in names}
    suite = ja.study(jax.random.key(0), tasks, methods, seeds=seeds, steps=steps, target=1e-3)
    print(suite, suite.summary(), suite.compare("weight search", "CMA-ES"), sep="\n\n")
    suite.plot("curves").savefig(path, dpi=110)
    return suite


if __name__ == "__main__":
    main()
