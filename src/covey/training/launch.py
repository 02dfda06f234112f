"""`train` and `resume`: put a run's parts together, and take them apart however it ends."""

import logging
import os
from contextlib import ExitStack, closing
from typing import Any

from covey import imports, storage
from covey.acting.pool import Pool
from covey.acting.workers import Inline, Processes
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm
from covey.errors import UsageError
from covey.imports import Reference
from covey.options import refuse_unknown
from covey.runs import checkpoints
from covey.runs.blueprint import Blueprint, opponents_from
from covey.runs.config import Config, pick
from covey.runs.folder import RunFolder, versions
from covey.runs.metrics import MetricsLog
from covey.runs.run import Run
from covey.runs.settings import Call, Changes, Destination
from covey.runs.snapshot import Snapshot
from covey.training.buffering import make_buffer
from covey.training.clock import Clock
from covey.training.display import Display
from covey.training.examiner import Examiner
from covey.training.learner import Learner
from covey.training.loop import Loop
from covey.training.monitor import Callback, Monitor
from covey.training.preparation import Prepared, first_snapshot, prepare
from covey.training.signals import Interruptions

log = logging.getLogger("covey")


def train(
    algorithm: Algorithm | str, env: Reference, *, callback: Callback | None = None, **options: Any
) -> Run:
    """Train a policy in a new run folder.

    `algorithm` is an object such as `covey.PPO(gamma=0.995)`, or a name such as "ppo". `env` is
    a Gymnasium id, a `module:name`, or any callable that builds the environment. `options` are
    those of `covey train`, hyperparameters included. `callback(record, run)` sees each metrics
    record, and stops the run by returning False.
    """
    clock = Clock()
    config = Config.parse({"algorithm": algorithm, "env": env, **options})
    call, out = pick(Call, options), pick(Destination, options).out
    if out is not None:
        RunFolder(out).refuse_overwriting()
    prepared = prepare(config, call)
    snapshot = first_snapshot(prepared)
    label = f"{imports.name_of(env).rpartition(':')[2]}-{registry.name_of(config.algorithm)}"
    folder = RunFolder.reserve(label) if out is None else RunFolder(out)
    with folder.locked():
        folder.create(prepared.config)
        return _train(folder, prepared, snapshot, call, callback, clock)


def resume(run: str | os.PathLike[str], *, callback: Callback | None = None, **options: Any) -> Run:
    """Continue a run from its latest checkpoint, to the weights that it would have reached.

    `steps` is the new total. `workers`, `device`, `target_return`, `time_limit` and `quiet` are
    as in `train`, and are not inherited. Pass `env`, `wrapper` or `reward` again if it had no
    import path.
    """
    clock = Clock()
    refuse_unknown(options, [*Changes.model_fields, *Call.model_fields])
    changes, call = pick(Changes, options), pick(Call, options)
    folder = RunFolder.existing(run)
    with folder.locked():
        algorithm, before = folder.read_config()
        settings = before.model_copy(update={name: value for name, value in changes if value})
        opponents = checkpoints.latest(folder, opponents_from) if settings.opponent else None
        with folder.finding_user_code():
            prepared = prepare(Config(algorithm, settings), call, opponents)
        restored = checkpoints.latest(folder, lambda stored: _restored(stored, prepared, folder))
        snapshot = restored or first_snapshot(prepared)
        if settings.steps < min(before.steps, snapshot.ledger.steps):
            raise UsageError(
                f"--steps is the new total, and {folder.path} has already taken"
                f" {snapshot.ledger.steps:,}."
            )
        _note_other_versions(folder)
        if settings != before:
            folder.write_config(prepared.config)
        checkpoints.roll_back(folder, snapshot, prepared.blueprint)
        return _train(folder, prepared, snapshot, call, callback, clock)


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


def _train(
    folder: RunFolder,
    prepared: Prepared,
    snapshot: Snapshot,
    call: Call,
    callback: Callback | None,
    clock: Clock,
) -> Run:
    (algorithm, settings), ledger = prepared.config, snapshot.ledger
    plan, workers = prepared.plan, prepared.workers
    display = Display(settings.steps, ledger, clock, call.quiet)
    display.say(_opening(prepared, folder, ledger.steps))
    with ExitStack() as stack:
        interruptions = stack.enter_context(Interruptions())
        crew = stack.enter_context(closing(Processes(plan, workers) if workers else Inline(plan)))
        pool = Pool(plan, crew, snapshot.positions, algorithm.data().arrival_order)
        metrics = stack.enter_context(closing(MetricsLog(folder, ledger.logged_step)))
        monitor = Monitor(
            settings=settings,
            call=call,
            callback=callback,
            folder=folder,
            blueprint=prepared.blueprint,
            snapshot=snapshot,
            examiner=Examiner(prepared, snapshot, pool, folder.best),
            metrics=metrics,
            display=display,
            clock=clock,
            interruptions=interruptions,
        )
        team = prepared.blueprint.spaces.spec.team
        learner = Learner(algorithm, snapshot.state, prepared.device, team.names if team else ())
        loop = Loop(settings, snapshot, pool, learner, monitor)
        if not ledger.rounds:
            monitor.checkpoint()
        try:
            with display:
                reason = loop.run(prepared.blueprint.example(snapshot.policies[0]))
        except BaseException as error:
            if loop.whole:
                monitor.checkpoint()
                if isinstance(error, Exception):
                    display.say_saved(folder)
                else:
                    display.conclude("Interrupted", folder)
            raise
        monitor.checkpoint()
        display.conclude(reason, folder)
    return monitor.run


def _opening(prepared: Prepared, folder: RunFolder, steps: int) -> str:
    plan, workers = prepared.plan, prepared.workers
    hosts = f"on {workers} worker{'s' * (workers > 1)}" if workers else "in this process"
    return (
        f"{f'Resuming at step {steps:,}' if steps else 'Training'}:"
        f" {registry.name_of(prepared.config.algorithm)} on {plan.train_env.name},"
        f" {plan.envs} environment{'s' * (plan.envs > 1)} {hosts},"
        f" learning on the {prepared.device.platform.upper()}, into {folder.path}"
    )
