import errno
import functools
import os
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import jaxadapt as ja
from jaxadapt.runtime import checkpoints
from jaxadapt.storage import container


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.mark.parametrize(
    ("name", "place", "kills"), [("minimize", 0, 2), ("fit", 0, 1), ("study", 1, 1)]
)
def test_a_killed_run_resumes_to_the_same_bits(path, name, place, kills):
    chance, reached = random.Random(name), 0
    for _ in range(kills):
        with runs.child(runs.keep_writing, name, path, place) as child:
            assert int(child.stdout.readline()) > reached  # It took up where the last one died.
            time.sleep(chance.uniform(0, 0.004))
        assert child.returncode not in (0, None)
        reached = ja.load(path).runs[place].step
        assert 0 < reached < 300
    call = getattr(runs, name)
    runs.assert_identical(call(checkpoint=path), call())
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("call", [runs.minimize, runs.study])
def test_more_steps_extend_a_run(path, call):
    for steps in (0, 1, 64, 77, 300, 300):
        runs.assert_identical(call(steps=steps, checkpoint=path), call(steps=steps))


def test_a_finished_run_is_read_and_not_repeated(path, monkeypatch):
    first = runs.fit(checkpoint=path)
    monkeypatch.delattr("jaxadapt.runtime.runner.Runner._run_chunk")
    runs.assert_identical(runs.fit(checkpoint=path), first)


def test_a_study_takes_its_checkpoint_from_the_task(path):
    task = functools.partial(runs.SPHERE, checkpoint=path)
    ja.study(jax.random.key(0), task, runs.METHODS, seeds=20)
    assert len(ja.load(path).runs) == 2


@pytest.mark.parametrize(
    ("call", "change", "cause"),
    [
        (runs.minimize, {"seed": 1}, "another key"),
        (runs.minimize, {"restarts": 71}, "number of restarts"),
        (runs.minimize, {"method": ja.classic.weight_search(0.2)}, "another method"),
        (runs.minimize, {"method": ja.weight_search(averages=0)}, "another method"),
        (runs.minimize, {"target": 1e-3}, "other options"),
        (runs.minimize, {"record_every": 10}, "other options"),
        (runs.minimize, {"steps": 100}, "past the 100 steps"),
        (runs.minimize, {"objective": lambda w: jnp.sum(w**4)}, "another objective"),
        (runs.fit, {"y": runs.X.sum(1)}, "other data"),
        (runs.fit, {"steps": 400}, "decay depends"),
        (runs.study, {"seeds": range(1, 21)}, "seeds"),
        (runs.study, {"methods": {"fixed": runs.METHODS["fixed"]}}, "other methods"),
        (runs.study, {"methods": runs.METHODS | {"adaptive": ja.weight_search(1, 0)}}, "method"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(path, call, change, cause):
    call(checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint=.*{cause}.*Delete it"):
        call(checkpoint=path, **change)
    assert path.read_bytes() == before


def newer(path, patch):
    patch.setattr(container, "FORMAT_VERSION", 3)
    ja.save(path, ja.load(path))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path, _: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path, _: path.write_bytes(b""), "empty"),
        (lambda path, _: path.write_text("Notes that took a year to write."), "not a jaxadapt"),
        (lambda path, _: ja.save(path, runs.minimize()), "something else"),
        (newer, "newer format"),
    ],
)
def test_a_cut_off_foreign_or_newer_file_is_refused_and_kept(path, spoil, cause):
    runs.minimize(checkpoint=path)
    with pytest.MonkeyPatch.context() as patch:
        spoil(path, patch)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        runs.minimize(checkpoint=path)
    assert path.read_bytes() == before


def test_a_full_disk_leaves_the_result_and_a_checkpoint_that_resumes(path):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    runs.minimize(steps=50, checkpoint=path)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="No space left"):
        patch.setattr(os, "fsync", full)
        runs.assert_identical(runs.minimize(checkpoint=path), runs.minimize())
    assert ja.load(path).runs[0].step == 50
    runs.assert_identical(runs.minimize(checkpoint=path), runs.minimize())


def test_a_checkpoint_that_could_never_be_written_is_refused_at_once(path):
    for bad in (path.parent, path / "below", ""):
        with pytest.raises(ValueError, match="must name a file"):
            runs.minimize(checkpoint=bad)
    with pytest.raises(TypeError, match="path of a file"):
        runs.minimize(checkpoint=True)
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda start: runs.minimize(start=start, checkpoint=path))(jnp.ones(3))


def test_damaged_bytes_are_refused(path):
    runs.minimize(steps=50, checkpoint=path)
    sound, chance = path.read_bytes(), random.Random(0)
    for _ in range(100):
        damaged = bytearray(sound)
        damaged[chance.randrange(len(sound))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="Cannot load"):
            runs.minimize(checkpoint=path)


def edited(node, chance):
    """The contents with one node, at any depth, replaced by something it should not be."""
    if isinstance(node, list | tuple | dict) and node and chance.random() < 0.9:
        children = dict(node if isinstance(node, dict) else enumerate(node))
        place = chance.choice(list(children))
        children[place] = edited(children[place], chance)
        if isinstance(node, dict):
            return children
        return node._make(children.values()) if isinstance(node, tuple) else [*children.values()]
    if isinstance(node, np.ndarray):
        wild = np.frombuffer(chance.randbytes(node.nbytes), node.dtype).reshape(node.shape)
        return chance.choice([wild, wild, node[1:], node[None], node.astype(np.float16), None])
    return chance.choice([None, True, -1, 0, 49, 2**31, 2**70, 0.5, "fused", [], {}, np.ones(2)])


def test_edited_contents_give_a_refusal_or_a_well_formed_result(path):
    runs.minimize(steps=50, checkpoint=path)
    sound, chance, refused = ja.load(path), random.Random(0), 0
    for _ in range(150):
        with np.errstate(all="ignore"):
            ja.save(path, edited(sound, chance))
        try:
            result = runs.minimize(checkpoint=path)
        except ValueError as error:
            assert "checkpoint=" in str(error)
            refused += 1
        else:
            assert result.params.shape == (70, 3)
            assert np.all((result.steps >= 0) & (result.steps <= 300))
            assert "70 restarts" in repr(result)
    assert 100 < refused < 150


@pytest.mark.parametrize(
    ("elapsed", "cost", "interval"), [(0, 0, 1.5), (1000, 0.1, 40), (10, 1, 25)]
)
def test_writes_are_frequent_but_take_a_small_share(monkeypatch, elapsed, cost, interval):
    monkeypatch.setattr(time, "monotonic", lambda: elapsed)
    assert checkpoints.Clock(0, elapsed, cost).remaining() == pytest.approx(interval)
