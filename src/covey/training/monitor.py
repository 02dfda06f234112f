"""What happens between rounds: metrics, evaluation, checkpoints, and the decision to stop.

Nothing here touches the weights, so how often it happens cannot change them.
"""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from covey.acting.policy import Policy
from covey.acting.pool import Round
from covey.envs.episodes import means
from covey.envs.ranges import Ranges
from covey.envs.stepper import Replaying
from covey.runs import checkpoints
from covey.runs.blueprint import Blueprint
from covey.runs.config import Config
from covey.runs.folder import RunFolder, step_file
from covey.runs.metrics import MetricsLog, Record
from covey.runs.run import Run, equipped
from covey.runs.settings import Call
from covey.runs.snapshot import Snapshot
from covey.training.clock import Clock
from covey.training.display import Display
from covey.training.examiner import Examiner
from covey.training.signals import Interruptions

CHECKPOINT_SECONDS = 30
TIME_IS_UP = "Stopped at the time limit"
_STEPS_TO_SEE_RANGES = 1000

Callback = Callable[[Record, Run], Any]

log = logging.getLogger("covey")


class Session(NamedTuple):
    """What belongs to one call of `train` or `resume`."""

    call: Call
    callback: Callback | None
    clock: Clock
    interruptions: Interruptions


class OutOfTimeError(Exception):
    """The time limit has come during a wait."""


@dataclass
class Monitor:
    config: Config
    session: Session
    folder: RunFolder
    blueprint: Blueprint
    snapshot: Snapshot
    examiner: Examiner
    metrics: MetricsLog
    display: Display

    def __post_init__(self) -> None:
        self.settings = self.config.settings
        self.call, self.callback, self.clock, interruptions = self.session
        self._ledger = ledger = self.snapshot.ledger
        self._earlier_seconds = ledger.seconds
        self._saved = (ledger.steps, self.clock.elapsed)
        self._logged = (ledger.steps, dict(self.clock.spent), self.clock.acting)
        self._first_step = ledger.steps
        if ledger.kept_until is None:
            ledger.kept_until = ledger.steps
        self.waiting = interruptions.allowed
        self._code, spaces = self.config.code(), self.blueprint.spaces
        is_new = not ledger.steps and not spaces.view.screen_size
        self._ranges = Ranges(spaces) if is_new else None

    def run(self, in_callback: bool = False) -> Run:
        ledger, (_, spaces, opponents, _) = self._ledger, self.blueprint
        current = functools.partial(
            Policy, self.snapshot.policies[-1], spaces, ledger.steps, opponents
        )
        run = Run(self.folder.path, ledger.steps, ledger.seconds, ledger.eval_return)
        return equipped(run, self._code, current if in_callback else None)

    def watch(self, round_: Round) -> None:
        """Tell the user what a round shows about the environment."""
        self.examiner.watch(round_.rollout)
        for notice in sorted(round_.notices):
            self.examiner.tell_once(notice)
        if self._ranges is not None:
            rollout = round_.rollout
            self._ranges.include([part[~rollout.terminal] for part in rollout.observation])
            if self._ledger.steps >= min(_STEPS_TO_SEE_RANGES, self.settings.steps):
                for warning in self._ranges.warnings():
                    log.warning("%s", warning)
                self._ranges = None

    def watch_replay(self, progress: Replaying) -> None:
        self.display.show_replay(progress)
        if self.clock.elapsed >= (self.call.time_limit or math.inf):
            log.warning(
                "The time limit came after %s of the %s steps that replay the episodes. Allow more"
                " time, give the environment get_state and set_state, or use --restore reset.",
                *(f"{steps:,}" for steps in progress),
            )
            raise OutOfTimeError

    def review(self) -> str | None:
        """Do what is due after a round. Gives the reason to stop, if there is one."""
        ledger, settings = self._ledger, self.settings
        reason, late = None, self.clock.elapsed >= (self.call.time_limit or math.inf)
        if ledger.steps >= settings.steps:
            reason = "Finished"
        elif late and ledger.steps > self._first_step:  # start-up alone must not use it up
            reason = TIME_IS_UP
        self.display.advance(ledger.steps)
        if _passed(settings.keep_every, ledger.kept_until or 0, ledger.steps):
            path = step_file(self.folder.policies, ledger.steps)
            self.blueprint.write_policy(path, self.snapshot.policies[-1], ledger.steps)
        ledger.kept_until = ledger.steps
        if ledger.steps > ledger.logged_step:
            reason = self._report(ending=reason is not None) or reason
        if reason is None and self._checkpoint_is_due():
            self.checkpoint()
        return reason

    def checkpoint(self) -> None:
        self._ledger.seconds = self._earlier_seconds + self.clock.elapsed
        self.metrics.sync()
        checkpoints.write(self.folder, self.snapshot, self.blueprint)
        self._saved = (self._ledger.steps, self.clock.elapsed)

    def _checkpoint_is_due(self) -> bool:
        step, seconds = self._saved
        if self.settings.checkpoint_every is None:
            return self.clock.elapsed - seconds >= CHECKPOINT_SECONDS
        return _passed(self.settings.checkpoint_every, step, self._ledger.steps)

    def _report(self, ending: bool) -> str | None:
        ledger, evaluation = self._ledger, {}
        if self.examiner.is_due(ending):
            with self.waiting(), self.clock.spending("evaluation"):
                evaluation = self.examiner.play(self._seconds_to_evaluate())
            if evaluation:
                self.examiner.note(evaluation)
        elif not (ending or _passed(self.settings.log_every, ledger.logged_step, ledger.steps)):
            return None
        record = self._write_record(evaluation)
        if evaluation:  # only now, so that a resume repeats one whose record was not written
            self.examiner.schedule(evaluation)
        verdict = self.callback(dict(record), self.run(in_callback=True)) if self.callback else None
        if verdict is not None and not verdict:
            return "Stopped by the callback"
        target = self.call.target_return
        if target is not None and record.get("eval/return", -math.inf) >= target:
            return "Reached the target"
        return None

    def _seconds_to_evaluate(self) -> float:
        """An evaluation may overrun the time limit a little, so that a short one still counts."""
        limit = self.call.time_limit or math.inf
        return max(limit - self.clock.elapsed, 0) + max(limit / 10, 5)

    def _write_record(self, evaluation: Record) -> Record:
        ledger = self._ledger
        ledger.seconds = self._earlier_seconds + self.clock.elapsed
        values = means(ledger.episodes, "train/") | evaluation | self._speed()
        values |= {f"learn/{name}": value for name, value in ledger.losses.items()}
        values["data/policy_lag"] = ledger.lag
        values["data/replay_ratio"] = ledger.learned_steps / (ledger.steps - ledger.logged_step)
        record: Record = {"step": ledger.steps, "time": round(ledger.seconds, 3)}
        record |= {name: value for name, value in values.items() if math.isfinite(value)}
        self.metrics.append(record)
        ledger.logged_step, ledger.episodes, ledger.learned_steps = ledger.steps, {}, 0
        self.display.show(record)
        return record

    def _speed(self) -> Record:
        """Since the last record, and leaving out evaluation."""
        step, before, acting = self._logged
        self._logged = (self._ledger.steps, dict(self.clock.spent), self.clock.acting)
        waited, learned = (self.clock.spent[k] - before[k] for k in ("environments", "learning"))
        if not learned:
            return {}
        return {
            "speed/steps_per_second": (self._ledger.steps - step) / (waited + learned),
            "speed/learning_share": learned / (waited + learned),
            "speed/acting_share": min((self.clock.acting - acting) / (waited + learned), 1),
        }


def _passed(period: int | None, before: int, now: int) -> bool:
    """Whether a multiple of the period lies in (before, now]."""
    return period is not None and now // period > before // period
