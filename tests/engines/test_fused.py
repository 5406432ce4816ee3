import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxadapt import noise
from jaxadapt.engines import fused

pytestmark = pytest.mark.usefixtures("unoptimised")

interpreted = functools.partial(fused.vmap, interpret=True)
TABLE = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def assert_same(actual, expected, atol=1e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if jnp.issubdtype(got.dtype, jnp.floating):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=atol)
        else:
            assert jnp.array_equal(got, wanted)


def lower_for_cuda(f, *args):
    unstable = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    return jax.export.export(jax.jit(f), platforms=["cuda"], disabled_checks=unstable)(*args)


# Each case is a function of the engine, and that function's arguments.


def plain(f, *args):
    return lambda vmap, *args: vmap(f)(*args), args


def search(vmap, state, x, labels, start, stop):
    def objective(params):
        def add_row(total, row):
            x, label, weight = row
            logits = jnp.tanh(x @ params[:4].reshape(2, 2) + params[4:6]) @ params[6:].reshape(2, 2)
            picked = jnp.where(jnp.arange(2) == label, logits, 0).sum()
            return total + weight * (jax.nn.logsumexp(logits) - picked), None

        # The rows are too many to unroll, and some of them are computed from the data.
        return lax.scan(add_row, jnp.float32(0), (x, labels, abs(x[:, 0]) / len(x)))[0]

    def step(t, old):
        fresh = jax.random.key_data(noise.derive(noise.wrap(old["key"]), t))
        last = jnp.where(old["mirror"], old["last"], fresh)
        draw = noise.uniform(noise.wrap(last), (10,), np.float32)
        follow = (t % 4 == 3) & ~old["mirror"]
        direction = jnp.where(follow, old["trend"], jnp.where(old["mirror"], -draw, draw))
        trial = old["params"] + old["step_size"] * direction
        loss = objective(trial)
        better = loss < old["loss"]
        new = old | {
            "params": jnp.where(better, trial, old["params"]),
            "trend": jnp.where(better, 0.9 * old["trend"] + 0.4 * direction, old["trend"]),
            "loss": jnp.minimum(loss, old["loss"]),
            "step_size": old["step_size"] * jnp.exp((better.astype(np.float32) - 0.27) / 4),
            "last": last,
            "mirror": ~better & ~old["mirror"] & ~follow,
            "steps": t + 1,
        }
        return jax.tree.map(functools.partial(jnp.where, old["loss"] > 0.6), new, old)

    return vmap(lambda state: lax.fori_loop(start, stop, step, state), -1)(state)


def search_arguments(count=130):
    words = np.arange(2 * count, dtype=np.uint32).reshape(2, count)
    state = {
        "key": words,
        "last": words,
        "params": normal(10, count),
        "trend": np.zeros((10, count), np.float32),
        "loss": np.full(count, np.inf, np.float32),
        "step_size": np.full(count, 0.3, np.float32),
        "mirror": np.zeros(count, bool),
        "steps": np.zeros(count, np.int32),
    }
    return state, normal(70, 2), np.arange(70, dtype=np.int32) % 2, 2, 9


def cart_pole(policy, key):
    def tick(carry, _):
        state, alive, reward = carry
        place, speed, angle, spin = state
        force = jnp.where(policy @ state > 0, 10.0, -10.0)
        push = (force + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.67 - jnp.cos(angle) ** 2 / 22)
        state += 0.02 * jnp.stack([speed, push - turn * jnp.cos(angle) / 22, spin, turn])
        alive &= (abs(place) < 2.4) & (abs(angle) < 0.21)
        return (state, alive, reward + alive.astype(np.float32)), None

    start = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
    return start, lax.scan(tick, (start, True, jnp.float32(0)), length=100)[0][2]


def draws(key):
    first, second = jax.random.split(key)
    chosen = jnp.where(jax.random.key_data(key)[0] % 2 == 0, first, second)
    own = [law(noise.derive(key, 7), (2,), np.float32) for law in noise.LAWS.values()]
    return chosen, jax.random.normal(jax.random.fold_in(second, 3)), own


def arrays(x):
    return (
        (jnp.concatenate([x, TABLE]).T[::-1, 1::2], jnp.pad(x[0], 1), x[np.array([2, 0])]),
        (x.at[1].set(0), x[:0], TABLE, 1),
        (x.max(0), x.min(), x.prod(1), (x > 0).any(0), (x > 0).all(1), x.argmax(0), x.argmin()),
        (TABLE @ x.T, jnp.einsum("ib,jb->bji", x, TABLE[:2]), jnp.vdot(x, x)),
        (lax.bitcast_convert_type(lax.bitcast_convert_type(x[0], np.uint32), np.int32) < 0),
    )


def control(vmap, x, table, flags):
    def f(x):
        def step(carry, row):
            count, first, second = carry  # The second comes to vary only through the first.
            return (
                count + 1,
                jnp.where(row[1], first / 2 + row[0] @ x[0], 1),
                second + first,
            ), None

        start = 0, jnp.float32(0), jnp.float32(0)
        return (
            lax.scan(step, start, (table, flags), reverse=True),
            lax.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=True),
            lax.switch(x[:, 0].argmax(), [jnp.sin, jnp.cos, jnp.zeros_like], x[1]),
            lax.cond(flags[0], lambda: x[0], lambda: table[1]),
        )

    return vmap(f)(x)


def functions(x):
    unary = (
        *(jnp.log1p, jnp.expm1, jnp.floor, jnp.ceil, jnp.round, jnp.sign, jnp.isfinite, jnp.tan),
        *(lax.erf_inv, lax.erf, lax.logistic, lax.rsqrt, jnp.sqrt, jnp.square, jnp.exp2),
        *(jax.nn.relu, jax.nn.softplus, jnp.log2, lax.optimization_barrier),
    )
    powers = [x**power for power in (-2, 0, 5, 0.0, 0.3, 2.0, -3.0)]
    others = lax.clamp(-1.0, x, 1.0), jnp.arctan2(x, 2.0), x.astype(bool)
    return [function(x) for function in unary], powers, others


EDGES = np.float32([0, 1e-9, 1e-4, 0.24, 0.26, 0.5, 0.9999, 1, 1.5, 2.5, 7, 30, np.inf, np.nan])
CASES = {
    "search": (search, search_arguments()),
    "cart-pole": plain(cart_pole, normal(5, 4), keys(5)),
    "draws": plain(draws, keys(5)),
    "arrays": plain(arrays, normal(5, 3, 2)),
    "control": (control, (normal(9, 3, 2), TABLE, np.array([True, True, False]))),
    "functions": plain(functions, np.concatenate([EDGES, -EDGES[1:]])),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_vmap(name):
    case, args = CASES[name]
    actual = jax.jit(functools.partial(case, interpreted))(*args)
    expected = jax.jit(functools.partial(case, lambda f, axis=0: jax.vmap(f, axis, axis)))(*args)
    assert_same(actual, expected, atol=0 if name == "functions" else 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_lowers_to_one_cuda_kernel(name):
    case, args = CASES[name]
    text = lower_for_cuda(functools.partial(case, fused.vmap), *args).mlir_module()
    assert text.count("custom_call @mosaic_gpu") == 1


def test_runs_eagerly_on_one_restart():
    x = normal(1, 2)
    assert_same(interpreted(lambda x: TABLE @ x)(x), x @ TABLE.T)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (jnp.sort, "'sort'"),
        (lambda x: x % 2, "'rem' with dtype float32"),
        (lambda x: x[x.argmax()], "'dynamic_slice' with indices"),
        (lambda x: x.at[np.array([0, 5])].get(mode="fill"), "'gather' out of bounds"),
        (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "with dtype bfloat16"),
        (lambda x: jnp.broadcast_to(x, (5000, 2)).sum(), "'broadcast_in_dim' with shape"),
        (lambda x: lax.while_loop(lambda x: x[0] < 1, jnp.exp, x), "'while' with a test"),
        (lambda x: lax.scan(lambda x, _: (x, x[0]), x, length=99), "'scan' of 99 steps"),
        (lambda x: jax.debug.print("step") or x, "side effects"),
    ],
)
def test_names_what_it_lacks_at_trace_time(f, message):
    with pytest.raises(NotImplementedError, match=message):
        jax.eval_shape(fused.vmap(f), TABLE)


def test_refuses_double_precision(x64):
    with pytest.raises(NotImplementedError, match="float64"):
        jax.eval_shape(fused.vmap(jnp.sin), np.zeros(3))
