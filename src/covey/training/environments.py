"""A run's environments: what a first copy shows, and how many copies there may be."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from covey.algorithms.protocol import Algorithm
from covey.envs import probe
from covey.envs.copies import SideEffects
from covey.envs.factory import EnvFactory, is_instance
from covey.envs.spaces import View
from covey.errors import UsageError
from covey.experience import OnPolicy
from covey.options import flag
from covey.processes.children import in_process
from covey.runs.config import env_factory
from covey.runs.settings import Call, Config
from covey.system import imports

log = logging.getLogger("covey")


class Environments(NamedTuple):
    train: EnvFactory
    evaluation: EnvFactory  # the same object, if it builds the same
    description: probe.Description  # with evaluation's episode limit


def for_one_object(config: Config, call: Call, seeds: int | None) -> Config:
    """An environment object is one copy, in this process, and has been built already."""
    if not is_instance(config.env):
        return config
    given = dict(config) | dict(call) | {"seeds": seeds}
    given["env_copies"] = config.env_copies not in (None, 1)
    for name in (
        "workers",
        "cluster",
        "seeds",
        "env_arg",
        "eval_env_arg",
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
        action_mask=wish if algorithm.uses_masks else "none",
    )
    if config.env_index in config.env_arg | config.eval_env_arg:
        raise UsageError(f"--env-index sets {config.env_index}, so drop that from --env-arg.")
    train, evaluation = (
        replace(env_factory(config, evaluation=each).portable(), first_index=first_index)
        for each in (False, True)
    )
    hindsight = bool(algorithm.model_dump().get("hindsight"))
    if hindsight and (config.reward or config.clip_rewards):
        raise UsageError(
            "--hindsight takes rewards from the environment's compute_reward, so --reward and"
            " --clip-rewards cannot apply. Change that method in a --wrapper."
        )
    with in_process(building=True):
        found = probe.probe(
            train, view, algorithm.reads_state, config.restore, config.log_info, hindsight
        )
        if config.eval_env_arg:
            other = probe.probe(
                evaluation, view, restore="reset" if found.restore == "reset" else "replay"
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
    if wish == "auto" and not algorithm.uses_masks and found.unused_mask:
        log.warning("The environment's action mask is not used: %s", _ignores_masks(algorithm))
    train = replace(train, side_effects=found.side_effects)
    evaluation = (
        replace(evaluation, side_effects=found.side_effects) if config.eval_env_arg else train
    )
    return Environments(train, evaluation, found)


def _ignores_masks(algorithm: Algorithm) -> str:
    return (
        f"{type(algorithm).__name__} does not declare uses_masks = True, by which it says that its"
        " head and its losses respect one."
    )


def within_limit(given: Any, fitted: Algorithm, limit: int | None) -> Algorithm | None:
    """The algorithm with fewer environments than its default, if `--env-copies` needs that."""
    if limit is None or fitted.envs <= limit:
        return None
    if "envs" in given.model_fields_set:
        raise UsageError(
            f"--envs {fitted.envs} needs as many copies of the environment, and there may be only"
            f" {limit}. Lower --envs, or raise --env-copies."
        )
    length = fitted.rollout_length
    if isinstance(fitted.data(), OnPolicy):  # an on-policy update should see as much as before
        length *= fitted.envs // limit
    return given.preferring(envs=limit, rollout_length=length)


def refuse_one_object_for_many(environments: Environments, envs: int, evaluates: bool) -> None:
    factory = environments.train
    if (envs > 1 or (evaluates and factory.copies != 1)) and factory.may_return_one_object:
        with in_process(building=True), closing(factory(int(envs > 1))) as second:
            probe.refuse_same_object(second, environments.description)
