"""Files that are either whole or absent: arrays in safetensors, with JSON in its header."""

import errno
import fnmatch
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import safetensors.numpy

from covey.errors import RunError, UsageError
from covey.spec import FORMAT as FORMAT

PARTIAL = ".partial"

Tree = TypeVar("Tree")
Arrays = dict[str, np.ndarray]


class DamagedError(UsageError):
    """A stored file is not what was written. One that merely cannot be read is a `RunError`."""


class Stored(NamedTuple):
    arrays: Arrays
    header: dict[str, Any]
    format: int = FORMAT


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file when the disk refuses it."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror or error}.") from error


def listed(directory: Path, pattern: str) -> list[Path]:
    """Sorted. Unlike `glob`, it does not take a directory that it cannot read for an empty one."""
    with reading(directory), suppress(FileNotFoundError):
        return sorted(directory / name for name in fnmatch.filter(os.listdir(directory), pattern))  # noqa: PTH208
    return []


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        if not path.parent.exists():
            path.parent.mkdir()
            _sync_directory(path.parent.parent)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        _sync_directory(path.parent)


def _replace(new: Path, old: Path) -> None:
    """Windows refuses while the old file is open, as in a virus scanner or in `covey eval`."""
    for _ in range(50 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.1)
    new.replace(old)


def _sync_directory(directory: Path) -> None:
    """Or a power cut could undo a rename, and keep the deletions that followed it."""
    if sys.platform == "win32":  # which cannot open one
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as on some mounts
            raise
    finally:
        os.close(descriptor)


def write(path: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    envelope = {"format": FORMAT, "crc32": _checksum(dense, header), "header": header}
    # safetensors gives NumPy only its own real types back, so any other goes as bytes.
    if odd := {
        name: x for name, x in dense.items() if x.dtype.kind in "Vc" or x.dtype.isbuiltin == 2
    }:
        envelope["dtypes"] = {name: x.dtype.name for name, x in odd.items()}
        dense |= {name: x[..., None].view(np.uint8) for name, x in odd.items()}
    # One key, because safetensors orders several at random, and equal files should be equal bytes.
    write_atomically(path, safetensors.numpy.save(dense, {"covey": json.dumps(envelope)}))


def read(path: Path) -> Stored:
    """Into memory and not by a mapping, which some network mounts refuse."""
    with _interpreting(path):
        content = path.read_bytes()
        envelope = _envelope(path, content[8 : 8 + int.from_bytes(content[:8], "little")])
        arrays = safetensors.numpy.load(content)
        for name, dtype in envelope.get("dtypes", {}).items():
            arrays[name] = arrays[name].view(dtype)[..., 0]
        if _checksum(arrays, envelope["header"]) != envelope["crc32"]:
            raise ValueError("its checksum does not match")
        return Stored(arrays, envelope["header"], envelope["format"])


def read_header(path: Path) -> dict[str, Any]:
    """Quick, because it leaves the checksum unchecked."""
    with _interpreting(path), path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        return _envelope(path, file.read(size))["header"]


def _envelope(path: Path, header: bytes) -> dict[str, Any]:
    envelope = json.loads(json.loads(header)["__metadata__"]["covey"])
    check_format(path, envelope["format"])
    return envelope


@contextmanager
def _interpreting(path: Path) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing.") from None
        except (
            safetensors.SafetensorError,
            KeyError,
            ValueError,
            TypeError,
            RecursionError,
        ) as error:
            raise DamagedError(f"{path} is damaged: {error}.") from None


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this Covey reads up to {FORMAT}. Upgrade Covey."
        )


def _checksum(arrays: Arrays, header: Mapping[str, Any]) -> str:
    total = zlib.crc32(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _name(prefix: str, path: tuple[Any, ...]) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}" if path else prefix


def named(prefix: str, tree: Any) -> Arrays:
    """A tree's arrays under names such as `policy/actor/layers/0/weight`."""
    return {_name(prefix, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def gathered(prefix: str, template: Tree, arrays: Arrays) -> Tree | None:
    """As `filled`, for a tree whose shapes vary. None if it was not stored."""
    with suppress(KeyError):
        return jax.tree.map_with_path(lambda path, _: arrays[_name(prefix, path)], template)
    return None


def filled(prefix: str, template: Tree, arrays: Arrays) -> Tree:
    """The inverse of `named`: the template, with the stored arrays for its own."""

    def stored(path: tuple[Any, ...], leaf: np.ndarray) -> np.ndarray:
        name = _name(prefix, path)
        found = arrays[name].shape if name in arrays else "absent"
        if found != leaf.shape:
            raise UsageError(
                f"The stored array {name} is {found}, but these settings need {leaf.shape}."
            )
        return arrays[name]

    tree = jax.tree.map_with_path(stored, template)
    used = {_name(prefix, path) for path, _ in jax.tree.leaves_with_path(template)}
    if unused := sorted(n for n in arrays if n.startswith(f"{prefix}/") and n not in used):
        raise UsageError(f"The stored array {unused[0]} has no place in these settings' networks.")
    return tree
