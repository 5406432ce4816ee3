"""A tree as a JSON skeleton plus named tensors. docs/files.md lists the kinds of node."""

import enum
import functools
import json
import math
import re
import types
from typing import Any

import jax
import numpy as np

from jaxadapt.contents import contents, is_ours_or_a_librarys
from jaxadapt.storage import nodes
from jaxadapt.storage.container import DTYPES, Tensors, as_bytes

MAX_DEPTH = 64
"""The most containers that may lie inside one another."""
MAX_NODES = 250_000
"""The most containers, dict keys and leaves in a tree. An array of any size is one leaf."""

_MAX_BRACKETS = 3 * MAX_DEPTH + 2  # A dict opens three brackets, and a leaf at most two.
_TOO_DEEP = f"the tree is nested more than {MAX_DEPTH} deep (MAX_DEPTH)."
_TOO_MANY = f"the tree has more than {MAX_NODES:,} nodes (MAX_NODES)."
# Only dtypes that are plain bytes: one that holds pointers must never be built from a file.
_PLAIN_DTYPE = re.compile(
    r"[<>|][biufcSU][1-9]\d*|[<>][Mm]8(\[([1-9]\d*)?[A-Za-z]+\])?|bfloat16|float\d_\w+|u?int[124]"
)


def split(tree: Any) -> tuple[str, Tensors]:
    """The skeleton of ``tree``, and the tensors that it names."""
    encoder = _Encoder()
    return json.dumps(encoder.encode(tree, nodes.ROOT, 0), separators=(",", ":")), encoder.tensors


def join(skeleton: str, tensors: Tensors) -> Any:
    """The inverse of `split`. It trusts neither argument, and raises only ValueError."""
    _check_brackets(skeleton)
    decoder = _Decoder(tensors)
    try:
        tree = decoder.decode(json.loads(skeleton), 0)
    except _Refusal:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RuntimeError,
        AttributeError,
    ) as error:
        raise ValueError(f"its skeleton is damaged ({error!s:.200}).") from error
    if decoder.unused:
        raise ValueError("its skeleton is damaged (it leaves a tensor unused).")
    return tree


class _Refusal(ValueError):
    """A skeleton that is well formed, and still cannot be loaded."""


class _Encoder:
    def __init__(self) -> None:
        self.tensors: Tensors = {}
        self.count = 0
        self.dropped = 0
        """How many functions have been left to ``like``."""

    def encode(self, node: Any, where: str, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"Cannot save: {_TOO_DEEP} Flatten it, and check it for a cycle.")
        if self.count > MAX_NODES:
            raise ValueError(f"Cannot save: {_TOO_MANY} Stack its numbers into arrays.")
        cls = type(node)
        if node is None or cls in (bool, str):
            return node
        if cls is int:
            return node if abs(node) < 2**53 else ["int", hex(node)]
        if cls is float:
            return node if math.isfinite(node) else ["float", repr(node)]
        if cls is complex:
            return ["complex", repr(node.real), repr(node.imag)]
        if cls is bytes:
            return ["bytes", node.hex()]
        if isinstance(node, np.ndarray | np.generic | jax.Array):
            return self.encode_array(node, where)
        if isinstance(node, enum.Enum) and cls in nodes.BY_CLASS:
            return ["enum", nodes.BY_CLASS[cls].name, self.encode(node.value, where, depth + 1)]
        if names := [name for name, value in nodes.CONSTANTS.items() if value is node]:
            return ["constant", names[0]]
        if (branch := nodes.branch(node)) is not None:
            if cls in nodes.BY_CLASS:
                return self.encode_record(nodes.BY_CLASS[cls], node, where, depth + 1)
            return self.encode_branch(cls, branch.children, where, depth + 1)
        if callable(node) and depth and not _holds_data(node):
            self.dropped += 1
            return None
        raise TypeError(
            f"Cannot save {where}, of type {cls.__name__}. Convert it to arrays, numbers or "
            "strings, make it a JAX pytree, or pass its type to jaxadapt.storage.register."
        )

    def encode_record(self, kind: nodes.Registration, node: Any, where: str, depth: int) -> Any:
        fields, dropped = {field: getattr(node, field) for field in kind.fields}, self.dropped
        fields |= {field: pack(fields[field]) for field, (pack, _) in kind.conversions.items()}
        _, pairs = self.encode_branch(dict, fields, where, depth)
        if kind.whole and self.dropped > dropped:
            raise TypeError(
                f"Cannot save {where}: it holds a function of your own, and a file holds no code. "
                "Save the weights alone, and build the network again where you load them."
            )
        return ["record", kind.name, pairs]

    def encode_branch(self, cls: type, children: nodes.Children, where: str, depth: int) -> Any:
        values = [
            self.encode(child, nodes.below(where, label), depth)
            for label, child in nodes.items(children)
        ]
        if isinstance(children, list):
            return ["tuple" if cls is tuple else "list", values]
        for key in children:
            if not _is_simple(key):
                raise TypeError(
                    f"Cannot save {where}: it has a key of type {type(key).__name__}. "
                    "Use strings, numbers, or tuples of them."
                )
        keys = [self.encode(key, where, depth) for key in children]
        pairs = list(zip(keys, values, strict=True))
        return ["dict", pairs]

    def encode_array(self, array: Any, where: str) -> Any:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"Cannot save {where}: it is traced. Save outside jit, vmap and grad.")
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"Cannot save {where}, a masked array. Save its data and mask apart.")
        name = where if where not in self.tensors else f"{where}#{len(self.tensors)}"
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            self.tensors[name] = np.asarray(jax.random.key_data(array))
            return ["key", name, str(jax.random.key_impl(array))]
        kind = "jax" if isinstance(array, jax.Array) else "numpy"
        kind = "scalar" if isinstance(array, np.generic) else kind
        array = np.asarray(array)
        if array.dtype in DTYPES:
            self.tensors[name] = array
            return [kind, name]
        # NumPy spells its own dtypes in full, and those that JAX adds only by name.
        dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
        if not _PLAIN_DTYPE.fullmatch(dtype):
            raise TypeError(
                f"Cannot save {where}, of dtype {array.dtype}. "
                "Convert it to numbers, fixed-width strings or a list."
            )
        self.tensors[name] = as_bytes(array).reshape(*array.shape, array.itemsize)
        return [kind, name, dtype]


class _Decoder:
    def __init__(self, tensors: Tensors) -> None:
        self.unused = dict(tensors)
        self.count = 0

    def decode(self, node: Any, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH:
            raise _Refusal(_TOO_DEEP)
        if self.count > MAX_NODES:
            raise _Refusal(_TOO_MANY)
        match node:
            case None | bool() | int() | float() | str():
                return node
            case ["numpy" | "scalar" | "jax" as kind, str(name)]:
                return _as_kind(kind, self.take(name))
            case ["numpy" | "scalar" | "jax" as kind, str(name), str(dtype)]:
                return _as_kind(kind, _from_bytes(self.take(name), dtype))
            case ["key", str(name), str(implementation)]:
                return jax.random.wrap_key_data(_to_jax(self.take(name)), impl=implementation)
            case ["list" | "tuple" as kind, list(children)]:
                values = [self.decode(child, depth + 1) for child in children]
                return values if kind == "list" else tuple(values)
            case ["dict", list(pairs)]:
                return self.decode_pairs(pairs, depth + 1)
            case ["record", str(name), list(pairs)]:
                cls, fields = _registered(name, is_enum=False), self.decode_pairs(pairs, depth + 1)
                for field, (_, unpack) in nodes.BY_NAME[name].conversions.items():
                    fields[field] = unpack(fields[field])
                return cls(**fields)
            case ["constant", str(name)]:
                return nodes.CONSTANTS[name]
            case ["enum", str(name), value]:
                return _registered(name, is_enum=True)(self.decode(value, depth + 1))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(text)]:
                return float(text)
            case ["complex", str(real), str(imaginary)]:
                return complex(float(real), float(imaginary))
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
        raise ValueError("a node is of no known kind")

    def decode_pairs(self, pairs: list[Any], depth: int) -> dict[Any, Any]:
        decoded = {self.decode(key, depth): self.decode(value, depth) for key, value in pairs}
        if len(decoded) < len(pairs):
            raise ValueError("a key is repeated")
        return decoded

    def take(self, name: str) -> np.ndarray:
        # Each tensor serves once, so that a small file cannot unfold into a huge tree.
        if name not in self.unused:
            raise ValueError(f"tensor {name!r} is missing or used twice")
        return self.unused.pop(name)


def _holds_data(function: Any) -> bool:
    """Whether a callable is a model: it keeps arrays, or is a user's object that keeps floats."""
    is_object = not isinstance(function, types.FunctionType | functools.partial)
    kinds = (np.ndarray, jax.Array) + (float,) * (is_object and not is_ours_or_a_librarys(function))
    return any(isinstance(part, kinds) for part in contents(function, code=False))


def _is_simple(key: Any, depth: int = 0) -> bool:
    """Whether a dict key loads back equal."""
    if type(key) is tuple:
        return depth < MAX_DEPTH and all(_is_simple(part, depth + 1) for part in key)
    return key is None or isinstance(
        key, str | int | float | complex | bytes | np.generic | enum.Enum
    )


def _registered(name: str, *, is_enum: bool) -> type:
    if name not in nodes.BY_NAME:
        raise _Refusal(
            f"it holds a type {name!r:.80} that is not registered. "
            "Import the module that registers it, or upgrade jaxadapt."
        )
    cls = nodes.BY_NAME[name].cls
    if issubclass(cls, enum.Enum) != is_enum:
        raise ValueError(f"{name} is stored as the wrong kind of node")
    return cls


def _from_bytes(tensor: np.ndarray, dtype: str) -> np.ndarray:
    if not _PLAIN_DTYPE.fullmatch(dtype):
        raise ValueError(f"dtype {dtype!r} is not allowed")
    array = tensor.view(dtype).squeeze(-1)
    if array.dtype.kind == "U" and tensor.view(f"{dtype[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("a string is not Unicode")
    return array


def _as_kind(kind: str, array: np.ndarray) -> Any:
    if kind == "scalar":
        return array.reshape(())[()]
    return _to_jax(array) if kind == "jax" else array


def _to_jax(array: np.ndarray) -> Any:
    # An empty array can declare any sides, and XLA aborts the process on huge ones.
    if math.prod(side or 1 for side in array.shape) > 2**40:
        raise ValueError("an array has an impossible shape")
    is_exact = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if is_exact else array


def _check_brackets(skeleton: str) -> None:
    """Refuse a deep or crowded skeleton before the parser spends stack and memory on it."""
    text = np.frombuffer(skeleton.replace("\\\\", "").replace('\\"', "").encode(), np.uint8)
    text = text[~np.logical_xor.accumulate(text == ord('"'))]
    opens = (text == ord("[")) | (text == ord("{"))
    closes = (text == ord("]")) | (text == ord("}"))
    if np.cumsum(opens.view(np.int8) - closes, dtype=np.int32).max(initial=0) > _MAX_BRACKETS:
        raise ValueError(_TOO_DEEP)
    if np.count_nonzero(opens | (text == ord(","))) > 6 * MAX_NODES:  # No node needs more than 6.
        raise ValueError(_TOO_MANY)
