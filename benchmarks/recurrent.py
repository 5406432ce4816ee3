"""What recurrent networks and streams learn under default settings, over 16 seeds.

A pass is one pattern through all its ticks. Intervals are 95%, for the median over the seeds.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxadapt as ja
from benchmarks import series, tasks, timing
from examples import digits_data, drifting_stream, sunspots
from jaxadapt.studies import statistics

KEY = jax.random.key(0)
BATCH, RECORDS = 16, 50
METHODS = {"neuron search": ja.neuron_search(), "backpropagation": ja.backprop()}


def show(values):
    """The median and its interval. A run that failed counts as infinite."""
    value, low, high = (
        timing.figure(end) if np.isfinite(end) else "never" for end in statistics.median(values)
    )
    return value if low == "never" else f"{value} [{low}, {high}]"


def passes_until(is_solved, net, x, y, steps, **options):
    """The passes that each seed had made at the first record where it was solved.

    Where the cost of a step varies, this takes it as the mean over the run.
    """
    options = {"batch_size": BATCH, "record_every": max(1, steps // RECORDS)} | options
    run = ja.fit(KEY, net, x, y, steps=steps, metrics={"solved": is_solved}, **options)
    solved = np.asarray(run.history["solved"], bool)
    first = np.asarray(run.history["step"][0])[solved.argmax(1)]
    return np.where(solved.any(1), first * np.asarray(run.evaluations) / steps, np.inf)


def parity(neurons, passes, **options):
    task, net = tasks.parity(), ja.recurrent(4, neurons, 1, ticks=4)

    def is_solved(params):
        return jnp.square(net.apply(params, task.x) - task.y).mean() <= 0.05

    steps = passes // (2 * min(options.get("batch_size", BATCH), len(task.x)))
    return passes_until(is_solved, net, task.x, task.y, steps, **options)


def iris(neurons, passes, **options):
    task, net = tasks.iris(), ja.recurrent(4, neurons, 3, ticks=4)

    def is_solved(params):
        return tasks.accuracy(net, params, task.x, task.y.argmax(1)) > 144.5 / 150

    steps = passes // (2 * options.get("batch_size", BATCH))
    return passes_until(is_solved, net, task.x, task.y, steps, **options)


def xor(delay, passes, activation=ja.tanh, **options):
    x, y = series.delayed_xor(delay, 2048, seed=0)
    x_test, y_test = series.delayed_xor(delay, 64, seed=1)
    net = ja.recurrent(1, 32, 1, activation, warm_up=delay + 1)

    def is_solved(params):
        return (net.apply(params, x_test) * y_test > 0)[:, net.warm_up :].mean() >= 0.99

    steps = passes // (2 * options.get("batch_size", BATCH))
    return passes_until(is_solved, net, x, y, steps, **options)


def digits(steps, **options):
    x, labels, _, _ = digits_data.load()
    net = ja.recurrent(64, 32, 10, ticks=3)

    def is_solved(params):
        return tasks.accuracy(net, params, x, labels) >= 0.9

    return passes_until(is_solved, net, x, labels, steps, loss=ja.cross_entropy, **options)


def forecast_error(values, split, ahead, passes, window=30, warm_up=10, **options):
    """Each seed's NMSE on ``values[split:]``, after training on windows of the values before."""
    net = ja.recurrent(1, 16, 1, warm_up=warm_up)
    x, y = sunspots.windows(values[:split], window, ahead)
    options = {"batch_size": BATCH} | options
    run = ja.fit(KEY, net, x, y, steps=passes, max_evaluations=passes, **options)
    forecasts = jax.vmap(net.apply, (0, None))(run.params, values[:-ahead, None])
    return sunspots.nmse(np.asarray(forecasts)[:, split - ahead :, 0], values[split:])


def compare(title, rows, seeds):
    """A table with a column for each method."""
    timing.table(
        (title, *METHODS),
        (
            (name, *(show(task(*sizes, restarts=seeds, method=m)) for m in METHODS.values()))
            for name, task, *sizes in rows
        ),
    )


def held(seeds, thousand):
    rows = [
        (f"{name}, {neurons} neurons", task, neurons, thousands * thousand)
        for name, task, thousands in (
            ("parity to MSE 0.05", parity, 25),
            ("iris to 145 of 150", iris, 13),
        )
        for neurons in (16, 64)
    ]
    compare("passes, patterns held for 4 ticks", rows, seeds)


def forecasts(seeds, thousand):
    chaos, passes = series.mackey_glass(1500), 100 * thousand
    rows = [
        ("Mackey-Glass, 1 ahead", forecast_error, chaos, 1000, 1, passes),
        ("Mackey-Glass, 14 ahead", forecast_error, chaos, 1000, 14, passes),
        ("sunspots, 1 ahead", forecast_error, sunspots.load()[1], sunspots.SPLIT, 1, passes),
    ]
    compare(f"test NMSE after {passes:,} passes, 16 neurons", rows, seeds)


def memory(seeds, thousand):
    rows = [
        (f"delay {delay}, within {thousands * thousand:,}", xor, delay, thousands * thousand)
        for delay, thousands in ((5, 20), (10, 20))
    ]
    compare("passes to 99% on delayed XOR, 32 neurons", rows, seeds)


def long_memory(seeds, thousand):
    passes = 100 * thousand
    found = xor(20, passes, restarts=seeds, method=ja.neuron_search(discount=0.97))
    timing.table(
        ("passes to 99% on delayed XOR, 32 neurons", "neuron search, discount=0.97"),
        [(f"delay 20, within {passes:,}", show(found))],
    )


def classic(seeds, thousand):
    neurons = digits(thousand, restarts=seeds, method=ja.classic.neuron_search())
    weights = digits(25 * thousand, restarts=seeds, method=ja.classic.weight_search())
    timing.table(
        ("passes to 90%", "classic neuron search", "classic weight search"),
        [("digits, 32 neurons, 3 ticks, cross-entropy", show(neurons), show(weights))],
    )


def stream(seeds, thousand):
    length, mean_of = 10 * thousand, thousand // 4
    x, y = drifting_stream.make(2 * length)
    networks = {"mlp 3-16-1": ja.mlp([3, 16, 1]), "recurrent, 16 neurons": ja.recurrent(3, 16, 1)}

    def recovery(net, method):
        keys = jax.random.split(KEY, seeds)
        errors = jax.vmap(lambda key: drifting_stream.follow(key, net, method, x, y))(keys)
        means = np.asarray(errors[:, length:]).reshape(seeds, -1, mean_of).mean(2)
        low = means / y[length:].var() < 0.01
        return show(np.where(low.any(1), (low.argmax(1) + 1) * mean_of, np.inf))

    timing.table(
        ("samples until NMSE is back under 0.01", *METHODS),
        ((name, *(recovery(net, m) for m in METHODS.values())) for name, net in networks.items()),
    )


def latency(_, thousand):
    x, y = drifting_stream.make(thousand)
    learner = ja.online(ja.mlp([3, 16, 1]))
    start = learner.init(KEY)

    def loop():
        state = start
        for sample in zip(x[:, None], y[:, None], strict=True):
            state, _ = learner.update(state, *sample)
        return state

    scan = jax.jit(
        lambda: jax.lax.scan(lambda s, xy: learner.update(s, *xy), start, (x[:, None], y[:, None]))
    )
    times = timing.side_by_side({"Python loop": loop, "scan": scan})
    timing.table(
        ("mlp 3-16-1", "microseconds for each update"),
        ((name, timing.figure(one.warm / thousand * 1e6)) for name, one in times.items()),
    )


SECTIONS = {f.__name__: f for f in (held, forecasts, memory, long_memory, classic, stream, latency)}


def main(argv=None):
    chosen = timing.options(__doc__, SECTIONS, argv)
    for name in chosen.sections:
        SECTIONS[name](*((2, 20) if chosen.quick else (16, 1000)))


if __name__ == "__main__":
    main()
