"""A run's outputs: metrics, kept policies, checkpoints, warnings and the callback."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.acting.collector import Round
from covey.acting.policy import Policy
from covey.envs.episodes import means
from covey.envs.ranges import Ranges
from covey.envs.vector import Replaying
from covey.runs import checkpoints
from covey.runs.config import code_in
from covey.runs.folder import RunFolder, step_file
from covey.runs.metrics import MetricsLog, Record
from covey.runs.run import Run, equipped
from covey.runs.settings import Call
from covey.runs.train_state import Counters, TrainState
from covey.training.clock import Clock
from covey.training.display import Display
from covey.training.setup import Setup
from covey.training.signals import Interruptions

CHECKPOINT_SECONDS = 30
TIME_IS_UP = "Stopped at the time limit"
_STEPS_TO_SEE_RANGES = 1000

_BY_RESET = (
    "An episode was cut short, since --restore reset repeats no action. Training goes on, but no"
    " longer exactly as an undisturbed run would."
)
_INEXACT = (
    "An environment could not be replayed to the same observation and rewards. Training goes on,"
    " but no longer exactly as an undisturbed run would. If it keeps anything from one episode to"
    " the next, or its episodes are very long, give it get_state and set_state methods."
)

Callback = Callable[[Record, Run], Any]

log = logging.getLogger("covey")


class Session(NamedTuple):
    """A `Call` while it runs."""

    call: Call
    callback: Callback | None
    clock: Clock
    interruptions: Interruptions


class OutOfTimeError(Exception):
    """The time limit has come during a wait."""


class Monitor:
    def __init__(
        self,
        setup: Setup,
        session: Session,
        folder: RunFolder,
        metrics: MetricsLog,
        first: Counters,
    ) -> None:
        self._config, self._metadata, self._code = (
            setup.config,
            setup.metadata,
            code_in(setup.config),
        )
        self._call, self._callback, self.clock, interruptions = session
        self.folder, self._metrics, self._first = folder, metrics, first
        self.waiting, self._time_limit = interruptions.allowed, self._call.time_limit or math.inf
        self._saved = (first.steps, self.clock.elapsed)
        self._logged = (first.steps, dict(self.clock.spent), self.clock.acting)
        self._told: set[str] = set()
        spaces = self._metadata.spaces
        self._ranges = None if first.steps or spaces.view.screen_size else Ranges(spaces)
        self.display = Display(self._config.steps, first, self.clock, self._call.quiet)
        self.display.open(setup, folder)

    @property
    def is_late(self) -> bool:
        return self.clock.elapsed >= self._time_limit

    @property
    def seconds_to_evaluate(self) -> float:
        """An evaluation may overrun the time limit a little, so that a short one still counts."""
        return max(self._time_limit - self.clock.elapsed, 0) + max(self._time_limit / 10, 5)

    def run(self, state: TrainState, in_callback: bool = False) -> Run:
        counters, (_, spaces, opponents, _) = state.counters, self._metadata
        current = functools.partial(Policy, state.policies[-1], spaces, counters.steps, opponents)
        run = Run(self.folder.path, counters.steps, counters.seconds, counters.eval_return)
        return equipped(run, self._code, current if in_callback else None)

    def tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            log.warning("%s", notice)

    def watch(self, round_: Round, before: Counters, after: Counters) -> None:
        """Tell the user what a round shows."""
        self.clock.acting += round_.busy_seconds
        self.display.advance(after)
        if before.exact and not after.exact:
            log.warning(_BY_RESET if self._config.restore == "reset" else _INEXACT)
        for notice in sorted(round_.notices):
            self.tell_once(notice)
        if self._ranges is not None:
            rollout = round_.rollout
            self._ranges.include([part[~rollout.terminal] for part in rollout.observation])
            if after.steps >= min(_STEPS_TO_SEE_RANGES, self._config.steps):
                for warning in self._ranges.warnings():
                    log.warning("%s", warning)
                self._ranges = None

    def watch_replay(self, progress: Replaying) -> None:
        self.display.show_replay(progress)
        if self.is_late:
            log.warning(
                "The time limit came after %s of the %s steps that replay the episodes. Allow more"
                " time, give the environment get_state and set_state, or use --restore reset.",
                *(f"{steps:,}" for steps in progress),
            )
            raise OutOfTimeError

    def kept_policy(self, state: TrainState) -> TrainState:
        """After storing the policy, if `keep_every` asks for it."""
        steps, since = state.counters.steps, state.counters.kept_until
        if _passed(self._config.keep_every, steps if since is None else since, steps):
            path = step_file(self.folder.policies, steps)
            self._metadata.write_policy(path, state.policies[-1], steps)
        return state.with_counters(kept_until=steps)

    def is_checkpoint_due(self, counters: Counters) -> bool:
        step, seconds = self._saved
        if self._config.checkpoint_every is None:
            return self.clock.elapsed - seconds >= CHECKPOINT_SECONDS
        return _passed(self._config.checkpoint_every, step, counters.steps)

    def checkpointed(self, state: TrainState) -> TrainState:
        state = state.with_counters(seconds=self._first.seconds + self.clock.elapsed)
        self._metrics.sync()
        checkpoints.write(self.folder, state, self._metadata)
        self._saved = (state.counters.steps, self.clock.elapsed)
        return state

    def is_record_due(self, counters: Counters, forced: bool) -> bool:
        on_schedule = _passed(self._config.log_every, counters.logged_step, counters.steps)
        return counters.steps > counters.logged_step and (forced or on_schedule)

    def logged(self, state: TrainState, evaluation: Record) -> tuple[TrainState, Record]:
        counters, seconds = state.counters, self._first.seconds + self.clock.elapsed
        values = means(counters.episodes, "train/") | evaluation | self._speed(counters.steps)
        values |= {f"learn/{name}": value for name, value in counters.losses.items()}
        values["data/policy_lag"] = counters.lag
        values["data/replay_ratio"] = counters.learned_steps / (
            counters.steps - counters.logged_step
        )
        record: Record = {"step": counters.steps, "time": round(seconds, 3)}
        record |= {name: value for name, value in values.items() if math.isfinite(value)}
        self._metrics.append(record)
        state = state.with_counters(
            seconds=seconds, logged_step=counters.steps, episodes={}, learned_steps=0
        )
        self.display.show(record, state.counters)
        return state, record

    def verdict(self, state: TrainState, record: Record) -> str | None:
        """The reason to stop that this record gives, if it gives one."""
        answer = self._callback and self._callback(dict(record), self.run(state, in_callback=True))
        if answer is not None and not answer:
            return "Stopped by the callback"
        target = self._call.target_return
        if target is not None and record.get("eval/return", -math.inf) >= target:
            return "Reached the target"
        return None

    def _speed(self, steps: int) -> Record:
        """Since the last record, and leaving out evaluation."""
        step, before, acting = self._logged
        self._logged = (steps, dict(self.clock.spent), self.clock.acting)
        waited, learned = (self.clock.spent[k] - before[k] for k in ("environments", "learning"))
        if not learned:
            return {}
        return {
            "speed/steps_per_second": (steps - step) / (waited + learned),
            "speed/learning_share": learned / (waited + learned),
            "speed/acting_share": min((self.clock.acting - acting) / (waited + learned), 1),
        }


def _passed(period: int | None, before: int, now: int) -> bool:
    """Whether a multiple of the period lies in (before, now]."""
    return period is not None and now // period > before // period
