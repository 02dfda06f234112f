"""`train` and `resume`: from a call's arguments to a run folder that is ready to be trained."""

import functools
import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, overload

from covey.algorithms import registry
from covey.algorithms.protocol import AnAlgorithm
from covey.cluster.pool import Cluster
from covey.errors import LateUsageError, UsageError
from covey.experiments import search, seeds, sweep
from covey.experiments.search import Search
from covey.options import Mark, Replaceable, marked, noted
from covey.runs import changes, checkpoints, edits
from covey.runs.config import parse_config, pick, replacing
from covey.runs.folder import RunFolder, versions
from covey.runs.metadata import Metadata, opponents_from
from covey.runs.multi_seed import Runs, read_members, standing
from covey.runs.run import Run, controller_named, given_again
from covey.runs.settings import Call, Config
from covey.runs.train_state import TrainState
from covey.system import imports, storage
from covey.training import loop
from covey.training.clock import Clock
from covey.training.monitor import Callback, Session
from covey.training.setup import Setup, choices, cluster_for, set_up
from covey.training.signals import Interruptions
from covey.training.stages import Stages, rescored, with_other_rewards
from covey.training.warm_start import initial_state, make_buffer, with_source_defaults

log = logging.getLogger("covey")


@overload
def train(algorithm: AnAlgorithm | str, env: Any = None, *, seeds: int, **options: Any) -> Runs: ...
@overload
def train(algorithm: AnAlgorithm | str, env: Any = None, **options: Any) -> Run: ...
def train(
    algorithm: AnAlgorithm | str,
    env: Any = None,
    *,
    callback: Callback | None = None,
    **options: Any,
) -> Run | Runs:
    """Train a policy in a new run folder, or with `seeds` so many side by side.

    `algorithm` is an object such as `covey.PPO(gamma=0.995)`, or a name such as "ppo". `env` is
    a Gymnasium id, a `module:name`, any callable that builds the environment, or an environment
    object, which is then the only copy. With a `dataset` it may be left out.
    `options` are those of `covey train`, hyperparameters
    included. `callback(record, run)` sees each metrics record, and stops that run by returning
    False.
    """
    clock = Clock()
    with Interruptions() as interruptions, ExitStack() as stack:
        with interruptions.allowed():
            imports.forget_edited_files()
            config = parse_config({"algorithm": algorithm, "env": env, **options})
            call = pick(Call, options)
            if call.out is not None:
                RunFolder(call.out).refuse_overwriting()
            cluster = cluster_for(call, config, stack)
            setup = set_up(with_source_defaults(config), call, cluster=cluster, seeds=call.seeds)
            setup = setup._replace(choices=choices(config.algorithm, setup.config.algorithm))
            state = initial_state(setup)
            stages = Stages(
                setup.config,
                setup,
                0,
                lambda then: set_up(
                    then, call, setup.metadata.opponents, cluster, call.seeds, 0, False
                ),
            )
        session = Session(call, callback, clock, interruptions)
        source = Path(config.dataset or "").name if env is None else imports.name_of(env)
        label = f"{source.rpartition(':')[2]}-{registry.name_of(config.algorithm)}"
        folder = RunFolder.reserve(label) if call.out is None else RunFolder(call.out)
        is_new = call.out is None or not folder.root.exists()
        with folder.locked():
            if call.seeds:
                del state  # it showed that one can be made; each seed has its own
                setup = sweep.mapped(setup, call, call.seeds)
                members = seeds.create(folder, setup, call.seeds)
                with _after_changes():
                    return seeds.train(folder, members, setup, session, ())
            folder.create(setup.config, setup.processor.description)
            try:
                with _after_changes(loop.NothingLearnedError):
                    return stages.train(folder, state, session)
            except loop.NothingLearnedError as error:
                mistake = UsageError(str(error))
        folder.remove_unused(and_itself=is_new)
        raise mistake


def resume(
    run: str | os.PathLike[str], *, callback: Callback | None = None, **options: Any
) -> Run | Runs | Search:
    """Continue a run from its latest checkpoint, to the weights that it would have reached.

    Given a folder of seeds, it continues those that are unfinished; given a search, it goes on
    with that, to `trials` if given. `steps` is the new total. Numbers such as `learning_rate`,
    `env_arg` and the evaluation's settings change the run from its present step on.
    `workers`, `cluster`, `device`, `target_return`, `time_limit` and `quiet` are as in `train`,
    and are not inherited. Pass `env`, `wrapper`, `reward`, `algorithm` or `network` again if it
    had no import path.
    """
    if RunFolder(run).search.is_file():
        return search.resume(RunFolder(run), options)
    return resume_numbered(run, callback, 0, options.keys(), options)


def resume_numbered(
    run: str | os.PathLike[str],
    callback: Callback | None,
    first_index: int,
    given: Collection[str],
    options: dict[str, Any],
) -> Run | Runs:
    """`resume`, with `--env-index` counting from that number. The user has `given` some options."""
    clock = Clock()
    with Interruptions() as interruptions, ExitStack() as stack:
        imports.forget_edited_files()
        given_again(run, options.pop("algorithm", None), options.pop("network", None))
        known = [
            *noted(Config, Replaceable),
            *Call.model_fields.keys() - marked(Call, Mark.NEW_RUN),
        ]
        replaced = _replacements(options)
        call = pick(Call, {k: options[k] for k in known if k in options})
        new = {k: value for k, value in options.items() if k not in known and value is not None}
        session = Session(call, callback, clock, interruptions)
        if RunFolder(run).seeds.is_file():
            return _resume_seeds(RunFolder(run), replaced, new, session, stack)
        folder = RunFolder.existing(run)
        stack.enter_context(folder.locked())
        with interruptions.allowed():
            checkpoints.refuse_results_without_checkpoint(folder)
            config = replacing(before := folder.read_config(), replaced, call)
            if new:  # refused before the slower work
                changes.with_change(config, standing(folder).steps, before.steps, new)
            cluster = cluster_for(call, config, stack)
            set_up_again = functools.partial(
                _set_up_again, folder, call=call, cluster=cluster, first_index=first_index
            )
            setup, state = _latest_state(folder, config, set_up_again)
            _refuse_fewer_steps(folder, before, config, state.counters.steps)
            if state.counters.to_record and setup.teacher is None:
                controller_named(config.init_from)  # which says why it cannot be found
            if new:
                _refuse_change_at_end(folder, config, state.counters.steps)
                config = changes.with_change(config, state.counters.steps, before.steps, new)
            setup = setup._replace(
                config=setup.config.model_copy(update={"changes": config.changes})
            )
            stages = Stages(config, setup, state.counters.changes, set_up_again)
            edited = edits.review(state.settings, setup.recorded, given)
            if not edited.isdisjoint(marked(Config, Mark.SCORED)):
                state = rescored(state)
            if not edited.isdisjoint(marked(Config, Mark.LEARNED_FROM)) and config.format >= 3:
                state = with_other_rewards(state, setup)
            _note_other_machine(folder, setup)
        with _after_changes():
            if config != before:
                folder.write_config(config.model_copy(update={"dataset": setup.config.dataset}))
            checkpoints.roll_back(folder, state, setup.metadata)
            return stages.train(folder, state, session)


def _resume_seeds(
    parent: RunFolder,
    replaced: dict[str, Any],
    new: dict[str, Any],
    session: Session,
    stack: ExitStack,
) -> Runs:
    stack.enter_context(parent.locked())
    with session.interruptions.allowed():
        members, changed = read_members(parent), {}
        for folder in members.values():
            checkpoints.refuse_results_without_checkpoint(folder)
            config = replacing(before := folder.read_config(), replaced, session.call)
            _refuse_fewer_steps(folder, before, config, taken := standing(folder).steps)
            if new:
                config = changes.with_change(config, taken, before.steps, new)
                _refuse_change_at_end(folder, config, taken)
            if config != before:
                changed[folder] = config
        cluster = cluster_for(session.call, config, stack)
        set_up_again = functools.partial(
            _set_up_again, folder, call=session.call, cluster=cluster, seeds=len(members)
        )
        Stages(config, setup := set_up_again(config), 0, set_up_again)
    with _after_changes():
        for folder, config in changed.items():
            folder.write_config(config)
        return seeds.train(parent, members, setup, session, replaced.keys())


@contextmanager
def _after_changes(*undone: type[UsageError]) -> Iterator[None]:
    """Exit status 2 promises that nothing has changed."""
    try:
        yield
    except undone:
        raise
    except UsageError as error:
        raise LateUsageError(str(error)) from error


def _replacements(options: dict[str, Any]) -> dict[str, Any]:
    given = {
        name: options[name] for name in noted(Config, Replaceable) if options.get(name) is not None
    }
    validated = pick(Config, {"algorithm": None, "env": ""} | given)
    return {name: value for name, value in validated if name in given and value}


def _set_up_again(
    folder: RunFolder,
    config: Config,
    call: Call,
    cluster: Cluster | None,
    seeds: int | None = None,
    first_index: int = 0,
) -> Setup:
    opponents = checkpoints.latest(folder, opponents_from) if config.opponent else None
    with folder.finding_user_code():
        return set_up(config, call, opponents, cluster, seeds, first_index, is_new=False)


def _refuse_fewer_steps(folder: RunFolder, before: Config, config: Config, taken: int) -> None:
    if config.steps < min(before.steps, taken):
        raise UsageError(
            f"--steps is the new total, and {folder.path} has already taken {taken:,}."
        )


def _refuse_change_at_end(folder: RunFolder, config: Config, taken: int) -> None:
    if taken >= config.steps:
        raise UsageError(
            f"{folder.path} has no steps left to apply a change to. Raise --steps too."
        )


def _latest_state(
    folder: RunFolder, config: Config, set_up_again: Callable[[Config], Setup]
) -> tuple[Setup, TrainState]:
    stage = functools.cache(lambda count: set_up_again(changes.after(config, count)))

    def restored(stored: storage.Stored) -> tuple[Setup, TrainState]:
        setup = stage(stored.header["ledger"].get("changes", 0))
        then, now = Metadata.from_header(stored.header), setup.metadata
        if difference := then.spaces.mismatch(now.spaces):
            raise UsageError(f"The run does not fit this environment any more: {difference}.")
        edits.refuse_other_hyperparameters(then, now)
        expected = now.expecting(then)
        return setup, TrainState.from_stored(stored, expected, make_buffer(setup), folder.replay)

    try:
        return checkpoints.latest(folder, restored) or (stage(0), initial_state(stage(0)))
    except storage.DamagedError as error:
        raise UsageError(
            f"{error}\nNo checkpoint is whole, so the run cannot be resumed."
            f" {folder.how_to_salvage}"
        ) from None


def _note_other_machine(folder: RunFolder, setup: Setup) -> None:
    origin, device = folder.read_origin(), setup.processor.description
    then, now = origin.get("versions", {}), versions()
    changed = [f"{name} {then[name]}" for name in now if then.get(name, now[name]) != now[name]]
    if origin.get("device", device) != device:
        changed.append(f"its learner on the {origin['device']}")
    if changed:
        log.warning("The run began with %s, so rounding may now differ.", ", ".join(changed))
