import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, r2_score, recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import jaxadapt as ja
from benchmarks import estimators as benchmark
from jaxadapt.sklearn import AdaptClassifier, AdaptRegressor, learner
from jaxadapt.sklearn.table import Table, scaling_of

WINE = datasets.load_wine(return_X_y=True)
DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)
BOTH = pytest.mark.parametrize(
    ("kind", "data"), [(AdaptClassifier, WINE), (AdaptRegressor, DIABETES)]
)


def classifier(**settings):
    return AdaptClassifier(**{"random_state": 0, **settings})


def regressor(**settings):
    return AdaptRegressor(**{"random_state": 0, **settings})


def same_weights(one, other):
    return all(map(np.array_equal, one.coefs_, other.coefs_, strict=True))


@pytest.mark.parametrize("kind", [AdaptClassifier, AdaptRegressor])
def test_passes_scikit_learns_checks(kind):
    exact = {"check_sample_weight_equivalence_on_dense_data": "equal only in distribution"}
    results = estimator_checks.check_estimator(kind(), expected_failed_checks=exact, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind())


@pytest.mark.parametrize("name", benchmark.TABLES)
def test_defaults_meet_the_floors_on_raw_data(name):
    # MLPClassifier scores 0.933 on these folds of the digits.
    floor = {"wine": 0.95, "breast cancer": 0.96, "digits": 0.93, "diabetes": 0.40}[name]
    kind, load = benchmark.TABLES[name]
    assert cross_val_score(kind(random_state=0), *load(), cv=5).mean() >= floor


def test_defaults_come_close_to_ridge_on_fifty_noisy_rows_of_a_linear_truth():
    x, y = datasets.make_regression(1500, 8, n_informative=3, noise=50, random_state=1)
    folds = [(rows, np.arange(500, 1500)) for rows in np.arange(500).reshape(10, 50)]
    ours, ridge = (cross_val_score(m, x, y, cv=folds).mean() for m in (regressor(), RidgeCV()))
    assert ours > ridge - 0.1


def test_weight_search_does_not_overfit():
    x, y = DIABETES
    model = regressor(method="weight_search").fit(x[:250], y[:250])
    assert model.score(x[250:], y[250:]) > 0.4


def test_a_large_table_comes_close_to_its_noise():
    x, y = datasets.make_friedman1(22_000, noise=1, random_state=0)
    model = regressor().fit(x[:20_000], y[:20_000])
    assert model.score(x[20_000:], y[20_000:]) > 1 - 1 / y.var() - 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "backprop", "activation": "logistic"},
        {"method": "weight_search", "hidden_layer_sizes": 8, "activation": "heaviside"},
        {"activation": "sign", "loss": "zero_one"},
        {"hidden_layer_sizes": (8, 8), "activation": "tanh", "batch_size": 10**9},
        {"hidden_layer_sizes": ()},
    ],
    ids=str,
)
def test_each_kind_of_network_learns(settings):
    x, y = WINE
    model = classifier(**settings).fit(x[::2], y[::2])
    assert model.score(x[1::2], y[1::2]) > 0.85
    assert model.loss_curve_[-1] < model.loss_curve_[0]
    deep = settings.get("hidden_layer_sizes") == (8, 8)
    assert model.method_ == settings.get("method", "hybrid" if deep else "neuron_search")


@pytest.mark.parametrize("neuron", learner.ACTIVATIONS.values(), ids=learner.ACTIVATIONS)
def test_numpy_predicts_with_the_activation_that_was_trained(neuron):
    values = np.array([-800, -1.5, 0, 0.3, 800], np.float32)
    np.testing.assert_allclose(neuron.plain(values), neuron.traced(values), atol=1e-6)


def test_coefs_are_a_network_for_raw_features():
    x, y = WINE
    model = classifier().fit(x, y)
    params = [{"w": w, "b": b} for w, b in zip(model.coefs_, model.intercepts_, strict=True)]
    logits = ja.mlp([13, 64, 3], ja.relu).apply(jax.device_put(params), x)
    np.testing.assert_allclose(model.predict_proba(x), jax.nn.softmax(logits), atol=1e-4)
    assert model.n_iter_ == len(model.loss_curve_) < model.max_iter
    assert model.loss_ == pytest.approx(log_loss(y, model.predict_proba(x)), abs=0.01)


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (1, 1e10)])
def test_units_do_not_matter(scale, shift):
    x, y = DIABETES
    plain = regressor().fit(x, y).predict(x)
    moved = regressor().fit(x * scale + shift, y * scale + shift).predict(x * scale + shift)
    assert r2_score(plain, (moved - shift) / scale) > 0.99


def test_each_output_is_learnt_in_its_own_units():
    x = np.random.default_rng(0).normal(size=(500, 5))
    x[:, 2] = 1e9
    y = np.outer(x[:, 0] * x[:, 1], [1e-6, 1e-3, 1, 1e3, 1e6]) + x[:, 3:4] * [0, 0, 1, 0, 0]
    assert r2_score(y, regressor().fit(x, y).predict(x), multioutput="raw_values").min() > 0.95


def test_absolute_error_ignores_outliers():
    x = np.linspace(-1, 1, 400)[:, None]
    y = x[:, 0] + 10 * (np.arange(400) % 8 == 0)
    assert abs(regressor(loss="absolute_error").fit(x, y).predict(x) - x[:, 0]).mean() < 0.2


@pytest.mark.parametrize("labels", [["c", "a", "b"], [7, -3, 2**40], [2.0, 0.0, 1.0]], ids=str)
def test_labels_and_frames(labels):
    x = pd.DataFrame(WINE[0], columns=list("abcdefghijklm")).astype({"e": "Int64"})
    y = pd.Series(np.array(labels)[WINE[1]], dtype="category")
    model = classifier().fit(x, y)
    assert model.classes_.tolist() == sorted(labels)
    assert model.feature_names_in_.tolist() == list(x.columns)
    assert np.mean(model.predict(x) == y) > 0.98


def test_weights_equal_repeated_rows_in_distribution():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(100, 2)), random.normal(size=100)
    y, weights = x[:, 0] + noise, np.where(noise > 0, 4, random.integers(2, size=100))

    def means(*data):
        models = (regressor(random_state=seed, alpha=0, max_iter=3) for seed in range(30))
        return np.array([model.fit(*data).predict(x).mean() for model in models])

    weighted, plain = means(x, y, weights), means(x, y)
    repeated = means(x.repeat(weights, 0), y.repeat(weights))
    error = np.sqrt((weighted.var() + repeated.var()) / 30)
    assert abs(weighted.mean() - repeated.mean()) < 4 * error < abs(plain.mean() - repeated.mean())


def test_rows_of_no_weight_change_nothing():
    x, y = WINE
    padded = np.r_[x, x * 1e9], np.r_[y, y[::-1]], np.repeat([5.0, 0.0], len(y))
    assert same_weights(classifier().fit(*padded), classifier().fit(x, y))


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 30}], ids=str)
def test_class_weight_finds_a_rare_class(class_weight):
    random = np.random.default_rng(0)
    rare = random.random(3000) < 0.03
    x, y = random.normal(size=(3000, 1)) + 1.5 * rare[:, None], np.where(rare, "rare", "usual")
    plain, weighted = (
        recall_score(y, classifier(class_weight=w).fit(x, y).predict(x), pos_label="rare")
        for w in (None, class_weight)
    )
    assert plain < 0.3 and weighted > 0.65  # The best rules find 0.06 and 0.77.


@BOTH
def test_early_stopping_keeps_the_best_iteration(kind, data):
    settings = {"early_stopping": True, "validation_fraction": 0.3, "alpha": 0, "random_state": 0}
    model = kind(**settings).fit(*data)
    scores = np.array(model.validation_scores_)
    assert model.best_validation_score_ == scores.max() and len(scores) == model.n_iter_ < 50
    last_best = np.flatnonzero(scores == scores.max())[-1]
    assert same_weights(model, kind(**settings, max_iter=last_best + 1).fit(*data))


def test_more_restarts_keep_a_lower_loss():
    losses = [regressor(restarts=n, max_iter=2).fit(*DIABETES).loss_ for n in (1, 3, 12)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


def test_alpha_shrinks_the_weights():
    sizes = [abs(regressor(alpha=a).fit(*DIABETES).coefs_[1]).sum() for a in (0, 3, 1e9)]
    assert sizes[0] > sizes[1] > sizes[2]


def test_partial_fit_learns_from_single_raw_rows():
    x, y = WINE
    model = classifier()
    for row in np.random.default_rng(0).integers(len(y), size=250):
        model.partial_fit(x[row : row + 1], y[row : row + 1], classes=[0, 1, 2])
    assert model.score(x, y) > 0.9 and model.n_iter_ == len(model.loss_curve_) == 250


def test_partial_fit_keeps_the_optimizer_and_the_scaling_of_fit():
    x, y = DIABETES
    model = regressor(restarts=2).fit(x, y)
    before, iterations = model.predict(x), model.n_iter_
    model.set_params(learning_rate_init=1e-9).partial_fit(x[:32] * 3, y[:32] + 500)
    assert r2_score(before, model.predict(x)) > 0.999 and model.n_iter_ == iterations + 1

    # A fresh Adam would move every weight by the whole rate.
    old = model._course.progress.state.params[1]["w"]
    model.set_params(learning_rate_init=0.01).partial_fit(x[:32], y[:32])
    assert np.median(abs(model._course.progress.state.params[1]["w"] - old)) < 0.007


@BOTH
def test_a_pickle_holds_no_device_array_and_trains_on(kind, data):
    model = kind(random_state=0).fit(*data)
    saved = pickle.dumps(model)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(vars(model)))
    assert same_weights(pickle.loads(saved).partial_fit(*data), model.partial_fit(*data))


def test_a_grid_search_over_numbers_compiles_nothing():
    classifier().fit(WINE[0][:60:2, :4], np.arange(30) % 3)
    grid = {
        "alpha": [0, 1.5],
        "learning_rate_init": [0.003, 0.02],
        "max_iter": [3],
        "restarts": [1, 2],
        "early_stopping": [False, True],
    }
    events = []

    def listen(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        search = GridSearchCV(classifier(), grid, cv=3, error_score="raise").fit(*WINE)
        assert not events and search.best_score_ > 0.9
        jax.jit(lambda x: x)(0)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_x64_changes_no_dtype(x64):
    model = regressor().fit(*DIABETES).partial_fit(*DIABETES)
    assert model.score(*DIABETES) > 0.5
    assert model._course.progress.average[0]["w"].dtype == np.float32


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_layer_sizes": (4, 0)},
        {"hidden_layer_sizes": 2.5},
        {"activation": ja.sign},
        {"method": "adam"},
        {"method": "backprop", "activation": "sign"},
        {"method": "backprop", "loss": "zero_one"},
        {"loss": "squared_error"},
        {"alpha": -1},
        {"tol": np.nan},
        {"batch_size": "all"},
        {"learning_rate_init": 0},
        {"learning_rate_init": 1e30, "alpha": 0},
        {"max_iter": 0},
        {"restarts": None},
        {"early_stopping": "yes"},
        {"validation_fraction": 1},
        {"validation_fraction": 1e-3, "early_stopping": True},
        {"class_weight": "auto"},
        {"class_weight": {0: -1}},
        {"class_weight": {0: 0, 1: 0, 2: 0}},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_and_leaves_no_model(settings):
    model = classifier(max_iter=1).fit(*WINE).set_params(**settings)
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        model.fit(*WINE)
    with pytest.raises(NotFittedError):
        model.predict(WINE[0])


def test_partial_fit_refuses_what_it_cannot_continue():
    x, y = WINE
    with pytest.raises(ValueError, match="classes must be passed"):
        classifier().partial_fit(x, y)
    model = classifier().partial_fit(x, y, classes=[0, 1, 2])
    for message, settings, arguments in [
        (r"labels \[3\]", {}, {"y": y + 1}),
        ("not the same as before", {}, {"classes": [0, 1]}),
        ("negative in row 0", {}, {"sample_weight": y - 1}),
        ("hidden_layer_sizes", {"hidden_layer_sizes": 5}, {}),
        ("early_stopping", {"early_stopping": True}, {}),
        ("class_weight", {"class_weight": "balanced"}, {}),
    ]:
        changed = copy.deepcopy(model).set_params(**settings)
        with pytest.raises(ValueError, match=message):
            changed.partial_fit(x, **{"y": y, **arguments})
        assert same_weights(changed, model)


@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=30), st.integers(1, 500))
def test_rows_are_drawn_as_often_as_their_weights_say(weights, count):
    weights = np.array(weights)
    drawn = Table(weights, weights, weights).draw(np.random.default_rng(count), count)
    counts = np.bincount(drawn, minlength=len(weights))
    assert np.all(abs(counts - count * weights / weights.sum()) < 1 + 1e-6)


def test_a_split_is_stratified_and_trains_on_every_class():
    y = np.repeat([0, 1, 2], [1, 300, 100])
    table = Table(np.arange(401), y, np.ones(401))
    kept, held = table.split(np.random.default_rng(0), 0.2)
    assert np.bincount(held.y).tolist() == [0, 60, 20]
    assert sorted([*kept.x, *held.x]) == list(range(401))


def test_units_are_those_of_a_standard_scaler():
    x, weights = WINE[0], np.linspace(0.1, 3, 178)
    scaler = StandardScaler().fit(x, sample_weight=weights)
    np.testing.assert_allclose(
        scaling_of(Table(x, WINE[1], weights)).x, [scaler.mean_, scaler.scale_]
    )


def test_a_missing_scikit_learn_names_the_cure():
    code = "import sys; sys.modules['sklearn'] = None; import jaxadapt.sklearn"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sklearn]"' in done.stderr.splitlines()[-1]


def test_the_benchmark_runs(capsys):
    benchmark.main(["--quick", "defaults"])
    assert "| wine |" in capsys.readouterr().out
