import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

from jaxadapt import noise
from jaxadapt.engines import compiler, lanes

TABLE = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_same(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if jnp.issubdtype(got.dtype, jnp.inexact):
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            assert jnp.array_equal(got, wanted)


def check(f, *args, axis=0, tolerance=1e-5):
    actual = jax.jit(lanes.vmap(f, axis), compiler_options=compiler.CPU_OPTIONS)(*args)
    assert_same(actual, jax.jit(jax.vmap(f, axis, axis))(*args), tolerance)


def scans(x):
    def step(carry, row):
        count, first, second = carry  # The second comes to vary only through the first.
        return (count + 1, first + row @ x[0], second + first), (count, second * row)

    start = 0, jnp.float32(0), jnp.float32(0)
    return lax.scan(step, start, TABLE, reverse=True), lax.scan(step, start, x, unroll=2)


def own_stopping_time(x):
    return lax.while_loop(lambda c: c[1] < 20, lambda c: (c[0] + 1, c[1] * 2), (0, abs(x[0, 0])))


def branches(x):
    def step(t, carry):
        total, count = lax.cond(t % 2 == 0, lambda: (carry[0] + x, 1), lambda: (TABLE[:3], 2))
        return total, carry[1] + count

    own = lax.switch(jnp.argmax(x[:, 0]), [jnp.sin, jnp.cos, jnp.zeros_like], x)
    return lax.fori_loop(0, 3, step, (jnp.zeros((3, 4)), 0)), own


def callback(x):
    result = jax.ShapeDtypeStruct((3,), x.dtype)
    return jax.pure_callback(lambda x: np.median(x, 1), result, x, vmap_method="sequential")


def through_a_reference(x):
    reference = jax.new_ref(x)
    reference[0] += 1
    return reference[...]


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvp(lambda primals, tangents: (jnp.sign(*primals), 3 * tangents[0]))

FUNCTIONS = {
    "arithmetic": lambda x: (jnp.clip(x * x[0, 0], -1, x[:1]), abs(x) ** x, x[:, :1] > TABLE[:3]),
    "moves": lambda x: (
        jnp.concatenate([x, TABLE]).T[::-1, 1::2],
        jnp.stack([x[0], TABLE[0]], -1),
        jnp.pad(x, 1).reshape(-1),
        lax.reshape(x, (12,), (1, 0)),
        jnp.split(jnp.tile(x, 2), 2, axis=1),
    ),
    "reductions": lambda x: (x.sum(), x.max(0), x.min(1), (x > 0).any(0), (x > 0).all(), x.prod(1)),
    "narrow sums": lambda x: (x.astype(jnp.bfloat16).sum().astype(x.dtype), (x > 0).sum()),
    "long sums": lambda x: (jnp.tile(x, 50).mean(), jnp.tile(x, 50) @ jnp.tile(x, 50).T / 50),
    "empty": lambda x: (x[:0].sum(0), x[:0].T @ x[:0], x[:0] + 1),
    "dots": lambda x: (TABLE @ x.T, x @ TABLE.T, jnp.outer(x[0], x[1]), jnp.vdot(x, x)),
    "indices": lambda x: (x[jnp.argmax(x[:, 0])], x.at[jnp.argmin(x[0]) % 3].set(0), x.sort()),
    "algebra": lambda x: (jnp.linalg.solve(x @ x.T + jnp.eye(3), x), jnp.cumsum(x)),
    "constants": lambda x: {"number": 1, "table": TABLE, "nothing": None, "same": x},
    "derivatives": jax.grad(lambda x: jax.checkpoint(straight_through)(x * x[0, 0]).sum()),
    "custom_jvp": lambda x: (jax.nn.relu(x), jax.nn.softplus(x), jax.nn.logsumexp(x)),
    "platform": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    "scans": scans,
    "own stopping time": own_stopping_time,
    "branches": branches,
    "callback": callback,
    "reference": through_a_reference,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_agrees_with_vmap(name):
    check(FUNCTIONS[name], normal(5, 3, 4))


@pytest.mark.parametrize("restarts", [1, 4])
def test_restarts_may_come_last_and_be_as_few_as_one(restarts):
    check(lambda x: (scans(x), branches(x), own_stopping_time(x)), normal(3, 4, restarts), axis=-1)


@hypothesis.given(st.permutations("bcij"), st.permutations("bcjk"), st.sampled_from([0, 1, None]))
def test_dots_with_axes_in_any_order(left, right, shared):
    sizes = {"b": 2, "c": 3, "i": 4, "j": 2, "k": 5}
    arrays = [normal(3, *(sizes[axis] for axis in side)) for side in (left, right)]
    contracted = [[side.index(axis) for axis in "jc"] for side in (left, right)]
    batch = [[side.index("b")] for side in (left, right)]

    def dot(*operands):
        operands = [arrays[i][0] if i == shared else x for i, x in enumerate(operands)]
        return lax.dot_general(*operands, (contracted, batch))

    check(dot, *arrays)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_draws_have_the_same_bits(impl):
    def draw(key):
        first, second = jax.random.split(key)
        chosen = jnp.where(jax.random.bernoulli(first), first, second)
        keys = jnp.stack([chosen, jax.random.fold_in(second, 3)])
        return keys, jax.vmap(lambda key: jax.random.bits(key, (2, 3)))(keys)

    check(draw, jax.random.split(jax.random.key(0, impl=impl), 5))


def search(x, start, stop):
    def step(t, state):
        words, params, loss = state
        key = noise.derive(noise.wrap(words), t)
        trial = params + 0.1 * noise.uniform(key, params.shape, params.dtype)
        new = jnp.mean((jnp.tanh(x @ trial[:8].reshape(4, 2)) @ trial[8:] - x[:, 0]) ** 2)
        return words, jnp.where(new < loss, trial, params), jnp.minimum(new, loss)

    return lambda state: lax.fori_loop(start, stop, step, state)


def search_state(dtype):
    words = np.arange(16, dtype=np.uint32).reshape(2, 8)
    return words, normal(10, 8, dtype=dtype), np.full(8, np.inf, dtype)


def test_search_with_traced_data_and_bounds_in_double_precision(x64):
    args = search_state(np.float64), TABLE.astype(np.float64), 2, 40
    actual = jax.jit(lambda state, *shared: lanes.vmap(search(*shared), -1)(state))(*args)
    assert_same(actual, jax.vmap(search(*args[1:]), -1, -1)(args[0]), tolerance=1e-12)


def test_inside_a_vmap_over_what_it_closes_over():
    state, tables, stops = search_state(np.float32), normal(3, 6, 4), np.int32([0, 3, 5])
    actual = jax.vmap(lambda x, stop: lanes.vmap(search(x, 0, stop), -1)(state))(tables, stops)
    expected = jax.vmap(lambda x, stop: jax.vmap(search(x, 0, stop), -1, -1)(state))(tables, stops)
    assert_same(actual, expected)


def test_a_shared_counter_stays_shared_and_only_its_branch_runs():
    seen = []

    def step(t, x):
        lax.cond(t == 1, lambda: jax.debug.callback(seen.append, t + x[0]), lambda: None)
        return x

    run = jax.jit(lambda x, stop: lanes.vmap(lambda x: lax.fori_loop(0, stop, step, x))(x))
    run(np.int32([[10], [20]]), 3)
    jax.effects_barrier()
    assert sorted(map(int, seen)) == [11, 21]


def test_only_short_dots_are_written_out():
    def program(length):
        return str(jax.make_jaxpr(lanes.vmap(lambda x: x @ x))(normal(2, length)))

    assert "dot_general" not in program(8)
    assert len(program(10_000)) < len(program(8))


def test_the_compiler_options_keep_nan_and_infinity():
    x = np.tile(np.float32([[1, np.nan], [np.nan, 1], [np.inf, -np.inf], [np.inf, 1]]), (16, 1))
    f = lanes.vmap(lambda x: (x.max(), x.min(), x.sum(), x[0] < x[1], x[0] * 0))
    actual = jax.jit(f, compiler_options=compiler.CPU_OPTIONS)(x)
    with np.errstate(invalid="ignore"):
        assert_same(actual, (x.max(1), x.min(1), x.sum(1), x[:, 0] < x[:, 1], x[:, 0] * 0))


def test_sees_a_change_to_what_the_function_closes_over():
    scale = [1]
    mapped = lanes.vmap(lambda x: x * scale[0])
    mapped(TABLE)
    scale[0] = 2
    np.testing.assert_array_equal(mapped(TABLE), 2 * TABLE)


@pytest.mark.parametrize(
    ("args", "axis", "message"),
    [
        ((TABLE,), 1, "axis must be 0 or -1"),
        ((TABLE, TABLE.T), 0, "of one length"),
        ((TABLE, 1.0), -1, "every argument needs axis -1"),
    ],
)
def test_refuses_arguments_without_a_common_axis(args, axis, message):
    with pytest.raises(ValueError, match=message):
        lanes.vmap(lambda *args: args, axis)(*args)
