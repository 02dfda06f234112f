"""A run's outputs: metrics, kept policies, checkpoints and the callback."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.acting.policy import Policy
from covey.envs.stepping.episodes import means
from covey.envs.stepping.separate import Replaying
from covey.runs import changes, checkpoints
from covey.runs.config import code_in
from covey.runs.folder import RunFolder, step_file
from covey.runs.metrics import MetricsLog, Record, score_key
from covey.runs.run import Run, equipped
from covey.runs.settings import Call
from covey.runs.train_state import Counters, TrainState
from covey.training.clock import Clock
from covey.training.display import Display
from covey.training.notices import Notices
from covey.training.setup import Setup
from covey.training.signals import Interruptions

CHECKPOINT_SECONDS = 30
TIME_IS_UP = "Stopped at the time limit"
BY_CALLBACK = "Stopped by the callback"

Callback = Callable[[Record, Run], Any]

log = logging.getLogger("covey")


class Session(NamedTuple):
    """A `Call` while it runs."""

    call: Call
    callback: Callback | None
    clock: Clock
    interruptions: Interruptions
    is_under_way: bool = False  # it has trained already, before a change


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
        self._config = setup.config
        self._metadata = setup.metadata
        self._code = code_in(setup.config)
        self._call, self._callback, self.clock, interruptions, _ = session
        self.folder, self._metrics, self._first = folder, metrics, first
        self.waiting, self._time_limit = interruptions.allowed, self._call.time_limit or math.inf
        self._saved = (first.steps, self.clock.elapsed)
        self._logged = (first.steps, dict(self.clock.spent), self.clock.acting)
        self.notices = Notices(setup, first)
        # In a curriculum, only the last task's scores can reach the target.
        left = self._config.changes[first.changes :]
        is_final = not any(changes.is_new_task(x) for x in left if x["step"] < self._config.steps)
        self.target = self._call.target_return if is_final else None
        self.has_callback, self.is_quiet = self._callback is not None, self._call.quiet
        self._began = self.clock.elapsed if session.is_under_way else 0.0
        self.display = Display(self._config.steps, first, self.clock, self._call.quiet)
        self.display.open(setup, folder, session.is_under_way)

    @property
    def is_late(self) -> bool:
        return self.clock.elapsed >= self._time_limit

    @property
    def seconds_to_evaluate(self) -> float:
        """An evaluation may overrun the time limit a little, so that a short one still counts."""
        return max(self._time_limit - self.clock.elapsed, 0) + max(self._time_limit / 10, 5)

    @property
    def deadline(self) -> float:
        """On the clock, for what can be left out."""
        return self._time_limit + max(self._time_limit / 10, 5)

    def run(self, state: TrainState, in_callback: bool = False) -> Run:
        counters = state.counters
        spaces = self._metadata.spaces
        opponents = self._metadata.opponents
        current = functools.partial(Policy, state.policies[-1], spaces, counters.steps, opponents)
        run = Run(
            self.folder.path,
            counters.steps,
            counters.seconds,
            counters.eval_return,
            counters.verdict,
        )
        return equipped(run, self._code, current if in_callback else None)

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
        state = state.with_counters(seconds=self._seconds)
        self._metrics.sync()
        checkpoints.write(self.folder, state, self._metadata)
        self._saved = (state.counters.steps, self.clock.elapsed)
        return state

    def is_record_due(self, counters: Counters, forced: bool) -> bool:
        on_schedule = _passed(self._config.log_every, counters.logged_step, counters.steps)
        return counters.steps > counters.logged_step and (forced or on_schedule)

    def holding_record(self, state: TrainState) -> TrainState:
        """With a new record, which waits for any scores of its own or of an earlier one."""
        counters, seconds = state.counters, self._seconds
        values = means(counters.episodes, "train/") | self._speed(counters.steps)
        values |= {f"learn/{name}": value for name, value in counters.losses.items()}
        values |= {f"learn/multiplier_{k}": x["value"] for k, x in counters.multipliers.items()}
        values |= counters.held_out
        if counters.at_bound is not None:
            values["train/actions_at_bound"] = counters.at_bound
        values["data/policy_lag"] = counters.lag
        values["data/replay_ratio"] = counters.learned_steps / (
            counters.steps - counters.logged_step
        )
        record: Record = {"step": counters.steps, "time": round(seconds, 3)}
        record |= {name: value for name, value in values.items() if math.isfinite(value)}
        state = state.with_counters(held=[*counters.held, record], seconds=seconds)
        return state.with_counters(logged_step=counters.steps, episodes={}, learned_steps=0)

    def logged(self, state: TrainState) -> tuple[TrainState, Record]:
        """After writing the oldest record that was held."""
        record, *later = state.counters.held
        if record["step"] == state.counters.steps:  # training has waited for it
            state = state.with_counters(seconds=self._seconds)
            record = record | {"time": round(state.counters.seconds, 3)}
        self._metrics.append(record := {k: v for k, v in record.items() if math.isfinite(v)})
        state = state.with_counters(held=later)
        self.display.show(record, state.counters)
        return state, record

    def reason_to_stop(self, state: TrainState, record: Record) -> str | None:
        answer = self._callback and self._callback(dict(record), self.run(state, in_callback=True))
        if answer is not None and not answer:
            return BY_CALLBACK
        counters, config = state.counters, self._config
        key = "eval/return" if config.maximize or config.minimize else score_key(record)
        if self.target is None or record.get(key, -math.inf) < self.target:
            return None
        is_within = counters.best_step == record["step"] and all(
            record[f"eval/info/{key}:sum"] <= limit for key, limit in config.limit.items()
        )
        return "Reached the target" if is_within or not config.limit else None

    @property
    def _seconds(self) -> float:
        return self._first.seconds + self.clock.elapsed - self._began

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
