"""What a run begins with: new networks and an empty buffer, or those of another run."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey import seeds, storage
from covey.algorithms import registry
from covey.algorithms.protocol import Progress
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
from covey.runs.snapshot import Snapshot
from covey.seeds import Purpose
from covey.training.preparation import Prepared

log = logging.getLogger("covey")


def first_snapshot(prepared: Prepared) -> Snapshot:
    algorithm, settings = prepared.config
    rng = seeds.generator(settings.seed, Purpose.NETWORKS)
    state = algorithm.init(prepared.blueprint.spaces.spec, rng)
    if settings.init_from is not None:
        state = replace(
            state, model=_inherited(state.model, settings.init_from, prepared.blueprint)
        )
    buffer = make_buffer(prepared.blueprint, settings.replay_from)
    policy = algorithm.policy(
        state, Progress(np.float32(0), warming_up=np.bool_(buffer.warming_up))
    )
    return Snapshot(state, [policy] * (algorithm.data().lag + 1), [None] * algorithm.envs, buffer)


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


def _inherited(model: Any, run: str, ours: Blueprint) -> Any:
    """The networks and statistics of another run's latest checkpoint."""
    stored = latest_checkpoint(RunFolder.existing(run))
    theirs = Blueprint.from_header(stored.header)
    if difference := theirs.spaces.mismatch(ours.spaces):
        raise UsageError(f"--init-from {run} does not fit this environment: {difference}.")
    template = theirs.algorithm.init(ours.spaces.spec, np.random.default_rng(0)).model
    if _outline(template) != _outline(model):
        old, new = (
            {"algorithm": registry.name_of(each.algorithm)} | each.algorithm.model_dump()
            for each in (theirs, ours)
        )
        differing = (f"{k}: {v}" for k, v in old.items() if k in new and new[k] != v)
        raise UsageError(
            f"--init-from {run} has other networks. Its settings differ in: {'; '.join(differing)}."
        )
    return storage.filled("state/model", model, stored.arrays)


def _outline(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]
