"""Output files that are either whole or absent."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from covey.errors import UsageError, missing_extra


def require(what: str, extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise missing_extra(what, extra)


@contextmanager
def whole(name: str | os.PathLike[str], suffixes: Sequence[str]) -> Iterator[Path]:
    """A file to write, which gets that name if the block ends well. A bad name is refused first."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{path} should end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file.")
    partial = path.absolute().with_name(f".covey-{os.getpid()}{path.suffix.lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield partial
        partial.replace(partial.with_name(path.name))
    finally:
        partial.unlink(missing_ok=True)
