"""A run's environments: what a first copy shows, and how many copies there may be."""

import logging
import sys
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from covey.algorithms.protocol import AnAlgorithm
from covey.envs.probing import faults, probe, sides, sizes
from covey.envs.remote import simulator
from covey.envs.sources import datasets, variation
from covey.envs.sources.copies import SideEffects
from covey.envs.sources.factory import EnvFactory
from covey.envs.sources.finding import is_instance
from covey.envs.sources.vector import is_batched
from covey.envs.spaces import masks
from covey.envs.spaces.entities import spaces_for
from covey.envs.spaces.translation import Spaces, View
from covey.envs.stepping.checked_env import checked_env
from covey.errors import UsageError
from covey.experience import OnPolicy
from covey.options import flag
from covey.processes.children import in_process
from covey.runs.config import env_factory
from covey.runs.settings import Call, Config
from covey.system import imports
from covey.training.criteria import Criteria

_LEAST_LENGTH = 32  # of a rollout that is shortened for many environments
_POINTS = 8  # of a range of --vary, at least, that the default environments take

log = logging.getLogger("covey")


class SharingError(UsageError):
    """The copies share something that processes of their own would not."""


class Environments(NamedTuple):
    train: EnvFactory
    evaluation: EnvFactory  # the same object, if it builds the same
    description: probe.Description  # with evaluation's episode limit
    sides: dict[str, tuple[str, ...]]


def for_one_object(config: Config, call: Call, seeds: int | None) -> Config:
    """An environment object is one copy, in this process, and has been built already.

    Simulators that connect are served here too, and are as many as `--envs` says.
    """
    if simulator.is_foreign(config.env, simulator.LISTEN):
        if seeds:
            raise UsageError("Runs side by side cannot share a port. Train each seed by itself.")
        envs = config.algorithm.envs if "envs" in config.algorithm.model_fields_set else 1
        return config.model_copy(update={"env_copies": config.env_copies or envs})
    if not is_instance(config.env):
        return config
    if is_batched(config.env):
        raise UsageError(
            "Training and evaluation each need a vector environment of their own. Pass a function"
            " that builds one; if it has a parameter num_envs, it is told how many copies."
        )
    given = dict(config) | dict(call) | {"seeds": seeds}
    given["env_copies"] = config.env_copies not in (None, 1)
    for name in (
        "workers",
        "cluster",
        "seeds",
        "env_arg",
        "eval_env_arg",
        "vary",
        "env_index",
        "env_copies",
    ):
        if given[name]:
            raise UsageError(
                f"An environment object is one copy in this process, so {name} ({flag(name)})"
                " cannot apply. For that, pass the id, the class or a function that builds it."
            )
    return config.model_copy(update={"env_copies": 1})


def examined(config: Config, first_index: int) -> Environments:
    algorithm, wish = config.algorithm, config.action_mask
    if wish not in ("auto", "none") and not algorithm.uses_masks:
        raise UsageError(f"--action-mask {wish} cannot apply: {_ignores_masks(algorithm)}")
    view = View(
        frames=config.frame_stack or 0,
        channels=config.image_channels,
        opponents=tuple(config.opponent),
        frozen=config.frozen,
        network=config.network and imports.name_of(config.network),
        action_mask=wish,
        sides=tuple((config.team or {}).values()),
        self_play=config.self_play,
        format=config.format,
        origins=tuple((config.origins or {}).items()),
        critic_only=config.critic_only,
        signals=tuple(dict.fromkeys([*_info_keys(algorithm), *config.limit])),
        entities=config.entities,
        act_on=config.act_on,
        max_entities=config.max_entities or 0,
        max_edges=config.max_edges or 0,
        entity_width=config.entity_width or 0,
        entity_layers=config.entity_layers,
        columns=datasets.columns_of(config.dataset) if config.dataset else "",
    )
    if config.env_index in config.env_arg | config.eval_env_arg | config.vary:
        raise UsageError(f"--env-index sets {config.env_index}, so drop that from --env-arg.")
    for key in config.vary.keys() & config.env_arg.keys():
        raise UsageError(f"--vary sets {key}, so drop that from --env-arg.")
    train, evaluation = (
        replace(
            env_factory(config, evaluation=each).portable(),
            first_index=first_index if config.env_index else 0,  # so runs can share a scan
            team=algorithm.multi_agent,
        )
        for each in (False, True)
    )
    held = {key: x for key, x in config.vary.items() if key not in config.eval_env_arg}
    train, evaluation = train.varying(config.vary), evaluation.varying(held)
    criteria = Criteria.of(dict(config))
    hindsight, logged = algorithm.reads_goals, criteria.logged(config.log_info)
    if hindsight and (config.reward or config.clip_rewards):
        raise UsageError(
            "--hindsight takes rewards from the environment's compute_reward, so --reward and"
            " --clip-rewards cannot apply. Change that method in a --wrapper."
        )
    with in_process(building=True):
        is_open, may_step = config.origins is None and config.format >= 3, config.restore != "reset"
        later = (dict(change).get("env_arg") for change in config.changes)
        view = sizes.with_ordinary_options(
            view, (replace(train, arguments=config.env_arg | each) for each in later if each)
        )
        largest = sizes.settled(train, view, may_step) if config.act_on else None
        view = sizes.sized(view, largest) if largest else view
        found = probe.probe(
            train, view, algorithm.reads_state, config.restore, logged, hindsight, is_open
        )
        if (source := found.spaces.view.action_mask) != "none" and not algorithm.uses_masks:
            raise UsageError(
                f"{train.name} has an action mask in {masks.PLACES[source]}, and"
                f" {_ignores_masks(algorithm)} To send illegal actions, use --action-mask none."
            )
        found.form.refuse(dict(config) | dict(algorithm), train.name)
        if found.spaces.spec.entities:
            largest = largest or sizes.settled(train, view, may_step)
            view = sizes.sized(found.spaces.view, largest)
            found = found._replace(spaces=spaces_for(largest.observation, largest.action, view))
        _refuse_missing_keys(config, criteria, train, found)
        _refuse_unlike_variants(train, found.spaces)
        named = _sides(config, train, found) if config.team is None else config.team
        if found.spaces.spec.agents:
            found = found._replace(spaces=found.spaces.with_sides(tuple(named.values())))  # type: ignore[attr-defined]
            _refuse_unfit_self_play(config, found.spaces)
        if config.eval_env_arg:
            other = probe.probe(
                evaluation,
                view._replace(action_mask=source, signals=(), max_entities=0, max_edges=0),
                restore="reset" if found.restore == "reset" else "replay",
            )
            if difference := found.spaces.mismatch(other.spaces):
                raise UsageError(f"--eval-env-arg changes the environment's spaces: {difference}.")
            moves = found.side_effects.changes_directory or other.side_effects.changes_directory
            side_effects = SideEffects(
                moves, tuple(sorted({*found.side_effects.seeds, *other.side_effects.seeds}))
            )
            found = found._replace(episode_limit=other.episode_limit, side_effects=side_effects)
    for warning in found.warnings:
        log.warning("%s", warning)
    train = replace(train, side_effects=found.side_effects)
    evaluation = replace(evaluation, side_effects=found.side_effects)
    return Environments(train, evaluation if config.eval_env_arg else train, found, named)


def _refuse_missing_keys(
    config: Config, criteria: Criteria, factory: EnvFactory, found: probe.Description
) -> None:
    needed = dict.fromkeys(_info_keys(config.algorithm), "The algorithm")
    needed |= dict.fromkeys(config.limit, "--limit")
    if measure := criteria.info_measure:
        needed[measure.key] = "--maximize" if criteria.sign > 0 else "--minimize"
    if needed and config.restore != "reset":
        with closing(factory()) as env, probe.refusing_faults(factory.name):
            checked = checked_env(env, found.spaces, factory.name, criteria.logged(()))
            faults.refuse_missing(checked, needed)


def _refuse_unlike_variants(factory: EnvFactory, spaces: Spaces) -> None:
    for index, own in list(enumerate(factory.variants))[1:]:
        with closing(factory.scenarios[index]()) as env:
            theirs = probe.spaces_of(env, factory.name, spaces.view)
        if difference := spaces.for_actor.mismatch(theirs):
            values = ", ".join(f"{key}={value}" for key, value in own.items())
            raise UsageError(f"--vary {values} changes the environment's spaces: {difference}.")


def _sides(
    config: Config, factory: EnvFactory, found: probe.Description
) -> dict[str, tuple[str, ...]]:
    """Where `--team` was left out. It is empty if some random play does not tell."""
    names, guess = found.spaces.spec.agents, sides.Guess([])
    if len(names) > 1 and found.restore != "reset" and config.algorithm.multi_agent:
        with closing(factory()) as env, probe.refusing_faults(factory.name):
            guess = sides.guessed(checked_env(env, found.spaces, factory.name))
    if config.self_play and not (guess.sides or guess.are_allies):
        guess = sides.Guess([[name] for name in names], "this is self-play")
    if len(guess.sides) > 1:
        listed = " against ".join(", ".join(side) for side in guess.sides)
        log.warning(
            "The sides are taken to be %s, since %s. --team says otherwise.", listed, guess.reason
        )
    return {f"side_{number}": tuple(side) for number, side in enumerate(guess.sides)}


def _refuse_unfit_self_play(config: Config, spaces: Spaces) -> None:
    team = spaces.spec.team
    if not (team and config.self_play):
        return
    if team.fixed:
        raise UsageError("--self-play takes every seat, so --opponent and --frozen cannot apply.")
    if len(team.sides) < 2:
        raise UsageError(
            "--self-play needs opposing sides, and these agents seem to be all on one. Leave it"
            " out, as homogeneous allies share a policy anyway, or name the sides with --team."
        )
    seats = [
        [sum(name in group.names for name in side) for group in team.groups] for side in team.sides
    ]
    if any({*map(bool, counts)} != {True} for counts in seats):
        raise UsageError(
            f"--self-play needs sides with the same spaces, and those of {team.groups[0].names[0]}"
            f" and {team.groups[-1].names[0]} differ. Leave it out to train a policy for each side,"
            " or train one against --opponent AGENT=RUN."
        )


def _info_keys(algorithm: AnAlgorithm) -> tuple[str, ...]:
    keys: Any = algorithm.info_keys
    if isinstance(keys, str) or not all(isinstance(key, str) for key in keys):
        raise UsageError(f'info_keys is {keys!r}, and should be a tuple of texts, as ("cost",).')
    return tuple(keys)


def _ignores_masks(algorithm: AnAlgorithm) -> str:
    return (
        f"{type(algorithm).__name__} does not declare uses_masks = True, by which it says that its"
        " head and its losses respect one."
    )


def with_fitting_count(
    given: Any,
    fitted: AnAlgorithm,
    environments: Environments,
    vary: variation.Vary,
    cluster_cpus: int,
) -> AnAlgorithm | None:
    """The algorithm with other than its default environments, if there is a reason for that."""
    factory, found, envs = environments.train, environments.description, fitted.envs
    limit, is_open = factory.copies, "envs" not in given.model_fields_set
    if found.form.is_vector and not factory.takes_count:
        if not is_open and envs % found.form.copies:
            raise UsageError(
                f"{factory.name} has {found.form.copies} copies, so --envs must be a multiple of"
                " that. Or give its function a parameter num_envs."
            )
        envs = found.form.copies if is_open else envs
    elif is_open:
        envs = max(envs, cluster_cpus, variation.copies_for(vary, _POINTS))
        envs = min(envs + -envs % variation.combinations(vary), limit or sys.maxsize)
    elif limit and envs > limit:
        raise UsageError(
            f"--envs {envs} needs as many copies of the environment, and there may be only"
            f" {limit}. Lower --envs, or raise --env-copies."
        )
    if envs < (least := variation.copies_for(vary, 2)):
        raise UsageError(
            f"--vary gives each copy of the environment one value, so it needs at least {least}"
            f" copies, and there are {envs}. Raise --envs and any --env-copies."
        )
    if envs == fitted.envs:
        return None
    length = fitted.rollout_length
    if isinstance(fitted.data(), OnPolicy):  # an on-policy update should see as much as before
        length *= max(fitted.envs // envs, 1)
        while (
            length >= 2 * _LEAST_LENGTH and length * envs >= 2 * fitted.rollout_length * fitted.envs
        ):
            length //= 2
    return given.preferring(envs=envs, rollout_length=length)


def refuse_shared_copies(environments: Environments, config: Config, envs: int) -> None:
    factory, found = environments.train, environments.description
    is_alone = envs <= 1 and (config.eval_episodes == 0 or factory.copies == 1)
    if is_alone or found.form.is_compiled:  # which has no state to share
        return
    with in_process(building=True), probe.refusing_faults(factory.name):
        if factory.may_return_one_object:
            with closing(factory(int(envs > 1))) as second:
                probe.refuse_same_object(second, found)
        may_try = config.restore != "reset" and config.format >= 3
        if may_try and (cause := faults.shared(factory, found.spaces)):
            raise (SharingError if found.can_be_isolated else UsageError)(cause)


def tasks_of(factory: EnvFactory, found: probe.Description, config: Config) -> int:
    """How many copies of a vector environment an evaluation must take in turn, or scenarios."""
    if factory.variants:
        return len(factory.variants)
    if not found.form.is_vector or config.restore == "reset" or config.format < 3:
        return 1
    with in_process(building=True), probe.refusing_faults(factory.name):
        env, tasks = factory.with_every_task()
        env.close()
    return tasks
