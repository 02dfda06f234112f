"""The buffer that an algorithm asks for, filled from stored experience if the run names some."""

import logging
from collections.abc import Iterator
from pathlib import Path

from covey.buffers import parl, segments
from covey.buffers.protocol import Buffer
from covey.buffers.queue import Queue
from covey.buffers.replay import Replay
from covey.buffers.ring import Columns
from covey.errors import UsageError
from covey.rollout import Fresh
from covey.runs.blueprint import Blueprint
from covey.runs.folder import RunFolder
from covey.runs.run import latest_checkpoint

log = logging.getLogger("covey")


def make_buffer(blueprint: Blueprint, replay_from: str | None = None) -> Buffer:
    algorithm, spec = blueprint.algorithm, blueprint.spaces.spec
    wanted = algorithm.data()
    if isinstance(wanted, Fresh):
        if replay_from is not None:
            raise UsageError(
                "--replay-from needs an algorithm that learns from replay, such as sac."
            )
        return Queue(wanted)
    replay = Replay(wanted, spec, algorithm.envs, algorithm.rollout_length)
    if replay_from is not None:
        path = Path(replay_from).expanduser()
        if not path.exists():
            raise UsageError(f"--replay-from {path} does not exist.")
        if path.is_dir():
            replay.preload(_rows_of_run(RunFolder.existing(path), blueprint, wanted.capacity))
        elif spec.team:
            raise UsageError(f"{path} is no run folder, and a PARL file holds only one agent.")
        else:
            replay.preload(parl.read(path, spec, wanted.capacity))
        if replay.ring.end >= wanted.capacity:
            log.warning("%s fills --replay-capacity, so only its newest rows are kept.", path)
    return replay


def _rows_of_run(folder: RunFolder, ours: Blueprint, capacity: int) -> Iterator[Columns]:
    header = latest_checkpoint(folder).header
    if difference := Blueprint.from_header(header).spaces.mismatch(ours.spaces):
        raise UsageError(
            f"--replay-from {folder.path} does not fit this environment: {difference}."
        )
    saved = header["buffer"]
    if not saved.get("segments"):
        raise UsageError(
            f"{folder.path} has stored no replay. It is a run of {header['algorithm']}."
        )
    oldest = max(saved["oldest"], saved["end"] - capacity)
    return segments.read(folder.replay, saved["segments"], oldest)
