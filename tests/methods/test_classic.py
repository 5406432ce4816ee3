"""The 1999 algorithms, against literal NumPy transcriptions that are fed the same noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 2))
Y = np.tanh(X[:, :1] * X[:, 1:])


class Tape:
    """A noise law that keeps each of its draws, for a transcription to read."""

    def __init__(self):
        self.draws = {}

    def __call__(self, key, shape, dtype):
        draw = jax.random.uniform(key, shape, dtype, -1, 1)
        jax.debug.callback(self.keep, draw)
        return draw

    def keep(self, draw):
        self.draws.setdefault(draw.size, []).append(np.asarray(draw))

    def next(self, size):
        jax.effects_barrier()
        return self.draws[size].pop(0)


class Momentum:
    """A user's forecaster: repeat half of the last accepted step."""

    def init(self, point):
        return point, 0 * point

    def predict(self, memory, point):
        return memory[1] / 2

    def update(self, memory, point, accepted):
        return point, point - memory[0]


class Average:
    """The paper's forecaster, in NumPy."""

    def init(self, point):
        return point

    def predict(self, memory, point):
        return 0.2 * (point - memory)

    def update(self, memory, point, accepted):
        return 0.1 * point + 0.9 * memory if accepted else point - 0.9 * (point - memory)


class Nothing(Momentum):
    def predict(self, memory, point):
        return 0 * point


def flatten(params):
    return np.concatenate([np.ravel(layer[name]) for layer in params for name in "bw"])


def layers_of(flat, like):
    pieces = iter(np.split(flat, np.cumsum([leaf.size for leaf in jax.tree.leaves(like)])))
    return [{name: next(pieces).reshape(one[name].shape) for name in "bw"} for one in like]


def layered(params, x, offsets):
    """The output, each layer's input, and the first layer's pre-activations."""
    rho = x @ params[0]["w"] + params[0]["b"] + offsets[0]
    return np.tanh(rho) @ params[1]["w"] + params[1]["b"] + offsets[1], [x, np.tanh(rho)], rho


def fully_connected(params, x, offsets):
    """The paper's network: no readout, and the input goes unweighted to two neurons."""
    alpha, seen = np.zeros(3), []
    for _ in range(3):
        seen.append(alpha)
        rho = alpha @ params[0]["w"] + params[0]["b"] + [*x, 0] + offsets[0]
        alpha = np.tanh(rho)
    return alpha[-1:], [np.mean(seen, 0)], rho


LAYERED = ja.mlp([2, 3, 1]), layered
PAPER = ja.recurrent(2, 3, 1, ticks=3, external=[0, 1], readout=False), fully_connected


def stream(net, method, steps):
    learner = ja.online(net, method=method)
    state = learner.init(KEY)
    start = jax.tree.map(np.asarray, state.params)
    for _ in range(steps):
        state, _ = learner.update(state, X, Y)
    return start, state.params


@pytest.mark.parametrize(
    ("forecast", "literal"), [(False, Nothing()), (True, Average()), (Momentum(), Momentum())]
)
def test_weight_search_is_the_papers(x64, forecast, literal):
    def feasible(params):
        return abs(params[1]["b"][0]) < 0.1

    tape, net = Tape(), LAYERED[0]
    method = ja.classic.weight_search(
        lambda step: 3 / (10 + step), noise=tape, forecast=forecast, feasible=feasible
    )
    start, found = stream(net, method, 60)

    def loss(flat):
        return sum(
            (layered(layers_of(flat, start), x, (0, 0))[0] - y) ** 2
            for x, y in zip(X, Y, strict=True)
        )

    point, verdicts = flatten(start), set()
    memory = literal.init(point)
    for step in range(60):
        gamma = np.float32(3) / np.float32(10 + step)
        trial = point + gamma * tape.next(point.size) + literal.predict(memory, point)
        verdict = feasible(layers_of(trial, start)), (loss(trial) < loss(point)).item()
        point = trial if all(verdict) else point
        memory = literal.update(memory, point, all(verdict))
        verdicts.add(verdict)
    assert len(verdicts) == 4
    np.testing.assert_allclose(flatten(found), point, atol=1e-6)


@pytest.mark.parametrize(
    ("network", "rule", "forecast", "literal"),
    [
        (LAYERED, "delta", ja.exponential_forecast(0.1, 0.2, 0.9), Average()),
        (LAYERED, "normalised", Momentum(), Momentum()),
        (PAPER, "delta", False, Nothing()),
    ],
)
def test_neuron_search_is_the_papers(x64, network, rule, forecast, literal):
    def feasible(sites):
        return sites[0].ravel()[-1] % 0.01 < 0.007

    (net, forward), tape, mu = network, Tape(), 0.01
    method = ja.classic.neuron_search(
        0.2, 0.3, trials=3, tolerance=mu, noise=tape, forecast=forecast, feasible=feasible,
        weight_fit=rule,
    )  # fmt: skip
    start, found = stream(net, method, 15)

    params, outcomes = start, set()
    path = np.zeros(sum(len(layer["b"]) for layer in params))
    memory = literal.init(path)
    for x, y in list(zip(X, Y, strict=True)) * 15:
        output, inputs, _ = forward(params, x, (0, 0))
        saved, outcome = np.sum((output - y) ** 2) / 2, "failed"
        for side in (1, -1, 1) if saved > mu else ():
            trial = side * literal.predict(memory, path) + 0.2 * tape.next(len(path))
            offsets = trial[:3], trial[3:]
            output, _, rho = forward(params, x, offsets)
            if np.sum((output - y) ** 2) / 2 < saved and feasible([rho]):
                outcome, path = "found", path + side * trial
                for z, offset, layer in zip(inputs, offsets, params, strict=False):
                    psi = 0.3 if rule == "delta" else 0.3 / (1 + z @ z)
                    layer["w"] = layer["w"] + psi * np.outer(z, offset)
                    layer["b"] = layer["b"] + psi * offset
                break
        memory = literal.update(memory, path, outcome == "found")
        outcomes.add(outcome if saved > mu else "skipped")
    assert outcomes == {"found", "failed", "skipped"}
    assert not any(tape.draws.values())
    np.testing.assert_allclose(flatten(found), flatten(params), atol=1e-10)


def test_least_squares_gives_each_pattern_its_offset(x64):
    def upwards(key, shape, dtype):
        return jnp.ones(shape, dtype)

    net = ja.mlp([2, 1])
    method = ja.classic.neuron_search(noise=upwards, weight_fit="least_squares", ridge=0.0)
    learner = ja.online(net, method=method)
    state, info = learner.update(learner.init(KEY), X[:3], [10.0, -10.0, 10.0])
    moves = net.apply(state.params, X[:3]) - info.output
    np.testing.assert_allclose(moves[:, 0], [0.1, 0, 0.1], atol=1e-12)


@pytest.mark.parametrize(
    ("law", "distribution"),
    [
        ("uniform", ("uniform", (-1, 2))),
        ("normal", ("norm", ())),
        (jax.random.cauchy, ("cauchy", ())),
    ],
)
def test_noise_laws(law, distribution):
    from scipy import stats

    search = ja.ask_tell(np.zeros(2000, np.float32), method=ja.classic.weight_search(2, noise=law))
    trial = search.ask(search.tell(search.init(KEY), 1.0))
    assert stats.kstest(np.asarray(trial) / 2, distribution[0], distribution[1]).pvalue > 1e-3


def test_both_stopping_rules_of_weight_search():
    method = ja.classic.weight_search(1.0, noise="signs")
    options = {"steps": 10_000, "method": method, "target": 0.0, "patience": 40, "restarts": 4}
    even = ja.minimize(KEY, lambda w: w @ w, jnp.array([4.0, 2.0]), **options)
    assert np.all(even.status == ja.Status.TARGET)
    assert np.all(even.loss == 0)
    # Steps of -1 and 1 keep the parity of the sum, so this start can never reach the origin.
    odd = ja.minimize(KEY, lambda w: w @ w, jnp.array([4.0, 3.0]), **options)
    assert np.all(odd.status == ja.Status.STALLED)
    assert np.all(odd.loss == 1)
    assert np.all((odd.steps > 40) & (odd.steps < 100))


def test_neuron_search_with_no_arguments_stops_by_either_rule():
    net = ja.recurrent(2, 8, 1, ticks=2)
    options = {"steps": 5000, "target": 1e-3, "patience": 300, "restarts": 4}
    run = ja.fit(KEY, net, X, Y, method=ja.classic.neuron_search(), **options)
    assert np.all(run.status == ja.Status.TARGET)
    assert np.all((run.evaluations > 4 * run.steps) & (run.evaluations <= 44 * run.steps))
    content = ja.fit(KEY, net, X, Y, method=ja.classic.neuron_search(tolerance=0.05), **options)
    assert np.all(content.status == ja.Status.STALLED)
    assert np.all(content.loss <= 0.05)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"noise": "pink"}, "noise"),
        ({"forecast": "yes"}, "forecast"),
        ({"step_size": -1}, "step_size"),
        ({"trials": 0}, "trials"),
        ({"weight_fit": "best"}, "weight_fit"),
        ({"feasible": True}, "feasible"),
    ],
)
def test_bad_settings_are_refused_by_name(options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        ja.classic.neuron_search(**options)
