"""The file: a safetensors header and payload, with a version and a checksum, written atomically."""

import contextlib
import glob
import json
import os
import platform
import secrets
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

FORMAT_VERSION = 2
"""The format that `save` writes, and the newest that `load` reads."""
MAX_HEADER_BYTES = 16 * 2**20
"""The most bytes for the skeleton and the table of tensors together. Array data is not counted."""

Tensors = dict[str, np.ndarray]

DTYPES: dict[np.dtype, str] = {
    np.dtype(bool): "BOOL",
    np.dtype(jnp.bfloat16): "BF16",
    **{np.dtype(f"<f{size}"): f"F{8 * size}" for size in (2, 4, 8)},
    **{np.dtype(f"<i{size}"): f"I{8 * size}" for size in (1, 2, 4, 8)},
    **{np.dtype(f"<u{size}"): f"U{8 * size}" for size in (1, 2, 4, 8)},
}
"""The dtypes that a tensor may have, and their names in safetensors."""

_LENGTH_BYTES = 8
_TOO_LARGE = f"over the limit of {MAX_HEADER_BYTES // 2**20} MiB (MAX_HEADER_BYTES)."


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of ``array`` in C order, without a copy if it already lies so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write(path: Path, skeleton: str, tensors: Tensors) -> None:
    """Replace ``path`` with a new file, or leave it as it was.

    The bytes are laid out here because the safetensors writer scrambles arrays that are not in
    C order, does not sync, and hides the errno of a full disk.
    """
    # Widest elements first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    tensors = {name: np.asarray(tensors[name], order="C") for name in order}
    table: dict[str, object] = {
        "__metadata__": {
            "jaxadapt": str(FORMAT_VERSION),
            "crc32": _checksum(skeleton, tensors),
            "skeleton": skeleton,
        }
    }
    offset = 0
    for name, tensor in tensors.items():
        span = (offset, offset := offset + tensor.nbytes)
        table[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"Cannot save: the tree's skeleton is {_TOO_LARGE} "
            "Stack small leaves, and put long text, into arrays."
        )
    start = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save: path {path} is a folder or a device. Name a file.")
    try:
        _replace(path.resolve(), [memoryview(start), *(as_bytes(t).data for t in tensors.values())])
    except OSError as error:
        message = f"Cannot save {path}: {error.strerror}. No existing file was changed."
        raise OSError(error.errno, message) from None


def read(path: Path) -> tuple[str, Tensors]:
    """The skeleton and tensors of a sound file. Otherwise a ValueError gives the cause."""
    _check_start(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            _check_version(metadata.get("jaxadapt"))
            tensors = {name: _read_tensor(file, name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut off or damaged ({error!s:.200}).") from None
    skeleton = metadata.get("skeleton", "")
    if metadata.get("crc32") != _checksum(skeleton, tensors):
        raise ValueError("it is damaged (its checksum does not match).")
    return skeleton, tensors


def _checksum(skeleton: str, tensors: Tensors) -> str:
    crc = zlib.crc32(skeleton.encode())
    for name, tensor in sorted(tensors.items()):
        label = json.dumps([name, DTYPES[tensor.dtype], tensor.shape])
        crc = zlib.crc32(as_bytes(tensor).data, zlib.crc32(label.encode(), crc))
    return f"{crc:08x}"


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start, size = file.read(_LENGTH_BYTES + 1), os.fstat(file.fileno()).st_size
    if len(start) <= _LENGTH_BYTES:
        raise ValueError(f"it is empty or cut off ({size} bytes).")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not start.endswith(b"{") or length >= 2**32:
        raise ValueError("it is not a jaxadapt file (it does not start as safetensors does).")
    if _LENGTH_BYTES + length > size:
        raise ValueError(f"it is cut off (the header needs {length} bytes of a file of {size}).")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header is {_TOO_LARGE}")


def _check_version(version: str | None) -> None:
    if version is None:
        raise ValueError(
            "it is a safetensors file, but not a jaxadapt file. "
            "Read it with safetensors.numpy.load_file."
        )
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise ValueError("it is damaged (its format version is not a positive number).")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"it has the newer format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxadapt."
        )


def _read_tensor(file: safetensors.safe_open, name: str) -> np.ndarray:
    if file.get_slice(name).get_dtype() not in DTYPES.values():
        raise ValueError("it is damaged (a tensor has an unknown dtype).")
    try:
        return file.get_tensor(name)
    except ValueError, OverflowError:
        raise ValueError("it is damaged (a tensor has an impossible shape).") from None


def hidden_name(path: Path) -> Path:
    """The stem of the files beside ``path`` that belong to it. It is short enough for any disk."""
    return path.with_name(f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}")


def partial_stem(path: Path) -> str:
    """The same with this host, since on a shared disk another's process numbers mean nothing."""
    return f"{hidden_name(path).name}.{zlib.crc32(platform.node().encode()):08x}"


def _replace(path: Path, pieces: Iterable[memoryview]) -> None:
    """Write beside ``path``, sync, and rename, so that a reader sees the old file or the new."""
    stem = partial_stem(path)
    _remove_orphans(path.parent, stem)
    partial = path.with_name(f"{stem}.{os.getpid()}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # Makes the rename outlast a power cut. Some systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_orphans(folder: Path, stem: str) -> None:
    """Delete the partial files of writers that were killed, and so could not clean up."""
    if os.name != "posix":  # Elsewhere, signal 0 is not a harmless question.
        return
    for partial in folder.glob(f"{glob.escape(stem)}.[1-9]*.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(partial.name.split(".")[-3]), 0)
            except ProcessLookupError:
                partial.unlink()
