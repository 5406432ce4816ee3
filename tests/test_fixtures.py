"""Files of format 1, which every later release must open whole. Never write them anew.

values.json lists each leaf that they hold, under its place in the tree.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.running.checkpoints import Checkpoint
from jaxadapt.storage import nodes

FOLDER = Path(__file__).parent / "fixtures"


def leaves(tree, place="tree"):
    if (branch := nodes.branch(tree)) is not None:
        yield place, type(tree).__name__
        for label, child in nodes.items(branch.children):
            yield from leaves(child, f"{place}/{label}")
    elif hasattr(tree, "dtype"):
        yield place, f"{tree.dtype} {np.asarray(tree).tolist()}"
    else:
        yield place, repr(tree)


@pytest.mark.parametrize("name", ["weights", "result", "study", "checkpoint"])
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
