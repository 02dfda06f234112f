"""Where things are in a run folder, and who may write to it."""

import errno
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from covey import __version__
from covey.errors import NotFoundError, UsageError
from covey.runs import migrations, yaml_text
from covey.runs.config import flattened, parse_config
from covey.runs.settings import Config
from covey.system import storage

_RECORDED = ["jax", "jaxlib", "equinox", "optax", "numpy", "gymnasium", "pettingzoo"]
_RECORDED += ["mujoco", "Box2D", "ale-py", "mpe2"]

EVENTS = "events.out.tfevents.*.covey"
LEASE_SECONDS = 20.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)  # from a file system without flock


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        root = self.path.absolute()  # an environment or a callback may change the directory
        self.config = root / "config.yaml"
        self.origin = root / "run.json"
        self.metrics = root / "metrics.jsonl"
        self.best = root / "best.safetensors"
        self.checkpoints = root / "checkpoints"
        self.policies = root / "policies"
        self.replay = root / "replay"
        self.seeds = root / "seeds.json"  # in a folder that holds a run for each seed
        self.search = root / "search.json"  # in a folder that holds a run for each trial
        self.aside = root / "set-aside"  # what a resume would otherwise overwrite
        self.root = root

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        if not (folder.config.is_file() and folder.origin.is_file()):
            inside = sorted(str(run.parent) for run in folder.path.glob("*/run.json"))
            raise UsageError(
                f"{folder.path} is not a run folder, which has a config.yaml and a run.json."
                + (f" It holds runs, such as {inside[-1]}." if inside else "")
            )
        storage.check_format(folder.origin, folder.read_origin()["format"])
        return folder

    @classmethod
    def reserve(cls, label: str) -> "RunFolder":
        """Make a folder under runs/ that no other process has."""
        stem = re.sub(r"\W+", "-", label).strip("-") + time.strftime("-%Y%m%d-%H%M%S")
        for count in itertools.count(1):
            path = Path("runs", stem if count == 1 else f"{stem}-{count}")
            with _preparing(path), suppress(FileExistsError):
                path.mkdir(parents=True)
                break
        return cls(path)

    def refuse_overwriting(self, *more: str) -> None:
        """Also what has `more` names that are about to be written here."""
        if (
            self.seeds.exists()
            or self.search.exists()
            or (self.config.exists() and self.origin.exists())
        ):
            raise UsageError(
                f"{self.path} already holds a run. Continue it with"
                f" `covey resume {shlex.quote(str(self.path))}`, or choose another --out."
            )
        ours = (self.config, self.metrics, self.best, self.checkpoints, self.policies, self.replay)
        for path in (*ours, self.origin, *map(self.root.joinpath, more)):
            if path.exists() and not (path == self.origin and self.has_own_origin()):
                raise UsageError(f"{self.path} already has a {path.name}. Choose another --out.")

    def has_own_origin(self) -> bool:
        """As after a kill between the first two files."""
        try:
            return self.origin.exists() and "covey" in self.read_origin().get("versions", ())
        except storage.DamagedError:
            return False

    @property
    def how_to_salvage(self) -> str:
        run, config = (shlex.quote(str(p)) for p in (self.path, self.path / self.config.name))
        return (
            "Nothing was changed. To go on from its networks in a new run:\n"
            f"  covey train --config {config} --init-from {run}"
        )

    def place_aside(self, path: Path) -> Path:
        """A free name for one of the folder's files."""
        self.aside.mkdir(exist_ok=True)
        name, taken = "-".join(path.relative_to(self.root).parts), storage.listed(self.aside, "*")
        places = (self.aside / f"{count}-{name}" for count in itertools.count(1))
        return next(place for place in places if place not in taken)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for training. The lock is freed even if the process is killed."""
        with _preparing(self.path):
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                lock = self._lock()
            except filelock.Timeout:
                raise UsageError(f"Another process is training in {self.path}.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                lock.release()

    @property
    def is_in_use(self) -> bool:
        if (lease := self.root / ".lease").exists():
            return time.time() - lease.stat().st_mtime < LEASE_SECONDS
        if not (self.root / ".lock").exists():
            return False
        try:
            with filelock.FileLock(self.root / ".lock", timeout=0, fallback_to_soft=False):
                return False
        except OSError as error:  # which its timeout is too
            return isinstance(error, filelock.Timeout)

    def _lock(self) -> filelock.BaseFileLock:
        lock: filelock.BaseFileLock
        try:
            lock = filelock.FileLock(self.root / ".lock", fallback_to_soft=False)
            lock.acquire(timeout=1)  # the children of a killed run may hold it a moment longer
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # Another machine cannot tell whether the holder lives, but sees its lease run out.
            lock = filelock.SoftFileLease(self.root / ".lease", lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=1.5 * LEASE_SECONDS)
        return lock

    def create(self, config: Config, device: str | None) -> None:
        """The device of a cluster's node is not known beforehand."""
        self.refuse_overwriting()
        origin = {"format": storage.FORMAT, "directory": str(Path.cwd()), "versions": versions()}
        write_json(self.origin, origin | ({"device": device} if device else {}), indent=2)
        self.write_config(config)

    def remove_unused(self, and_itself: bool) -> None:
        """Undo `create`, for a run that has learned nothing. Other files stay."""
        with storage.writing(self.path):
            for directory in (self.checkpoints, self.replay):
                if directory.exists():
                    shutil.rmtree(directory)
            hidden = (self.root / ".lock", *storage.listed(self.root, EVENTS))
            for path in (self.config, self.origin, self.metrics, *hidden):
                path.unlink(missing_ok=True)
            if and_itself and not storage.listed(self.root, "*"):
                self.root.rmdir()

    def write_config(self, config: Config) -> None:
        storage.write_atomically(self.config, yaml_text.dump(flattened(config)))

    def read_config(self) -> Config:
        return parse_config(migrations.settings(yaml_text.read_settings(self.config)))

    def read_origin(self) -> dict[str, Any]:
        with reading_json(self.origin) as origin:
            return origin | {"format": int(origin["format"])}

    @contextmanager
    def finding_user_code(self) -> Iterator[None]:
        """Say where the run began, if its environment cannot be found or built from here."""
        try:
            yield
        except NotFoundError as error:
            directory = self.read_origin().get("directory")
            if directory == str(Path.cwd()):
                raise
            raise UsageError(f"{error}\nThe run was started in {directory}.") from None


def step_file(directory: Path, step: int) -> Path:
    return directory / f"step-{step:012d}.safetensors"


def step_files(directory: Path) -> dict[int, Path]:
    """The files that `step_file` names, oldest first."""
    names = storage.listed(directory, "step-" + "[0-9]" * 12 + ".safetensors")
    return {int(path.stem.removeprefix("step-")): path for path in names}


def write_json(path: Path, values: dict[str, Any], indent: int | None = None) -> None:
    storage.write_atomically(path, json.dumps(values, indent=indent).encode() + b"\n")


@contextmanager
def reading_json(path: Path) -> Iterator[Any]:
    """Its values. If the block can make no sense of them, the file is damaged."""
    try:
        with storage.reading(path):
            content = path.read_bytes()
        yield json.loads(content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise storage.DamagedError(f"{path} is damaged: {error!r}.") from None


def versions() -> dict[str, str]:
    """The packages that can change a run's numbers."""
    found = {"covey": __version__, "python": platform.python_version()}
    for name in _RECORDED:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


@contextmanager
def _preparing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot use {path} as a run folder: {error.strerror}.") from None
