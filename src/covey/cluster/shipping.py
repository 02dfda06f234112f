"""Which of a project's files go to the workers. The project is the working directory."""

import glob
import heapq
import itertools
import os
import sys
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from covey.errors import UsageError
from covey.system.imports import Reference

LIMIT = 500_000_000  # bytes; Ray takes 512 MiB


class Shipment(NamedTuple):
    root: Path
    sizes: dict[Path, int]  # of each file, by its path within the project

    def __str__(self) -> str:
        count = len(self.sizes)
        return f"{count:,} file{'s' * (count != 1)}, {sum(self.sizes.values()):,} bytes"

    def import_paths(self) -> list[str]:
        """Those of this process's that hold shipped files, such as a project's `src`."""
        used = {folder for file in self.sizes for folder in file.parents}
        ours = [Path(os.path.relpath(Path(entry).resolve(), self.root)) for entry in sys.path]
        return [str(path) for path in dict.fromkeys([*(p for p in ours if p in used), Path()])]

    def write(self, path: Path) -> None:
        """As a zip, since Ray would leave out of a folder whatever git ignores."""
        with zipfile.ZipFile(
            path, "w", zipfile.ZIP_DEFLATED, False, 1, strict_timestamps=False
        ) as z:
            # Ray reuses a copy with equal content, and with it what an earlier run wrote there.
            z.writestr(".covey-shipment", uuid.uuid4().hex)
            for file in self.sizes:
                z.write(self.root / file, file)


def select(patterns: Iterable[str]) -> Shipment:
    """The Python files, and what the patterns match."""
    root = Path.cwd().resolve()
    files = {file for file in _under(root) if file.suffix == ".py" and _inside(file, root)}
    for pattern in patterns:
        files |= _matching(pattern, root)
    sizes = {file.relative_to(root): file.stat().st_size for file in sorted(files)}
    if (total := sum(sizes.values())) > LIMIT:
        largest = heapq.nlargest(5, sizes, key=sizes.__getitem__)
        raise UsageError(
            f"The files to ship take {total / 1e6:,.0f} MB, and the limit is {LIMIT / 1e6:.0f} MB."
            f" The largest: {', '.join(f'{p} ({sizes[p] / 1e6:,.1f} MB)' for p in largest)}."
            " Narrow --ship, or keep large data at the same absolute path on every machine."
        )
    return Shipment(root, sizes)


def within_project(reference: Reference) -> Reference:
    """`/the/project/envs.py:make` as `envs.py:make`, which a worker can find."""
    if isinstance(reference, str):
        file, _, name = reference.rpartition(":")
        path, root = Path(file).expanduser().resolve(), Path.cwd().resolve()
        if file.endswith(".py") and path.is_relative_to(root):
            return f"{path.relative_to(root)}:{name}"
    return reference


def _matching(pattern: str, root: Path) -> set[Path]:
    whole = Path(os.path.normpath(root / Path(pattern).expanduser()))
    if not whole.is_relative_to(root):
        raise _outside(pattern, root)
    parts = whole.relative_to(root).parts
    named = root.joinpath(*itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    # Unlike `Path.glob`, this leaves out dotfiles unless the pattern has their dot.
    matches = glob.glob(str(Path(*parts)), root_dir=root, recursive=True)  # noqa: PTH207
    files: set[Path] = set()
    for path in [whole] if whole.exists() else [root / match for match in matches]:
        between = [f for f in (path, *path.parents) if f != named and f.is_relative_to(named)]
        if not any(map(_stays, between)):
            if not _inside(path, root):
                raise _outside(f"{pattern}, through the link {path.relative_to(root)},", root)
            files.update(_under(path) if path.is_dir() else [path] * path.is_file())
    if not (files := {file for file in files if _inside(file, root)}):
        hint = "" if len(parts) != 1 else f" To look in its folders too, use '**/{parts[0]}'."
        raise UsageError(f"--ship {pattern} matches no file in {root}.{hint}")
    return files


def _under(directory: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(directory):
        folders[:] = [f for f in folders if f[0] != "." and not _stays(Path(parent, f))]
        paths = (Path(parent, name) for name in names if name[0] != ".")
        yield from filter(Path.is_file, paths)


def _stays(folder: Path) -> bool:
    """Whether it is a virtual environment, a run or a cache, and so goes only by name."""
    marks = [["pyvenv.cfg"], ["conda-meta"], ["run.json", "config.yaml"]]
    marked = any(all(os.access(folder / name, os.F_OK) for name in names) for names in marks)
    return marked or folder.name == "__pycache__"


def _inside(path: Path, root: Path) -> bool:
    return path.resolve().is_relative_to(root)


def _outside(what: str, root: Path) -> UsageError:
    return UsageError(
        f"--ship {what} is outside the project, {root}. Copy it into the project, or keep it at"
        " the same absolute path on every machine."
    )
