"""Nothing that was computed or saved is lost, and nothing hangs or leaks."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from jax import lax

import jaxadapt as ja
from jaxadapt.engines import choice
from jaxadapt.runtime.checkpoints import Checkpoint
from jaxadapt.storage import container

pytestmark = pytest.mark.usefixtures("unoptimised")

KEY = jax.random.key(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


class Model:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, x):
        return x * self.weights


def closure(weights):
    return lambda x: x * weights


@pytest.mark.parametrize(
    "tree",
    [
        abs,
        {"model": Model(np.ones(3))},
        [Model(2.0)],
        [Model([{"w": np.ones(1)}]).__call__],
        [jax.jit(closure(jnp.ones(3)))],
        [functools.partial(jnp.dot, np.ones(3))],
        ja.mlp([2, 3, 1], lambda a: a * a),
    ],
)
def test_a_model_is_never_saved_as_none(path, tree):
    ja.save(path, 7)
    with pytest.raises(TypeError, match="Cannot save"):
        ja.save(path, tree)
    assert ja.load(path) == 7


@pytest.mark.parametrize(
    "net",
    [ja.mlp([2, 8, 1], ja.sign, ja.logistic), ja.recurrent(2, 3, 1, ticks=2, external=[0, 2])],
)
def test_a_built_in_network_saves_with_its_weights(path, net):
    ja.save(path, (net, params := net.init(KEY)))
    for loaded, weights in ja.load(path), ja.load(path, like=(net, params)):
        assert loaded == net
        np.testing.assert_array_equal(loaded.apply(weights, runs.X), net.apply(params, runs.X))


def test_a_study_of_many_cells_saves_whole(path):
    grid = ja.grid(ja.classic.weight_search, step_size=np.linspace(0.01, 1, 8000))
    study = runs.study(methods={"many": grid, "one": runs.METHODS["adaptive"]}, seeds=2, steps=3)
    ja.save(path, study)
    loaded = ja.load(path)
    assert loaded.rows() == study.rows()
    runs.assert_identical([loaded.cells[n] for n in (5, -1)], [study.cells[n] for n in (5, -1)])


def test_a_checkpoint_in_use_is_refused(path):
    with Checkpoint.open(path).held(), pytest.raises(ValueError, match="in use by another run"):
        runs.minimize(checkpoint=path)
    assert not list(path.parent.iterdir())


def test_a_checkpoint_that_cannot_resume_gives_its_parameters(path):
    first = runs.fit(checkpoint=path)
    with pytest.raises(ValueError, match=r"ja\.load\(path\)\.runs\[0\]\.params"):
        runs.fit(seed=1, checkpoint=path)
    runs.assert_identical(ja.load(path).runs[0].params, first.params)


def test_a_checkpoint_knows_its_function_on_the_host(path):
    calls = []

    def search(centre):
        loss = ja.on_host(lambda w: calls.append(1) or abs(w - centre).sum(-1), scalar=True)
        return ja.minimize(KEY, loss, np.ones(2), steps=20, checkpoint=path)

    runs.assert_identical(search(0.5), search(0.5))
    with pytest.raises(ValueError, match="another function on the host"):
        search(0.25)


def test_long_names_and_other_hosts_do_not_share_their_partial_files(path, monkeypatch):
    stems = {container.partial_stem(path.with_name(f"{'x' * 200}.{n}")) for n in range(2)}
    monkeypatch.setattr("platform.node", lambda: "another host")
    assert len(stems | {container.partial_stem(path.with_name(f"{'x' * 200}.0"))}) == 3


def test_a_loop_that_a_cond_guards_ends():
    def objective(w):  # The loop ends only if w > 0.
        def count():
            return lax.while_loop(
                lambda c: c[0] < 10, lambda c: (c[0] + w[0], c[1] + 1), (0.0, 0.0)
            )[1]

        return 1e-5 * lax.cond(w[0] > 0.05, count, lambda: 1e6) + (w[0] + 1) ** 2

    run = ja.minimize(KEY, objective, jnp.ones(1), steps=300, restarts=20)
    np.testing.assert_allclose(run.params, 0.05, atol=0.01)


def test_a_stack_of_factorisations_ends():
    stack = np.random.default_rng(0).normal(size=(128, 30, 30)).astype(np.float32)

    def objective(w):
        return jnp.linalg.qr(stack + w[None])[1][:, 0, 0].sum()

    assert (ja.minimize(KEY, objective, jnp.ones((30, 30)), steps=20, restarts=4).steps == 20).all()


def test_a_large_metric_is_recorded_a_slot_at_a_time():
    image = {"image": lambda w: jnp.ones((600, 600)) * w[0]}
    run = ja.minimize(KEY, runs.sphere, jnp.ones(3), steps=3000, record_every=1000, metrics=image)
    np.testing.assert_array_equal(run.history["image"][0, ::3, 7, 7], [1, run.best[0]])


@pytest.mark.parametrize("call", ["minimize", "fit"])
def test_closed_over_data_are_freed(call):
    def held():
        jax.clear_caches()
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    def run(data):
        def f(w):
            return w - data[(w > 0).astype(int)]

        if call == "fit":
            ja.fit(
                KEY,
                ja.mlp([2, 1], output=f),
                runs.X,
                runs.X[:, 0],
                steps=1,
                method=ja.weight_search(),
            )
        else:
            ja.minimize(KEY, lambda w: f(w).sum(), jnp.zeros(1), steps=1)

    before = held()
    run(jnp.ones(10**7))
    assert held() - before < 10**7


def test_the_memory_of_a_container_counts(path, monkeypatch):
    path.write_text("1000000\n")
    monkeypatch.setattr(choice, "_CGROUP_LIMITS", [path])
    monkeypatch.setattr(choice, "_container_limit", choice._container_limit.__wrapped__)
    with pytest.raises(ValueError, match="GiB of memory"):
        runs.minimize(restarts=100_000)


def test_a_checkpoint_survives_the_renaming_of_a_function(path):
    def renamed(w):
        return jnp.sum(w**2)

    first = runs.minimize(objective=jax.jit(runs.sphere), checkpoint=path)
    runs.assert_identical(runs.minimize(objective=jax.jit(renamed), checkpoint=path), first)


def ticks_to_cross(speed):
    """The loop ends only at a positive speed, and is guarded inside a scan."""

    def cross():
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + speed, c[1] + 1), (0.0, 0.0))[1]

    def leg(total, _):
        return total + lax.cond(speed > 0.1, cross, lambda: 10.0), None

    return lax.scan(leg, 0.0, length=2)[0] / 2


def test_a_loop_under_a_cond_runs_only_for_the_patterns_that_take_the_branch():
    speeds = np.float32([[-1], [0], [0.25], [0.5]])
    ticks = np.float32([[10], [10], [4], [2]])
    params = {"w": jnp.ones((1, 1))}

    def apply(params, x, tap):
        return tap(ticks_to_cross(tap(x @ params["w"])[0])[None])

    net = ja.network(lambda key: params, apply)
    np.testing.assert_array_equal(net.apply(params, speeds), ticks)
    run = ja.fit(KEY, net, speeds, ticks, steps=3, method=ja.neuron_search(0.0))
    assert run.best_loss == 0

    linear = ja.network(lambda key: params, lambda params, x, tap: tap(x @ params["w"]))
    loss = lambda output, target: ticks_to_cross(output[0])  # noqa: E731
    assert (
        ja.fit(KEY, linear, speeds, ticks, loss=loss, steps=3, method=ja.hybrid(0.0)).best_loss
        == 6.5
    )

    piece = ja.searched(lambda row: ticks_to_cross(row[0]), ndim=1)
    value, slopes = jax.jit(jax.value_and_grad(lambda x: piece(x).mean()))(speeds)
    assert value == 6.5 and slopes[2, 0] < 0


def test_randomness_from_python_is_refused():
    random, x = np.random.default_rng(0), np.ones((4, 2))

    def minimize(objective=jnp.sum, start=x[0]):
        return ja.minimize(KEY, objective, start, steps=0)

    def fit(
        init=lambda key: jnp.ones(2), apply=lambda w, x, tap: tap(x * w), loss=ja.squared_error
    ):
        return ja.fit(KEY, ja.network(init, apply), x, x, loss=loss, steps=0)

    for call, name, function in [
        (minimize, "objective", lambda w: w @ w + random.normal()),
        (minimize, "start", lambda key: random.normal(size=2)),
        (fit, "init", lambda key: random.normal(size=2)),
        (fit, "apply", lambda w, x, tap: tap(x * w * random.random())),
        (fit, "loss", lambda output, target: output @ random.normal(size=2)),
    ]:
        with pytest.raises(ValueError, match=f"{name} gives other numbers"):
            call(**{name: function})
    seeded = minimize(lambda w: w @ np.random.default_rng(0).normal(size=2))
    np.testing.assert_allclose(
        seeded.best_loss, np.random.default_rng(0).normal(size=2).sum(), 1e-4
    )
