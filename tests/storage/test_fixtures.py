"""Files of format 1, which every later release must open whole. Never write them anew.

values.json lists each leaf that they hold, under its place in the tree.
"""

import json
import operator
import pickle
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.runtime.checkpoints import Checkpoint
from jaxadapt.storage import nodes

pytestmark = pytest.mark.usefixtures("unoptimised")

FOLDER = Path(__file__).parent.parent / "fixtures"
NAMES = {"AskTellState": "State", "OnlineState": "State"}  # As the classes were called.
X = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
Y = X[:, :1] - X[:, 1:]


def leaves(tree, place="tree"):
    if (branch := nodes.branch(tree)) is not None:
        yield place, NAMES.get(type(tree).__name__, type(tree).__name__)
        for label, child in nodes.items(branch.children):
            yield from leaves(child, f"{place}/{label}")
    elif hasattr(tree, "dtype"):
        yield place, f"{tree.dtype} {np.asarray(tree).tolist()}"
    else:
        yield place, repr(tree)


@pytest.mark.parametrize("name", ["weights", "result", "study", "checkpoint", "ask_tell", "online"])
def test_every_stored_value_loads(name):
    expected = json.loads((FOLDER / "values.json").read_text())[name]
    found = dict(leaves(ja.load(FOLDER / f"{name}-1.safetensors")))
    assert {place: found.get(place) for place in expected} == expected


def test_old_weights_still_compute_xor():
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32)
    outputs = ja.mlp([2, 3, 1]).apply(ja.load(FOLDER / "weights-1.safetensors"), x)
    np.testing.assert_allclose(outputs[:, 0], [0, 1, 1, 0], atol=0.05)


def test_an_old_result_study_and_checkpoint_can_be_used(tmp_path):
    result = ja.load(FOLDER / "result-1.safetensors")
    assert result.best_loss == result.loss.min() and "2 restarts" in repr(result)
    study = ja.load(FOLDER / "study-1.safetensors")
    assert len(study.rows()) == 6 and study.summary()[0]["cell"] in repr(study)
    assert study.compare("fixed", "adaptive").second == "adaptive"
    (tmp_path / "copy").write_bytes((FOLDER / "checkpoint-1.safetensors").read_bytes())
    assert [run.step for run in Checkpoint.open(tmp_path / "copy").runs] == [6, 6]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("plain", {}), ("bounded", {"bounds": (-2, 2), "candidates": 3}), ("noisy", {"noisy": True})],
)
def test_an_old_ask_tell_state_goes_on(name, settings):
    state = old = ja.load(FOLDER / "ask_tell-1.safetensors")[name]
    search, told = ja.ask_tell(np.zeros(3), **settings), []
    for _ in range(300):
        told.append(np.sum((search.ask(state) - 1) ** 2, -1))
        state = search.tell(state, told[-1])
        assert name == "noisy" or state.loss == min(old.loss, np.min(told))
    assert state.evaluations == old.evaluations + np.size(told)
    np.testing.assert_allclose(state.params, 1, atol=0.05)
    with pytest.raises(ValueError, match="other arguments"):
        ja.ask_tell(np.zeros(4), **settings).tell(old, told[0])


@pytest.mark.parametrize("net", ["mlp", "recurrent"])
@pytest.mark.parametrize(
    "method",
    [
        "neuron_search",
        "backprop",
        "classic.weight_search",
        "classic.neuron_search",
    ],
)
def test_an_old_online_state_takes_the_step_that_it_would_have(net, method):
    saved = ja.load(FOLDER / "online-1.safetensors")[f"{net} {method}"]
    net = ja.mlp([2, 3, 1]) if net == "mlp" else ja.recurrent(2, 3, 1)
    learner = ja.online(net, method=operator.attrgetter(method)(ja)(), lookback=2)
    state, _ = learner.update(saved["state"], X[56:], Y[56:])
    chex.assert_trees_all_close(state.params, saved["next"], atol=1e-5)


def test_an_old_online_weight_search_goes_on_from_its_weights():
    state = old = ja.load(FOLDER / "online-1.safetensors")["mlp weight_search"]["state"]
    learner, losses = ja.online(ja.mlp([2, 3, 1]), method=ja.weight_search()), []
    for _ in range(300):
        state, info = learner.update(state, X, Y)
        losses.append(info.loss)
    errors = ja.mlp([2, 3, 1]).apply(old.params, X) - Y
    np.testing.assert_allclose(losses[0], np.mean(errors**2) / 2, rtol=1e-5)
    assert losses[-1] < losses[0] / 4 and state.steps == old.steps + 300


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_an_old_pickled_estimator_predicts_and_trains_on():
    for model, predicted in pickle.loads((FOLDER / "estimators-1.pickle").read_bytes()).values():
        np.testing.assert_allclose(model.predict(X), predicted)
        assert model.partial_fit(X, Y[:, 0]).score(X, Y[:, 0]) > 0.9
