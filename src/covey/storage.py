"""Files that are either whole or absent: arrays in safetensors, with JSON in its header."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import safetensors.numpy

from covey.errors import RunError, UsageError

FORMAT = 1
PARTIAL = ".partial"

Tree = TypeVar("Tree")
Arrays = dict[str, np.ndarray]


class DamagedError(UsageError):
    """A stored file is not what was written."""


class Stored(NamedTuple):
    arrays: Arrays
    header: dict[str, Any]


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file when the disk refuses it."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write(path: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    envelope = {"format": FORMAT, "crc32": _checksum(dense, header), "header": header}
    # One key, because safetensors orders several at random, and equal files should be equal bytes.
    write_atomically(path, safetensors.numpy.save(dense, {"covey": json.dumps(envelope)}))


def read(path: Path) -> Stored:
    with _opened(path) as (file, envelope):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(arrays, envelope["header"]) != envelope["crc32"]:
            raise ValueError("its checksum does not match")
        return Stored(arrays, envelope["header"])


def read_header(path: Path) -> dict[str, Any]:
    """Quick, because it leaves the checksum unchecked."""
    with _opened(path) as (_, envelope):
        return envelope["header"]


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            envelope = json.loads(file.metadata()["covey"])
            check_format(path, envelope["format"])
            yield file, envelope
    except (
        safetensors.SafetensorError,
        OSError,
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
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"


def named(prefix: str, tree: Any) -> Arrays:
    """A tree's arrays under names such as `policy/actor/layers/0/weight`."""
    return {_name(prefix, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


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

    return jax.tree.map_with_path(stored, template)
