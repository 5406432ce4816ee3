"""Noisy objectives: default weight search beside the best of six settings of evosax for each task.

Both sides share one key within a round, and get the same starts and the same number of evaluations.
A figure is the median over the seeds of the result's mean loss on 2,000 fresh keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax import algorithms
from jax import lax

import jaxadapt as ja
from benchmarks import timing
from examples import digits_data

POPULATION = 16
GRID = [(name, std) for name in ("Open_ES", "SNES", "Sep_CMA_ES") for std in (0.03, 0.3)]
COLUMNS = (
    *("task", "parameters", "evaluations", "start", "jaxadapt, half of them", "jaxadapt"),
    *("evosax", "evosax's best setting", "ratio"),
)


class Noisy(NamedTuple):
    """``loss(w, key)``, from a normal start with these deviations."""

    loss: Callable
    deviations: np.ndarray
    evaluations: int

    def start(self, key):
        return self.deviations.astype(np.float32) * jax.random.normal(key, self.deviations.shape)


def pendulum():
    """The cost of swinging up from a random state in 200 ticks, with a 3-16-1 policy."""

    def loss(w, key):
        inputs, bias, outputs = w[:48].reshape(3, 16), w[48:64], w[64:]

        def tick(state, _):
            angle, speed, cost = state
            seen = jnp.cos(angle) * inputs[0] + jnp.sin(angle) * inputs[1] + speed / 4 * inputs[2]
            torque = 2 * jnp.tanh(jnp.sum(jnp.tanh(seen + bias) * outputs))
            tilt = (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
            cost += tilt**2 + 0.1 * speed**2 + 0.001 * torque**2
            speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
            return (angle + 0.05 * speed, speed, cost), None

        angle, speed = jax.random.uniform(key, (2,), minval=-1) * jnp.array([jnp.pi, 1])
        return lax.scan(tick, (angle, speed, 0.0), length=200)[0][2]

    return Noisy(loss, np.repeat([0.5, 0, 0.1], [48, 16, 16]), 8000)


def digits():
    """The cross-entropy of a 64-16-10 network on 32 random digits."""
    x, y = map(jnp.asarray, digits_data.load()[:2])

    def loss(w, key):
        rows = jax.random.randint(key, (32,), 0, len(x))
        hidden = jnp.tanh(x[rows] @ w[:1024].reshape(64, 16) + w[1024:1040])
        logits = hidden @ w[1040:1200].reshape(16, 10) + w[1200:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    return Noisy(loss, np.repeat([0.125, 0, 0.25, 0], [1024, 16, 160, 10]), 8000)


def errors():
    """The share of 16 random digits that a linear map gets wrong."""
    x, y = map(jnp.asarray, digits_data.load()[:2])

    def loss(w, key):
        rows = jax.random.randint(key, (16,), 0, len(x))
        return jnp.mean((x[rows] @ w.reshape(64, 10)).argmax(-1) != y[rows])

    return Noisy(loss, np.full(640, 0.125), 8000)


def pass_or_fail():
    """Whether a shaky shot misses a ball."""

    def loss(w, key):
        return 0.01 + (jnp.sum((w - 1 + 0.5 * jax.random.normal(key, (3,))) ** 2) > 4)

    return Noisy(loss, np.zeros(3), 4000)


def unshared():
    """A sphere, with noise that a shared key does not cancel."""

    def loss(w, key):
        own = jax.random.fold_in(key, lax.bitcast_convert_type(w, jnp.uint32).sum())
        return 0.1 + jnp.sum((w - 2) ** 2) + jax.random.normal(own)

    return Noisy(loss, np.zeros(10), 4000)


def narrow():
    """An ellipsoid whose minimum is much nearer than the first step."""

    def loss(w, key):
        offsets = w - 0.02 + 0.003 * jax.random.normal(key, (10,))
        return jnp.sum(10 ** jnp.linspace(0, 2, 10) * offsets**2)

    return Noisy(loss, np.zeros(10), 4000)


TASKS = {f.__name__: f for f in (pendulum, digits, errors, pass_or_fail, unshared, narrow)}


def evosax(task, name, std, keys, starts):
    """The mean of the strategy's last distribution, for each seed."""
    if name == "Open_ES":
        schedule = optax.constant_schedule(std)
        strategy = algorithms.Open_ES(
            POPULATION, starts[0], optimizer=optax.adam(std / 6), std_schedule=schedule
        )
        params = strategy.default_params
    else:
        strategy = getattr(algorithms, name)(POPULATION, starts[0])
        params = strategy.default_params.replace(std_init=std)

    def generation(state, key):
        ask, shared, tell = jax.random.split(key, 3)
        members, state = strategy.ask(ask, state, params)
        losses = jax.vmap(task.loss, (0, None))(members, shared)
        return strategy.tell(tell, members, losses, state, params)[0], None

    def run(key, start):
        keys = jax.random.split(key, task.evaluations // POPULATION)
        return strategy.get_mean(lax.scan(generation, strategy.init(key, start, params), keys)[0])

    return jax.jit(jax.vmap(run))(keys, starts)


def race(name, task, seeds, grid):
    keys = jax.random.split(jax.random.key(0), seeds)
    starts, fresh = jax.vmap(task.start)(keys), jax.random.split(jax.random.key(99), 2000)

    @jax.jit
    def score(points):
        return jnp.median(
            lax.map(lambda w: jax.vmap(task.loss, (None, 0))(w, fresh).mean(), points)
        )

    def ours(evaluations):
        def run(key, start):
            return ja.minimize(key, task.loss, start, noisy=True, steps=evaluations // 2).best

        return score(jax.jit(jax.vmap(run))(keys, starts))

    theirs = {setting: score(evosax(task, *setting, keys, starts)) for setting in grid}
    best = min(theirs, key=theirs.get)
    losses = score(starts), ours(task.evaluations // 2), ours(task.evaluations), theirs[best]
    return (
        name.replace("_", " "),
        f"{starts.shape[1]:,}",
        f"{task.evaluations:,}",
        *(timing.figure(float(loss)) for loss in losses),
        "{}, std {:g}".format(*best),
        f"{losses[2] / losses[3]:.2f}",
    )


def main(argv=None):
    options = timing.options(__doc__, TASKS, argv)
    seeds, grid = (2, GRID[:1]) if options.quick else (12, GRID)
    timing.table(COLUMNS, (race(name, TASKS[name](), seeds, grid) for name in options.sections))


if __name__ == "__main__":
    main()
