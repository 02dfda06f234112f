"""Evaluation during a run: when it is due, when its scores apply, and the best policy's file."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from covey import seeds
from covey.envs.stepping.episodes import Episode, notices
from covey.experience import Rollout
from covey.runs.metrics import Record, score_key
from covey.runs.train_state import Counters, TrainState
from covey.seeds import Purpose
from covey.training import elo, leaders, multipliers, scores
from covey.training.arena import Arena, UnderWay, earlier_policies
from covey.training.criteria import excess
from covey.training.leaders import Entry
from covey.training.monitor import Monitor
from covey.training.scores import Fixture, Played
from covey.training.setup import Setup

RATIO = 8  # training steps for each step of evaluation, unless eval_every is given
LIMITS_SHARE = 0.25  # of the run's steps, at most, to show at its end that a policy keeps them
_MARGIN = 2.5  # standard errors of that, which training aims to stay below a limit
# Where their number is left open, an evaluation has the episodes for a standard error of this share
# of its score, as long as so many evaluations fit into the run.
_PRECISION, _FEWEST_EVALUATIONS, _MOST_EPISODES = 0.02, 20, 1000

log = logging.getLogger("covey")


class Evaluator:
    def __init__(self, setup: Setup, arena: Arena, monitor: Monitor) -> None:
        self._setup, self._config, self._criteria = setup, setup.config, setup.criteria
        self._arena, self._monitor = arena, monitor
        self._team, self._episodes = setup.metadata.spaces.spec.team, setup.eval_episodes
        self._under_way: UnderWay | None = None
        self._takes_highest = setup.config.self_play or (
            setup.config.format < 3 and setup.criteria.is_usual
        )
        self._adapts = setup.config.eval_episodes is None and not self._takes_highest
        self.is_out_of_time = False  # an evaluation waits for the next call
        # A limit far above 1000 is seldom reached, so it says little of what an episode costs.
        self.length = self._usual_length = float(min(setup.episode_limit or 0, 1000))

    def started(self, state: TrainState) -> TrainState:
        wanted = scores.fixtures(scores.rivals_in(self._team))
        steps, period = state.counters.steps, self._period(self.least(wanted) * len(wanted), 0)
        if state.best is None:
            state = state.with_counters(unmet=list(self._criteria.limits))
        return state.with_counters(
            evaluation_due=state.counters.evaluation_due or (steps // period + 1) * period
        )

    def having_seen(self, state: TrainState, rollout: Rollout) -> TrainState:
        """Where the sides are unknown, with the products of the agents' rewards added.

        Each is about its rollout's mean: about the run's, two that both improve would seem allies.
        """
        if self._team is None or self._team.sides or self._setup.judges_as_one:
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
            wanted = scores.fixtures(counters.held_rivals, list(earlier_policies(state)))
            # Ratings need new games each time, and multipliers must not be fitted to a few seeds.
            is_rated, is_limited = self._config.self_play, bool(self._criteria.limits)
            first = seeds.first_episode_seed(
                self._config.seed, Purpose.EVALUATION, counters.steps * (is_rated or is_limited)
            )
            numbers = range(first, first + max(counters.eval_episodes, self.least(wanted)))
            how = {"stochastic": is_rated, "length": 0 if is_now else self.length or 1000}
            self._under_way = self._arena.begun(state, state.evaluating, wanted, numbers, **how)
        if not (is_now or (self._monitor.target is None and self._under_way.scoring.is_done())):
            return state
        played, self._under_way = self._arena.awaited(self._under_way), None
        if played is None:
            return self._postponed(state)
        episodes = next(iter(played.values()))
        if self._config.restore == "reset" and state.best is None:  # no trial has looked for them
            self._criteria.refuse_unseen(episodes)
        for notice in notices(episodes, self._config.log_info):
            self._monitor.notices.tell_once(notice)
        return self._ranked(state, played)

    def entry(self, state: TrainState, network: Any, step: int, played: Played) -> Entry:
        criteria, episodes = self._criteria, next(iter(played.values()))
        over = excess(criteria.costs(episodes), list(criteria.limits.values()))
        found = scores.ranking(criteria, state.counters.rivals, played)
        return Entry(step, network, found, over.tolist() if criteria.limits else ())

    def entries(self, state: TrainState) -> list[Entry]:
        pairs = zip(state.counters.entries, state.leaders, strict=True)
        return [Entry(step, network, *found) for (step, *found), network in pairs]

    def delivering(
        self, state: TrainState, network: Any, step: int, unmet: Sequence[str] = ()
    ) -> TrainState:
        """With that policy as the best, and in its file."""
        counters, unmet = state.counters, list(unmet)
        if state.best is not network or (step, unmet) != (counters.best_step, counters.unmet):
            self._setup.metadata.write_policy(self._monitor.folder.best, network, step, unmet)
        known = {x[0]: self._criteria.sign * float(np.mean(x[1])) for x in counters.entries}
        score = known.get(step, counters.best_score)
        return replace(state, best=network).with_counters(
            best_step=step, best_score=score, unmet=unmet, verdict=None
        )

    def least(self, fixtures: Sequence[Fixture]) -> int:
        """Episodes of each. Left open, their number is shared among many sides."""
        if not self._adapts:
            return self._episodes
        return min(math.ceil(3 * self._episodes / len(fixtures)), self._episodes)

    def _is_time_to_apply(self, counters: Counters, ending: bool) -> bool:
        """By the steps alone. The metrics are the same whenever it is, and only a stop is not."""
        config, target, began = self._config, self._monitor.target, counters.held[0]["step"]
        assert config.actors is not None
        if ending or self._monitor.has_callback or config.self_play or config.limit:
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

    def _postponed(self, state: TrainState) -> TrainState:
        """Nothing shows an earlier policy to be better, so until a resume the latest is best."""
        log.warning("An evaluation would run well past --time-limit, and waits for a resume.")
        self.is_out_of_time, counters = True, state.counters
        if counters.entries:
            state = self.delivering(
                state, state.policies[-1], counters.steps, list(self._criteria.limits)
            )
        return state.with_counters(eval_return=None)

    def _ranked(self, state: TrainState, played: Played) -> TrainState:
        """After storing the policy if it is the best, and scheduling the next evaluation."""
        config, counters, network = self._config, state.counters, state.evaluating
        assert network is not None
        (held, *later), rivals, best = counters.held, counters.held_rivals, counters.best_score
        record: Record = held | scores.record(self._criteria, rivals, played)
        step, self.length = record["step"], record["eval/length"]
        if config.self_play:
            matches = [*counters.matches, *map(list, scores.matches(step, scores.learned(played)))]
            rating = elo.ratings(matches)
            record["eval/score"] = rating[step]
            best = None if best is None else rating[counters.best_step]
            state = state.with_counters(matches=matches, best_score=best)
        score, is_first = record[score_key(record)], best is None or rivals != counters.rivals
        paid = record["eval/return"] if self._criteria.measure else score
        state = state.with_counters(eval_return=paid, eval_score=score, held=[record, *later])
        state = state.with_counters(rivals=rivals, eval_steps=self.length * len(played))
        if self._takes_highest:
            if is_first or score >= best:
                state = self.delivering(state, network, step).with_counters(best_score=score)
        else:
            state = self._entered(state, self.entry(state, network, step, played), is_first)
        count = len(episodes := next(iter(played.values())))
        # With limits, evaluations steer training. One that a stop has caused must not.
        steers = not config.limit or step >= counters.evaluation_due
        if config.limit and steers and step > self._setup.untrained_steps:
            state = self._corrected(state, episodes)
        if self._adapts and steers:
            count = self._wanted_episodes(state.counters, list(played))
            state = state.with_counters(eval_episodes=count)
        due, period = counters.evaluation_due, self._period(count * len(played), self.length)
        due += max((step - due) // period + 1, 0) * period
        return replace(state, evaluating=None).with_counters(evaluation_due=due)

    def _entered(self, state: TrainState, latest: Entry, is_first: bool) -> TrainState:
        """With other rivals than before, the earlier scores do not count."""
        earlier = [] if is_first else self.entries(state)[:-1]
        winner, warmup = leaders.chosen(earlier, latest), self._setup.untrained_steps
        entries = [*(leaders.with_entry(earlier, latest) if latest.step > warmup else []), latest]
        kept = [(x.step, list(x.scores), *[list(x.excess)] * bool(x.excess)) for x in entries]
        state = replace(state, leaders=[each.network for each in entries])
        state = state.with_counters(entries=kept, is_settled=False)
        return self.delivering(state, winner.network, winner.step, list(self._criteria.limits))

    def _corrected(self, state: TrainState, episodes: Sequence[Episode]) -> TrainState:
        """Training explores, and the limits are those of the policy as it will be deployed."""
        assert self._config.decay_steps is not None
        costs = self._criteria.costs(episodes)
        count = LIMITS_SHARE / 2 * self._config.decay_steps / state.counters.eval_steps
        needed = costs.mean(0) + _MARGIN * costs.std(0) / math.sqrt(min(max(count, 5), 100))
        deployed = dict(zip(self._criteria.limits, needed.tolist(), strict=True))
        return state.with_counters(
            multipliers=multipliers.corrected(state.counters.multipliers, deployed)
        )

    def _wanted_episodes(self, counters: Counters, fixtures: Sequence[Fixture]) -> int:
        assert self._config.decay_steps is not None
        found = counters.entries[-1][1]
        noise = (np.std(found) / (_PRECISION * abs(np.mean(found)) or math.ulp(1))) ** 2
        steps = self._config.eval_every or self._config.decay_steps / _FEWEST_EVALUATIONS
        affordable = steps / (RATIO * max(counters.eval_steps, self._usual_length * len(fixtures)))
        return max(int(min(noise, affordable, _MOST_EPISODES)), self.least(fixtures))

    def _period(self, episodes: int, measured_length: float) -> int:
        """With many actors, it leaves an episode the time to end before the next is due."""
        config, length = self._config, max(measured_length, self._usual_length)
        assert config.decay_steps is not None
        by_cost = round(max(RATIO * episodes, 2 * (config.actors or 0)) * length)
        most = 25 if config.self_play else 100  # in a run; a rating takes many matches
        return config.eval_every or max(by_cost, config.decay_steps // most, 1)
