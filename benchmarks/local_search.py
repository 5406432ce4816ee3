"""Local search against hand-made surrogate gradients, on the models of `hard_tasks`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxadapt as ja
from benchmarks import hard_tasks, recurrent
from benchmarks.timing import duration, figure, run_sections, side_by_side, table

SURROGATE_COLUMNS = "test accuracy, %", "seeds", "`searched`", "best surrogate", "which", "lead"


def with_surrogate(hard, soft):
    """The hard piece's values, with the soft one's derivative."""
    return lambda x: soft(x) + lax.stop_gradient(hard(lax.stop_gradient(x)) - soft(x))


def whole(task):
    """The task's piece for a batch, as `searched` maps it."""
    return jnp.vectorize(task.hard, signature="(n)->(m)") if task.ndim else task.hard


def rivals(task):
    return {name: with_surrogate(whole(task), soft) for name, soft in task.surrogates.items()}


def cross_entropy(task, piece, params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(task.apply(piece, params, x), y).mean()


def trainer(task, piece):
    """A plain loop of Adam with a cosine decay, as a function of a key."""
    optimizer = optax.adam(optax.cosine_decay_schedule(task.learning_rate, task.steps))
    gradient = jax.grad(functools.partial(cross_entropy, task, piece))

    @jax.jit
    def train(x, y, key):
        def step(carry, key):
            rows = jax.random.randint(key, (task.batch_size,), 0, len(x))
            update, state = optimizer.update(gradient(carry[0], x[rows], y[rows]), carry[1])
            return (optax.apply_updates(carry[0], update), state), None

        first, rest = jax.random.split(key)
        params = task.init(first)
        return lax.scan(step, (params, optimizer.init(params)), jax.random.split(rest, task.steps))[
            0
        ][0]

    return functools.partial(train, *jax.device_put(task.data[:2]))


def fitter(task, net, **settings):
    """`fit` on the task's data and schedule, as a function of a key."""
    x, y = task.data[:2]
    settings |= {"loss": ja.cross_entropy, "steps": task.steps, "batch_size": task.batch_size}
    return lambda key: ja.fit(key, net, x, y, **settings).best


def accuracies(task, train, seeds):
    """The test accuracy in per cent, with the hard piece, for each seed."""
    x, y = task.data[2:]
    test = jax.jit(lambda params, x: task.apply(whole(task), params, x).argmax(-1))
    return 100 * np.array([np.mean(test(train(jax.random.key(s)), x) == y) for s in range(seeds)])


def mean_and_error(values, digits=1):
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"


def sized(task, seeds, quick):
    return (task._replace(steps=5), 2) if quick else (task, seeds)


def surrogates(quick):
    """More seeds go to the tasks whose seeds differ more."""
    seeds_of = {
        hard_tasks.deep: 3,
        hard_tasks.cnn: 8,
        hard_tasks.normalised_cnn: 16,
        hard_tasks.two_bits: 4,
        hard_tasks.spiking: 4,
        hard_tasks.router: 16,
        hard_tasks.analog: 6,
    }

    def row(task, seeds):
        ours = accuracies(task, trainer(task, ja.searched(task.hard, task.ndim)), seeds)
        theirs = {
            name: accuracies(task, trainer(task, f), seeds) for name, f in rivals(task).items()
        }
        best = max(theirs, key=lambda name: theirs[name].mean())
        lead = f"{ours.mean() - theirs[best].mean():+.1f}"
        return task.name, seeds, mean_and_error(ours), mean_and_error(theirs[best]), best, lead

    rows = (row(*sized(make(), seeds, quick)) for make, seeds in seeds_of.items())
    table(SURROGATE_COLUMNS, rows)


def forest(quick):
    sent = []
    task, seeds = sized(hard_tasks.forest(lambda rows: sent.append(len(rows))), 4, quick)

    def row(trials):
        train = trainer(task, ja.searched(task.hard, 1, trials=trials))
        found = accuracies(task, train, seeds)
        sent.clear()
        jax.block_until_ready(train(jax.random.key(0)))
        return trials, mean_and_error(found), f"{sum(sent):,}"

    table(("frozen forest, `trials=`", "test accuracy, %", "rows sent"), map(row, (2, 8, 16)))


def timed(calls, quick):
    key = jax.random.key(0)
    calls = {name: functools.partial(call, key) for name, call in calls.items()}
    return {name: one.warm for name, one in side_by_side(calls, 1 if quick else 5).items()}


def step_time(quick):
    def row(task):
        task = task._replace(steps=5 if quick else task.steps // 3)
        pieces = {
            "ours": ja.searched(task.hard),
            "theirs": rivals(task)["straight-through, width 1"],
        }
        ours, theirs = timed({n: trainer(task, f) for n, f in pieces.items()}, quick).values()
        return (
            task.name,
            *(duration(t / task.steps) for t in (ours, theirs)),
            f"{figure(ours / theirs)}x",
        )

    rows = (row(make()) for make in (hard_tasks.deep, hard_tasks.cnn))
    table(("a step's time", "`searched`", "straight-through", "ratio"), rows)


def tapped_cnn(task):
    def apply(params, x, tap):
        return tap(task.apply(lambda a: jnp.sign(tap(a)), params, x))

    return ja.network(task.init, apply, ndim=2)


def fit(quick):
    def rows():
        task, seeds = sized(hard_tasks.cnn()._replace(steps=5000), 6, quick)
        found = accuracies(task, fitter(task, tapped_cnn(task)), seeds)
        yield f"tapped sign CNN, {task.steps:,} steps", seeds, mean_and_error(found), ""
        task, seeds = sized(hard_tasks.deep(), 3, quick)
        net = ja.mlp(hard_tasks.DEEP, ja.sign)
        rival = trainer(task, rivals(task)["straight-through, width 1"]).func
        found = mean_and_error(accuracies(task, fitter(task, net), seeds))
        for source, data in ("JAX", jax.device_put(task.data)), ("NumPy", task.data):
            calls = fitter(task._replace(data=data), net), functools.partial(rival, *data[:2])
            ours, theirs = timed(dict(enumerate(calls)), quick).values()
            yield f"{task.name}, both from {source}", seeds, found, f"{figure(ours / theirs)}x"

    table(
        ("`fit` with no method", "seeds", "test accuracy, %", "time over straight-through"), rows()
    )


def transformer(quick):
    task, seeds = sized(hard_tasks.transformer(), 2, quick)
    apply = functools.partial(hard_tasks.block, task.hard)
    net = ja.network(task.init, apply, sequence=True)
    score = jax.jit(functools.partial(cross_entropy, task, task.hard))
    softmax = with_surrogate(task.hard, jax.nn.softmax)
    entrants = {
        "`fit` with no method": fitter(task, net),
        "`hybrid(3e-3)`": fitter(task, net, method=ja.hybrid(task.learning_rate)),
        "`neuron_search()`, forward-only": fitter(task, net, method=ja.neuron_search()),
        **{
            f"straight-through, rate {rate}": trainer(task._replace(learning_rate=rate), softmax)
            for rate in (task.learning_rate, 1e-2, 3e-2)
        },
    }

    def row(name, train):
        losses = [score(train(jax.random.key(seed)), *task.data[2:]) for seed in range(seeds)]
        return name, mean_and_error(np.array(losses) / np.log(2), 3)

    table((task.name, "test bits a character"), itertools.starmap(row, entrants.items()))


def memory(quick):
    seeds, passes = (2, 1000) if quick else (16, 100_000)

    def row(name, method):
        found = recurrent.xor(20, passes, ja.sign, restarts=seeds, method=method)
        return name, f"{np.isfinite(found).sum()} of {seeds}"

    methods = {"`hybrid()`": ja.hybrid(), "`hybrid(3e-4)`": ja.hybrid(3e-4)}
    columns = "XOR delayed by 20, 32 sign neurons", f"seeds at 99% within {passes:,} passes"
    table(columns, itertools.starmap(row, methods.items()))


SECTIONS = {f.__name__: f for f in (surrogates, forest, step_time, fit, transformer, memory)}


def main(argv=None):
    run_sections(__doc__, SECTIONS, argv)


if __name__ == "__main__":
    main()
