"""`train` and `resume`: from a call's arguments to a run folder that is ready to be trained."""

import logging
import os
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, overload

from covey import imports, storage
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm
from covey.cluster.crew import Cluster
from covey.errors import UsageError
from covey.imports import Reference
from covey.options import refuse_unknown
from covey.runs import checkpoints
from covey.runs.blueprint import Blueprint, opponents_from
from covey.runs.config import Config, pick
from covey.runs.folder import RunFolder, versions
from covey.runs.run import Run, given_again
from covey.runs.series import Runs, read_members, standing
from covey.runs.settings import Call, Changes, Destination, Settings
from covey.runs.snapshot import Snapshot
from covey.training import assembly, series
from covey.training.beginning import first_snapshot, make_buffer
from covey.training.clock import Clock
from covey.training.monitor import Callback
from covey.training.preparation import Prepared, prepare

log = logging.getLogger("covey")


@overload
def train(algorithm: Algorithm | str, env: Reference, *, seeds: int, **options: Any) -> Runs: ...
@overload
def train(algorithm: Algorithm | str, env: Reference, **options: Any) -> Run: ...
def train(
    algorithm: Algorithm | str, env: Reference, *, callback: Callback | None = None, **options: Any
) -> Run | Runs:
    """Train a policy in a new run folder, or with `seeds` so many side by side.

    `algorithm` is an object such as `covey.PPO(gamma=0.995)`, or a name such as "ppo". `env` is
    a Gymnasium id, a `module:name`, or any callable that builds the environment. `options` are
    those of `covey train`, hyperparameters included. `callback(record, run)` sees each metrics
    record, and stops that run by returning False.
    """
    clock = Clock()
    config = Config.parse({"algorithm": algorithm, "env": env, **options})
    call, where = pick(Call, options), pick(Destination, options)
    if where.out is not None:
        RunFolder(where.out).refuse_overwriting()
    with _cluster(call, config.settings) as cluster:
        prepared = prepare(config, call, cluster=cluster, seeds=where.seeds)
        snapshot = first_snapshot(prepared)
        label = f"{imports.name_of(env).rpartition(':')[2]}-{registry.name_of(config.algorithm)}"
        folder = RunFolder.reserve(label) if where.out is None else RunFolder(where.out)
        with folder.locked():
            if where.seeds:
                del snapshot  # it showed that one can be made; each seed has its own
                members = series.create(folder, prepared, where.seeds)
                return series.Conductor(members, prepared, call, callback, clock).run(folder)
            folder.create(prepared.config)
            return assembly.run(folder, prepared, snapshot, call, callback, clock)


def resume(
    run: str | os.PathLike[str], *, callback: Callback | None = None, **options: Any
) -> Run | Runs:
    """Continue a run from its latest checkpoint, to the weights that it would have reached.

    Given a folder of seeds, it continues those that are unfinished. `steps` is the new total.
    `workers`, `cluster`, `device`, `target_return`, `time_limit` and `quiet` are as in `train`,
    and are not inherited. Pass `env`, `wrapper`, `reward`, `algorithm` or `network` again if it
    had no import path.
    """
    clock = Clock()
    given_again(options.pop("algorithm", None), options.pop("network", None))
    refuse_unknown(options, [*Changes.model_fields, *Call.model_fields])
    changes, call = pick(Changes, options), pick(Call, options)
    if RunFolder(run).seeds.is_file():
        return _resume_series(RunFolder(run), changes, call, callback, clock)
    folder = RunFolder.existing(run)
    with folder.locked():
        config = _changed(before := folder.read_config(), changes)
        with _cluster(call, config.settings) as cluster:
            prepared = _prepared_again(folder, config, call, cluster)
            restored = checkpoints.latest(
                folder, lambda stored: _restored(stored, prepared, folder)
            )
            snapshot = restored or first_snapshot(prepared)
            _refuse_fewer_steps(folder, before, config, snapshot.ledger.steps)
            _note_other_versions(folder)
            if config != before:
                folder.write_config(prepared.config)
            checkpoints.roll_back(folder, snapshot, prepared.blueprint)
            return assembly.run(folder, prepared, snapshot, call, callback, clock)


def _resume_series(
    parent: RunFolder, changes: Changes, call: Call, callback: Callback | None, clock: Clock
) -> Runs:
    with parent.locked():
        members = read_members(parent)
        changed = {}
        for folder in members.values():
            config = _changed(before := folder.read_config(), changes)
            _refuse_fewer_steps(folder, before, config, standing(folder).steps)
            if config != before:
                changed[folder] = config
        with _cluster(call, config.settings) as cluster:
            prepared = _prepared_again(folder, config, call, cluster, len(members))
            for folder, config in changed.items():
                folder.write_config(config)
            return series.Conductor(members, prepared, call, callback, clock).run(parent)


def _cluster(call: Call, settings: Settings) -> AbstractContextManager[Cluster | None]:
    return closing(Cluster(call.cluster, settings.ship)) if call.cluster else nullcontext()


def _changed(config: Config, changes: Changes) -> Config:
    algorithm, settings = config
    return Config(algorithm, settings.model_copy(update={k: v for k, v in changes if v}))


def _prepared_again(
    folder: RunFolder, config: Config, call: Call, cluster: Cluster | None, seeds: int | None = None
) -> Prepared:
    opponents = checkpoints.latest(folder, opponents_from) if config.settings.opponent else None
    with folder.finding_user_code():
        return prepare(config, call, opponents, cluster, seeds)


def _refuse_fewer_steps(folder: RunFolder, before: Config, config: Config, taken: int) -> None:
    if config.settings.steps < min(before.settings.steps, taken):
        raise UsageError(
            f"--steps is the new total, and {folder.path} has already taken {taken:,}."
        )


def _restored(stored: storage.Stored, prepared: Prepared, folder: RunFolder) -> Snapshot:
    then, now = Blueprint.from_header(stored.header), prepared.blueprint
    if difference := then.spaces.mismatch(now.spaces):
        raise UsageError(f"The run does not fit this environment any more: {difference}.")
    old, new = then.algorithm.model_dump(), now.algorithm.model_dump()
    if changed := [f"{name} was {old[name]}" for name in old if old[name] != new.get(name)]:
        raise UsageError(
            f"config.yaml has been changed since the checkpoint: {', '.join(changed)}. Change it"
            " back, or start a new run from this one's networks with --init-from."
        )
    return Snapshot.from_stored(stored, now, make_buffer(now), folder.replay)


def _note_other_versions(folder: RunFolder) -> None:
    then, now = folder.read_origin().get("versions", {}), versions()
    if changed := [
        f"{name} {then[name]}" for name in now if then.get(name, now[name]) != now[name]
    ]:
        log.warning("The run began with %s, so rounding may now differ.", ", ".join(changed))
