"""Evaluation during a run: when it is due, when its scores apply, and which policy is the best."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from covey import seeds
from covey.acting.collector import Collector, Scoring
from covey.acting.opponents import STOCHASTIC, Player
from covey.acting.worker import Evaluate
from covey.envs.episodes import Episode, notices
from covey.experience import Rollout
from covey.networks.policies import PolicyNetwork
from covey.runs.metrics import Record, score_key
from covey.runs.train_state import Counters, TrainState
from covey.seeds import Purpose
from covey.training import elo, scores
from covey.training.display import Verdict
from covey.training.monitor import Monitor
from covey.training.scores import Fixture
from covey.training.setup import Setup

RATIO = 8  # training steps for each step of evaluation, unless eval_every is given
_RATED_AGAINST = 3  # of the pool's newest policies, beside the best one
_VERDICT_SHARE, _VERDICT_EPISODES = 0.05, 100  # at most, of the run's steps and in number

log = logging.getLogger("covey")


class _UnderWay(NamedTuple):
    fixtures: list[Fixture]
    scoring: Scoring


class Evaluator:
    def __init__(self, setup: Setup, collector: Collector, monitor: Monitor) -> None:
        self._setup, self._config = setup, setup.config
        self._collector, self._monitor = collector, monitor
        self._team, self._episodes = (
            setup.metadata.spaces.spec.team,
            self._config.eval_episodes or 0,
        )
        self._under_way: _UnderWay | None = None
        # A limit far above 1000 is seldom reached, so it says little of what an episode costs.
        self._length = self._usual_length = float(min(setup.episode_limit or 0, 1000))

    def started(self, state: TrainState) -> TrainState:
        steps, period = state.counters.steps, self._period(0)
        return state.with_counters(
            evaluation_due=state.counters.evaluation_due or (steps // period + 1) * period
        )

    def having_seen(self, state: TrainState, rollout: Rollout) -> TrainState:
        """Where the sides are unknown, with the products of the agents' rewards added.

        Each is about its rollout's mean: about the run's, two that both improve would seem allies.
        """
        if self._team is None or self._team.sides:
            return state
        rewards, before = rollout.reward[rollout.valid].astype(np.float64), state.reward_products
        centred = rewards - rewards.sum(0) / max(len(rewards), 1)
        return replace(
            state, reward_products=centred.T @ centred + (0 if before is None else before)
        )

    def is_due(self, state: TrainState, ending: bool) -> bool:
        is_time = ending or state.counters.steps >= state.counters.evaluation_due
        return self._episodes > 0 and is_time and state.evaluating is None

    def begun(self, state: TrainState) -> TrainState:
        """Of the latest policy, for the record that was held last."""
        rivals = scores.rivals_in(self._team, state.reward_products)
        if self._team and not self._team.sides and any(rivals.values()):
            name, others = next(pair for pair in rivals.items() if pair[1])
            self._monitor.tell_once(
                f"{name} is taken for a rival of {', '.join(others)}, as their rewards tend to move"
                " apart. So policies are ranked by how each does against random play. If they are"
                f" allies, say so: --team all={','.join(self._team.names)}"
            )
        return replace(state, evaluating=state.policies[-1]).with_counters(held_rivals=rivals)

    def applied(self, state: TrainState, ending: bool) -> TrainState:
        """With the awaited scores in their record, if it is time. Until then, training goes on."""
        if state.evaluating is None:
            return state
        counters, is_now = state.counters, self._is_time_to_apply(state.counters, ending)
        if self._under_way is None:
            wanted = scores.fixtures(counters.held_rivals, list(self._opponents(state)))
            first = seeds.first_episode_seed(self._config.seed, Purpose.EVALUATION)
            if self._config.self_play:  # ratings need new games each time
                first = seeds.first_episode_seed(
                    self._config.seed, Purpose.EVALUATION, counters.steps
                )
            numbers = range(first, first + self._episodes)
            self._under_way = self._playing(state, state.evaluating, wanted, numbers, is_now)
        if not (is_now or (self._monitor.target is None and self._under_way.scoring.is_done())):
            return state
        played, self._under_way = self._played(self._under_way), None
        if played is None:
            log.warning("An evaluation is left out, as it would run well past --time-limit.")
            return replace(state, evaluating=None)
        for notice in notices(next(iter(played.values())), self._config.log_info):
            self._monitor.tell_once(notice)
        return self._ranked(state, played)

    def verdict(self, state: TrainState) -> Verdict | None:
        """What the best policy is worth. The episodes that it was chosen on flatter it."""
        if state.best is None or not self._episodes:
            return None
        rivals = state.counters.rivals
        wanted = list(dict.fromkeys(Fixture(tuple(each)) for each in rivals.values())) or [
            Fixture()
        ]
        affordable = (
            _VERDICT_SHARE * state.counters.steps / (len(wanted) * (self._length or math.inf))
        )
        count = max(min(int(affordable), _VERDICT_EPISODES), self._episodes)
        first = seeds.first_episode_seed(self._config.seed, Purpose.VERDICT)
        played = self._played(
            self._playing(state, state.best, wanted, range(first, first + count), True, False)
        )
        return played and Verdict(scores.of_each_episode(rivals, played), any(rivals.values()))  # type: ignore[return-value]

    def _is_time_to_apply(self, counters: Counters, ending: bool) -> bool:
        """By the steps alone. The metrics are the same whenever it is, and only a stop is not."""
        config, target, began = self._config, self._monitor.target, counters.held[0]["step"]
        assert config.actors is not None
        if ending or self._monitor.has_callback or config.self_play:
            return True
        if (
            not self._setup.worker_config.eval_copies
            or self._setup.worker_config.form == "compiled"
        ):
            return True
        if (config.actors <= self._episodes) if target is not None else not self._setup.workers:
            return True  # no worker would be idle
        due = max(counters.evaluation_due + self._period(0), began + 1)  # the next, at the soonest
        if target is not None:
            due = min(due, began + math.ceil(1.5 * (self._usual_length or 1000) * config.actors))
        return counters.steps >= due

    def _opponents(self, state: TrainState) -> dict[int, PolicyNetwork]:
        """In self-play, those that a policy is rated against, by their steps."""
        counters = state.counters
        earlier = [
            pair for pair in zip(counters.pool, state.pool, strict=True) if pair[0] < counters.steps
        ]
        best = {counters.best_step: state.best} if earlier and state.best else {}
        return dict(earlier[-_RATED_AGAINST:]) | best

    def _playing(
        self,
        state: TrainState,
        network: PolicyNetwork,
        fixtures: list[Fixture],
        numbers: range,
        is_awaited: bool,
        is_rated: bool = True,
    ) -> _UnderWay:
        players = {
            k: Player(each, {STOCHASTIC: True}) for k, each in self._opponents(state).items()
        }
        seconds, length = (
            self._monitor.seconds_to_evaluate,
            0 if is_awaited else self._length or 1000,
        )
        samples = is_rated and self._config.self_play
        tasks = [
            Evaluate(
                numbers, dict.fromkeys(others, players.get(opponent)), samples, seconds, length
            )
            for others, opponent in fixtures
        ]
        return _UnderWay(fixtures, self._collector.evaluate(network, tasks))

    def _played(self, under_way: _UnderWay) -> dict[Fixture, list[Episode]] | None:
        with self._monitor.waiting(), self._monitor.clock.spending("evaluation"):
            episodes = under_way.scoring.episodes()
        return None if episodes is None else dict(zip(under_way.fixtures, episodes, strict=True))

    def _ranked(self, state: TrainState, played: dict[Fixture, list[Episode]]) -> TrainState:
        """After storing the policy if it is the best, and scheduling the next evaluation."""
        counters, network = state.counters, state.evaluating
        assert network is not None
        (held, *later), rivals, best = counters.held, counters.held_rivals, counters.best_score
        record: Record = held | scores.record(rivals, played)
        step, cost = record["step"], record["eval/length"]
        if self._config.self_play:
            matches = [*counters.matches, *map(list, scores.matches(step, played))]
            rating, cost = elo.ratings(matches), cost * len(played)
            record["eval/score"], best = (
                rating[step],
                None if best is None else rating[counters.best_step],
            )
            state = state.with_counters(matches=matches, best_score=best)
        score = record[score_key(record)]
        state = state.with_counters(eval_return=score, eval_score=score, held=[record, *later])
        if best is None or score >= best or rivals != counters.rivals:  # other rivals, other scores
            self._setup.metadata.write_policy(self._monitor.folder.best, network, step)
            state = replace(state, best=network)
            state = state.with_counters(best_score=score, best_step=step, rivals=rivals)
        self._length, due, period = (
            record["eval/length"],
            counters.evaluation_due,
            self._period(cost),
        )
        due += max((step - due) // period + 1, 0) * period
        return replace(state, evaluating=None).with_counters(evaluation_due=due)

    def _period(self, measured_length: float) -> int:
        """With many actors, it leaves an episode the time to end before the next is due."""
        config, length = self._config, max(measured_length, self._usual_length)
        assert config.decay_steps is not None
        by_cost = round(max(RATIO * self._episodes, 2 * (config.actors or 0)) * length)
        most = 25 if config.self_play else 100  # in a run; a rating takes many matches
        return config.eval_every or max(by_cost, config.decay_steps // most, 1)
