"""A run's environment and policies, and the episodes that the experiments have played with them."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from covey.acting.controllers import RANDOM, Controller
from covey.acting.policy import Policy
from covey.envs.probing.probe import spaces_of
from covey.envs.sources.copies import keeping_directory
from covey.envs.spaces.translation import Spaces, View
from covey.envs.stepping import trajectories
from covey.envs.stepping.checked_env import CheckedEnv, checked_env, episode_limit
from covey.envs.stepping.episodes import EVALUATION_CAP
from covey.envs.stepping.reward import RewardFunction
from covey.envs.stepping.trajectories import LARGE, Budget, Choose, SpentError, Trajectory
from covey.errors import CoveyError, user_code
from covey.results.judging.trial import Trial, facing
from covey.results.settings import TrialSettings
from covey.runs import changes
from covey.runs.folder import RunFolder
from covey.runs.metadata import Metadata, opponents_from, policy_from
from covey.runs.run import code_of, controller_named, latest_checkpoint, load
from covey.runs.train_state import Counters
from covey.system import imports
from covey.training import baselines
from covey.training.controllers import refuse_misfit
from covey.training.criteria import Criteria
from covey.training.scores import Fixture, Played

_MOST_EPISODES, _DUEL_STEPS = 256, 12_000


class Player(NamedTuple):
    name: str  # two of one name play alike
    begin: Callable[[Spaces, int], Choose]  # for the episode with that seed


class FailedError(Exception):
    """The environment failed in an experiment."""


class Lab:
    """It plays in the environment of training, with the reward that is learned from."""

    def __init__(self, run: Any, seed: int, budget: Budget) -> None:
        self._run, self.path, folder = run, os.fspath(run), RunFolder.existing(run)
        self.config, stored = changes.current(folder), latest_checkpoint(folder)
        self.best = load(run)
        self.metadata = Metadata.from_header(stored.header)._replace(
            opponents=opponents_from(stored)
        )
        self.spaces, self.criteria = self.metadata.spaces, Criteria.of(dict(self.config))
        self.ledger: dict[str, Any] = stored.header["ledger"]
        self.counters = Counters(
            **{k: self.ledger[k] for k in ("rivals", "usual_action") if k in self.ledger}
        )
        latest = policy_from(stored)
        self.latest = self.best if latest.step == self.best.step else latest
        self.budget, self.failures, self._seed = budget, dict[str, None](), seed
        self._reward = code_of(run).get("reward", self.config.reward)
        self._open: dict[int, CheckedEnv] = {}  # by scenario
        self._played: dict[str, list[Trajectory]] = {}  # by player, in the order of their seeds
        self.tasks, self.cut_short = 1, dict[str, None]()  # the experiments that lacked budget

    @property
    def obstacle(self) -> str | None:
        """Why it cannot play."""
        if self.config.restore == "reset":
            return "The run has --restore reset, so no action was sent."
        own = {
            name: code_of(self._run).get(name, getattr(self.config, name))
            for name in ("env", "wrapper", "reward")
        }
        if any(map(imports.is_unnamed, [own["env"], own["reward"], *own["wrapper"]])):
            return (
                "The run's code has no import path. For experiments, give covey.diagnose the Run"
                " that train gave."
            )
        return None

    @property
    def scenarios(self) -> int:
        return len(self._scenarios)

    @property
    def random(self) -> Player:
        return self.player(Controller(RANDOM, "random play"))

    def greedy(self, policy: Policy) -> Player:
        return self.player(controller_named(policy))

    def sampling(self, policy: Policy) -> Player:
        return self.player(
            Controller(policy, f"step {policy.step:,}'s sampled actions", samples=True)
        )

    def player(self, controller: Controller) -> Player:
        return Player(controller.name, controller.choosing)

    @property
    def everything(self) -> list[Trajectory]:
        return [each for own in self._played.values() for each in own]

    @property
    def names(self) -> list[str]:
        """Of those who have played."""
        return [name for name, own in self._played.items() if own]

    def of(self, name: str) -> list[Trajectory]:
        return self._played.get(name, [])

    @contextmanager
    def spending(self, share: float, subject: str = "") -> Iterator[None]:
        """A share of what is left of the budget. An experiment that uses it up just ends."""
        whole, self.budget = self.budget, self.budget.part(share)
        try:
            with suppress(SpentError, FailedError):
                yield
        finally:
            self.cut_short |= {subject: None} if subject and self.budget.was_refused else {}
            whole.was_refused |= self.budget.was_refused and not subject
            self.budget = whole

    def episodes(self, player: Player, count: int, most: float = math.inf) -> list[Trajectory]:
        """Its first so many. It raises if the budget ends first, and keeps those that are whole."""
        found = self._played.setdefault(player.name, [])
        while len(found) < count:
            own = self.episode(player, len(found), most)
            if own.episode.capped and own.length < min(most, self._cap):
                self._played[f"{player.name}, cut short"] = [own]
                raise SpentError
            if own.episode.capped and most < self._cap:
                return [*found, own]
            found.append(own)
        return found[:count]

    def at_least(self, player: Player, steps: int, episodes: int = 1) -> list[Trajectory]:
        """Whole episodes for so many steps, as far as the budget and some memory allow."""
        numbers = sum(
            field.size if field.role == "entity" else min(field.size, LARGE)
            for field in self.spaces.spec.observation
        )
        steps, found = min(steps, 10_000_000 // numbers), self._played.setdefault(player.name, [])
        taken = sum(each.length for each in found)
        with suppress(SpentError, FailedError):
            while len(found) < episodes or taken < steps:
                taken += self.episodes(player, len(found) + 1)[-1].length
        return found

    def episode(self, player: Player, number: int, most: float = math.inf) -> Trajectory:
        seed = self._seed + number
        with self.stepping(number, player.name) as env:
            return trajectories.recorded(
                env, seed, player.begin(env.spaces, seed), self.budget, min(most, self._cap)
            )

    def duel(self, one: Player, other: Player, value: Callable[..., np.ndarray]) -> float:
        """The first's `baselines.lead`, on more episodes while that is open."""
        ahead, count = 0.0, 4 * self.tasks
        with suppress(SpentError, FailedError):
            while count <= _MOST_EPISODES:
                both = [self.episodes(each, count) for each in (one, other)]
                ahead, count = baselines.lead(*map(value, both)), 2 * count
                steps = sum(each.length for own in both for each in own)
                if not -0.5 < ahead < 2.5 or steps > _DUEL_STEPS / 2:
                    break
        return ahead

    def judged(self, played: Sequence[Trajectory]) -> np.ndarray:
        """Each episode's score, with a sign by which more is better."""
        return self.criteria.sign * self.criteria.values([each.episode for each in played])

    @staticmethod
    def learned(played: Sequence[Trajectory]) -> np.ndarray:
        return np.array([(x.episode.learned or x.episode).total_reward for x in played])

    def contest(self, policy: Policy, steps: int) -> list[dict[str, Any]]:
        """Against the baselines."""
        rivals = dict.fromkeys(map(tuple, self.counters.rivals.values()))
        fixtures = list(map(Fixture, rivals)) or [Fixture()]

        def play(entrant: baselines.Player, numbers: range, most: int) -> Played | None:
            if not isinstance(entrant, Controller):
                untrained = Policy(entrant, self.spaces, 0, self.metadata.opponents)
                entrant = Controller(untrained, "the untrained network")
            found = {}
            for fixture in fixtures:
                own = entrant
                if fixture.others and isinstance(own.source, Policy):
                    own = facing(own, dict.fromkeys(fixture.others))._replace(
                        name=f"{own.name} {fixture}"
                    )
                try:
                    played = self.episodes(self.player(own), numbers.stop, most)[numbers.start :]
                except (SpentError, FailedError):
                    return None
                found[fixture] = [each.episode for each in played]
            return found

        others = baselines.entrants(self.metadata, policy._network, self.config.seed, self.counters)
        contest = baselines.Contest(play, self.criteria, self.counters.rivals, self.tasks)
        return contest.compared(controller_named(policy), None, others, steps)

    @contextmanager
    def stepping(self, number: int, who: str) -> Iterator[CheckedEnv]:
        """The environment in which the episode of that number is played."""
        env = self._env(number % len(self._scenarios))
        try:
            with user_code(env.copy.name), keeping_directory([env.copy]):
                yield env
        except SpentError:
            raise
        except CoveyError as error:
            lines = str(error).splitlines()
            self.failures[f"With {who}: {' '.join(dict.fromkeys([lines[0], lines[-1]]))}"] = None
            self.close()
            raise FailedError from None

    def in_scenario(self, number: int, played: Sequence[Trajectory]) -> list[Trajectory]:
        """Those that `stepping(number, ...)` can play again."""
        return [x for x in played if (x.seed - self._seed) % self.scenarios == number]

    def open(self) -> None:
        self._trial = Trial.of(self._run, TrialSettings())
        env = self._env(0)
        self._cap = max(episode_limit(env.env) or 0, EVALUATION_CAP)
        self.tasks = max(self.tasks, min(len(self._scenarios), 8))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].env.close()

    @functools.cached_property
    def _scenarios(self) -> list[Any]:
        factory, evaluated = self._trial.factory, self.config.eval_env_arg
        own = {k: x for k, x in factory.arguments.items() if k not in evaluated}
        own |= self.config.env_arg
        with self._trial.building():
            return replace(factory, arguments=own).varying(self.config.vary).scenarios

    def _env(self, scenario: int) -> CheckedEnv:
        if scenario not in self._open:
            factory = self._scenarios[scenario]
            if factory.is_scarce or len(self._open) >= 8:
                self.close()
            reward = self._reward and RewardFunction(self._reward)
            with self._trial.building():
                env, tasks = factory.with_every_task()
            self.tasks, measures = max(self.tasks, tasks), self.criteria.logged(())
            own = checked_env(
                env, self.spaces, env.name, measures, reward, bool(self.config.clip_rewards), True
            )
            self._open[scenario] = own
            offered = spaces_of(env, env.name, View(channels="none"))
            refuse_misfit(self._trial.player, offered, env.name)
        return self._open[scenario]
