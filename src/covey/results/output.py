"""Output files that are either whole or absent."""

import csv
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.errors import UsageError

MARK = "Written by Covey"  # in a file's metadata, by which it may be replaced
_TABLES = (b"label,env,run,", b"episode,seed,")  # a table has no metadata, and begins so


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
        content = path.read_bytes() if path.exists() else b""
        if content and MARK.encode() not in content and not content.startswith(_TABLES):
            raise UsageError(
                f"{path} exists, and Covey did not write it. Name another, or delete it."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield partial
        partial.replace(partial.with_name(path.name))
    finally:
        partial.unlink(missing_ok=True)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """As CSV, with a column for every key that some row has."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        writer.writerows([_as_text(row.get(key)) for key in header] for row in rows)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


@contextmanager
def whole_folder(name: str | os.PathLike[str]) -> Iterator[Path]:
    """As `whole`, for a folder that is new or empty."""
    path = Path(name).expanduser().resolve()
    partial = path.parent / f".covey-{os.getpid()}"
    try:
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise UsageError(f"{name} exists already. Name a new folder.")
        partial.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}.") from None
    try:
        yield partial
        if path.exists():
            path.rmdir()
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
