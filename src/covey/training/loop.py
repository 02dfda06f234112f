"""The one training loop, for every algorithm and wherever its actors run."""

import logging

import numpy as np

from covey import seeds
from covey.acting.courier import sharing
from covey.acting.pool import Pool, Round
from covey.algorithms.protocol import Progress
from covey.envs.episodes import tally
from covey.rollout import Rollout
from covey.runs.settings import Settings
from covey.runs.snapshot import Snapshot
from covey.seeds import Purpose
from covey.training.learner import Learner
from covey.training.monitor import TIME_IS_UP, Monitor, OutOfTimeError

_BY_RESET = (
    "An episode was cut short, since --restore reset repeats no action. Training goes on, but no"
    " longer exactly as an undisturbed run would."
)
_INEXACT = (
    "An environment could not be replayed to the same observation and rewards. Training goes on,"
    " but no longer exactly as an undisturbed run would. If it keeps anything from one episode to"
    " the next, or its episodes are very long, give it get_state and set_state methods."
)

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
            self._pool.request(self._ledger.rounds, self._snapshot.policies)
            if not compiled:  # after the first request, so that the workers start meanwhile
                with self._monitor.waiting():
                    self._learner.compile(self._buffer.example(example), example, self._progress())
                compiled = True
            try:
                with self._monitor.waiting(), self._monitor.clock.spending("environments"):
                    round_ = self._pool.collect()
            except OutOfTimeError:
                return TIME_IS_UP
            self.whole = False
            with self._monitor.clock.spending("learning"):
                self._count(round_)
                self._learn(round_.rollout)
            self._snapshot.positions = round_.positions
            self.whole = True
        return reason

    def _count(self, round_: Round) -> None:
        ledger = self._ledger
        ledger.rounds += 1
        ledger.steps += int(round_.rollout.valid.sum())
        ledger.episodes = tally(round_.episodes, ledger.episodes)
        self._monitor.watch(round_)
        ledger.lag = round_.lag
        self._monitor.clock.acting += round_.busy_seconds
        if ledger.exact and not round_.exact:
            ledger.exact = False
            log.warning(_BY_RESET if self._settings.restore == "reset" else _INEXACT)

    def _learn(self, rollout: Rollout) -> None:
        rng = seeds.generator(self._settings.seed, Purpose.LEARNING, self._ledger.rounds)
        self._buffer.add(rollout)
        progress = self._progress()
        for batches in self._buffer.batches(rng):
            self._ledger.losses, td_errors = self._learner.update(batches, rng, progress)
            self._ledger.learned_steps += batches.order.size * self._buffer.row_steps
            self._buffer.feedback(td_errors)
        self._learner.observe(rollout)
        self._snapshot.state = self._learner.state
        policies = self._snapshot.policies  # one, plus the lag
        newest = sharing(self._learner.policy(progress), policies[-1])
        self._snapshot.policies = [*policies[1:], newest]

    def _progress(self) -> Progress:
        assert self._settings.decay_steps is not None
        steps = self._ledger.steps
        fraction = np.float32(min(steps / self._settings.decay_steps, 1))
        return Progress(fraction, np.float32(steps), np.bool_(self._buffer.warming_up))
