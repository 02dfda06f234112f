"""Evaluation during a run: when it is due, when its scores apply, and the best policy's file."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from covey import seeds
from covey.acting.collector import Collector, Scoring
from covey.acting.evaluation import covering
from covey.acting.opponents import STOCHASTIC, Player
from covey.acting.worker import Evaluate
from covey.envs.stepping.episodes import Episode, is_one_repeated, notices
from covey.experience import Rollout
from covey.networks.policies import PolicyNetwork
from covey.runs.metrics import Record, score_key
from covey.runs.train_state import Counters, TrainState
from covey.seeds import Purpose
from covey.training import elo, leaders, scores
from covey.training.display import Verdict
from covey.training.leaders import Entry
from covey.training.monitor import Monitor
from covey.training.scores import Fixture
from covey.training.setup import Setup

RATIO = 8  # training steps for each step of evaluation, unless eval_every is given
_RATED_AGAINST = 3  # of the pool's newest policies, beside the best one
_VERDICT_SHARE, _VERDICT_EPISODES = 0.05, 100  # at most, of the run's steps and in number
_PLAY_OFF_SHARE, _PLAY_OFF_EPISODES = 0.1, 10_000  # likewise
# Where their number is left open, an evaluation has the episodes for a standard error of this share
# of its score, as long as so many evaluations fit into the run.
_PRECISION, _FEWEST_EVALUATIONS, _MOST_EPISODES = 0.02, 20, 1000

Played = dict[Fixture, list[Episode]]

log = logging.getLogger("covey")


class _UnderWay(NamedTuple):
    fixtures: list[Fixture]
    scoring: Scoring


class Evaluator:
    def __init__(self, setup: Setup, collector: Collector, monitor: Monitor) -> None:
        self._setup, self._config = setup, setup.config
        self._collector, self._monitor = collector, monitor
        self._team, self._episodes = setup.metadata.spaces.spec.team, setup.eval_episodes
        self._under_way: _UnderWay | None = None
        self._takes_highest = setup.config.self_play or setup.config.format < 3
        self._adapts = setup.config.eval_episodes is None and not self._takes_highest
        self.is_out_of_time = False  # an evaluation waits for the next call
        # A limit far above 1000 is seldom reached, so it says little of what an episode costs.
        self._length = self._usual_length = float(min(setup.episode_limit or 0, 1000))

    def started(self, state: TrainState) -> TrainState:
        wanted = scores.fixtures(scores.rivals_in(self._team))
        steps, period = state.counters.steps, self._period(self._least(wanted) * len(wanted), 0)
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
            self._monitor.notices.tell_once(
                f"{name} is taken for a rival of {', '.join(others)}, as their rewards tend to move"
                " apart. So policies are ranked by how each does against random play. If they are"
                f" allies, say so: --team all={','.join(self._team.names)}"
            )
        return replace(state, evaluating=state.policies[-1]).with_counters(held_rivals=rivals)

    def applied(self, state: TrainState, ending: bool) -> TrainState:
        """With the awaited scores in their record, if it is time. Until then, training goes on."""
        if state.evaluating is None or self.is_out_of_time:
            return state
        counters, is_now = state.counters, self._is_time_to_apply(state.counters, ending)
        if self._under_way is None:
            wanted = scores.fixtures(counters.held_rivals, list(self._opponents(state)))
            is_rated = self._config.self_play  # ratings need new games each time
            first = seeds.first_episode_seed(
                self._config.seed, Purpose.EVALUATION, counters.steps * is_rated
            )
            numbers = range(first, first + max(counters.eval_episodes, self._least(wanted)))
            self._under_way = self._playing(
                state, state.evaluating, wanted, numbers, is_now, is_rated
            )
        if not (is_now or (self._monitor.target is None and self._under_way.scoring.is_done())):
            return state
        played, self._under_way = self._played(self._under_way), None
        if played is None:
            return self._postponed(state)
        for notice in notices(next(iter(played.values())), self._config.log_info):
            self._monitor.notices.tell_once(notice)
        return self._ranked(state, played)

    def settled(self, state: TrainState) -> TrainState:
        """At a run's end: with the best policy chosen among the leaders on new episodes."""
        counters = state.counters
        first = seeds.first_episode_seed(self._config.seed, Purpose.PLAY_OFF)
        if counters.is_settled or not counters.entries or self.is_out_of_time:
            return state

        def play(network: PolicyNetwork, numbers: range) -> list[float] | None:
            played = self._judged(
                state, network, range(first + numbers.start, first + numbers.stop)
            )
            return None if played is None else _scores(counters.rivals, played)

        *earlier, latest = _entries(state)
        most = int(min(_PLAY_OFF_SHARE * counters.steps / counters.eval_steps, _PLAY_OFF_EPISODES))
        least = self._least(scores.fixtures(counters.rivals))
        if (winner := leaders.played_off(earlier, latest, play, least, most)) is None:
            return state
        return self._delivering(state, winner.network, winner.step).with_counters(is_settled=True)

    def verdict(self, state: TrainState) -> Verdict | None:
        """What the best policy is worth. The episodes that it was chosen on flatter it."""
        counters, rivals = state.counters, state.counters.rivals
        if state.best is None or not self._episodes or self.is_out_of_time:
            return None
        cost = counters.eval_steps or self._length or math.inf
        count = min(int(_VERDICT_SHARE * counters.steps / cost), _VERDICT_EPISODES)
        first = seeds.first_episode_seed(self._config.seed, Purpose.VERDICT)
        numbers = range(first, first + max(count, self._least(scores.fixtures(rivals))))
        if (played := self._judged(state, state.best, numbers)) is None:
            return None
        found, sampled = scores.of_each_episode(rivals, played), None
        # An exploring policy that earns more than the greedy one may be the better to deploy.
        exploring = self._monitor.display.train_return or -math.inf
        if not rivals and len(found) > 1 and exploring > np.median(found):
            drawn = self._judged(state, state.best, numbers, samples=True)
            if drawn and leaders.lead(_scores(rivals, drawn), _scores(rivals, played)) > 4:
                sampled = float(scores.of_each_episode(rivals, drawn).mean())
        opponents = {"random play"} if any(rivals.values()) else set()
        opponents |= {"random play" if x == "random" else x for x in self._config.opponent.values()}
        return Verdict(
            found, sorted(opponents), all(map(is_one_repeated, played.values())), sampled
        )

    def _least(self, fixtures: Sequence[Fixture]) -> int:
        """Episodes of each. Left open, their number is shared among many sides."""
        if not self._adapts:
            return self._episodes
        return min(math.ceil(3 * self._episodes / len(fixtures)), self._episodes)

    def _is_time_to_apply(self, counters: Counters, ending: bool) -> bool:
        """By the steps alone. The metrics are the same whenever it is, and only a stop is not."""
        config, target, began = self._config, self._monitor.target, counters.held[0]["step"]
        assert config.actors is not None
        if ending or self._monitor.has_callback or config.self_play:
            return True
        if not self._setup.worker_config.eval_copies or self._setup.worker_config.form.is_compiled:
            return True
        if (config.actors <= self._episodes) if target is not None else not self._setup.workers:
            return True  # no worker would be idle
        period = self._period(self._episodes, 0)
        due = max(counters.evaluation_due + period, began + 1)  # the next, at the soonest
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
        samples: bool,
    ) -> _UnderWay:
        players = {
            k: Player(each, {STOCHASTIC: True}) for k, each in self._opponents(state).items()
        }
        numbers = covering(numbers, self._setup.worker_config.tasks)
        seconds = self._monitor.seconds_to_evaluate
        length = 0 if is_awaited else self._length or 1000
        tasks = [
            Evaluate(
                numbers, dict.fromkeys(others, players.get(opponent)), samples, seconds, length
            )
            for others, opponent in fixtures
        ]
        return _UnderWay(fixtures, self._collector.evaluate(network, tasks))

    def _played(self, under_way: _UnderWay) -> Played | None:
        with self._monitor.waiting(), self._monitor.clock.spending("evaluation"):
            episodes = under_way.scoring.episodes()
        return None if episodes is None else dict(zip(under_way.fixtures, episodes, strict=True))

    def _judged(
        self, state: TrainState, network: PolicyNetwork, numbers: range, samples: bool = False
    ) -> Played | None:
        """Only the episodes that make up a score."""
        others = dict.fromkeys(map(tuple, state.counters.rivals.values())) or [()]
        wanted = [Fixture(each) for each in others]
        return self._played(self._playing(state, network, wanted, numbers, True, samples))

    def _postponed(self, state: TrainState) -> TrainState:
        """Nothing shows an earlier policy to be better, so until a resume the latest is best."""
        log.warning("An evaluation would run well past --time-limit, and waits for a resume.")
        self.is_out_of_time, counters = True, state.counters
        if counters.entries:
            state = self._delivering(state, state.policies[-1], counters.steps)
        return state.with_counters(eval_return=None)

    def _ranked(self, state: TrainState, played: Played) -> TrainState:
        """After storing the policy if it is the best, and scheduling the next evaluation."""
        config, counters, network = self._config, state.counters, state.evaluating
        assert network is not None
        (held, *later), rivals, best = counters.held, counters.held_rivals, counters.best_score
        record: Record = held | scores.record(rivals, played)
        step, self._length = record["step"], record["eval/length"]
        if config.self_play:
            matches = [*counters.matches, *map(list, scores.matches(step, scores.learned(played)))]
            rating = elo.ratings(matches)
            record["eval/score"] = rating[step]
            best = None if best is None else rating[counters.best_step]
            state = state.with_counters(matches=matches, best_score=best)
        score, is_first = record[score_key(record)], best is None or rivals != counters.rivals
        state = state.with_counters(eval_return=score, eval_score=score, held=[record, *later])
        state = state.with_counters(rivals=rivals, eval_steps=self._length * len(played))
        if self._takes_highest:
            if is_first or score >= best:
                state = self._delivering(state, network, step).with_counters(best_score=score)
        else:
            state = self._entered(state, Entry(step, network, _scores(rivals, played)), is_first)
        count = len(next(iter(played.values())))
        if self._adapts:
            count = self._wanted_episodes(state.counters, list(played))
            state = state.with_counters(eval_episodes=count)
        due, period = counters.evaluation_due, self._period(count * len(played), self._length)
        due += max((step - due) // period + 1, 0) * period
        return replace(state, evaluating=None).with_counters(evaluation_due=due)

    def _entered(self, state: TrainState, latest: Entry, is_first: bool) -> TrainState:
        """With other rivals than before, the earlier scores do not count."""
        earlier = [] if is_first else _entries(state)[:-1]
        winner, warmup = leaders.chosen(earlier, latest), self._setup.untrained_steps
        entries = [*(leaders.with_entry(earlier, latest) if latest.step > warmup else []), latest]
        state = replace(state, leaders=[each.network for each in entries]).with_counters(
            entries=[(each.step, list(each.scores)) for each in entries], is_settled=False
        )
        return self._delivering(state, winner.network, winner.step)

    def _delivering(self, state: TrainState, network: PolicyNetwork, step: int) -> TrainState:
        counters = state.counters
        if state.best is not network or step != counters.best_step:
            self._setup.metadata.write_policy(self._monitor.folder.best, network, step)
        known = {each: float(np.mean(found)) for each, found in counters.entries}
        score = known.get(step, counters.best_score)
        return replace(state, best=network).with_counters(best_step=step, best_score=score)

    def _wanted_episodes(self, counters: Counters, fixtures: Sequence[Fixture]) -> int:
        assert self._config.decay_steps is not None
        found = counters.entries[-1][1]
        noise = (np.std(found) / (_PRECISION * abs(np.mean(found)) or math.ulp(1))) ** 2
        steps = self._config.eval_every or self._config.decay_steps / _FEWEST_EVALUATIONS
        affordable = steps / (RATIO * max(counters.eval_steps, self._usual_length * len(fixtures)))
        return max(int(min(noise, affordable, _MOST_EPISODES)), self._least(fixtures))

    def _period(self, episodes: int, measured_length: float) -> int:
        """With many actors, it leaves an episode the time to end before the next is due."""
        config, length = self._config, max(measured_length, self._usual_length)
        assert config.decay_steps is not None
        by_cost = round(max(RATIO * episodes, 2 * (config.actors or 0)) * length)
        most = 25 if config.self_play else 100  # in a run; a rating takes many matches
        return config.eval_every or max(by_cost, config.decay_steps // most, 1)


def _entries(state: TrainState) -> list[Entry]:
    pairs = zip(state.counters.entries, state.leaders, strict=True)
    return [Entry(step, network, found) for (step, found), network in pairs]


def _scores(rivals: scores.Rivals, played: Played) -> list[float]:
    return scores.of_each_episode(rivals, scores.learned(played)).tolist()
