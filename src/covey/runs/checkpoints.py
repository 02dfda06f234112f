"""A run's checkpoints: the latest, and the one before it in case the latest is damaged."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from covey import storage
from covey.buffers import segments
from covey.runs.blueprint import Blueprint
from covey.runs.folder import RunFolder, step_file, step_files
from covey.runs.snapshot import Snapshot

KEPT = 2

Opened = TypeVar("Opened")

log = logging.getLogger("covey")


def write(folder: RunFolder, snapshot: Snapshot, blueprint: Blueprint) -> None:
    path = step_file(folder.checkpoints, snapshot.ledger.steps)
    storage.write(path, *snapshot.stored(blueprint, folder.replay))
    paths = list(step_files(folder.checkpoints).values())
    for path in paths[:-KEPT]:
        path.unlink()
    needed = []
    for path in paths[-KEPT:]:
        with suppress(storage.DamagedError):
            needed += storage.read_header(path)["buffer"].get("segments", [])
    segments.delete_others(folder.replay, needed)


def latest(folder: RunFolder, opened: Callable[[storage.Stored], Opened]) -> Opened | None:
    """What `opened` makes of the newest checkpoint that is whole; None if the run has none."""
    paths = list(step_files(folder.checkpoints).values())
    while paths:
        try:
            return opened(storage.read(paths.pop()))
        except storage.DamagedError as error:
            if not paths:
                raise
            log.warning("%s Using the checkpoint before it.", error)
    return None


def roll_back(folder: RunFolder, snapshot: Snapshot, blueprint: Blueprint) -> None:
    """Remove what a killed run wrote after this snapshot, which will now be written again."""
    for directory in (folder.checkpoints, folder.policies):
        for step, path in step_files(directory).items():
            if step > snapshot.ledger.steps:
                path.unlink()
    for directory in (folder.root, folder.checkpoints, folder.policies, folder.replay):
        for path in directory.glob(f"*{storage.PARTIAL}"):
            path.unlink()
    if snapshot.best is None:
        folder.best.unlink(missing_ok=True)
    else:
        blueprint.write_policy(folder.best, snapshot.best, snapshot.ledger.best_step)
