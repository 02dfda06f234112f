"""Evaluation during a run: when it is due, what a policy scores, and which has been the best."""

import logging
import time
from dataclasses import replace

import numpy as np

from covey import seeds
from covey.acting.collector import Collector
from covey.envs.episodes import Episode, means, notices, tally
from covey.experience import Rollout
from covey.runs.metrics import Record
from covey.runs.train_state import Counters, TrainState
from covey.seeds import Purpose
from covey.training.monitor import Monitor
from covey.training.setup import Setup

RATIO = 8  # training steps for each step of evaluation, unless eval_every is given
RIVALRY = -0.1  # two agents compete if the correlation of their rewards is below this

log = logging.getLogger("covey")


class Evaluator:
    def __init__(self, setup: Setup, collector: Collector, monitor: Monitor) -> None:
        self._setup, self._config = setup, setup.config
        self._collector, self._monitor = collector, monitor
        self._agents, self._episodes = (
            setup.metadata.spaces.spec.agents,
            setup.config.eval_episodes or 0,
        )

    def started(self, state: TrainState) -> TrainState:
        return state.with_counters(evaluation_due=state.counters.evaluation_due or self._period(0))

    def having_seen(self, state: TrainState, rollout: Rollout) -> TrainState:
        """With the products of the agents' rewards, each about its rollout's mean, added.

        About the run's mean, any two agents that both improve would seem to be allies.
        """
        if not self._agents:
            return state
        rewards, before = rollout.reward[rollout.valid].astype(np.float64), state.reward_products
        centred = rewards - rewards.sum(0) / max(len(rewards), 1)
        return replace(
            state, reward_products=centred.T @ centred + (0 if before is None else before)
        )

    def is_due(self, counters: Counters, ending: bool) -> bool:
        return self._episodes > 0 and (ending or counters.steps >= counters.evaluation_due)

    def scores(self, state: TrainState) -> Record:
        """Of the latest policy; none if they take too long. It changes nothing, so may be cut."""
        monitor = self._monitor
        deadline = time.monotonic() + monitor.seconds_to_evaluate
        try:
            with monitor.waiting(), monitor.clock.spending("evaluation"):
                return self._scores(state, deadline)
        except TimeoutError:
            log.warning("An evaluation is left out, as it would run well past --time-limit.")
            return {}

    def ranked(self, state: TrainState, scores: Record) -> TrainState:
        """After storing the policy that earned them if it is the best, and scheduling the next."""
        counters, network = state.counters, state.policies[-1]
        score: float = scores["eval/score" if self._agents else "eval/return"]
        rivals = rivals_in(state, self._setup)
        state = state.with_counters(eval_return=scores["eval/return"], eval_score=score)
        # Scores against other rivals do not compare.
        if counters.best_score is None or score >= counters.best_score or rivals != counters.rivals:
            self._setup.metadata.write_policy(self._monitor.folder.best, network, counters.steps)
            state = replace(state, best=network)
            state = state.with_counters(best_score=score, best_step=counters.steps, rivals=rivals)
        due, period = counters.evaluation_due, self._period(scores["eval/length"])
        passed = max((counters.steps - due) // period + 1, 0)
        return state.with_counters(evaluation_due=due + passed * period)

    def _played(
        self, state: TrainState, at_random: tuple[str, ...], deadline: float
    ) -> list[Episode]:
        first = seeds.first_episode_seed(self._config.seed, Purpose.EVALUATION)
        episode_seeds, seconds = range(first, first + self._episodes), deadline - time.monotonic()
        episodes = self._collector.evaluate(state.policies[-1], episode_seeds, at_random, seconds)
        if episodes is None:
            raise TimeoutError
        return episodes

    def _scores(self, state: TrainState, deadline: float) -> Record:
        """With several agents, `eval/score` is the learners' mean return against random rivals.

        Against a rival that learns too, a return would say as much about the rival.
        """
        episodes = self._played(state, (), deadline)
        for notice in notices(episodes, self._config.log_info):
            self._monitor.tell_once(notice)
        spread = float(np.std([episode.total_reward for episode in episodes]))
        record = means(tally(episodes), "eval/") | {"eval/return_std": spread}
        played: dict[tuple[str, ...], Record] = {(): record}
        each = []
        for name, listed in rivals_in(state, self._setup).items():
            if (rivals := tuple(listed)) not in played:
                played[rivals] = means(tally(self._played(state, rivals, deadline)), "eval/")
            each.append(played[rivals][f"eval/{name}/return"])
            if rivals:
                record[f"eval/{name}/return_against_random"] = each[-1]
        return record | {"eval/score": sum(each) / len(each)} if each else record

    def _period(self, measured_length: float) -> int:
        assert self._config.decay_steps is not None
        # A limit far above 1000 is seldom reached, so it says little of what an episode costs.
        length = max(measured_length, min(self._setup.episode_limit or 0, 1000))
        by_cost = round(RATIO * self._episodes * length)
        return self._config.eval_every or max(by_cost, self._config.decay_steps // 100, 1)


def rivals_in(state: TrainState, setup: Setup) -> dict[str, list[str]]:
    """For each agent that learns, those of the others that learn which compete with it."""
    fixed, products = {*setup.config.opponent, *setup.config.frozen}, state.reward_products
    learners = {
        i: name for i, name in enumerate(setup.metadata.spaces.spec.agents) if name not in fixed
    }
    if products is None:
        return {name: [] for name in learners.values()}
    spread = np.sqrt(np.diag(products))
    opposed = products < RIVALRY * np.outer(spread, spread)
    return {name: [learners[j] for j in learners if opposed[i, j]] for i, name in learners.items()}
