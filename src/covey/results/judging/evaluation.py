"""`evaluate`: play whole episodes with a policy, a run or a controller, and judge them."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from covey.acting.controllers import Controller
from covey.envs.stepping.episodes import Episode, is_one_repeated, means, notices, tally
from covey.errors import UsageError
from covey.results.judging.trial import Trial, facing
from covey.results.judging.venue import Venue
from covey.results.output import whole, write_table
from covey.results.settings import EvalSettings
from covey.runs.folder import RunFolder
from covey.runs.multi_seed import Runs, interval_of, means_by_key, read_members, standing
from covey.runs.run import code_of, controller_named, is_run
from covey.system.imports import is_unnamed
from covey.training import scores
from covey.training.criteria import Criteria
from covey.training.scores import Fixture, Played
from covey.training.verdict import comparison

Row = dict[str, Any]

_COLUMNS = ("episode", "seed", "return", "length", "run")  # which an argument may be named like

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Evaluation:
    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    info: dict[str, float]  # the mean over episodes of each measure
    agents: dict[str, float]  # each one's mean return, if there are several; `mean` is theirs
    score: float = math.nan  # `mean`, or that of the `measure`; in a game, that against random play
    runs: dict[str, "Evaluation"] = field(default_factory=dict)  # of a folder of seeds, by path
    interval: tuple[float, float] | None = None  # of their mean score, at 95%
    step: int | None = None  # of training, from which the policy is
    opponents: dict[str, str] = field(default_factory=dict)  # who played those agents
    is_one_repeated: bool = False  # every seed gave the very same episode
    measure: str | None = None  # of `maximize` or `minimize`
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    against: dict[str, Any] | None = None
    scenarios: list["Evaluation"] = field(default_factory=list)  # with `vary`; the rest is of all
    env_arg: dict[str, Any] = field(default_factory=dict)  # that make it a scenario


def evaluate(policy: Any, env: Any = None, **options: Any) -> Evaluation:
    """Play whole episodes, and report their returns.

    `policy` is a run, a loaded policy or a controller: "random", a function from observation to
    action, or a class of such objects. A run brings its own environment, wrappers, measures, limits
    and controller. `options` are those of `covey eval`, such as `episodes`, `seed`, `checkpoint`,
    `env_arg`, `against`, `limit`, `vary`, `workers` and `out`. An environment object is left open.
    Each run in a folder of seeds plays the same episodes.
    """
    settings = EvalSettings(env=env, **options)
    with whole(settings.out, [".csv"]) if settings.out else nullcontext() as path:
        if is_run(policy) and RunFolder(policy).seeds.is_file():
            members = map(standing, read_members(RunFolder(policy)).values())
            runs = policy if isinstance(policy, Runs) else members
            each = {str(run.path): _judged(run, settings) for run in runs}
            found = _of_seeds({name: own for name, (own, _) in each.items()})
            rows = [row | {"run": name} for name, (_, own) in each.items() for row in own]
        else:
            found, rows = _judged(policy, settings)
        if path:
            write_table(path, rows)
    return found


def watched(trial: Trial, build: Callable[[], gym.Env]) -> Evaluation:
    """Its episodes, played in what `build` gives."""
    settings = trial.settings
    with trial.building():
        venue = Venue(trial.factory, [trial.player], settings.log_info, build)
        ((episodes,),) = venue.episodes(range(settings.seed, settings.seed + settings.episodes), 0)
    _tell_notices(episodes, settings.log_info)
    return _Judge(trial, Criteria(), {}, None).summary([[episodes]])


def _judged(policy: Any, settings: EvalSettings) -> tuple[Evaluation, list[Row]]:
    trial = Trial.of(policy, settings)
    for key in settings.vary.keys() & settings.env_arg.keys():
        raise UsageError(f"--vary sets {key}, so drop that from --env-arg.")
    if settings.vary:  # only what is asked for varies
        trial = trial.in_one_scenario()
    judge, is_elsewhere = _Judge.of(trial, policy), settings.env is not None
    asked = judge.criteria if is_elsewhere else Criteria.of(dict(settings))
    settings = trial.settings
    players = [facing(trial.player, dict.fromkeys(each.others)) for each in judge.fixtures]
    logged = judge.criteria.logged(settings.log_info)
    with trial.building():
        factory = trial.factory.varying(settings.vary or trial.vary)
        venue = Venue(factory, [*players, *filter(None, [judge.controller])], logged)
        seeds = range(settings.seed, settings.seed + settings.episodes)
        played = venue.episodes(seeds, settings.workers, may_share=bool(trial.folder))
    every = [episode for scenario in played for own in scenario for episode in own]
    asked.refuse_unseen(every)
    try:
        judge.criteria.refuse_unseen(every)
    except UsageError as error:  # training saw the key, so it may only be rare
        log.warning("%s Here it counts as 0.", error)
    _tell_notices(every, settings.log_info)
    pairs = list(zip(factory.variants or [{}], played, strict=True))
    each = [replace(judge.summary([own]), env_arg=dict(x)) for x, own in pairs if x]
    rows = [row for values, own in pairs for row in judge.rows(dict(values), own)]
    return replace(judge.summary(played), scenarios=each), rows


class _Judge(NamedTuple):
    """A scenario's episodes come by fixture, and last are those of any controller."""

    trial: Trial
    criteria: Criteria
    rivals: scores.Rivals
    controller: Controller | None

    @classmethod
    def of(cls, trial: Trial, given: Any) -> "_Judge":
        """A run's own criteria hold, unless others are asked for."""
        asked, usual = Criteria.of(dict(trial.settings)), Criteria.of(dict(trial.config or {}))
        criteria = (asked if asked.measure else usual)._replace(
            limits={**usual.limits, **asked.limits}
        )
        team = trial.policy._spaces.spec.team if trial.policy else None
        against = trial.settings.against
        rivals = scores.rivals_in(team and replace(team, opponents=tuple(trial.opponents)))
        is_game = any(rivals.values()) or bool(trial.opponents)
        if against is not None and is_game:
            raise UsageError(
                "--against judges agents that all play together, and these have opponents. Compare"
                " players with `covey match`."
            )
        if against is not None:
            return cls(trial, criteria, rivals, controller_named(against))
        own = None if is_game or not trial.config else trial.config.against
        try:
            own = code_of(given).get("against", own) if is_unnamed(own) else own
            return cls(trial, criteria, rivals, None if own is None else controller_named(own))
        except UsageError as error:
            log.warning("There is no verdict against the run's controller. %s", error)
            return cls(trial, criteria, rivals, None)

    @property
    def fixtures(self) -> list[Fixture]:
        return scores.fixtures(self.rivals)

    def summary(self, scenarios: Sequence[Sequence[list[Episode]]]) -> Evaluation:
        criteria, trial = self.criteria, self.trial
        pooled = [[x for own in each for x in own] for each in zip(*scenarios, strict=True)]
        played: Played = dict(zip(self.fixtures, pooled, strict=False))
        episodes, values = pooled[0], scores.reported(criteria, self.rivals, played)
        returns, averages = [x.total_reward for x in episodes], means(tally(episodes))
        against = None
        if self.controller:
            theirs = scores.reported(criteria, self.rivals, {Fixture(): pooled[-1]})
            # One seed's scenarios share their luck, so together they are one sample.
            ours, theirs = (x.reshape(len(scenarios), -1).mean(0) for x in (values, theirs))
            is_exact = all(is_one_repeated(own) for each in scenarios for own in each)
            against = comparison(criteria, self.controller.name, ours, theirs, pooled[-1], is_exact)
        logged = criteria.logged(trial.settings.log_info)
        return Evaluation(
            mean=averages["return"],
            std=float(np.std(returns)),
            returns=returns,
            lengths=[episode.length for episode in episodes],
            info={key: averages[f"info/{key}"] for key in logged if f"info/{key}" in averages},
            agents={name: averages[f"{name}/return"] for name in episodes[0].agents or ()},
            score=float(values.mean()),
            step=trial.policy.step if trial.policy else None,
            opponents=trial.opponents,
            is_one_repeated=is_one_repeated(episodes),
            measure=criteria.measure,
            limits=criteria.standing(episodes),
            against=against,
        )

    def rows(self, values: Row, played: Sequence[list[Episode]]) -> list[Row]:
        def cells(episode: Episode) -> Row:
            own: Row = {"return": episode.total_reward, "length": episode.length}
            own |= {f"{name}/return": x for name, x in (episode.agents or {}).items()}
            for name in self.criteria.logged(self.trial.settings.log_info):
                own[f"info/{name}"] = episode.info.get(name, 0.0 if name.endswith(":sum") else "")
            return own

        return [
            {"episode": index, "seed": self.trial.settings.seed + index}
            | {f"env_arg/{key}" if key in _COLUMNS else key: x for key, x in values.items()}
            | cells(episode)
            | {f"against/{k}": x for k, x in cells(played[-1][index]).items() if self.controller}
            for index, episode in enumerate(played[0])
        ]


def _tell_notices(episodes: Sequence[Episode], log_info: Sequence[str]) -> None:
    for notice in notices(episodes, log_info):
        log.warning("%s", notice)


def _of_seeds(runs: dict[str, Evaluation]) -> Evaluation:
    """With all their episodes."""
    each = list(runs.values())
    returns, scored = [x for one in each for x in one.returns], [one.score for one in each]
    return Evaluation(
        mean=float(np.mean(returns)),
        std=float(np.std(returns)),
        returns=returns,
        lengths=[n for one in each for n in one.lengths],
        info=means_by_key([one.info for one in each]),
        agents=means_by_key([one.agents for one in each]),
        score=float(np.mean(scored)),
        runs=runs,
        interval=interval_of(scored),
        opponents=each[0].opponents,
        measure=each[0].measure,
    )
