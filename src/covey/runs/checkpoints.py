"""A run's checkpoints: the latest, and the one before it in case the latest is damaged."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from covey.buffers import segments
from covey.errors import CoveyError, UsageError
from covey.runs import metrics
from covey.runs.folder import RunFolder, step_file, step_files
from covey.runs.metadata import Metadata
from covey.runs.train_state import TrainState
from covey.system import storage

KEPT = 2
_WRITTEN = ("config.yaml", "run.json", "metrics.jsonl", "best.safetensors", "step-*", "rows-*")

Opened = TypeVar("Opened")

log = logging.getLogger("covey")


def write(folder: RunFolder, train_state: TrainState, metadata: Metadata) -> None:
    path = step_file(folder.checkpoints, train_state.counters.steps)
    stored = train_state.stored(metadata, folder.replay)
    storage.write(path, stored.arrays, stored.header)
    # What is needed is not known for sure after any failure, so the next checkpoint prunes instead.
    with suppress(CoveyError, OSError):
        paths = list(step_files(folder.checkpoints).values())
        headers = [storage.read_header(path) for path in paths[-KEPT:]]
        for path in paths[:-KEPT]:
            path.unlink()
        needed = [each for header in headers for each in header["buffer"].get("segments", [])]
        for path in segments.others(folder.replay, needed):
            path.unlink()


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


def ledger(folder: RunFolder) -> dict[str, Any]:
    """The latest checkpoint's counters, as they are stored. Empty if the run has none."""
    return latest(folder, lambda stored: stored.header["ledger"]) or {}


def refuse_results_without_checkpoint(folder: RunFolder) -> None:
    """A run that was killed before its first checkpoint has no results, and may start again."""
    if step_files(folder.checkpoints):
        return
    if folder.best.exists() or step_files(folder.policies) or metrics.read(folder):
        raise UsageError(
            f"{folder.path} has results but no checkpoint, so it cannot be resumed. Copy its"
            f" {folder.checkpoints.name} folder back, if you have it. {folder.how_to_salvage}"
        )


def roll_back(folder: RunFolder, train_state: TrainState, metadata: Metadata) -> None:
    """Set aside what was written after this state, since training will write there again."""
    step = train_state.counters.steps
    checkpoints, policies = (
        [path for later, path in step_files(directory).items() if later > step]
        for directory in (folder.checkpoints, folder.policies)
    )
    with storage.writing(folder.path):
        for directory in (folder.root, folder.checkpoints, folder.policies, folder.replay):
            for name in _WRITTEN:
                for path in storage.listed(directory, name + storage.PARTIAL):
                    path.unlink()
        rows = segments.after(folder.replay, train_state.stored_rows) if checkpoints else []
        marks = train_state.counters.best_step, train_state.counters.unmet
        keeps_best = train_state.best is not None and _marks_of_best(folder) == marks
        best = [folder.best] if folder.best.exists() and not keeps_best else []
        for path in [*rows, *policies, *best, *checkpoints]:
            path.rename(folder.place_aside(path))
    if checkpoints:
        log.warning("What came after step %s is now in %s.", f"{step:,}", folder.aside)
    if train_state.best is not None and not keeps_best:
        metadata.write_policy(folder.best, train_state.best, *marks)


def _marks_of_best(folder: RunFolder) -> tuple[int, list[str]] | None:
    try:
        header = storage.read(folder.best).header
        return header["step"], header.get("unmet", [])
    except storage.DamagedError:
        return None
