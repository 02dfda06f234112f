"""Keeping a copy of a run folder on another machine, such that the copy can always be resumed."""

from pathlib import Path
from typing import NamedTuple

from covey.errors import RunError
from covey.runs.folder import RunFolder, step_files
from covey.system import storage


class Difference(NamedTuple):
    written: dict[str, bytes]  # by path within the folder, with checkpoints after what they name
    removed: list[str]

    def apply(self, folder: RunFolder) -> None:
        for name in [*self.written, *self.removed]:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise RunError(f"A worker sent a file from outside the run folder: {name}.")
        for name, content in self.written.items():
            with storage.writing(folder.path):
                (folder.root / name).parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(folder.root / name, content)
        for name in self.removed:
            (folder.root / name).unlink(missing_ok=True)


class Mirror:
    """Knows what the copy has. Use it only between rounds, when the folder is at rest."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._copied = folder, dict[str, tuple[int, int]]()

    def assume_copied(self) -> None:
        self._copied = self._stamps()

    def has_new_checkpoint(self) -> bool:
        paths = step_files(self._folder.checkpoints).values()
        return any(self._name(path) not in self._copied for path in paths)

    def difference(self) -> Difference:
        before, self._copied = self._copied, self._stamps()
        changed = [name for name, stamp in self._copied.items() if before.get(name) != stamp]
        changed.sort(key=lambda name: name.startswith(self._folder.checkpoints.name))
        written = {name: (self._folder.root / name).read_bytes() for name in changed}
        return Difference(written, [name for name in before if name not in self._copied])

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = [path for path in sorted(self._folder.root.rglob("[!.]*")) if path.is_file()]
        return {self._name(p): (p.stat().st_size, p.stat().st_mtime_ns) for p in files}

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.root).as_posix()
