"""A run's copies of its environment: what a first one shows, and how many there may be."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from covey.algorithms.protocol import Algorithm
from covey.envs import probe
from covey.envs.copies import Habits
from covey.envs.factory import EnvFactory, is_instance
from covey.envs.spaces import View
from covey.errors import UsageError
from covey.hosting.children import in_process
from covey.options import flag
from covey.rollout import Fresh
from covey.runs.config import Config
from covey.runs.settings import Call, Settings

log = logging.getLogger("covey")


class Environments(NamedTuple):
    train: EnvFactory
    evaluation: EnvFactory  # the same object, if it builds the same
    description: probe.Description  # with evaluation's episode limit


def for_one_object(settings: Settings, call: Call, seeds: int | None) -> Settings:
    """An environment object is one copy, in this process, and has been built already."""
    if not is_instance(settings.env):
        return settings
    given = dict(settings) | dict(call) | {"seeds": seeds}
    given["env_copies"] = settings.env_copies not in (None, 1)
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
    return settings.model_copy(update={"env_copies": 1})


def examined(config: Config, view: View, first_index: int) -> Environments:
    algorithm, settings = config
    if settings.env_index in settings.env_arg | settings.eval_env_arg:
        raise UsageError(f"--env-index sets {settings.env_index}, so drop that from --env-arg.")
    train, evaluation = (
        replace(config.env_factory(evaluation=each).portable(), first_index=first_index)
        for each in (False, True)
    )
    with in_process(building=True):
        reads_state = getattr(algorithm, "reads_state", False)
        found = probe.probe(train, view, reads_state, settings.restore, settings.log_info)
        if settings.eval_env_arg:
            other = probe.probe(
                evaluation, view, restore="reset" if found.restore == "reset" else "replay"
            )
            if difference := found.spaces.mismatch(other.spaces):
                raise UsageError(f"--eval-env-arg changes the environment's spaces: {difference}.")
            moves = found.habits.changes_directory or other.habits.changes_directory
            habits = Habits(moves, tuple(sorted({*found.habits.seeds, *other.habits.seeds})))
            found = found._replace(episode_limit=other.episode_limit, habits=habits)
    for warning in found.warnings:
        log.warning("%s", warning)
    train = replace(train, habits=found.habits)
    evaluation = replace(evaluation, habits=found.habits) if settings.eval_env_arg else train
    return Environments(train, evaluation, found)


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
    if isinstance(fitted.data(), Fresh):  # an on-policy update should see as much as before
        length *= fitted.envs // limit
    return given.preferring(envs=limit, rollout_length=length)


def refuse_one_object_for_many(environments: Environments, envs: int, evaluates: bool) -> None:
    factory = environments.train
    if (envs > 1 or (evaluates and factory.copies != 1)) and factory.may_return_one_object:
        with in_process(building=True), closing(factory(int(envs > 1))) as second:
            probe.refuse_same_object(second, environments.description)
