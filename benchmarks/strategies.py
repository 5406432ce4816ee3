"""evosax's strategies on many restarts, as fast as we can make them go."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax import algorithms

from benchmarks.timing import side_by_side
from jaxadapt.engines.choice import cores
from jaxadapt.engines.compiler import CPU_OPTIONS


class Setting(NamedTuple):
    """A strategy of evosax, its population and its first standard deviation."""

    strategy: str
    population: int
    std: float

    def __str__(self):
        return f"{self.strategy}, population {self.population}, std {self.std:g}"


class Launch(NamedTuple):
    """How restarts reach the device: in blocks from host threads, or (``None``) in one call."""

    block: int | None = None
    our_options: bool = False

    @property
    def kind(self):
        """One word for tables."""
        return "tuned" if any(self) else "plain"

    def __str__(self):
        cut = f"blocks of {self.block} on host threads" if self.block else "one `jit(vmap(scan))`"
        return cut + ", our compiler options" * self.our_options


PLAIN = Launch()


def launches():
    """The ways of launching that are worth trying on this device."""
    if jax.default_backend() != "cpu":
        return [PLAIN]
    return [PLAIN, Launch(128), Launch(32, True), Launch(128, True)]


def _strategy(name, population, std, like):
    if name == "HillClimbing":
        strategy = algorithms.HillClimbing(population, like, optax.constant_schedule(std))
        return strategy, strategy.default_params
    strategy = getattr(algorithms, name)(population, like)
    return strategy, strategy.default_params.replace(std_init=std)


def _block(task, name, population, keys, std, generations, share):
    """Evolve until ``share`` of the restarts have met the target. Gives when each did."""
    strategy, params = _strategy(name, population, std, task.start(keys[0]))

    def generation(key, state):
        trials, state = strategy.ask(key, state, params)
        return strategy.tell(key, trials, jax.vmap(task.loss)(trials), state, params)[0]

    def step(carry):
        time, states, solved_at = carry
        states = jax.vmap(generation)(jax.vmap(jax.random.fold_in, (0, None))(later, time), states)
        now = jnp.where(states.best_fitness <= task.target, (time + 1.0) * population, jnp.inf)
        return time + 1, states, jnp.minimum(solved_at, now)

    def unfinished(carry):
        return (carry[0] < generations) & (jnp.isfinite(carry[2]).mean() <= share)

    first, later = jax.vmap(jax.random.split, out_axes=1)(keys)
    states = jax.vmap(lambda key: strategy.init(key, task.start(key), params))(first)
    return jax.lax.while_loop(unfinished, step, (0, states, jnp.full(len(keys), jnp.inf)))[2]


class Evosax:
    """Runs strategies on one task, compiling each once."""

    def __init__(self, task):
        self.compiled = functools.cache(
            lambda name, population, our_options: jax.jit(
                functools.partial(_block, task, name, population),
                compiler_options=CPU_OPTIONS if our_options else None,
            )
        )

    def run(self, setting, keys, budget, launch=PLAIN, share=1.0):
        """The evaluations that each restart took to the target; inf if over ``budget``.

        A block stops early once more than ``share`` of it is solved.
        """
        program = self.compiled(setting.strategy, setting.population, launch.our_options)
        generations = int(budget // setting.population)

        def run_block(first):
            with jax.default_matmul_precision("highest"):  # As exact as our side, on a GPU too.
                block = keys[first : first + size]
                return np.asarray(program(block, setting.std, generations, share))

        size = launch.block or len(keys)
        with ThreadPoolExecutor(cores()) as pool:
            return np.concatenate(list(pool.map(run_block, range(0, len(keys), size))))

    def fastest_launch(self, setting, keys, budget, choices):
        """The quickest of ``choices`` on a short run."""
        calls = {one: functools.partial(self.run, setting, keys, budget, one) for one in choices}
        timings = side_by_side(calls, repeats=2)
        return min(timings, key=lambda launch: timings[launch].warm)
