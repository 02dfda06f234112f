"""The one training loop, for every algorithm and wherever its actors run."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from covey import seeds
from covey.acting import worker
from covey.acting.collector import Collector, Round, WorkerCollector
from covey.acting.scan import ScanCollector
from covey.acting.weight_sync import sharing
from covey.algorithms.protocol import Progress
from covey.envs.stepping.episodes import added
from covey.errors import RaisedError, UsageError, user_code
from covey.experience import TD_ERROR, OffPolicy, Rollout
from covey.processes.pool import LocalPool, WorkerPool
from covey.runs.folder import RunFolder
from covey.runs.metrics import MetricsLog
from covey.runs.run import Run
from covey.runs.settings import Config
from covey.runs.train_state import Counters, TrainState
from covey.seeds import Purpose
from covey.system.imports import is_users
from covey.training import habits, imitation, multipliers, self_play
from covey.training.arena import Arena
from covey.training.closing import Closing
from covey.training.evaluator import Evaluator
from covey.training.held_out import Examiner
from covey.training.learner import Learner
from covey.training.monitor import BY_CALLBACK, TIME_IS_UP, Monitor, OutOfTimeError, Session
from covey.training.offline import DatasetCollector
from covey.training.setup import Setup

_CHANGE_IS_DUE = "A change is due"


def run(folder: RunFolder, setup: Setup, state: TrainState, session: Session) -> Run | TrainState:
    """Train on from that state, and leave a checkpoint however it ends.

    If it stops because the settings are to change, it gives the state to go on from.
    """
    with ExitStack() as stack:
        metrics = stack.enter_context(closing(MetricsLog(folder, state.counters.written_step)))
        monitor = Monitor(setup, session, folder, metrics, state.counters)
        loop = Loop(setup, state, _collector(setup, state, folder, stack), monitor)
        if (reason := loop.train()) != _CHANGE_IS_DUE:
            loop.conclude(reason)
    return loop.state if reason == _CHANGE_IS_DUE else monitor.run(loop.state)


def is_change_due(config: Config, counters: Counters) -> bool:
    left = config.changes[counters.changes :]
    return bool(left) and left[0]["step"] <= counters.steps < config.steps


class Loop:
    """It owns the train state. The other parts are shown it, and give back what should follow."""

    def __init__(
        self, setup: Setup, state: TrainState, collector: Collector, monitor: Monitor
    ) -> None:
        self._setup, self._config = setup, setup.config
        self._collector, self._monitor, self._clock = collector, monitor, monitor.clock
        self._learner = Learner(self._config.algorithm, setup.processor, setup.metadata.spaces.spec)
        self._arena = Arena(collector, monitor, setup.worker_config.tasks)
        self._evaluator = Evaluator(setup, self._arena, monitor)
        self._closing = Closing(setup, self._evaluator, self._arena, monitor)
        self._first_step = state.counters.steps
        own, spaces = self._config.algorithm, setup.metadata.spaces
        self._wanted = own.data()  # as the buffer has it
        rows = own.envs * own.rollout_length
        self._examiner = setup.held_out and Examiner(setup.held_out, own, spaces, rows)
        self._is_whole = True  # false while the buffer is ahead of the rest
        self.state = self._evaluator.started(state)
        self.state = replace(self.state, algorithm=self._learner.placed(state.algorithm))
        collector.restore(state.positions, monitor.watch_replay)

    def train(self) -> str:
        """Until there is a reason to stop, which it gives."""
        with self._checkpointing(), self._monitor.display:
            if not self._imitated():
                return TIME_IS_UP
            while (reason := self._review()) is None:
                self._collector.request(self.state.counters.rounds, self_play.acting(self.state))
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
            if reason != _CHANGE_IS_DUE and (reason != BY_CALLBACK or self._config.limit):
                self.state = self._closing.settled(self.state)
            return reason

    def conclude(self, reason: str) -> None:
        monitor, verdict = self._monitor, None
        if self.state.buffer.warming_up and isinstance(
            data := self._config.algorithm.data(), OffPolicy
        ):
            steps = data.warmup_steps
            monitor.display.say(f"Nothing has been learned yet: --warmup-steps is {steps:,}.")
        try:
            if not monitor.is_quiet and (verdict := self._closing.verdict(self.state)):
                state = self.state.with_counters(verdict=verdict._asdict())
                self.state = monitor.checkpointed(state)
        finally:
            monitor.display.conclude(reason, monitor.folder, self.state.counters, verdict)

    def _imitated(self) -> bool:
        """Record and clone any controller that has yet to be. False if the time is up first."""
        monitor = self._monitor
        while self.state.counters.to_record:
            if monitor.is_late and self.state.counters.steps > self._first_step:
                return False
            self.state = imitation.recorded(self._setup, self.state, self._arena)
            monitor.display.advance(self.state.counters)
            if monitor.is_checkpoint_due(self.state.counters):
                self.state = monitor.checkpointed(self.state)
        if self.state.shown is not None:
            with monitor.waiting(), self._clock.spending("learning"):
                clone = imitation.clone(self._setup, self.state)
            self._is_whole = False
            state = imitation.started_from(clone, self._setup, self.state)
            self.state = replace(state, algorithm=self._learner.placed(state.algorithm))
            self._is_whole = True
        return True

    def _counted(self, round_: Round) -> TrainState:
        counters = self.state.counters
        state = self.state.with_counters(
            rounds=counters.rounds + 1,
            steps=counters.steps + round_.steps,
            episodes=added(counters.episodes, round_.episodes),
            lag=round_.lag,
            exact=counters.exact and round_.exact,
            **habits.of_round(self._setup.metadata.spaces.spec, round_.rollout),
        )
        self._clock.acting += round_.busy_seconds
        self._monitor.display.advance(state.counters)
        self._monitor.notices.watch(round_, counters, state.counters)
        state = self._evaluator.having_seen(state, round_.rollout)
        if self._config.limit:
            state = state.with_counters(multipliers=multipliers.moved(self._config, state, round_))
        return replace(state, positions=self._collector.state())

    def _learned(self, state: TrainState, rollout: Rollout) -> TrainState:
        learner = self._learner
        buffer = state.buffer
        own = state.algorithm
        counters = state.counters
        rng = seeds.generator(self._config.seed, Purpose.LEARNING, counters.rounds)
        if (wanted := self._config.algorithm.data_at(own)) != self._wanted:
            buffer.change(wanted, self._setup.goals)
            self._wanted = wanted
        buffer.add(rollout := learner.with_signals(own, rollout))
        progress, outcome, steps = self._progress(state), None, counters.learned_steps
        penalized = functools.partial(
            multipliers.penalized, counters.multipliers, self._config.algorithm.multi_agent
        )
        for batches in buffer.batches(rng):
            batches = batches._replace(data=penalized(batches.data))
            own, outcome = learner.update(own, batches, rng, progress)
            steps += batches.order.size * buffer.row_steps
            buffer.feedback(outcome.metrics.get(TD_ERROR))
        own, losses, network = learner.concluded(own, penalized(rollout), outcome, progress)
        losses, newest = losses or counters.losses, sharing(network, state.policies[-1])
        state = replace(state, algorithm=own, policies=[*state.policies[1:], newest])
        return self_play.advanced(
            state.with_counters(losses=losses, learned_steps=steps), self._config
        )

    def _review(self) -> str | None:
        """Do what is due between rounds, which never touches the weights, and say why to stop."""
        monitor, evaluator, steps = self._monitor, self._evaluator, self.state.counters.steps
        reason = None
        if steps >= self._config.steps:
            reason = "Finished"
        elif monitor.is_late and steps > self._first_step:  # start-up alone must not use it up
            reason = TIME_IS_UP
        elif is_change_due(self._config, self.state.counters):
            reason = _CHANGE_IS_DUE
        self.state, ending = monitor.kept_policy(self.state), reason is not None
        if stop := self._log_held(ending):
            return stop
        evaluates = evaluator.is_due(self.state, ending)
        if monitor.is_record_due(self.state.counters, forced=evaluates or ending):
            if self._examiner and steps:
                errors = self._examiner(self.state.algorithm)
                self.state = self.state.with_counters(held_out=errors)
            state = monitor.holding_record(self.state)
            self.state = evaluator.begun(state) if evaluates else state
            reason = self._log_held(ending) or reason
        if reason is None and monitor.is_checkpoint_due(self.state.counters):
            self.state = monitor.checkpointed(self.state)
        return reason

    def _log_held(self, ending: bool) -> str | None:
        """Write the records that wait for no evaluation, up to one that gives a reason to stop."""
        self.state, reason = self._evaluator.applied(self.state, ending), None
        while self.state.counters.held and self.state.evaluating is None and reason is None:
            self.state, record = self._monitor.logged(self.state)
            reason = self._monitor.reason_to_stop(self.state, record)
        return TIME_IS_UP if self._evaluator.is_out_of_time else reason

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
            if isinstance(error, UsageError) and not counters.steps:
                raise NothingLearnedError(str(error)) from error
            if isinstance(error, Exception):
                monitor.display.say_saved(monitor.folder, counters)
            else:
                monitor.display.conclude("Interrupted", monitor.folder, counters)
            raise
        self.state = monitor.checkpointed(self.state)

    def _compile_once(self) -> None:
        """A mistake in the user's algorithm shows here, before anything has been learned."""
        if self._learner.is_compiled:
            return
        state, kind = self.state, type(self._config.algorithm)
        try:
            with user_code(kind.__name__) if is_users(kind) else nullcontext():
                rollout = self._setup.metadata.example(state.policies[0])
                rollout = self._learner.with_signals(state.algorithm, rollout)
                batches = state.buffer.example(rollout)
                self._learner.compile(state.algorithm, batches, rollout, self._progress(state))
        except RaisedError as error:
            raise UsageError(str(error)) from error

    def _progress(self, state: TrainState) -> Progress:
        assert self._config.decay_steps is not None
        steps = state.counters.steps
        fraction = np.float32(min(steps / self._config.decay_steps, 1))
        return Progress(fraction, np.float32(steps), np.bool_(state.buffer.warming_up))


class NothingLearnedError(UsageError):
    """A mistake that showed before the first round, so that a new run's folder can go again."""


def _collector(setup: Setup, state: TrainState, folder: RunFolder, stack: ExitStack) -> Collector:
    if setup.scans:
        processor = setup.processor
        return ScanCollector(setup.worker_config, processor.devices[0], processor.mapped_runs)
    config, pool = setup.config, _worker_pool(setup, folder, stack)
    workers = WorkerCollector(setup.worker_config, pool, config.algorithm.data().arrival_order)
    if setup.dataset is None:
        return workers
    like = setup.metadata.example(state.policies[0])
    own, frames = config.algorithm, setup.worker_config.frames
    updates = -(-own.envs // own.data().batch_size) if own.counts_updates else None
    return DatasetCollector(setup.dataset, like, frames, config.seed, workers, updates)


def _worker_pool(setup: Setup, folder: RunFolder, stack: ExitStack) -> WorkerPool:
    config, count = setup.worker_config, setup.workers
    if setup.cluster:
        label = f"{setup.label} ({folder.path})"
        setup.cluster.spawn(worker.__name__, config, count, label, config.train_env)
        return setup.cluster
    pool = LocalPool(worker.__name__, config, count) if count else worker.InlinePool(config)
    stack.callback(pool.close)
    return pool
