"""`evaluate`: play whole episodes with a policy, a run or a plain function."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from covey.acting.evaluation import covering, played
from covey.acting.opponents import Opponents, sampling
from covey.acting.policy import Policy
from covey.envs.probing.probe import refusing_faults, spaces_of
from covey.envs.sources.factory import EnvFactory, is_instance
from covey.envs.spaces.translation import View
from covey.envs.stepping.checked_env import checked_env
from covey.envs.stepping.episodes import Episode, is_one_repeated, means, notices, tally
from covey.errors import UsageError
from covey.processes.children import in_process
from covey.results.settings import EvalSettings
from covey.runs import changes
from covey.runs.config import env_factory
from covey.runs.folder import RunFolder
from covey.runs.multi_seed import Runs, interval_of, read_members, standing
from covey.runs.run import code_of, loaded, opponents_named
from covey.system.imports import is_unnamed, name_of, refuse_unnamed
from covey.training import scores
from covey.training.scores import Fixture

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Evaluation:
    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    info: dict[str, float]  # the mean over episodes of each `log_info` key
    agents: dict[str, float]  # each one's mean return, if there are several; `mean` is theirs
    score: float = math.nan  # `mean`; in a game, each side's return against random play
    runs: dict[str, "Evaluation"] = field(default_factory=dict)  # of a folder of seeds, by path
    interval: tuple[float, float] | None = None  # of their mean score, at 95%
    step: int | None = None  # of training, from which the policy is
    opponents: dict[str, str] = field(default_factory=dict)  # who played those agents
    is_one_repeated: bool = False  # every seed gave the very same episode


def evaluate(
    policy: Policy | Callable[[Any], Any] | str | os.PathLike[str],
    env: Any = None,
    **options: Any,
) -> Evaluation:
    """Play whole episodes, one after another, and report their returns.

    `policy` is a loaded policy, a function from observation to action, or a run. A run brings its
    own environment, wrappers and evaluation arguments. `options` are those of `covey eval`:
    `episodes`, `seed`, `stochastic`, `checkpoint`, `env_arg`, `max_episode_steps`, `wrapper`,
    `env_index`, `log_info`, `opponent` and `stochastic_opponents`. An environment object is left
    open. Each run in a folder of seeds plays the same episodes.
    """
    if isinstance(policy, str | os.PathLike) and RunFolder(policy).seeds.is_file():
        runs = (
            policy
            if isinstance(policy, Runs)
            else map(standing, read_members(RunFolder(policy)).values())
        )
        return _of_seeds({str(run.path): evaluate(run, env, **options) for run in runs})
    trial = Trial.of(policy, EvalSettings(env=env, **options))
    return trial.run(None if isinstance(trial.policy, Policy) else trial.factory.as_it_pays, True)


def _of_seeds(runs: dict[str, Evaluation]) -> Evaluation:
    """With all their episodes."""
    each = list(runs.values())
    returns, scored = [x for one in each for x in one.returns], [one.score for one in each]
    info, agents = (
        {key: float(np.mean([one[key] for one in part if key in one])) for key in part[0]}
        for part in ([one.info for one in each], [one.agents for one in each])
    )
    lengths, mean, std = [n for one in each for n in one.lengths], np.mean(returns), np.std(returns)
    return Evaluation(
        float(mean),
        float(std),
        returns,
        lengths,
        info,
        agents,
        float(np.mean(scored)),
        runs,
        interval_of(scored),
        opponents=each[0].opponents,
    )


class Trial(NamedTuple):
    """A policy, with the environment and the settings that it is to be tried with."""

    policy: Policy | Callable[[Any], Any]
    factory: EnvFactory
    settings: EvalSettings
    folder: RunFolder | None

    @classmethod
    def of(cls, policy: Any, settings: EvalSettings) -> "Trial":
        folder = None
        if isinstance(policy, str | os.PathLike):
            folder = RunFolder.existing(policy)
            settings = _with_run_defaults(settings, folder, code_of(policy))
        policy = loaded(policy, settings.checkpoint)
        if settings.env is None:
            raise UsageError("Name the environment, as in evaluate(policy, 'Hopper-v5').")
        if settings.opponent:
            if not isinstance(policy, Policy):
                raise UsageError("opponent applies to a trained policy, not to a plain function.")
            policy = _against(policy, opponents_named(settings.opponent, policy._spaces))
        if settings.stochastic_opponents and isinstance(policy, Policy):
            policy = _against(policy, sampling(policy._opponents))
        screen_size = policy._spaces.view.screen_size if isinstance(policy, Policy) else 0
        own = folder and env_factory(folder.read_config())
        factory = EnvFactory(
            settings.env,
            settings.env_arg,
            settings.max_episode_steps,
            settings.wrapper,
            own.screen_size if own else screen_size,
            share=own.share if own else 1,
            replaces_limits=not own
            or own.replaces_limits
            or settings.max_episode_steps != own.max_episode_steps,
            index_name=settings.env_index,
            team=isinstance(policy, Policy) and bool(policy._spaces.spec.agents),
        )
        return cls(policy, factory, settings, folder)

    @property
    def _opponents(self) -> dict[str, str]:
        players = self.policy._opponents if isinstance(self.policy, Policy) else {}
        usual = {name: "the run's opponent" if each else "random" for name, each in players.items()}
        return usual | self.settings.opponent

    def building(self) -> AbstractContextManager[None]:
        return self.folder.finding_user_code() if self.folder else nullcontext()

    def run(self, build: Callable[[], gym.Env] | None, scores_sides: bool = False) -> Evaluation:
        """In what `build` gives, or else in each of the factory's tasks."""
        policy, name, rivals = self.policy, self.factory.name, dict[str, list[str]]()
        if isinstance(policy, Policy) and (team := policy._spaces.spec.team):
            rivals = scores.rivals_in(replace(team, opponents=tuple(policy._opponents)))
        with self.building(), in_process(building=True), ExitStack() as stack:
            env, tasks = (build(), 1) if build else self.factory.with_every_task()
            stack.callback(env.close)
            count = len(covering(range(self.settings.episodes), tasks))
            settings = self.settings.model_copy(update={"episodes": count})
            played = {
                each: _play(_against(policy, dict.fromkeys(each.others)), env, name, settings)
                for each in scores.fixtures(rivals if scores_sides else {})
            }
        episodes = played[Fixture()]
        keys = self.settings.log_info
        for notice in notices(episodes, keys):
            log.warning(notice)
        returns, averages = [episode.total_reward for episode in episodes], means(tally(episodes))
        return Evaluation(
            mean=averages["return"],
            std=float(np.std(returns)),
            returns=returns,
            lengths=[episode.length for episode in episodes],
            info={key: averages[f"info/{key}"] for key in keys if f"info/{key}" in averages},
            agents={name: averages[f"{name}/return"] for name in episodes[0].agents or ()},
            score=float(scores.of_each_episode(rivals if scores_sides else {}, played).mean()),
            step=policy.step if isinstance(policy, Policy) else None,
            opponents=self._opponents,
            is_one_repeated=is_one_repeated(episodes),
        )


def _against(policy: Any, opponents: Opponents) -> Any:
    if not opponents:
        return policy
    return Policy(policy._network, policy._spaces, policy.step, {**policy._opponents, **opponents})


def _with_run_defaults(
    given: EvalSettings, folder: RunFolder, code: Mapping[str, Any]
) -> EvalSettings:
    config = changes.current(folder)
    own = env_factory(config, evaluation=True)
    # Arguments belong to the environment that they were meant for.
    same = given.env in (None, own.source) or is_unnamed(config.env)
    source = code.get("env", own.source) if is_unnamed(own.source) else own.source
    wrappers = own.wrappers
    if any(map(is_unnamed, wrappers)):
        wrappers = code.get("wrapper", wrappers)
    env = source if given.env is None else given.env
    same &= not is_instance(env)
    settings = given.model_copy(
        update={
            "env": env,
            "env_index": given.env_index or (own.index_name if same else None),
            "env_arg": (dict(own.arguments) if same else {}) | given.env_arg,
            "max_episode_steps": given.max_episode_steps or own.max_episode_steps,
            "wrapper": (*_inner_wrappers(wrappers, given.wrapper), *given.wrapper),
            "log_info": given.log_info or config.log_info,
        }
    )
    refuse_unnamed("env", settings.env)
    refuse_unnamed("wrapper", settings.wrapper)
    return settings


def _inner_wrappers(own: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The run's wrappers, which those `given` add to. If they are the run's again, none."""
    stored, named = ([name_of(each) for each in wrappers] for wrappers in (own, given))
    is_again = named[: len(stored)] == stored or (given and any(map(is_unnamed, own)))
    return () if is_again else own


def _play(
    policy: Policy | Callable[[Any], Any], env: gym.Env, name: str, settings: EvalSettings
) -> list[Episode]:
    with refusing_faults(f"Evaluating on {name}"):
        spaces = spaces_of(env, name, View(channels="none"))
        if isinstance(policy, Policy):
            if difference := policy._spaces.for_actor.mismatch(spaces):
                raise UsageError(f"The policy does not fit {name}: {difference}.")
            spaces = policy._spaces.for_actor
        elif settings.stochastic:
            raise UsageError("stochastic applies to a trained policy, not to a plain function.")
        seeds = range(settings.seed, settings.seed + settings.episodes)
        checked = checked_env(env, spaces, name, settings.log_info, evaluates=True)
        episodes = played(policy, checked, seeds, not settings.stochastic)
    for notice in sorted(checked.notices):
        log.warning("%s", notice)
    return episodes
