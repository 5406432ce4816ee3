"""Users' own models and simulators: accuracy, control and the cost of ask and tell."""

import contextlib
import functools
import io
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxadapt as ja
from benchmarks import tasks
from benchmarks.timing import clock, duration, figure, measure, run_sections, table
from examples import digits_data, fashion_data, flax_cnn, gym_cartpole


def train(net, data, seed=0, **settings):
    """The test accuracy of neuron search, and the seconds that it took with compiling."""
    x, y, x_test, y_test = data
    fit = functools.partial(ja.fit, jax.random.key(seed), net, x, y, loss=ja.cross_entropy)
    seconds, run = clock(lambda: fit(method=ja.neuron_search(), **settings))
    return float(tasks.accuracy(net, run.best, x_test, y_test)), seconds


def cnn(quick):
    x, y, x_test, y_test = fashion_data.load()
    x, x_test = (images.reshape(-1, 28, 28, 1) for images in (x, x_test))
    net, steps = flax_cnn.tapped(flax_cnn.CNN(), x[0]), 10 if quick else 1000

    def row(name, trainable):
        data = x, y, x_test, y_test
        share, seconds = train(net, data, steps=steps, batch_size=64, trainable=trainable)
        return name, f"{share:.1%}", duration(seconds)

    cases = {"convolution frozen": lambda path: "Conv" not in path, "all trained": None}
    columns = f"sign CNN on Fashion-MNIST, {steps:,} steps of 64", "test accuracy", "time"
    table(columns, (row(*case) for case in cases.items()))


def mlp(quick):
    def apply(params, x, tap):
        hidden, last = params
        return tap(jnp.tanh(tap(x @ hidden["w"] + hidden["b"])) @ last["w"] + last["b"])

    def row(name, data, sizes, steps, batch_size):
        built_in = ja.mlp(sizes)
        results = [
            train(net, data, steps=10 if quick else steps, batch_size=batch_size)[0]
            for net in (built_in, ja.network(built_in.init, apply))
        ]
        title = f"{name}, {'-'.join(map(str, sizes))}, {steps:,} steps of {batch_size}"
        return title, *(f"{share:.1%}" for share in results)

    cases = [
        ("digits", digits_data.load(), [64, 64, 10], 1500, 64),
        ("Fashion-MNIST", fashion_data.load(), [784, 128, 10], 1200, 256),
    ]
    table(("tanh MLP, test accuracy", "`ja.mlp`", "`ja.network`"), (row(*case) for case in cases))


def cartpole(quick):
    with contextlib.redirect_stdout(io.StringIO()):
        returns, episodes = np.transpose([gym_cartpole.main(s) for s in range(1 if quick else 10)])
    columns = "CartPole-v1, seeds at 475 or more", "least mean return", "median training episodes"
    solved = f"{(returns >= 475).sum()} of {len(returns)}"
    table(columns, [(solved, figure(returns.min()), figure(np.median(episodes)))])


def ask_tell(quick):
    rounds, key = 10 if quick else 2000, jax.random.key(0)

    def row(candidates):
        def begin():
            search = ja.ask_tell(np.ones(100), candidates=candidates)
            return search, search.init(key)

        def loop():
            """The seconds in ask and tell, without the objective's."""
            (search, state), spent = begin(), 0.0
            for _ in range(rounds):
                loss = np.square(search.ask(state)).sum(-1)
                began = time.perf_counter()
                state = search.tell(state, loss)
                search.ask(state)
                spent += time.perf_counter() - began
            return spent

        first, _ = clock(lambda: begin()[0].tell(begin()[1], np.ones(candidates or ())))
        each = np.median([loop() for _ in range(5)]) / rounds
        again = measure(lambda: begin()[1], 21).warm
        return candidates or 1, f"{figure(each * 1e6)} µs", duration(first), duration(again)

    columns = "candidates, of 100 parameters", "ask and tell", "compiling", "a new search, warm"
    table(columns, map(row, (None, 8, 64)))


def sphere(w):
    return np.sum(w**2, -1)


def rosenbrock(w):
    return np.sum(100 * (w[..., 1:] - w[..., :-1] ** 2) ** 2 + (1 - w[..., :-1]) ** 2, -1)


def candidates(quick):
    counts = 1, 2, 8, 64

    def rounds(objective, start, target, count, seed):
        search = ja.ask_tell(start, candidates=count)
        state = search.init(jax.random.key(seed))
        while state.loss > target and state.evaluations < 20_000 * count:
            state = search.tell(state, objective(search.ask(state)))
        return state.evaluations // count

    def row(name, *problem):
        seeds = range(1 if quick else 9)
        return name, *(figure(np.median([rounds(*problem, c, s) for s in seeds])) for c in counts)

    rows = [
        row("sphere, 20 dimensions, to 1e-6", sphere, np.ones(20), 1e-6),
        row("sphere, 200 dimensions, to 0.01", sphere, np.ones(200), 1e-2),
        row("Rosenbrock, 20 dimensions, to 1", rosenbrock, np.zeros(20), 1),
    ]
    table(("median rounds, by candidates", *map(str, counts)), rows)


SECTIONS = {section.__name__: section for section in (cnn, mlp, cartpole, ask_tell, candidates)}


def main(argv=None):
    run_sections(__doc__, SECTIONS, argv)


if __name__ == "__main__":
    main()
