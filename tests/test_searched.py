import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxadapt as ja
from jaxadapt.pieces.trials import LADDER

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
X, E = np.random.default_rng(0).normal(size=(2, 32, 8)).astype(np.float32)
SIGN = ja.searched(jnp.sign)


def step(v, threshold=1.0):
    return (v > threshold).astype(v.dtype)


def top(z):
    return jax.nn.one_hot(z.argmax(), len(z), dtype=z.dtype)


def pulled(f, x=X, error=E, argnums=0, *args):
    """What an error at the result becomes at an argument."""
    loss = lambda *args: (f(*args) * error).sum()  # noqa: E731
    return jax.jit(jax.grad(loss, argnums))(x, *args)


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def train(loss, params, steps=200, rate=3e-2):
    optimizer = optax.adam(rate)

    def update(carry, _):
        with jax.numpy_dtype_promotion("standard"):
            change, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    return jax.lax.scan(update, (params, optimizer.init(params)), length=steps)[0][0]


@pytest.mark.parametrize(("f", "ndim"), [(step, 0), (jnp.tanh, 0), (top, 1), (jnp.median, 2)])
def test_the_values_are_the_functions_own(f, ndim):
    plain, piece = jax.vmap(f) if ndim == 1 else f, ja.searched(f, ndim)
    np.testing.assert_array_equal(piece(X), plain(jnp.asarray(X)), strict=True)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.vjp(piece, x)[0])(X), jax.jit(plain)(X))


def test_the_slope_of_a_step_is_a_mean_of_boxes():
    boxes = np.mean([(abs(X - 1) < rung) / (2 * rung) for rung in LADDER], 0)
    piece = ja.searched(step, step_size=1.0)
    np.testing.assert_allclose(pulled(piece), boxes * E, atol=1e-6)
    np.testing.assert_allclose(jax.jvp(piece, (X,), (E,))[1], boxes * E, atol=1e-6)


@pytest.mark.parametrize(("f", "ndim"), [(jnp.sin, 0), (jax.nn.softmax, 1), (jnp.tanh, 2)])
def test_on_a_smooth_function_it_nears_the_gradient_as_the_step_falls(f, ndim, x64):
    x, error = X[:5, :7].astype(float), E[:5, :7].astype(float)
    exact = pulled(f, x, error)
    coarse, fine = (
        abs(pulled(ja.searched(f, ndim, step_size=size), x, error) - exact).max()
        for size in (0.1, 0.001)
    )
    assert fine < 1e-5 and fine < coarse / 1000


@functools.partial(jax.jit, static_argnums=0)
def in_units(ndim, unit, offset):
    hard = top if ndim else step
    piece = ja.searched(lambda v: hard(v / unit - offset), ndim)
    return jax.grad(lambda x: (piece((x + offset) * unit) * E).sum())(X)


@given(st.integers(0, 1), st.floats(-12, 12), st.floats(-50, 50))
def test_units_and_offset_do_not_matter(ndim, exponent, offset):
    assert (
        cosine(found := in_units(ndim, 10.0**exponent, offset), plain := in_units(ndim, 1.0, 0.0))
        > 0.99
    )
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(plain), rel=0.02)


@pytest.mark.parametrize("size", [1e-5, 0.0])
def test_a_silent_layer_feels_a_slope(size):
    assert (pulled(ja.searched(step), size * X, 1.0) > 0).mean() > 0.15


def test_padding_does_not_widen_the_trials_without_end():
    mask = (np.arange(32) < 3)[:, None].astype(np.float32)
    assert pulled(ja.searched(lambda v: jnp.sign(v) * mask), error=1.0)[:3].mean() > 0.1


@pytest.mark.parametrize("piece", [SIGN, ja.searched(top, 1)], ids=["elementwise", "block"])
def test_transformations(piece):
    expected = pulled(piece)
    assert expected.any()
    in_scan = lambda x: jax.lax.scan(lambda _, row: (None, piece(row)), None, x[None])[1][0]  # noqa: E731
    for f in jax.jit(piece), jax.checkpoint(piece), jax.vmap(jax.jit(piece)), in_scan:
        np.testing.assert_allclose(pulled(f), expected, atol=1e-5)
    # Runs that are mapped outside the derivative stay independent.
    both = jax.vmap(functools.partial(pulled, piece))(np.stack([X, 128 * X]))
    np.testing.assert_allclose(both, [expected, expected / 128], atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("piece", [SIGN, ja.searched(jnp.tanh, 1)], ids=["elementwise", "block"])
def test_half_precision(piece, dtype):
    found = pulled(piece, X.astype(dtype), E.astype(dtype))
    assert found.dtype == dtype and cosine(found.astype("f"), pulled(piece)) > 0.97


def test_an_equinox_mlp_maps_its_activation_over_single_neurons():
    model = eqx.nn.MLP(8, 8, 16, 1, activation=SIGN, key=KEY)
    found = eqx.filter_jit(eqx.filter_grad(lambda m: (jax.vmap(m)(X) * E).sum()))(model)
    first, last = (jax.vmap(layer) for layer in model.layers)
    expected = pulled(lambda a: last(SIGN(a)), first(X)).T @ X
    np.testing.assert_allclose(found.layers[0].weight, expected, atol=1e-4)


def test_a_flax_model_with_batch_norm_trains():
    model = nn.Sequential([nn.Dense(8), nn.BatchNorm(False), SIGN, nn.Dense(1)])
    variables, y = model.init(KEY, X), np.sign(X[:, :1] * X[:, 1:2])

    def loss(params):
        output, _ = model.apply({**variables, "params": params}, X, mutable="batch_stats")
        return jnp.square(output - y).mean()

    assert loss(train(loss, variables["params"])) < 0.1


def test_the_f1_of_a_whole_batch_rises():
    x = np.random.default_rng(1).normal(size=(200, 8)).astype(np.float32)
    y = (x[:, 0] + x[:, 1] > 1.5).astype(np.float32)
    f1 = ja.searched(lambda s: 2 * (step(s, 0) @ y) / (step(s, 0).sum() + y.sum()), 1)
    w, b = train(lambda p: -f1(x @ p[0] + p[1]), (0.1 * X[0], jnp.zeros(())))
    assert f1(x @ w + b) > 0.95


@pytest.mark.parametrize(
    "f",
    [
        jax.nn.softmax,
        jnp.sort,
        jnp.sum,
        lambda v: step(v, v.mean()),
        lambda v: v.T.reshape(v.shape),
        ja.on_host(np.sort),
    ],
)
def test_mixing_is_refused_with_the_cure(f):
    with pytest.raises(ValueError, match="ndim=1"):
        pulled(ja.searched(f))


def test_an_elementwise_function_may_reduce_over_an_axis_of_its_own():
    levels = jnp.array([-1.0, 1.0])
    nearest = ja.searched(lambda v: levels[abs(v[..., None] - levels[None, None]).argmin(-1)])
    np.testing.assert_allclose(pulled(nearest), pulled(SIGN), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ja.searched(lambda v: v > 0)(X), "astype"),
        (lambda: ja.searched(np.sign)(X), "on_host"),
        (lambda: ja.searched(top, 3)(X), "ndim=3"),
        (lambda: ja.searched(step, trials=1), "at least 2"),
        (lambda: ja.searched(step, step_size=0), "positive"),
        (lambda: ja.searched("sign"), "takes a function"),
        (lambda: ja.on_host(np.sign)({"a": np.ones(2)}), "not a dict"),
        (lambda: pulled(ja.searched(step, trials=2), X, E, (0, 1), 0.5), "at least 4"),
        (lambda: ja.on_host(np.sum, scalar=True, shape=3), "only one"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("ndim", [0, 1])
def test_a_trial_that_gives_nan_tells_nothing(ndim):
    line = ja.searched(lambda v: jnp.where(v < 0, jnp.nan, 3 * v), ndim, step_size=1.0)
    found = pulled(line, abs(X).reshape(-1, 1), 1.0)
    np.testing.assert_allclose(found, 3, rtol=1e-4)


def test_masked_scores_do_not_spoil_a_router():
    found = pulled(ja.searched(top, 1), np.where(np.arange(8) < 6, X, -np.inf).astype("f"))
    assert np.isfinite(found).all() and found[:, :6].any()


def test_a_wide_block_gets_orthogonal_directions():
    """On a linear function, k of them in n dimensions give a cosine of sqrt(k / n)."""
    x, error = np.random.default_rng(0).normal(size=(2, 64, 256)).astype(np.float32)
    found = pulled(ja.searched(lambda v: v, 1), x, error)
    assert cosine(found, error) == pytest.approx((64 / 256) ** 0.5, abs=0.02)
    assert np.vdot(found, error) == pytest.approx(np.vdot(error, error), rel=0.05)


def test_a_wide_block_needs_bounded_memory():
    x = jax.ShapeDtypeStruct((256, 8192), np.float32)
    program = jax.jit(jax.grad(lambda x: ja.searched(jnp.cumsum, 1)(x).sum())).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16 * 4 * x.size


@pytest.mark.parametrize(
    ("ndim", "trials", "calls"),
    [(0, 2, 2), (0, 7, 6), (0, None, 8), (1, 6, 6), (1, 20, 18), (1, None, 50)],
)
def test_the_calls_are_as_documented(ndim, trials, calls):
    seen = []
    piece = ja.searched(
        ja.on_host(lambda a: seen.append(a.size) or np.sign(a)), ndim, trials=trials
    )
    gradient = jax.jit(jax.grad(lambda x: (piece(x) ** 2 * E).sum()))
    if trials is None:  # The first derivative also checks the function.
        gradient(X).block_until_ready()
        seen.clear()
    assert gradient(X).any() and sum(seen) == (1 + calls) * X.size


@pytest.mark.parametrize("shape", [(), (8,), (32, 1)])
def test_a_threshold_is_searched_too(shape):
    threshold = np.full(shape, 0.25, np.float32)

    def slopes(**settings):
        def closed(v, t):
            return ja.searched(lambda v: step(v, jnp.broadcast_to(t, v.shape)), **settings)(v)

        return pulled(closed, X, abs(E), (0, 1), threshold)

    by_x, found = slopes(step_size=0.5)
    expected = -by_x.sum({(): None, (8,): 0, (32, 1): 1}[shape]).reshape(shape)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    assert float(slopes()[1].sum()) == pytest.approx(float(expected.sum()), rel=0.2)


def test_a_codebook_keeps_its_derivative():
    def nearest(v, book):
        return book[jnp.square(book - v[None]).sum(1).argmin()]

    by_x, by_book = pulled(ja.searched(nearest, 1), X, E, (0, 1), E[:4])
    exact = pulled(jax.vmap(nearest, (0, None)), X, E, 1, E[:4])
    np.testing.assert_allclose(by_book, exact, atol=1e-5)
    assert by_x.any()


def test_weights_that_are_sent_to_a_noisy_device_are_learnt():
    random = np.random.default_rng(0)

    def read(x, w):
        return np.round(16 * np.einsum("ni,nio->no", x, w)) / 16 + 0.01 * random.normal(
            size=(len(x), 2)
        )

    chip, wanted = ja.searched(ja.on_host(read, shape=(2,)), 1), E[:8, :2]
    found = train(lambda w: jnp.square(chip(X, w) - X @ wanted).mean(), 0 * wanted, 150, 0.1)
    np.testing.assert_allclose(found, wanted, atol=0.05)


def test_a_piece_may_give_several_results():
    def route(z):
        return {"gate": top(z), "choice": z.argmax()}

    found = pulled(lambda x: ja.searched(route, 1)(x)["gate"])
    np.testing.assert_allclose(found, pulled(ja.searched(top, 1)), atol=1e-6)


def test_it_pickles():
    piece = pickle.loads(pickle.dumps(ja.searched(ja.on_host(np.sign), trials=6)))
    np.testing.assert_array_equal(pulled(piece), pulled(ja.searched(jnp.sign, trials=6)))


def test_a_gain_that_is_a_python_number_is_searched_in_its_own_units():
    """The expected count of a x > 1 is n P(z > 1 / 1000 a), whose slope here is 1000 n phi(1)."""
    x = 1000 * np.random.default_rng(0).normal(size=4000).astype(np.float32)
    found = jax.grad(lambda gain: ja.searched(lambda v: step(gain * v))(x).sum())(1e-3)
    assert found == pytest.approx(1000 * 4000 * np.exp(-0.5) / np.sqrt(2 * np.pi), rel=0.3)


def test_noise_from_numpy_is_refused_since_jax_would_freeze_it():
    draw = np.random.default_rng(0).normal
    piece = ja.searched(lambda v: jnp.sign(v + draw(size=v.shape).astype(np.float32)))
    with pytest.raises(ValueError, match=r"ja\.searched gives other numbers"):
        jax.jit(piece)(jnp.zeros(8))


def test_a_python_if_and_a_wrong_number_of_arguments_are_told_the_cure():
    with pytest.raises(TypeError, match=r"jnp\.where in place of `if`"):
        ja.searched(lambda v: 1.0 if v > 0 else 0.0)(jnp.ones(3))
    simulator = ja.on_host(lambda rows: rows.sum(-1), scalar=True)
    with pytest.raises(TypeError, match=r"given 2 argument.*ask_tell\(noisy=True\)"):
        ja.minimize(jax.random.key(0), simulator, np.zeros(2), steps=5, noisy=True)
