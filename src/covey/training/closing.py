"""At a run's end: the play-off that chooses its best policy, and the verdict on that policy."""

import logging
import math
from typing import Any

import numpy as np

from covey import seeds
from covey.acting.controllers import Controller
from covey.envs.stepping.episodes import is_one_repeated
from covey.errors import RunError
from covey.networks.policies import PolicyNetwork
from covey.runs.train_state import TrainState
from covey.seeds import Purpose
from covey.training import baselines, leaders, scores
from covey.training.arena import Arena
from covey.training.criteria import margin
from covey.training.evaluator import LIMITS_SHARE, Evaluator
from covey.training.leaders import Entry
from covey.training.monitor import Monitor
from covey.training.multipliers import Multiplier
from covey.training.scores import Fixture, Played
from covey.training.setup import Setup
from covey.training.verdict import Verdict, comparison

# At most, of the run's steps and in number. Limits or a controller raise the share.
_VERDICT_SHARE, _VERDICT_EPISODES = 0.05, 100
_PLAY_OFF_SHARE, _PLAY_OFF_EPISODES = 0.1, 10_000
_OWN = ("step", "episodes", "mean")
_LEAST_TO_JUDGE = 5  # episodes, for an interval to be worth having

log = logging.getLogger("covey")


class Closing:
    def __init__(self, setup: Setup, evaluator: Evaluator, arena: Arena, monitor: Monitor) -> None:
        self._setup, self._config, self._criteria = setup, setup.config, setup.criteria
        self._evaluator, self._arena, self._monitor = evaluator, arena, monitor
        self._is_asked = bool(setup.criteria.limits or setup.against)
        self._played: Played | None = None  # by the best policy, for a verdict that was asked for

    def settled(self, state: TrainState) -> TrainState:
        """With the best policy chosen on new episodes, and any verdict that was asked for."""
        state = self._played_off(state)
        counters = state.counters
        is_known = counters.verdict and not self._setup.against  # which may have been edited
        if is_known or not self._is_asked or not (found := self._judged(state)):
            return state
        (verdict, played), unmet = found, list[str]()
        self._played = played
        if (known := counters.verdict) and all(known[x] == getattr(verdict, x) for x in _OWN):
            before = Verdict(**known)  # of the same policy, so its comparison still holds
            verdict = verdict._replace(
                baselines=before.baselines, baseline_steps=before.baseline_steps
            )
        shown = leaders.unmet(self._entry(state, state.best, played))
        for index, (key, own) in enumerate(verdict.limits.items()):
            unmet += [key] * (not own["met"] or (index in shown and key in counters.unmet))
        state = self._evaluator.delivering(state, state.best, counters.best_step, unmet)
        limits = {key: own | {"met": key not in unmet} for key, own in verdict.limits.items()}
        return state.with_counters(verdict=verdict._replace(limits=limits)._asdict())

    def verdict(self, state: TrainState) -> Verdict | None:
        """For the closing lines, which also compare the best policy with the baselines."""
        known, played = state.counters.verdict, self._played
        if known:
            verdict = Verdict(**known)
        elif found := self._judged(state):
            verdict, played = found
        else:
            return None
        # On a rig, an action that is held at its bound for a whole episode could do harm.
        if verdict.baselines is not None or self._config.restore == "reset":
            return verdict
        return verdict._replace(**self._compared(state, played))

    def _compared(self, state: TrainState, played: Played | None) -> dict[str, Any]:
        counters, best, clock = state.counters, state.best, self._monitor.clock
        first = seeds.first_episode_seed(self._config.seed, Purpose.VERDICT)
        deadline = self._monitor.deadline
        steps = int(baselines.SHARE * counters.steps)
        assert best is not None

        def play(player: baselines.Player, numbers: range, most: int) -> Played | None:
            if clock.elapsed > deadline:
                return None
            network, how = (
                (best, {"controller": player}) if isinstance(player, Controller) else (player, {})
            )
            own = range(first + numbers.start, first + numbers.stop)
            return self._arena.judged(state, network, own, most_steps=most, **how)

        contest = baselines.Contest(
            play, self._criteria, counters.rivals, self._setup.worker_config.tasks
        )
        entrants = baselines.entrants(self._setup.metadata, best, self._config.seed, counters)
        try:
            rows = contest.compared(best, played, entrants, steps)
        except RunError as error:
            log.warning("The comparison with random play and constant actions stopped. %s", error)
            return {}
        return {"baselines": rows, "baseline_steps": steps - contest.left}

    def _played_off(self, state: TrainState) -> TrainState:
        counters, evaluator = state.counters, self._evaluator
        first = seeds.first_episode_seed(self._config.seed, Purpose.PLAY_OFF)
        if counters.is_settled or not counters.entries or evaluator.is_out_of_time:
            return state

        def play(network: PolicyNetwork, numbers: range) -> Entry | None:
            own = range(first + numbers.start, first + numbers.stop)
            played = self._arena.judged(state, network, own)
            return None if played is None else self._entry(state, network, played)

        has_limits = bool(self._criteria.limits)
        share = LIMITS_SHARE if has_limits else _PLAY_OFF_SHARE
        most = int(min(share * counters.steps / counters.eval_steps, _PLAY_OFF_EPISODES))
        *earlier, latest = evaluator.entries(state)
        contest = leaders.certified if has_limits else leaders.played_off
        if (winner := contest(earlier, latest, play, self._least(state, has_limits), most)) is None:
            return state
        unmet = [list(self._criteria.limits)[index] for index in leaders.unmet(winner)]
        state = evaluator.delivering(state, winner.network, winner.step, unmet)
        return state.with_counters(is_settled=True)

    def _judged(self, state: TrainState) -> tuple[Verdict, Played] | None:
        """The episodes that the best policy was chosen on flatter it, so these are new."""
        counters, criteria, controller = state.counters, self._criteria, self._setup.against
        if state.best is None or not self._setup.eval_episodes or self._evaluator.is_out_of_time:
            return None
        cost = counters.eval_steps or self._evaluator.length or math.inf
        share = LIMITS_SHARE if self._is_asked else _VERDICT_SHARE
        count = min(int(share * counters.steps / cost), _VERDICT_EPISODES)
        first = seeds.first_episode_seed(self._config.seed, Purpose.VERDICT)
        numbers = range(first, first + max(count, self._least(state, self._is_asked)))
        how = {"is_fresh": bool(controller)}
        if (played := self._arena.judged(state, state.best, numbers, **how)) is None:
            return None
        found, against = scores.reported(criteria, counters.rivals, played), None
        episodes = next(iter(played.values()))
        if controller and (
            theirs := self._arena.judged(state, state.best, numbers, controller=controller, **how)
        ):
            values, other = scores.reported(criteria, counters.rivals, theirs), theirs[Fixture()]
            is_exact = is_one_repeated(episodes) and is_one_repeated(other)
            against = comparison(criteria, controller.name, found, values, other, is_exact)
        opponents = {"random play"} if any(counters.rivals.values()) else set()
        opponents |= {"random play" if x == "random" else x for x in self._config.opponent.values()}
        verdict = Verdict(
            step=counters.best_step,
            episodes=len(found),
            measure=criteria.measure,
            mean=float(found.mean()),
            learned=criteria.sign
            * float(np.mean(scores.ranking(criteria, counters.rivals, played))),
            margin=float(margin(found)) if len(found) > 1 else None,
            opponents=sorted(opponents),
            is_one_repeated=all(map(is_one_repeated, played.values())),
            sampled=self._sampled(state, numbers, played),
            limits=criteria.standing(episodes),
            against=against,
        )
        return verdict, played

    def _sampled(self, state: TrainState, numbers: range, played: Played) -> float | None:
        """An exploring policy that earns more than the greedy one may be the better to deploy."""
        if state.counters.rivals or self._is_asked or not self._criteria.is_usual:
            return None
        found, exploring = scores.of_each_episode({}, played), self._monitor.display.train_return
        if len(found) < 2 or exploring is None or exploring <= np.median(found):
            return None
        assert state.best is not None
        if (drawn := self._arena.judged(state, state.best, numbers, stochastic=True)) is None:
            return None
        both = (scores.ranking(self._criteria, {}, each) for each in (drawn, played))
        return float(scores.of_each_episode({}, drawn).mean()) if leaders.lead(*both) > 4 else None

    def _entry(self, state: TrainState, network: Any, played: Played) -> Entry:
        stored, is_exact = state.counters.multipliers, all(map(is_one_repeated, played.values()))
        unseen = [
            0.0 if is_exact else Multiplier(**stored.get(key, {})).unseen(limit)
            for key, limit in self._criteria.limits.items()
        ]
        return self._evaluator.entry(state, network, 0, played)._replace(unseen=unseen)

    def _least(self, state: TrainState, needs_interval: bool) -> int:
        usual = self._evaluator.least(scores.fixtures(state.counters.rivals))
        return max(usual, _LEAST_TO_JUDGE * needs_interval)
