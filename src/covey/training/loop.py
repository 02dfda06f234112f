"""The one training loop, for every algorithm and wherever its actors run."""

import logging

import numpy as np

from covey import seeds
from covey.acting.actor import Experience
from covey.acting.pool import Pool
from covey.algorithms.protocol import Progress
from covey.envs.episodes import tally
from covey.rollout import Rollout
from covey.runs.settings import Settings
from covey.runs.snapshot import Snapshot
from covey.seeds import Purpose
from covey.training.learner import Learner
from covey.training.monitor import Monitor

log = logging.getLogger("covey")


class Loop:
    def __init__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        pool: Pool,
        learner: Learner,
        monitor: Monitor,
    ) -> None:
        self._settings, self._snapshot, self._ledger = settings, snapshot, snapshot.ledger
        self._pool, self._learner, self._monitor = pool, learner, monitor
        self._buffer = snapshot.buffer
        self.whole = True  # false while a round is half learned, when no checkpoint may be taken

    def run(self, example: Rollout) -> str:
        """Train until there is a reason to stop, and give that reason."""
        compiled = False
        while (reason := self._monitor.review()) is None:
            self._request()
            if not compiled:  # after the first request, so that the workers start meanwhile
                with self._monitor.waiting():
                    self._learner.compile(self._buffer.example(), example, self._progress())
                compiled = True
            with self._monitor.waiting(), self._monitor.clock.spending("environments"):
                experience, positions = self._pool.collect()
            self.whole = False
            with self._monitor.clock.spending("learning"):
                self._count(experience)
                self._learn(experience.rollout)
            self._snapshot.positions = positions
            self.whole = True
        return reason

    def _request(self) -> None:
        """Keep a round in flight for each of the snapshot's policies: one, plus the lag."""
        for ahead in range(self._pool.in_flight, len(self._snapshot.policies)):
            self._pool.request(self._ledger.rounds + ahead, self._snapshot.policies[ahead])

    def _count(self, experience: Experience) -> None:
        ledger = self._ledger
        ledger.rounds += 1
        ledger.steps += int(experience.rollout.valid.sum())
        ledger.episodes = tally(experience.episodes, ledger.episodes)
        if ledger.exact and not experience.exact:
            ledger.exact = False
            log.warning(
                "An environment could not be replayed to where it was, so it starts a new episode."
                " Training goes on, but no longer exactly as an undisturbed run would."
            )

    def _learn(self, rollout: Rollout) -> None:
        rng = seeds.generator(self._settings.seed, Purpose.LEARNING, self._ledger.rounds)
        self._buffer.add(rollout)
        progress = self._progress()
        for batches in self._buffer.batches(rng):
            self._ledger.losses, td_errors = self._learner.update(batches, rng, progress)
            self._buffer.feedback(td_errors)
        self._learner.observe(rollout)
        self._snapshot.state = self._learner.state
        self._snapshot.policies = [*self._snapshot.policies[1:], self._learner.policy(progress)]

    def _progress(self) -> Progress:
        assert self._settings.decay_steps is not None
        steps = self._ledger.steps
        fraction = np.float32(min(steps / self._settings.decay_steps, 1))
        return Progress(fraction, np.float32(steps), np.bool_(self._buffer.warming_up))
