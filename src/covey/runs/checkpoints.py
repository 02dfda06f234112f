"""A run's checkpoints: the latest, and the one before it in case the latest is damaged."""

import logging

from covey import storage
from covey.runs.blueprint import Blueprint
from covey.runs.folder import RunFolder, step_file, step_files
from covey.runs.snapshot import Snapshot

KEPT = 2

log = logging.getLogger("covey")


def write(folder: RunFolder, stored: storage.Stored) -> None:
    storage.write(step_file(folder.checkpoints, stored.header["step"]), *stored)
    for path in list(step_files(folder.checkpoints).values())[:-KEPT]:
        path.unlink()


def latest(folder: RunFolder) -> storage.Stored | None:
    """The newest checkpoint that is whole, or None if the run has written none."""
    paths = list(step_files(folder.checkpoints).values())
    while paths:
        try:
            return storage.read(paths.pop())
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
        for path in directory.glob(f"*{storage.PARTIAL}"):
            path.unlink()
    if snapshot.best is None:
        folder.best.unlink(missing_ok=True)
    else:
        blueprint.write_policy(folder.best, snapshot.best, snapshot.ledger.best_step)
