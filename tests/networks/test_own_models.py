import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from guards import undifferentiable
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import jaxadapt as ja

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)
Y = np.stack([np.tanh(X[:, 0] - X[:, 3]), X[:, 1] / 2], 1)


def weights(**shapes):
    def init(key):
        keys = jax.random.split(key, len(shapes))
        return {
            name: jax.random.normal(key, shape) / shape[0] ** 0.5
            for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }

    return init


def dense(f, p, x, tap):
    return tap(f(tap(x @ p["w"])) @ p["v"])


def convolutional(f, p, x, tap):
    rho = jax.lax.conv(x[None, None], p["k"].T[:, None], (1,), "VALID")
    return tap(f(tap(rho)).ravel() @ p["v"])


def residual(f, p, x, tap):
    h = tap(x @ p["w"])
    return tap((h + f(tap(h @ p["u"]))) @ p["v"])


def normalised(f, p, x, tap):
    return tap(f(tap(p["gain"] * jax.nn.standardize(x @ p["w"]))) @ p["v"])


def recurrent(f, p, x, tap):
    def tick(h, inputs):
        return f(tap(inputs @ p["w"] + h @ p["u"])), None

    return tap(tap.scan(tick, jnp.zeros(8), x.reshape(2, 3), reverse=True)[0] @ p["v"])


DENSE = weights(w=(6, 8), v=(8, 2))
MODELS = {
    dense: DENSE,
    convolutional: weights(k=(3, 4), v=(16, 2)),
    residual: weights(w=(6, 8), u=(8, 8), v=(8, 2)),
    normalised: weights(w=(6, 8), gain=(8,), v=(8, 2)),
    recurrent: weights(w=(3, 8), u=(8, 8), v=(8, 2)),
}
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)


def network(model, activation=jnp.tanh):
    return ja.network(MODELS[model], functools.partial(model, activation))


def half_square(output, target):
    return jnp.sum((output - target) ** 2) / 2


def mean_loss(net, params):
    return half_square(net.apply(params, X), Y) / len(X)


def trace_fit(net, **options):
    """Refusals come while tracing, so nothing need be compiled."""
    return jax.eval_shape(lambda: ja.fit(KEY, net, X, Y, steps=1, **options).loss)


@each_model
def test_neuron_search_follows_the_gradient_without_differentiating(model):
    start = MODELS[model](KEY)
    method = ja.neuron_search(0.05, optax.sgd, decay=False, step_size=0.05)
    net = network(model, undifferentiable(jnp.tanh))
    fit = functools.partial(
        ja.fit, KEY, net, X, Y, loss=undifferentiable(half_square), params=start, method=method
    )
    moved = ravel_pytree(start)[0] - ravel_pytree(fit(steps=1).best)[0]
    gradient = ravel_pytree(jax.jit(jax.grad(lambda p: mean_loss(network(model), p)))(start))[0]
    np.testing.assert_allclose(moved / abs(moved).max(), gradient / abs(gradient).max(), atol=5e-3)
    assert fit(steps=500).best_loss < mean_loss(net, start) / 5


@pytest.mark.parametrize("model", [convolutional, recurrent], ids=lambda model: model.__name__)
def test_random_directions_train_through_steps(model):
    net, method = network(model, ja.sign), ja.neuron_search(2e-2, trials="directions", directions=8)
    run = ja.fit(KEY, net, X, Y, steps=500, method=method)
    assert run.best_loss < half_square(0, Y) / len(Y) / 3
    np.testing.assert_allclose(run.best_loss, mean_loss(net, run.best), rtol=1e-5)


def test_weight_search_trains_a_model_with_no_taps():
    net = ja.network(DENSE, lambda p, x, tap: jnp.round(8 * x @ p["w"]) @ p["v"] / 8)
    fit = functools.partial(ja.fit, KEY, net, X, Y, method=ja.weight_search())
    assert fit(steps=3000).best_loss < fit(steps=0).best_loss / 10


def test_a_sequence_is_scored_at_each_tick():
    def apply(p, x, tap):
        def tick(h, inputs):
            h = jnp.tanh(tap(inputs @ p["w"] + h @ p["u"]))
            return h, tap(h @ p["v"])

        return tap.scan(tick, jnp.zeros(8), x)[1]

    net = ja.network(weights(w=(1, 8), u=(8, 8), v=(8, 1)), apply, ndim=2, sequence=True)
    x, delayed = X[..., None], np.pad(X[:, :-1, None], ((0, 0), (1, 0), (0, 0)))
    run = ja.fit(KEY, net, x, delayed, steps=500, method=ja.neuron_search(2e-2))
    assert run.best_loss < 0.01
    expected = np.mean((net.apply(run.best, x) - delayed) ** 2) / 2
    np.testing.assert_allclose(run.best_loss, expected, rtol=1e-4)


BADLY_TAPPED = {
    "untapped output": (lambda p, h, tap: ja.sign(tap(h)) @ p["v"] * p["g"][:2], "gv"),
    "gain before sign": (lambda p, h, tap: tap(ja.sign(p["g"] * tap(h)) @ p["v"]), "g"),
    "skip round a tap": (lambda p, h, tap: tap(tap(p["g"] * h) @ p["v"]) + h[:2], "w"),
    "tied weight": (lambda p, h, tap: tap(tap(p["g"] * h) @ p["v"]) + p["v"][0], "v"),
    "unused leaf": (lambda p, h, tap: tap(ja.sign(tap(h)) @ p["v"]), "g"),
    "result of tap dropped": (
        lambda p, h, tap: tap((tap(h), ja.sign(h))[1] * p["g"] @ p["v"]),
        "w",
    ),
    "step in a branch": (
        lambda p, h, tap: tap(jax.lax.cond(True, jnp.sign, jnp.sign, p["g"]) * tap(h) @ p["v"]),
        "g",
    ),
}


@pytest.mark.parametrize("fault", BADLY_TAPPED)
def test_a_badly_tapped_model_is_refused_by_the_names_of_its_leaves(fault):
    head, culprits = BADLY_TAPPED[fault]
    net = ja.network(weights(w=(6, 8), g=(8,), v=(8, 2)), lambda p, x, t: head(p, x @ p["w"], t))
    with pytest.raises(ValueError, match="neuron search cannot train") as refusal:
        ja.fit(KEY, net, X, Y, steps=1, method=ja.neuron_search())
    assert "".join(n for n in "gvw" if f"params['{n}']" in str(refusal.value)) == culprits


@pytest.mark.parametrize(
    "inside",
    [
        lambda tap, rho: jax.jit(lambda r: tap(r))(rho),
        lambda tap, rho: jax.vmap(tap)(rho),
        lambda tap, rho: jax.lax.scan(lambda _, r: (None, tap(r)), None, rho)[1],
        lambda tap, rho: tap.scan(lambda _, r: (None, jax.vmap(tap)(r)), None, rho[None])[1][0],
    ],
    ids=["jit", "vmap", "scan", "vmap in tap.scan"],
)
def test_a_tap_inside_a_transformation_is_refused(inside):
    net = ja.network(DENSE, lambda p, x, tap: tap(inside(tap, x @ p["w"]) @ p["v"]))
    with pytest.raises(ValueError, match=r"Loop with tap\.scan"):
        ja.fit(KEY, net, X, Y, steps=1, method=ja.neuron_search())


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda p, x, tap: tap((x @ p["w"], x))[0] @ p["v"], "one floating-point array"),
        (lambda p, x, tap: np.tanh(x @ p["w"]), "ja.on_host"),
        (lambda p, x, tap: (x, x), "must return one array"),
    ],
)
def test_a_bad_apply_is_refused(apply, message):
    with pytest.raises(TypeError, match=message):
        ja.fit(KEY, ja.network(DENSE, apply), X, Y, steps=1)


def test_targets_that_a_loss_would_broadcast_are_refused():
    net = ja.network(DENSE, lambda p, x, tap: dense(jnp.tanh, p, x, tap)[:, None])
    with pytest.raises(ValueError, match="reshape y"):
        ja.fit(KEY, net, X, Y, loss=half_square, steps=1)


def test_backprop_names_the_leaves_behind_a_step():
    with pytest.raises(ValueError, match=r"params\['w'\] has no gradient"):
        ja.fit(KEY, network(dense, ja.sign), X, Y, steps=1, method=ja.backprop())


def test_frozen_and_other_leaves_pass_through_training_and_a_file(tmp_path):
    def apply(p, x, tap):
        return tap(p["f"](x[p["order"]] @ p["w"]) @ p["v"])

    start = {**DENSE(KEY), "order": np.arange(6)[::-1], "f": ja.sign, "name": "mine"}
    net = ja.network(lambda key: start, apply)
    fit = functools.partial(ja.fit, KEY, net, X, Y, steps=100, restarts=2)
    run = fit(trainable=lambda path: "v" in path)
    by_tree = fit(trainable={name: name != "w" for name in start})
    ja.save(tmp_path / "run", run)
    for best in run.best, by_tree.best, ja.load(tmp_path / "run", like=run).best:
        assert best["f"] is ja.sign and best["name"] == "mine"
        np.testing.assert_array_equal(best["order"], start["order"])
        np.testing.assert_array_equal(best["w"], start["w"])
        np.testing.assert_array_equal(best["v"], run.best["v"])
    assert run.best_loss < mean_loss(net, start)


@pytest.mark.parametrize(
    ("trainable", "message"),
    [(False, "no floating-point leaf"), ({"w": True}, "shaped like"), (1, "True or False")],
)
def test_a_bad_trainable_is_refused(trainable, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.fit(KEY, network(dense), X, Y, steps=1, trainable=trainable)


def test_a_patterns_trials_share_a_key_that_is_fresh_for_each_pattern_and_step():
    seen = []

    def note(output, draw):
        seen.extend(zip(output[:, 1].tolist(), draw.tolist(), strict=True))
        return output

    def apply(p, x, tap):
        output = tap(p * x[:2])
        if tap.key is None:
            return output
        return ja.on_host(note)(output.at[1].set(x[1]), jax.random.uniform(tap.key))

    net = ja.network(lambda key: jnp.ones(2), apply)
    run = ja.fit(KEY, net, X[:4], Y[:4], steps=3, method=ja.neuron_search())
    draws = {pattern: {draw for p, draw in seen if p == pattern} for pattern, _ in seen}
    assert len(seen) >= 4 * 3 * 5
    assert [len(of_one) for of_one in draws.values()] == [3] * 4
    assert len(set().union(*draws.values())) == 12
    expected = half_square(run.best[None] * X[:4, :2], Y[:4]) / 4
    np.testing.assert_allclose(run.best_loss, expected, rtol=1e-5)


def test_flax_batch_norm_is_refused_unless_its_statistics_are_frozen():
    model = nn.Sequential([nn.Dense(2), nn.BatchNorm(use_running_average=True)])
    net = ja.network(lambda k: model.init(k, X[0]), lambda p, x, tap: tap(model.apply(p, x)))
    with pytest.raises(ValueError, match=r"\['batch_stats'\].*layer norm"):
        ja.fit(KEY, net, X, Y, steps=1)
    assert trace_fit(net, trainable={"params": True, "batch_stats": False}).shape == (1,)


def test_nnx_batch_norm_is_refused_unless_its_statistics_are_frozen():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.

    def init(key):
        return nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(key))

    net = ja.network(init, lambda model, x, tap: tap(model(x[:2])))
    with pytest.raises(ValueError, match=r"params\.mean.*layer norm"):
        ja.fit(KEY, net, X, Y, steps=1)
    assert trace_fit(net, trainable=lambda path: "scale" in path).shape == (1,)


def test_equinox_batch_norm_is_refused():
    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    model, state = make(2, axis_name="batch", mode="batch")
    nets = (
        ja.network(lambda key: (model, state), lambda p, x, tap: tap(p[0](x[:2], p[1])[0])),
        ja.network(lambda key: model, lambda p, x, tap: tap(p(x[:2], jax.tree.map(abs, state))[0])),
    )
    for net in nets:
        with pytest.raises(ValueError, match=r"batch norm.*layer norm"):
            ja.fit(KEY, net, X, Y, steps=1)


def test_an_equinox_model_with_dropout_trains_and_loads(tmp_path):
    def init(key):
        return eqx.nn.Linear(6, 2, key=key), eqx.nn.Dropout(0.1)

    def apply(model, x, tap):
        return tap(model[0](model[1](x, key=tap.key, inference=tap.key is None)))

    net = ja.network(init, apply)
    run = ja.fit(KEY, net, X, Y, steps=300, method=ja.neuron_search(3e-2))
    ja.save(tmp_path / "model", run.best)
    model = ja.load(tmp_path / "model", like=init(KEY))
    assert model[1].p == 0.1
    assert mean_loss(net, model) == pytest.approx(float(run.best_loss), rel=1e-5)
    assert run.best_loss < 0.1


def raw_callback(function):
    def loss(output, target):
        result = jax.ShapeDtypeStruct((), output.dtype)
        return jax.pure_callback(function, result, output, target, vmap_method="broadcast_all")

    return loss


@pytest.mark.parametrize("wrap", [functools.partial(ja.on_host, scalar=True), raw_callback])
def test_numpy_losses_and_activations_train_and_are_called_in_batches(wrap):
    calls = []

    def loss(output, target):
        calls.append(output.size // 2)
        return np.sum((np.asarray(output) - np.asarray(target)) ** 2, -1) / 2

    net, steps = ja.mlp([6, 8, 2], ja.on_host(np.tanh)), 100
    run = ja.fit(KEY, net, X, Y, loss=wrap(loss), steps=steps, method=ja.neuron_search(3e-2))
    assert run.best_loss < 0.02
    assert mean_loss(ja.mlp([6, 8, 2]), run.best) == pytest.approx(float(run.best_loss), rel=1e-3)
    assert min(calls) >= len(X) and len(calls) < 10 * steps


def test_on_host_explains_a_function_that_drops_the_leading_axis():
    loss = ja.on_host(lambda output, target: np.sum(output - target), scalar=True)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="keep the leading axis"):
        jax.vmap(loss)(Y, Y).block_until_ready()


@pytest.mark.parametrize("levels", [2, 3, 16])
def test_quantise_gives_the_nearest_of_even_symmetric_levels(levels):
    rounded = np.asarray(ja.quantise(X, levels))
    values = np.unique(rounded)
    assert len(values) == levels
    np.testing.assert_allclose(values, np.linspace(-values[-1], values[-1], levels), atol=1e-6)
    np.testing.assert_array_equal(rounded, values[abs(X[..., None] - values).argmin(-1)])
    assert not ja.quantise(0 * X, levels).any()
    spacing = 4 * abs(X).mean() / levels
    np.testing.assert_allclose(np.diff(values), spacing, rtol=1e-5)


@given(st.sampled_from([2, 3, 4, 16, 255, 256]), st.floats(0, 3), st.floats(-8, 8))
def test_rounded_weights_stay_and_their_codes_give_them_back(levels, tails, exponent):
    rounded = ja.quantise(
        np.sign(X) * abs(X) ** np.float32(tails) * np.float32(10**exponent), levels
    )
    np.testing.assert_array_equal(ja.quantise(rounded, levels), rounded)
    codes, scale = ja.quantise(rounded, levels, codes=True)
    assert codes.dtype == (np.int16 if levels == 256 else np.int8)
    np.testing.assert_allclose(codes.astype("f") * scale, rounded, rtol=1e-6)


def across_ticks(mixing):
    """A network of sequences whose first tap reaches its own tick, the later ones, or all."""
    mix = {"own": np.eye(40), "later": np.tri(40) - np.tri(40, k=-3), "all": np.full((40, 40), 0.1)}

    def apply(p, x, tap):
        return tap(mix[mixing].astype("f") @ jnp.tanh(tap(x @ p["w"])) @ p["v"])

    return ja.network(DENSE, apply, ndim=2, sequence=True)


@pytest.mark.parametrize(("mixing", "agreement"), [("own", 0.999), ("later", 0.9), ("all", 0.8)])
def test_the_ticks_of_a_wide_tap_share_their_trials(mixing, agreement):
    x = np.random.default_rng(1).normal(size=(64, 40, 6)).astype(np.float32)
    net, start, y = across_ticks(mixing), DENSE(KEY), x[..., :2]
    run = ja.fit(KEY, net, x, y, params=start, steps=1, method=ja.neuron_search(1.0, optax.sgd))
    moved = np.ravel(start["w"] - run.best["w"])
    gradient = np.ravel(jax.grad(lambda p: half_square(net.apply(p, x), y))(start)["w"])
    assert moved @ gradient > agreement * np.linalg.norm(moved) * np.linalg.norm(gradient)
    assert run.evaluations[0] == len(x) * (1 + 4 * (2 * 8 + 2) + 2 * 40 * 2)  # 32 directions.


def test_batch_norm_in_training_mode_is_refused_though_its_statistics_are_frozen():
    model, x = nn.BatchNorm(use_running_average=False), np.eye(3)
    net = ja.network(
        lambda key: model.init(key, x),
        lambda params, one, _: model.apply(params, one[None], mutable=["batch_stats"])[0][0],
    )
    with pytest.raises(ValueError, match="training mode"):
        ja.fit(KEY, net, x, x, steps=1, trainable=lambda path: "batch_stats" not in path)


def test_on_host_calls_the_very_object_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Chip:
        gain: float

        def __call__(self, rows):
            return np.tanh(self.gain * rows)

    first, second = Chip(2.0), Chip(2.0)
    np.testing.assert_allclose(ja.on_host(first)(X), np.tanh(2 * X), atol=1e-6)
    wrapped = ja.on_host(second)
    first.gain = 5.0
    np.testing.assert_allclose(wrapped(X), np.tanh(2 * X), atol=1e-6)
