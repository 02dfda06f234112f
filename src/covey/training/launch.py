"""`train` and `resume`: from a call's arguments to a run folder that is ready to be trained."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, overload

from covey import imports, storage
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm
from covey.cluster.crew import Cluster
from covey.errors import LateUsageError, UsageError
from covey.options import refuse_unknown
from covey.runs import checkpoints, edits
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
from covey.training.monitor import Callback, Session
from covey.training.preparation import Prepared, prepare
from covey.training.signals import Interruptions

log = logging.getLogger("covey")


@overload
def train(algorithm: Algorithm | str, env: Any, *, seeds: int, **options: Any) -> Runs: ...
@overload
def train(algorithm: Algorithm | str, env: Any, **options: Any) -> Run: ...
def train(
    algorithm: Algorithm | str, env: Any, *, callback: Callback | None = None, **options: Any
) -> Run | Runs:
    """Train a policy in a new run folder, or with `seeds` so many side by side.

    `algorithm` is an object such as `covey.PPO(gamma=0.995)`, or a name such as "ppo". `env` is
    a Gymnasium id, a `module:name`, any callable that builds the environment, or an environment
    object, which is then the only copy. `options` are those of `covey train`, hyperparameters
    included. `callback(record, run)` sees each metrics record, and stops that run by returning
    False.
    """
    clock = Clock()
    with Interruptions() as interruptions, ExitStack() as stack:
        with interruptions.allowed():
            imports.forget_edited_files()
            config = Config.parse({"algorithm": algorithm, "env": env, **options})
            call, where = pick(Call, options), pick(Destination, options)
            if where.out is not None:
                RunFolder(where.out).refuse_overwriting()
            cluster = _cluster(call, config.settings, stack)
            prepared = prepare(config, call, cluster=cluster, seeds=where.seeds)
            snapshot = first_snapshot(prepared)
        session = Session(call, callback, clock, interruptions)
        label = f"{imports.name_of(env).rpartition(':')[2]}-{registry.name_of(config.algorithm)}"
        folder = RunFolder.reserve(label) if where.out is None else RunFolder(where.out)
        is_new = where.out is None or not folder.root.exists()
        with folder.locked():
            if where.seeds:
                del snapshot  # it showed that one can be made; each seed has its own
                members = series.create(folder, prepared, where.seeds)
                with _after_changes():
                    return series.Conductor(members, prepared, session).run(folder)
            folder.create(prepared.config, prepared.processor.device.device_kind)
            try:
                with _after_changes():
                    return assembly.run(folder, prepared, snapshot, session)
            except LateUsageError as error:
                if snapshot.ledger.rounds:
                    raise
                mistake = UsageError(str(error))
        folder.remove_unused(and_itself=is_new)
        raise mistake


def resume(
    run: str | os.PathLike[str], *, callback: Callback | None = None, **options: Any
) -> Run | Runs:
    """Continue a run from its latest checkpoint, to the weights that it would have reached.

    Given a folder of seeds, it continues those that are unfinished. `steps` is the new total.
    `workers`, `cluster`, `device`, `target_return`, `time_limit` and `quiet` are as in `train`,
    and are not inherited. Pass `env`, `wrapper`, `reward`, `algorithm` or `network` again if it
    had no import path.
    """
    return resume_numbered(run, callback, 0, options)


def resume_numbered(
    run: str | os.PathLike[str],
    callback: Callback | None,
    first_index: int,
    options: dict[str, Any],
) -> Run | Runs:
    """`resume`, with `--env-index` counting from that number."""
    clock = Clock()
    with Interruptions() as interruptions, ExitStack() as stack:
        imports.forget_edited_files()
        given_again(run, options.pop("algorithm", None), options.pop("network", None))
        refuse_unknown(options, [*Changes.model_fields, *Call.model_fields])
        changes, call = pick(Changes, options), pick(Call, options)
        session = Session(call, callback, clock, interruptions)
        if RunFolder(run).seeds.is_file():
            return _resume_series(RunFolder(run), changes, session, stack)
        folder = RunFolder.existing(run)
        stack.enter_context(folder.locked())
        with interruptions.allowed():
            checkpoints.refuse_results_without_checkpoint(folder)
            config = _changed(before := folder.read_config(), changes)
            cluster = _cluster(call, config.settings, stack)
            prepared = _prepared_again(folder, config, call, cluster, first_index=first_index)
            snapshot = _latest_snapshot(folder, prepared)
            _refuse_fewer_steps(folder, before, config, snapshot.ledger.steps)
            given = [name for name, value in changes if value]
            if edits.review(snapshot.settings, edits.recorded(prepared.config), given):
                snapshot.best = snapshot.ledger.best_score = None
            _note_other_machine(folder, prepared)
        with _after_changes():
            if config != before:
                folder.write_config(prepared.config)
            checkpoints.roll_back(folder, snapshot, prepared.blueprint)
            return assembly.run(folder, prepared, snapshot, session)


def _resume_series(parent: RunFolder, changes: Changes, session: Session, stack: ExitStack) -> Runs:
    stack.enter_context(parent.locked())
    with session.interruptions.allowed():
        members, changed = read_members(parent), {}
        for folder in members.values():
            checkpoints.refuse_results_without_checkpoint(folder)
            config = _changed(before := folder.read_config(), changes)
            _refuse_fewer_steps(folder, before, config, standing(folder).steps)
            if config != before:
                changed[folder] = config
        cluster = _cluster(session.call, config.settings, stack)
        prepared = _prepared_again(folder, config, session.call, cluster, len(members))
    with _after_changes():
        for folder, config in changed.items():
            folder.write_config(config)
        return series.Conductor(members, prepared, session).run(parent)


@contextmanager
def _after_changes() -> Iterator[None]:
    """Exit status 2 promises that nothing has changed."""
    try:
        yield
    except UsageError as error:
        raise LateUsageError(str(error)) from error


def _cluster(call: Call, settings: Settings, stack: ExitStack) -> Cluster | None:
    if not call.cluster:
        return None
    return stack.enter_context(closing(Cluster(call.cluster, settings.ship)))


def _changed(config: Config, changes: Changes) -> Config:
    algorithm, settings = config
    return Config(algorithm, settings.model_copy(update={k: v for k, v in changes if v}))


def _prepared_again(
    folder: RunFolder,
    config: Config,
    call: Call,
    cluster: Cluster | None,
    seeds: int | None = None,
    first_index: int = 0,
) -> Prepared:
    opponents = checkpoints.latest(folder, opponents_from) if config.settings.opponent else None
    with folder.finding_user_code():
        return prepare(config, call, opponents, cluster, seeds, first_index)


def _refuse_fewer_steps(folder: RunFolder, before: Config, config: Config, taken: int) -> None:
    if config.settings.steps < min(before.settings.steps, taken):
        raise UsageError(
            f"--steps is the new total, and {folder.path} has already taken {taken:,}."
        )


def _latest_snapshot(folder: RunFolder, prepared: Prepared) -> Snapshot:
    def restored(stored: storage.Stored) -> Snapshot:
        then, now = Blueprint.from_header(stored.header), prepared.blueprint
        if difference := then.spaces.mismatch(now.spaces):
            raise UsageError(f"The run does not fit this environment any more: {difference}.")
        edits.refuse_other_hyperparameters(then, now)
        expected = now._replace(signature=then.signature)
        return Snapshot.from_stored(stored, expected, make_buffer(now), folder.replay)

    try:
        return checkpoints.latest(folder, restored) or first_snapshot(prepared)
    except storage.DamagedError as error:
        raise UsageError(
            f"{error}\nNo checkpoint is whole, so the run cannot be resumed."
            f" {folder.how_to_salvage}"
        ) from None


def _note_other_machine(folder: RunFolder, prepared: Prepared) -> None:
    origin, device = folder.read_origin(), prepared.processor.device.device_kind
    then, now = origin.get("versions", {}), versions()
    changed = [f"{name} {then[name]}" for name in now if then.get(name, now[name]) != now[name]]
    if origin.get("device", device) != device:
        changed.append(f"its learner on the {origin['device']}")
    if changed:
        log.warning("The run began with %s, so rounding may now differ.", ", ".join(changed))
