"""Evaluation during a run: when it is due, and which policy has been the best."""

import logging
import time
from pathlib import Path

import numpy as np

from covey import seeds
from covey.acting.pool import Pool
from covey.envs.episodes import Episode, means, notices, tally
from covey.rollout import Rollout
from covey.runs.metrics import Record
from covey.runs.snapshot import Snapshot
from covey.seeds import Purpose
from covey.training import rivalry
from covey.training.preparation import Prepared

RATIO = 8  # training steps for each step of evaluation, unless eval_every is given

log = logging.getLogger("covey")


class Examiner:
    def __init__(self, prepared: Prepared, snapshot: Snapshot, pool: Pool, best: Path) -> None:
        self._prepared, self._settings = prepared, prepared.config.settings
        self._snapshot, self._ledger = snapshot, snapshot.ledger
        self._pool, self._best = pool, best
        self._team, self._episodes = (
            prepared.blueprint.spaces.spec.team,
            self._settings.eval_episodes or 0,
        )
        self._told: set[str] = set()
        self._ledger.evaluation_due = self._ledger.evaluation_due or self._period(0)

    def watch(self, rollout: Rollout) -> None:
        if self._team:
            snapshot = self._snapshot
            snapshot.reward_products = rivalry.including(snapshot.reward_products, rollout)

    def is_due(self, ending: bool) -> bool:
        on_schedule = self._ledger.steps >= self._ledger.evaluation_due
        return self._episodes > 0 and (ending or on_schedule)

    def tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            log.warning("%s", notice)

    def play(self, seconds: float) -> Record:
        """Score the latest policy, unless that takes longer. It changes nothing, so may be cut."""
        self._deadline = time.monotonic() + seconds
        try:
            return self._scores()
        except TimeoutError:
            log.warning("An evaluation is left out, as it would run well past --time-limit.")
            return {}

    def _played(self, episode_seeds: range, at_random: tuple[str, ...] = ()) -> list[Episode]:
        seconds = self._deadline - time.monotonic()
        episodes = self._pool.evaluate(
            self._snapshot.policies[-1], episode_seeds, at_random, seconds
        )
        if episodes is None:
            raise TimeoutError
        return episodes

    def _scores(self) -> Record:
        settings = self._settings
        first = seeds.first_episode_seed(settings.seed, Purpose.EVALUATION)
        episode_seeds = range(first, first + self._episodes)
        episodes = self._played(episode_seeds)
        for notice in notices(episodes, settings.log_info):
            self.tell_once(notice)
        spread = float(np.std([episode.total_reward for episode in episodes]))
        record = means(tally(episodes), "eval/") | {"eval/return_std": spread}
        return record | self._team_score(record, episode_seeds) if self._team else record

    def note(self, record: Record) -> None:
        """Keep the policy that earned this record if it is the best."""
        ledger, network = self._ledger, self._snapshot.policies[-1]
        ledger.eval_return = record["eval/return"]
        ledger.eval_score = score = record["eval/score" if self._team else "eval/return"]
        rivals = self._rivals()  # scores against other rivals do not compare
        if ledger.best_score is None or score >= ledger.best_score or rivals != ledger.rivals:
            self._prepared.blueprint.write_policy(self._best, network, ledger.steps)
            ledger.best_score, ledger.best_step, ledger.rivals = score, ledger.steps, rivals
            self._snapshot.best = network

    def schedule(self, record: Record) -> None:
        """The evaluation after the one that gave this record."""
        ledger = self._ledger
        if ledger.evaluation_due <= ledger.steps:
            period = self._period(record["eval/length"])
            ledger.evaluation_due += period * ((ledger.steps - ledger.evaluation_due) // period + 1)

    def _rivals(self) -> dict[str, list[str]]:
        return rivalry.rivals(self._snapshot.reward_products, self._team) if self._team else {}

    def _team_score(self, together: Record, episode_seeds: range) -> Record:
        """The mean return of the agents that learn, each with its rivals played at random.

        Against a rival that learns too, a return would say as much about the rival.
        """
        played: dict[tuple[str, ...], Record] = {(): together}
        record, scores = {}, []
        for name, listed in self._rivals().items():
            if (rivals := tuple(listed)) not in played:
                played[rivals] = means(tally(self._played(episode_seeds, rivals)), "eval/")
            scores.append(played[rivals][f"eval/{name}/return"])
            if rivals:
                record[f"eval/{name}/return_against_random"] = scores[-1]
        return record | {"eval/score": sum(scores) / len(scores)}

    def _period(self, measured_length: float) -> int:
        settings = self._settings
        assert settings.decay_steps is not None
        # A limit far above 1000 is seldom reached, so it says little of what an episode costs.
        length = max(measured_length, min(self._prepared.episode_limit or 0, 1000))
        by_cost = round(RATIO * self._episodes * length)
        return settings.eval_every or max(by_cost, settings.decay_steps // 100, 1)
