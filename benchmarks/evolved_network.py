"""The gradient-free peer for training: evosax on all the weights of a classifier."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import PGPE, Open_ES

from benchmarks.autodiff import compiler_options
from benchmarks.timing import clock

_CHECKS = 40


class Setting(NamedTuple):
    """A strategy with Adam, whose rate falls along a cosine over ``generations``."""

    strategy: str
    population: int
    batch_size: int
    std: float
    rate: float
    generations: int

    def __str__(self):
        return (
            f"{self.strategy}, population {self.population:,}, batch {self.batch_size:,}, "
            f"std {self.std:g}, rate {self.rate:g}"
        )


def _logits(params, x):
    """With neurons first, a whole population's first layers are one matrix product."""
    first, last = params
    return jnp.tanh(first["w"] @ x.T + first["b"][:, None]).T @ last["w"].T + last["b"]


def _strategy(setting, start):
    optimizer = optax.adam(optax.cosine_decay_schedule(setting.rate, setting.generations))
    if setting.strategy == "PGPE":
        strategy = PGPE(setting.population, start, optimizer=optimizer)
        return strategy, strategy.default_params.replace(std_init=setting.std)
    std = optax.constant_schedule(setting.std)
    strategy = Open_ES(setting.population, start, optimizer=optimizer, std_schedule=std)
    return strategy, strategy.default_params


def course(setting, net, data):
    """Yield the seconds so far and the test accuracy. Compiling and testing are off the clock."""
    x, y, x_test, y_test = data
    key = jax.random.key(0)
    start = jax.tree.map(jnp.transpose, net.init(key))
    strategy, params = _strategy(setting, start)
    length = max(1, setting.generations // _CHECKS)

    def leg(state, x, y):
        def generation(_, state):
            batch_key, trial_key = jax.random.split(
                jax.random.fold_in(key, state.generation_counter)
            )
            rows = jax.random.randint(batch_key, (setting.batch_size,), 0, len(x))
            trials, state = strategy.ask(trial_key, state, params)
            logits = jax.vmap(_logits, (0, None))(trials, x[rows])
            losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y[rows], 10)).sum(-1).mean(-1)
            return strategy.tell(trial_key, trials, losses, state, params)[0]

        return jax.lax.fori_loop(0, length, generation, state)

    state = jax.tree.map(
        lambda leaf: leaf.astype(leaf.dtype), strategy.init(key, start, params)
    )  # A weak type would not match the compiled program's results.
    advance = jax.jit(leg, compiler_options=compiler_options()).lower(state, x, y).compile()
    total = 0.0
    for _ in range(setting.generations // length):
        seconds, state = clock(lambda state=state: advance(state, x, y))
        total += seconds
        yield total, float((_logits(strategy.get_mean(state), x_test).argmax(-1) == y_test).mean())


def least_time(settings, net, data, goal):
    """The least seconds to a test accuracy, and the setting. One that falls behind is dropped."""
    best = math.inf, "none of the grid"
    for setting in settings:
        for seconds, accuracy in course(setting, net, data):
            if accuracy >= goal and seconds < best[0]:
                best = seconds, setting
            if seconds >= best[0]:
                break
    return best
