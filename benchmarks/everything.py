"""Every public call, on a small and a large untuned input, cold and warm, beside a peer.

Both sides do the same number of steps or evaluations: this compares cost, not progress.
"""

import functools
import io
import itertools
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

import jaxadapt as ja
from benchmarks import autodiff, tasks, timing
from benchmarks.restarts import CLIMBING
from benchmarks.strategies import Evosax
from jaxadapt.sklearn import AdaptClassifier, AdaptRegressor

COLUMNS = "call", "peer or baseline", "cold", "peer, cold", "warm", "peer, warm", "ours / peer"
ADAM = "`jax.grad` + Adam scan"


class Size(NamedTuple):
    rows: int
    inputs: int
    hidden: int
    outputs: int
    batch_size: int
    steps: int
    restarts: int

    @property
    def layers(self):
        return self.inputs, self.hidden, self.outputs

    def data(self, *time):
        """A noisy smooth function of normal inputs; as sequences, if ``time`` is given."""
        draw = np.random.default_rng(0).normal
        x = draw(size=(self.rows // max((1, *time)), *time, self.inputs))
        y = np.sin(x @ draw(0, self.inputs**-0.5, (self.inputs, self.outputs)))
        return x.astype(np.float32), (y + draw(0, 0.1, y.shape)).astype(np.float32)

    def function(self):
        """An ellipsoid with as many parameters as the first layer has weights."""
        scales = np.linspace(1, 30, self.inputs * self.hidden, dtype=np.float32)
        start = functools.partial(jax.random.normal, shape=scales.shape)
        return tasks.Function("", lambda point: (scales * point**2).sum(), start, 0.0)


SIZES = {"small": Size(300, 5, 12, 2, 30, 200, 6), "large": Size(20_000, 90, 150, 7, 200, 200, 24)}


def _mean_loss(net):
    return lambda params, x, y: optax.l2_loss(net.apply(params, x), y).sum(-1).mean()


def networks(size, key):
    """`fit` with each kind of network, and each method that works on neurons."""
    layered = ja.mlp(size.layers)

    def apply(params, x, tap):
        hidden = jax.nn.gelu(tap(x @ params[0]["w"] + params[0]["b"]))
        return tap(hidden @ params[1]["w"] + params[1]["b"])

    usual = {one.name: one for one in (ja.neuron_search(), ja.hybrid(), ja.backprop())}
    for kind, net, time, methods in [
        ("mlp", layered, (), usual | {"classic.neuron_search": ja.classic.neuron_search()}),
        ("recurrent", ja.recurrent(*size.layers), (10,), usual),
        ("network", ja.network(layered.init, apply), (), usual),
    ]:
        x, y = size.data(*time)
        batch_size = size.batch_size // max((1, *time))
        batches = autodiff.batches(len(x), size.steps, batch_size)
        for name, method in methods.items():
            options = {"method": method, "steps": size.steps, "batch_size": batch_size}
            peer = autodiff.descent(net.init, _mean_loss(net))
            yield (
                f"`fit`: `{kind}`, `{name}`",
                ADAM,
                functools.partial(ja.fit, key, net, x, y, **options),
                functools.partial(peer, key, x, y, batches, 3e-3),
            )
    data = layered.init(key), *size.data()
    yield (
        "`gradients`",
        "`jit(jax.grad)`",
        functools.partial(ja.gradients, layered, *data),
        functools.partial(jax.jit(jax.grad(_mean_loss(layered))), *data),
    )


def pieces(size, key):
    """A sign layer in a plain loop, and `fit` on a list of batches."""
    x, y = size.data()
    rows, net = autodiff.batches(len(x), size.steps, size.batch_size), ja.mlp(size.layers)

    def loop(activation):
        train = autodiff.descent(net.init, _mean_loss(ja.mlp(size.layers, activation)))
        return functools.partial(train, key, x, y, rows, 3e-3)

    signs = ja.searched(ja.sign), autodiff.straight_through
    yield "`searched`", "straight-through", *map(loop, signs)
    batches = [(x[some], y[some]) for some in np.asarray(rows)]
    on_batches = functools.partial(ja.fit, key, net, batches, steps=size.steps)
    yield "`fit` on batches", ADAM, on_batches, loop(ja.tanh)


def weights(size, key):
    """`fit` and `minimize` with each method that works on weights."""
    x, y = (array[: size.batch_size] for array in size.data())
    network, keys = (
        tasks.Regression("", size.layers, x, y, 0.0),
        jax.random.split(key, size.restarts),
    )
    for name, task, method in [
        ("`fit`: `mlp`, `weight_search`", network, ja.weight_search()),
        ("`fit`: `mlp`, `classic.weight_search`", network, ja.classic.weight_search()),
        ("`minimize`", size.function(), ja.weight_search()),
    ]:
        options = {"method": method, "steps": size.steps, "restarts": size.restarts}
        yield (
            name,
            "evosax HillClimbing",
            functools.partial(task.search, key, **options),
            functools.partial(Evosax(task).run, CLIMBING, keys, size.steps),
        )
    objective = ja.objective(task.loss, task.start)
    scan = jax.jit(jax.vmap(lambda key: ja.scan(key, objective, method, size.steps)[0].params))
    peer = functools.partial(Evosax(task).run, CLIMBING, keys, size.steps)
    yield "`scan`, under `jit` and `vmap`", "evosax HillClimbing", lambda: scan(keys), peer


def loops(size, key):
    """The calls that a user's Python loop drives."""
    with warnings.catch_warnings(action="ignore"):
        import cma  # It warns on import.

    net, (x, y), optimizer = ja.mlp(size.layers), size.data(), optax.adam(3e-3)
    learner, samples = ja.online(net), [(x[[row]], y[[row]]) for row in range(size.steps)]

    @jax.jit
    def update(params, state, x, y):
        updates, state = optimizer.update(jax.grad(_mean_loss(net))(params, x, y), state)
        return optax.apply_updates(params, updates), state

    def stream():
        state = learner.init(key)
        for sample in samples:
            state, _ = learner.update(state, *sample)
        return state.params

    def stream_by_gradient():
        params = net.init(key)
        state = optimizer.init(params)
        for sample in samples:
            params, state = update(params, state, *sample)
        return params

    yield "`online`", "a jitted `jax.grad` + Adam step", stream, stream_by_gradient

    objective, start = size.function().loss, np.ones(size.inputs * size.hidden)
    search = ja.ask_tell(start)

    def ask_and_tell():
        state = search.init(key)
        for _ in range(size.steps):
            state = search.tell(state, objective(search.ask(state)))
        return state.loss

    def ask_pycma():
        strategy = cma.CMAEvolutionStrategy(start, 0.1, {"verbose": -9, "CMA_diagonal": True})
        while strategy.countevals < size.steps:
            trials = strategy.ask()
            strategy.tell(trials, [objective(trial) for trial in trials])

    yield "`ask_tell`", "pycma, diagonal", ask_and_tell, ask_pycma


def studies(size, key):
    """A study of four step sizes, and what one does with it."""
    function, step_sizes = size.function(), [0.01, 0.03, 0.1, 0.3]
    task = functools.partial(
        ja.minimize, objective=function.loss, start=function.start, steps=size.steps
    )
    methods = {"search": ja.grid(ja.weight_search, step_size=step_sizes)}

    def study():
        return ja.study(key, task, methods, seeds=size.restarts)

    def loop():
        return [task(key, method=ja.weight_search(s), restarts=size.restarts) for s in step_sizes]

    yield "`study`", "a loop over `minimize`", study, loop

    done, runs = study(), loop()
    frame = pd.DataFrame(done.rows())

    def bootstrap():
        losses = frame.groupby("step_size")["loss"]
        return [stats.bootstrap([loss], np.median, method="percentile") for _, loss in losses]

    yield "`Study.summary`", "pandas and SciPy's bootstrap", done.summary, bootstrap

    def bands(ax):
        for run in runs:
            low, middle, high = np.quantile(np.asarray(run.history["loss"]), [0.25, 0.5, 0.75], 0)
            ax.loglog(run.history["step"][0], middle, label="search")
            ax.fill_between(run.history["step"][0], low, high, alpha=0.3)
        ax.legend()

    def render(draw):
        figure = Figure()
        draw(ax=figure.subplots())
        figure.savefig(io.BytesIO())

    yield "`Study.plot`", "matplotlib", lambda: render(done.plot), lambda: render(bands)

    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "runs.safetensors"), Path(folder, "runs.npz")
        leaves = jax.tree.leaves(runs)

        def load_arrays():
            with np.load(theirs) as arrays:
                return jax.device_put(dict(arrays))

        yield (
            "`save`",
            "`numpy.savez`",
            lambda: ja.save(ours, runs),
            lambda: np.savez(theirs, *leaves),
        )
        yield "`load`", "`numpy.load`", lambda: ja.load(ours), load_arrays


def estimators(size, key):
    """The same layers, batches and epochs as scikit-learn's networks."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    x, y = size.data()
    epochs = max(1, size.steps * size.batch_size // size.rows)
    options = {"batch_size": size.batch_size, "max_iter": epochs, "n_iter_no_change": epochs}
    for kinds, targets in [
        ((AdaptClassifier, MLPClassifier), y.argmax(1)),
        ((AdaptRegressor, MLPRegressor), y),
    ]:
        pair = [
            kind(hidden_layer_sizes=(size.hidden,), random_state=0, **options) for kind in kinds
        ]
        for call, data in ("fit", (x, targets)), ("predict", (x,)):
            yield (
                f"`{kinds[0].__name__}.{call}`",
                f"`{kinds[1].__name__}`",
                *(functools.partial(getattr(model, call), *data) for model in pair),
            )


GROUPS = networks, pieces, weights, loops, studies, estimators


def rows(size, repeats):
    cases = itertools.chain.from_iterable(group(size, jax.random.key(0)) for group in GROUPS)
    for name, peer, *calls in cases:
        ours, theirs = timing.side_by_side(dict(enumerate(calls)), repeats).values()
        times = map(timing.duration, (ours.cold, theirs.cold, ours.warm, theirs.warm))
        yield name, peer, *times, f"{timing.figure(ours.warm / theirs.warm)}x"


def main(argv=None):
    options = timing.options(__doc__, SIZES, argv)
    for name in options.sections:
        size = SIZES[name]._replace(steps=5) if options.quick else SIZES[name]
        print(
            f"{name.capitalize()}: {size.rows:,} patterns, {'-'.join(map(str, size.layers))}, "
            f"{size.steps} steps of {size.batch_size}; {size.restarts} restarts of weight search.\n"
        )
        timing.table(COLUMNS, rows(size, 1 if options.quick else 3))


if __name__ == "__main__":
    main()
