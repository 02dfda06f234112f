"""The one training loop, for every algorithm and wherever its actors run."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np

from covey import seeds
from covey.acting import worker
from covey.acting.collector import Collector, Round, WorkerCollector
from covey.acting.weight_sync import sharing
from covey.algorithms.protocol import Progress
from covey.envs.episodes import tally
from covey.errors import UsageError
from covey.experience import Rollout
from covey.processes.pool import LocalPool, WorkerPool
from covey.runs.folder import RunFolder
from covey.runs.metrics import MetricsLog
from covey.runs.run import Run
from covey.runs.train_state import TrainState
from covey.seeds import Purpose
from covey.training.evaluator import Evaluator
from covey.training.learner import Learner
from covey.training.monitor import TIME_IS_UP, Monitor, OutOfTimeError, Session
from covey.training.offline import DatasetCollector
from covey.training.setup import Setup

log = logging.getLogger("covey")


def run(folder: RunFolder, setup: Setup, state: TrainState, session: Session) -> Run:
    """Train on from that state, and leave a checkpoint however it ends."""
    with ExitStack() as stack:
        metrics = stack.enter_context(closing(MetricsLog(folder, state.counters.logged_step)))
        monitor = Monitor(setup, session, folder, metrics, state.counters)
        loop = Loop(
            setup, state, _collector(setup, state, _worker_pool(setup, folder, stack)), monitor
        )
        reason = loop.train()
        monitor.display.conclude(reason, folder, loop.state.counters)
    return monitor.run(loop.state)


class Loop:
    """It owns the train state. The other parts are shown it, and give back what should follow."""

    def __init__(
        self, setup: Setup, state: TrainState, collector: Collector, monitor: Monitor
    ) -> None:
        self._setup, self._config = setup, setup.config
        self._collector, self._monitor, self._clock = collector, monitor, monitor.clock
        self._learner = Learner(self._config.algorithm, setup.processor, setup.metadata.spaces.spec)
        self._evaluator = Evaluator(setup, collector, monitor)
        self._first_step = state.counters.steps
        self._is_whole = True  # false while the buffer is ahead of the rest
        self.state = self._evaluator.started(state)
        self.state = replace(self.state, algorithm=self._learner.placed(state.algorithm))
        collector.restore(state.positions, monitor.watch_replay)

    def train(self) -> str:
        """Until there is a reason to stop, which it gives."""
        with self._checkpointing(), self._monitor.display:
            while (reason := self._review()) is None:
                self._collector.request(self.state.counters.rounds, self.state.policies)
                try:
                    with self._monitor.waiting():
                        self._compile_once()  # after a request, so that the workers start meanwhile
                        with self._clock.spending("environments"):
                            round_ = self._collector.collect()
                except OutOfTimeError:
                    return TIME_IS_UP
                self._is_whole = False
                with self._clock.spending("learning"):
                    self.state = self._learned(self._counted(round_), round_.rollout)
                self._is_whole = True
            return reason

    def _counted(self, round_: Round) -> TrainState:
        counters = self.state.counters
        state = self.state.with_counters(
            rounds=counters.rounds + 1,
            steps=counters.steps + int(round_.rollout.valid.sum()),
            episodes=tally(round_.episodes, counters.episodes),
            lag=round_.lag,
            exact=counters.exact and round_.exact,
        )
        self._monitor.watch(round_, counters, state.counters)
        state = self._evaluator.having_seen(state, round_.rollout)
        return replace(state, positions=self._collector.state())

    def _learned(self, state: TrainState, rollout: Rollout) -> TrainState:
        learner, buffer, own, counters = (
            self._learner,
            state.buffer,
            state.algorithm,
            state.counters,
        )
        rng = seeds.generator(self._config.seed, Purpose.LEARNING, counters.rounds)
        buffer.add(rollout)
        progress, losses, steps = self._progress(state), counters.losses, counters.learned_steps
        for batches in buffer.batches(rng):
            own, losses, td_errors = learner.update(own, batches, rng, progress)
            steps += batches.order.size * buffer.row_steps
            buffer.feedback(td_errors)
        own = learner.observe(own, rollout)
        newest = sharing(learner.policy(own, progress), state.policies[-1])
        state = replace(state, algorithm=own, policies=[*state.policies[1:], newest])
        return state.with_counters(losses=losses, learned_steps=steps)

    def _review(self) -> str | None:
        """Do what is due between rounds, which never touches the weights, and say why to stop."""
        monitor, evaluator, steps = self._monitor, self._evaluator, self.state.counters.steps
        reason = None
        if steps >= self._config.steps:
            reason = "Finished"
        elif monitor.is_late and steps > self._first_step:  # start-up alone must not use it up
            reason = TIME_IS_UP
        self.state = monitor.kept_policy(self.state)
        evaluates = evaluator.is_due(self.state.counters, ending=reason is not None)
        if monitor.is_record_due(self.state.counters, forced=evaluates or reason is not None):
            scores = evaluator.scores(self.state) if evaluates else {}
            state = evaluator.ranked(self.state, scores) if scores else self.state
            self.state, record = monitor.logged(state, scores)
            reason = monitor.verdict(self.state, record) or reason
        if reason is None and monitor.is_checkpoint_due(self.state.counters):
            self.state = monitor.checkpointed(self.state)
        return reason

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        monitor, earlier, now = self._monitor, self.state.settings, self._setup.recorded
        self.state = replace(self.state, settings=now)
        if not self.state.counters.rounds or earlier not in ({}, now):
            self.state = monitor.checkpointed(self.state)
        try:
            yield
        except BaseException as error:
            if not self._is_whole:
                raise
            counters = monitor.checkpointed(self.state).counters
            if isinstance(error, UsageError) and not counters.rounds:
                raise NothingLearnedError(str(error)) from error
            if isinstance(error, Exception):
                monitor.display.say_saved(monitor.folder, counters)
            else:
                monitor.display.conclude("Interrupted", monitor.folder, counters)
            raise
        self.state = monitor.checkpointed(self.state)

    def _compile_once(self) -> None:
        if not self._learner.is_compiled:
            state = self.state
            rollout = self._setup.metadata.example(state.policies[0])
            batches = state.buffer.example(rollout)
            self._learner.compile(state.algorithm, batches, rollout, self._progress(state))

    def _progress(self, state: TrainState) -> Progress:
        assert self._config.decay_steps is not None
        steps = state.counters.steps
        fraction = np.float32(min(steps / self._config.decay_steps, 1))
        return Progress(fraction, np.float32(steps), np.bool_(state.buffer.warming_up))


class NothingLearnedError(UsageError):
    """A mistake that showed before the first round, so that a new run's folder can go again."""


def _collector(setup: Setup, state: TrainState, pool: WorkerPool) -> Collector:
    config = setup.config
    workers = WorkerCollector(setup.worker_config, pool, config.algorithm.data().arrival_order)
    if setup.dataset is None:
        return workers
    like = setup.metadata.example(state.policies[0])
    return DatasetCollector(setup.dataset, like, setup.worker_config.frames, config.seed, workers)


def _worker_pool(setup: Setup, folder: RunFolder, stack: ExitStack) -> WorkerPool:
    config, count = setup.worker_config, setup.workers
    if setup.cluster:
        label = f"{setup.label} ({folder.path})"
        setup.cluster.spawn(worker.__name__, config, count, label, config.train_env)
        return setup.cluster
    pool = LocalPool(worker.__name__, config, count) if count else worker.InlinePool(config)
    stack.callback(pool.close)
    return pool
