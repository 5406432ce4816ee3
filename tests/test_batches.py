"""`fit` on an iterable of batches."""

import functools
import gc
import itertools
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxadapt as ja
from jaxadapt.tasks import batches, loader

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(22, 3)).astype(np.float32)
Y = X @ np.float32([[0.6], [-0.6], [0.5]])
LISTED = [(X[n : n + 4], Y[n : n + 4]) for n in range(0, 22, 4)]  # The last has two rows.
NET = ja.mlp([3, 1])
START = NET.init(KEY)


class Descent(type(ja.backprop())):
    """Plain gradient descent, on the data as they are."""

    standardises = False


DESCENT = Descent(np.float32(0.1), optax.sgd, True)


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """So that a few steps go past the sample, and through several windows."""
    monkeypatch.setattr(loader, "_SAMPLE_BATCHES", 2)
    monkeypatch.setattr(batches, "_MOST_SLOTS", 3)


def fit(source, steps=14, **options):
    return ja.fit(KEY, NET, source, steps=steps, **{"method": DESCENT, "params": START} | options)


def descend(listed, horizon):
    """The same steps in NumPy, at a rate that falls along a cosine."""
    w, b = (np.asarray(START[0][name]) for name in "wb")
    for time, (x, y) in enumerate(listed):
        rate, error = 0.05 * (1 + np.cos(np.pi * time / horizon)), x @ w + b - y
        w, b = w - rate * x.T @ error / len(x), b - rate * error.mean(0)
    return [{"w": w, "b": b}]


def assert_descends(run, listed, horizon=14):
    assert run.steps[0] == len(listed) == run.history["step"][0, -1]
    chex.assert_trees_all_close(run.best, descend(listed, horizon), atol=1e-5)


class Tensor:
    dtype = object()  # As in PyTorch, it is not NumPy's.

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Overwriting:
    """A loader that yields lists of tensors, each in the memory of the last."""

    def __iter__(self):
        memory = np.empty((4, 3), np.float32)
        for x, y in LISTED:
            memory[: len(x)] = x
            yield [Tensor(memory[: len(x)]), Tensor(y)]


@pytest.mark.parametrize(
    "source",
    [
        LISTED,
        Overwriting(),
        itertools.cycle([(jnp.asarray(x), y[:, 0].tolist()) for x, y in LISTED]),
    ],
)
def test_each_step_learns_from_the_next_batch(source):
    assert_descends(fit(source), (LISTED * 3)[:14])


def test_an_iterator_is_read_no_further_than_the_steps_and_may_end_before_them():
    source = iter(LISTED * 2)
    assert_descends(fit(source, 7), (LISTED * 2)[:7], 7)
    with pytest.warns(UserWarning, match="ran out after 5 of 14 steps"):
        assert_descends(fit(source), LISTED[1:])
    with pytest.raises(ValueError, match="used up"):
        fit(source)


def test_a_late_failure_keeps_the_result():
    with pytest.raises(ValueError, match=r"(?s)NaN or inf in row 0.*batch 4.*after 4 of") as caught:
        fit(iter([*LISTED[:4], (np.nan * X, Y)]))
    assert_descends(caught.value.result, LISTED[:4])


@pytest.mark.parametrize("fault", ["row", "source"])
def test_small_batches_in_one_buffer_are_learnt_from_up_to_a_fault(fault):
    whole, buffer = LISTED[:5] * 8, (np.empty_like(X[:4]), np.empty_like(Y[:4]))

    def source():
        for x, y in whole:
            buffer[0][:], buffer[1][:] = x, y
            yield buffer
        if fault == "source":
            raise ValueError("the disk is gone")
        buffer[1][2] = np.nan
        yield from [buffer] * 3

    message = "disk" if fault == "source" else "(?s)in row 2.*batch 40"
    with pytest.raises(ValueError, match=message) as caught:
        fit(source(), steps=50)
    assert_descends(caught.value.result, whole, 50)


def test_masked_rows_are_left_out_and_a_larger_batch_is_split():
    half, none = (np.ma.masked_array(Y[:4], mask) for mask in ([1, 0, 1, 0], True))
    run = fit(iter([*LISTED[:2], (X[:4], none), (X[:4], half), (X[:6], Y[:6])]), 5)
    pieces = [(X[rows], Y[rows]) for rows in ([1, 3], [0, 2, 4], [1, 3, 5])]
    assert_descends(run, LISTED[:2] + pieces, 5)


def test_a_checkpoint_goes_on_from_its_batch(tmp_path):
    with pytest.warns(UserWarning, match="ran out"):
        fit(iter((LISTED * 2)[:8]), checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="other data"):
        fit(iter(LISTED[1:]), checkpoint=tmp_path / "run")
    assert_descends(fit(itertools.cycle(LISTED), checkpoint=tmp_path / "run"), (LISTED * 3)[:14])


def test_memory_does_not_grow_with_the_data():
    used = {}

    def endless():
        for number in itertools.count():
            if number in (100, 484):  # At the same place in a window, and in a group of batches.
                gc.collect()
                traces = tracemalloc.take_snapshot().traces
                used[number] = sum(t.size for t in traces if t.domain == np.lib.tracemalloc_domain)
            yield np.ones((4000, 3), np.float32)[:4], Y[:4]  # A view keeps all 48 kB.

    fit(LISTED[:2])
    tracemalloc.start()
    try:
        fit(endless(), 485)
    finally:
        tracemalloc.stop()
    assert 0 < used[484] <= used[100]


def test_one_batch_of_raw_data_is_fit_on_the_arrays_with_every_option():
    x, y, net = 1e3 + 50 * X, 1e2 * Y, ja.mlp([3, 4, 1])
    options = {
        "steps": 60, "restarts": 2, "validation": (x[:9] + 9, y[:9]), "patience": 20,
        "trainable": [False, True], "metrics": {"bias": lambda params: params[1]["b"]},
        "record_every": 7, "max_evaluations": 2000, "target": 1.0, "method": ja.hybrid(),
    }  # fmt: skip
    fed, whole = ja.fit(KEY, net, [(x, y)], **options), ja.fit(KEY, net, x, y, **options)
    chex.assert_trees_all_close(fed, whole, rtol=1e-3)


def test_a_sorted_list_is_sampled_from_end_to_end():
    listed = [(x + 100 * number, y) for number, (x, y) in enumerate(LISTED)]
    task, _ = batches.on_batches(
        NET, listed, None, batch_size=None, sample_weight=None,
        loss=ja.squared_error, params=None, trainable=None,
    )  # fmt: skip
    ends = np.concatenate([listed[0][0], listed[-1][0]])
    np.testing.assert_allclose(task.scaling.x.shift, ends.mean(0), rtol=1e-5)


def test_later_sequences_may_be_longer():
    net, lengths = ja.recurrent(3, 2, 1), [(2, 3), (3, 3), (1, 2), (2, 2), (7, 2), (4,)]
    listed = [([X[:n] for n in some], Y[: len(some)]) for some in lengths]
    start = params = jax.tree.map(np.asarray, net.init(KEY))

    @jax.jit
    @jax.grad
    def gradient(params, x, last, y):
        return jnp.square(net.apply(params, x)[last] - y).sum() / 2

    for time, (xs, ys) in enumerate(listed):
        each = [gradient(params, X[:7], len(x) - 1, y) for x, y in zip(xs, ys, strict=True)]
        rate = 0.05 * (1 + np.cos(np.pi * time / 6))
        params = jax.tree.map(lambda p, *g, rate=rate: p - rate * np.mean(g, 0), params, *each)
    run = ja.fit(KEY, net, iter(listed), steps=6, method=DESCENT, params=start)
    chex.assert_trees_all_close(run.best, params, atol=1e-5)


@pytest.mark.parametrize(
    "source, options, message",
    [
        (X, {}, "iterable of .* it gave a ndarray"),
        ((X, Y), {}, "iterable of .* it gave a ndarray"),
        ([(X, Y, Y)], {}, "it gave a tuple of 3"),
        (lambda: LISTED, {}, "call it"),
        ([], {}, "no batch"),
        (list(zip(X, Y, strict=True)), {}, "patterns along the first axis"),
        ([(X, Y), (X, Y[:5])], {}, "(?s)there are 22 patterns.*batch 1"),
        (LISTED, {"batch_size": 4}, "batch_size is for arrays"),
        (LISTED, {"sample_weight": Y}, "sample_weight is for arrays"),
        (LISTED, {"validation": LISTED}, "join any batches"),
        ([(X, Y > 0), (X, Y)], {"loss": lambda o, t: o.sum()}, "y does not fit bool"),
    ],
)
def test_what_cannot_work_is_refused(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(source, **options)


def test_batches_need_the_host():
    for transform, key in (jax.jit, KEY), (jax.vmap, KEY[None]):
        with pytest.raises(ValueError, match="under jit or vmap"):
            transform(lambda key: ja.fit(key, NET, LISTED, steps=3, method=DESCENT))(key)
    with pytest.raises(TypeError, match=r"only ja\.fit itself takes batches"):
        ja.study(
            KEY, functools.partial(ja.fit, net=NET, x=LISTED, steps=3), {"one": DESCENT}, seeds=2
        )
