import collections
import dataclasses
import enum
import errno
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import zlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jaxadapt import storage
from jaxadapt.storage import container, load, save


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Run:
    params: Any
    history: Any = None


class Pair(NamedTuple):
    left: Any
    right: Any


class Unregistered(NamedTuple):
    weight: Any
    bias: Any


storage.register(Colour, "test.Colour")
storage.register(Run, "test.Run", as_saved=["history"])
storage.register(Pair, "test.Pair")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def assert_same(actual, expected):
    """Equal in type, order, dtype and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, Run):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, np.ndarray | np.generic | jax.Array):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if jax.dtypes.issubdtype(expected.dtype, jax.dtypes.prng_key):
            actual, expected = jax.random.key_data(actual), jax.random.key_data(expected)
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected)
    else:
        assert actual == expected


def awkward_tree():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    return {
        "z": [matrix.T, matrix[::-1, ::2], np.array(2**40), np.zeros((0, 3)), matrix > 2],
        3: (np.float64(0.1), np.bool_(True), np.array([1j]), np.array(["a", "βγ"])),
        None: [jax.device_put(matrix.astype(dtype)) for dtype in (jnp.bfloat16, jnp.float8_e5m2)],
        (1, "a"): [jax.random.key(1), jax.random.key(2, impl="rbg"), jax.random.PRNGKey(3)],
        0.5: [float("nan"), -float("inf"), -0.0, -(7**99), 1 - 2j, b"\0", '\ud800\\"[{', True],
        Colour.RED: Run(Pair(Colour.BLUE, {}), ()),
    }


def test_awkward_leaves_load_back_equal(path):
    tree = awkward_tree() | {10**5000: 10**5000, np.int64(9): jax.random.split(jax.random.key(0))}
    save(str(path), tree)
    assert_same(load(path), tree)
    assert_same(load(path, like=tree), tree)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
dtypes = hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes()
trees = st.recursive(
    scalars
    | st.floats()
    | hnp.arrays(dtypes, shapes).map(np.transpose)
    | hnp.arrays(st.sampled_from(["f2", "f4", "i4", "?", "c8"]), shapes).map(jax.device_put),
    lambda children: (
        st.lists(children, max_size=3)
        | st.tuples(children, children)
        | st.dictionaries(scalars, children, max_size=3)
        | st.builds(Run, children, children)
    ),
    max_leaves=8,
)


@settings(max_examples=80)
@given(tree=trees)
def test_save_then_load_is_the_identity(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "identity"
    save(path, tree)
    assert_same(load(path), tree)


def test_a_wide_jax_array_keeps_its_bits_without_x64(path):
    values = np.array([0.1, 1e300])
    with jax.enable_x64():
        save(path, jnp.asarray(values))
        assert_same(load(path), jnp.asarray(values))
    assert_same(load(path), values)


def test_safetensors_reads_the_weights(path):
    weight = np.arange(6.0).reshape(2, 3).T
    save(path, {"layer": [np.int8(1), weight]})
    assert_same(safetensors.numpy.load_file(path)["tree['layer'][1]"], weight)


def test_like_restores_other_pytrees_and_their_functions(path):
    def build(seed, steps):
        weights = {"w": jnp.full(2, seed, "float32")}
        model = eqx.nn.MLP(2, 1, 2, 1, activation=jax.nn.relu, key=jax.random.key(seed))
        others = [optax.adam(0.1).init(weights), FrozenDict(weights), collections.OrderedDict(b=1)]
        return Run([model, *others], history=np.zeros(steps))

    run = build(1, steps=5)
    save(path, run)
    restored = load(path, like=build(2, steps=0))
    assert eqx.tree_equal(restored.params, run.params, typematch=True)
    assert restored.history.shape == (5,)

    model, adam, frozen, _ = load(path).params
    assert_same(model["layers"][0]["weight"], run.params[0].layers[0].weight)
    assert model["activation"] is None
    assert list(adam[0]) == ["count", "mu", "nu"]
    assert_same(frozen, dict(run.params[2]))


def test_like_may_hold_only_shapes(path):
    tree = Unregistered(jnp.ones(3), jax.random.key(0))
    save(path, tree)
    assert_same(load(path, like=jax.eval_shape(lambda: tree)), tree)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (Run(Unregistered(np.ones(4), [0])), r"\['weight'\] is an array of shape \(3,\) .*\(4,\)"),
        (Run(Unregistered(None, [0])), r"\['weight'\] is an array .* None in like"),
        (Run(Unregistered(abs, [0])), r"\['weight'\] is an array .* a function in like"),
        (Run(Unregistered(np.ones(3), [0, 0])), r"\['bias'\] is a sequence of 1"),
        (Run({"weight": np.ones(3)}), r"\['bias'\] is only in the file"),
        (Run({"gain": 0}), r"\['gain'\] is only in like"),
        (Unregistered(np.ones(3), [0]), "Pass a Run as like"),
    ],
)
def test_a_mismatched_like_names_the_leaf(path, like, message):
    save(path, Run(Unregistered(np.ones(3), [0])))
    with pytest.raises(ValueError, match=message):
        load(path, like=like)


@pytest.mark.parametrize(
    "leaf", [{1}, object(), np.array([None]), np.ma.array([1]), np.zeros(1, "i4,i4"), {abs: 1}]
)
def test_a_leaf_that_would_be_lost_is_refused(path, leaf):
    with pytest.raises(TypeError, match=r"Cannot save tree\['a'\]\[0\]"):
        save(path, {"a": [leaf]})
    assert not path.exists()


def test_misuse_is_refused(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda x: save(path, x), 1.0)
    with pytest.raises(TypeError, match="path comes first"):
        save({}, path)
    with pytest.raises(ValueError, match="folder"):
        save(path.parent, 1)
    with pytest.raises(FileNotFoundError, match="Cannot save"):
        save(path / "below", 1)
    with pytest.raises(FileNotFoundError):
        load(path)
    with pytest.raises(ValueError, match="taken by Run"):
        storage.register(Unregistered, "test.Run")
    with pytest.raises(ValueError, match="as_saved"):
        storage.register(Unregistered, "test.Other", as_saved=["gain"])
    with pytest.raises(TypeError, match="dataclass, NamedTuple or Enum"):
        storage.register(dict, "test.dict")


def test_limits_hold_on_save(path):
    deep = np.ones(1)
    for _ in range(storage.MAX_DEPTH):
        deep = {"a": deep}
    save(path, deep)
    for tree, limit in [
        ([deep], "MAX_DEPTH"),
        ([None] * storage.MAX_NODES, "MAX_NODES"),
        ("x" * storage.MAX_HEADER_BYTES, "MAX_HEADER_BYTES"),
    ]:
        with pytest.raises(ValueError, match=limit):
            save(path, tree)
    assert_same(load(path), deep)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_litter(path, monkeypatch, failure):
    def fail(_):
        raise failure

    save(path, "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure), match=r"No space left.*No existing file was changed|^$"):
        save(path, "new")
    assert load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX processes, links and modes")
def test_saving_clears_up_after_killed_writers_and_keeps_links_and_modes(path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    orphan, in_use = (
        path.with_name(f"{container.partial_stem(path)}.{pid}.0123abcd.partial")
        for pid in (ended.pid, os.getpid())
    )
    for file in (orphan, in_use, path):
        file.touch(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    save(link, 1)
    assert set(path.parent.iterdir()) == {path, link, in_use}
    assert load(path) == 1
    assert path.stat().st_mode & 0o777 == 0o600


def forge(path, skeleton, tensors=(), version="1"):
    """Write a file from docs/files.md alone. ``tensors`` holds (name, dtype, shape, bytes)."""
    crc, table, payload = zlib.crc32(skeleton.encode()), {}, b""
    for name, dtype, shape, data in sorted(tensors):
        crc = zlib.crc32(json.dumps([name, dtype, shape]).encode() + data, crc)
        span = [len(payload), len(payload := payload + data)]
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    table["__metadata__"] = {"jaxadapt": version, "crc32": f"{crc:08x}", "skeleton": skeleton}
    header = json.dumps(table).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + payload)


def test_a_file_written_from_the_documented_format_loads(path):
    skeleton = '["record","test.Run",[["params",["dict",[[7,["numpy","w"]]]]]]]'
    forge(path, skeleton, [("w", "I16", [2], b"\1\0\0\1")])
    assert_same(load(path), Run({7: np.array([1, 256], np.int16)}))


def test_foreign_and_newer_files_are_named(path):
    for content, message in [
        (b"", "empty"),
        (pickle.dumps(list(range(9))), "not a jaxadapt file"),
        (safetensors.numpy.save({"w": np.ones(2)}), "safetensors file, but not a jaxadapt file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(path)
    forge(path, "null", version="3")
    with pytest.raises(ValueError, match=r"newer format 3.*Upgrade"):
        load(path)


WORD = [("w", "U8", [8], bytes(8))]
FORGERIES = {
    "deep brackets": ("[" * 100_000, [], "MAX_DEPTH"),
    "deep lists": ('["list",[' * 66 + "]]" * 66, [], "MAX_DEPTH"),
    "many nodes": ('["list",[' + "0," * storage.MAX_NODES + "0]]", [], "MAX_NODES"),
    "many brackets": ("[" + "[]," * 10**6 + "[]]", [], "MAX_NODES"),
    "long header": (" " * storage.MAX_HEADER_BYTES, [], "MAX_HEADER_BYTES"),
    "huge shape": ('["jax","w"]', [("w", "F32", [2**20, 2**20], bytes(4))], "damaged"),
    "overflowing shape": ('["jax","w"]', [("w", "F32", [2**62, 2**62], b"")], "damaged"),
    "huge empty shape": ('["jax","w"]', [("w", "F32", [0, 2**63, 4], b"")], "damaged"),
    "too wide for XLA": ('["jax","w"]', [("w", "U32", [0, 2**59, 2], b"")], "impossible shape"),
    "too wide a key": ('["key","w","rbg"]', [("w", "U32", [0, 2**58, 4], b"")], "impossible shape"),
    "huge rank": ('["jax","w"]', [("w", "U8", [1] * 99, b"x")], "damaged"),
    "huge dtype": ('["numpy","w","<U400000000"]', WORD, "damaged"),
    "pointer dtype": ('["numpy","w","|O8"]', WORD, "not allowed"),
    "other dtype": ('["numpy","w"]', [("w", "F8_E5M2", [1], b"x")], "unknown dtype"),
    "bad text": ('["scalar","w","<U1"]', [("w", "U8", [4], b"\xff" * 4)], "Unicode"),
    "reused tensor": (json.dumps(["list", [["jax", "w"]] * 9999]), WORD, "used twice"),
    "unused tensor": ("null", WORD, "unused"),
    "repeated key": ('["dict",[[1,1],[1,2]]]', [], "repeated"),
    "unknown type": ('["record","os.system",[]]', [], "'os.system' that is not registered"),
    "wrong kind": ('["enum","test.Run",1]', [], "wrong kind"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_forged_files_are_refused_in_bounded_memory(path, name):
    skeleton, tensors, message = FORGERIES[name]
    forge(path, skeleton, tensors)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^Cannot load {path}: .*{message}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def outcome(path):
    """The loaded tree in a list, or an empty list after the one clear error."""
    try:
        return [load(path)]
    except ValueError as error:
        assert type(error) is ValueError
        assert str(error).startswith(f"Cannot load {path}: ")
        return []


def test_cut_and_flipped_files_are_right_or_refused(path):
    tree = awkward_tree()
    save(path, tree)
    sound = path.read_bytes()
    for length in range(0, len(sound), 13):
        path.write_bytes(sound[:length])
        with pytest.raises(ValueError, match="cut off"):
            load(path)
    rng = np.random.default_rng(0)
    for position in range(len(sound)):
        damaged = bytearray(sound)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        for loaded in outcome(path):
            assert_same(loaded, tree)


def test_edited_skeletons_give_a_sound_tree_or_are_refused(path):
    save(path, awkward_tree())
    tensors = [
        (name, entry["dtype"], entry["shape"], bytes(entry["data"]))
        for name, entry in safetensors.deserialize(path.read_bytes())
    ]
    with safetensors.safe_open(path, "numpy") as file:
        text = file.metadata()["skeleton"]

    def slots(node):
        for index, child in enumerate(node):
            yield node, index
            if isinstance(child, list):
                yield from slots(child)

    junk = [None, {}, [], -1, 1e400, "jax", "key", "scalar", "enum", "record", "<f8", ">i2", "|S1"]
    junk += [node[index] for node, index in slots(json.loads(text))]
    rng, accepted = np.random.default_rng(1), 0
    for _ in range(600):
        skeleton = json.loads(text)
        places = list(slots(skeleton))
        node, index = places[rng.integers(len(places))]
        node[index] = junk[rng.integers(len(junk))]
        forge(path, json.dumps(skeleton), tensors)
        for loaded in outcome(path):
            accepted += 1
            save(path, loaded)
            assert_same(load(path), loaded)
    assert 0 < accepted < 300
