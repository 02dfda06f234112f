"""Progress on standard error: live on a terminal, plain lines elsewhere."""

import logging
import shlex
import sys
from collections import deque
from datetime import timedelta
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from covey.envs.spaces.masks import PASSED_IN, PLACES
from covey.envs.stepping.separate import Replaying
from covey.runs.folder import RunFolder
from covey.runs.metrics import Record
from covey.runs.train_state import Counters
from covey.system.streams import lenient
from covey.training import held_out
from covey.training.clock import Clock
from covey.training.setup import Setup
from covey.training.verdict import NO_BETTER, Verdict, score, shortfall

LINE_SECONDS = 10  # between plain lines; an evaluation always gets one
RATE_SECONDS = 20  # the window of the rate and of the time left

log = logging.getLogger("covey")


class Display:
    def __init__(self, total: int, counters: Counters, clock: Clock, quiet: bool) -> None:
        self._total, self._counters, self._clock = total, counters, clock
        self._console = console(quiet)
        self._live: Live | None = None
        self._marks: deque[tuple[float, int]] = deque()  # recent pairs of seconds and steps
        self._first_step = counters.steps
        self.train_return: float | None = None
        self._costs: dict[str, str] = {}  # at the latest evaluation
        self._limits: dict[str, float] = {}
        self._printed, self._unit = 0.0, "steps"
        self._replay: Replaying | None = None
        self._arguments = "observation"  # that the policy will need

    def __enter__(self) -> Self:
        if self._console.is_terminal and not self._console.quiet:
            self._live = Live(
                console=self._console,
                get_renderable=self._panel,
                refresh_per_second=2,
                redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
            )
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True, emoji=False)

    def open(self, setup: Setup, folder: RunFolder, is_under_way: bool) -> None:
        self._limits = setup.config.limit
        self._unit = "updates" if setup.config.algorithm.counts_updates else "steps"
        if is_under_way:
            return
        envs, workers, cluster = setup.worker_config.envs, setup.workers, setup.cluster
        hosts, steps = f"{workers} worker{'s' * (workers > 1)}", self._first_step
        hosts = f"on up to {hosts} of {cluster}" if cluster else f"on {hosts}"
        hosts = hosts if workers else "in this process"
        source = (
            f"{envs} environment{'s' * (envs > 1)}"
            if envs
            else f"from {setup.config.dataset}{'' if setup.held_out else ', evaluating'}"
        )
        self.say(
            f"{f'Resuming at step {steps:,}' if steps else 'Training'}: {setup.label},"
            f" {source} {hosts},"
            f" learning on the {setup.processor.devices[0].platform.upper()}, into {folder.path}"
        )
        if setup.choices:
            self.say(setup.choices)
        if (mask := setup.metadata.spaces.view.action_mask) != "none":
            self._arguments += ", mask=mask" if mask in PASSED_IN else ""
            self.say(f"Only the actions that {PLACES[mask]} allows are taken.")
        if setup.teacher and self._counters.to_record:
            self.say(
                f"The first {setup.steps_to_record:,} steps or so record {setup.teacher.name}, and"
                " training starts from its clone."
            )
        if setup.criteria.measure:
            better = "less" if setup.criteria.sign < 0 else "more"
            self.say(f"An evaluation is the mean {setup.criteria.measure}, and {better} is better.")
        if setup.config.self_play:
            self.say("An evaluation is a rating on Elo's scale, on which random play is 0.")
        if cluster:
            self.say(f"Shipped {cluster.shipment}.")

    def advance(self, counters: Counters) -> None:
        self._counters, steps = counters, counters.steps
        now, marks, self._replay = self._clock.elapsed, self._marks, None
        if not marks or now - marks[-1][0] > 0.1:
            marks.append((now, steps))
        while len(marks) > 2 and now - marks[1][0] > RATE_SECONDS:
            marks.popleft()

    def show(self, record: Record, counters: Counters) -> None:
        self._counters = counters
        self.train_return = record.get("train/return", self.train_return)
        for key, limit in self._limits.items():
            if (cost := record.get(f"eval/info/{key}:sum")) is not None:
                self._costs[key] = f"{score(cost)} (limit {score(limit)})"
        due = "eval/return" in record or self._clock.elapsed - self._printed > LINE_SECONDS
        if self._live is None and due:
            self._printed = self._clock.elapsed
            self.say(" | ".join(f"{name} {value}" for name, value in self._facts().items()))

    def show_replay(self, progress: Replaying) -> None:
        due = self._replay is None or self._clock.elapsed - self._printed > LINE_SECONDS
        self._replay = progress
        if self._live is None and due:
            self._printed = self._clock.elapsed
            self.say(f"Replaying the environments' episodes: {self._facts()['replaying']}")

    def conclude(
        self, reason: str, folder: RunFolder, counters: Counters, verdict: Verdict | None = None
    ) -> None:
        path = shlex.quote(str(folder.path))
        self.say(f"{reason}: {counters.steps:,} {self._unit} in {_duration(counters.seconds)}.")
        if counters.held_out:
            for line in held_out.lines(counters.held_out, counters.losses):
                self.say(line)
        if counters.best_score is None:
            self.say(
                f"The policy, not yet evaluated, is in {folder.path / folder.checkpoints.name}"
            )
        else:
            worth = f"{verdict.worth}, and " if verdict else ""
            self.say(
                f"The best policy, from step {counters.best_step:,}, {worth}is in"
                f" {folder.path / folder.best.name}"
            )
        for line in verdict.lines if verdict else ():
            self.say(line)
        if counters.unmet and not counters.is_settled:
            self.say("It has yet to be tried against the limits, which the end of a resume does.")
        elif counters.unmet:
            log.warning("%s", shortfall(counters.unmet))
        doubled = 2 * (self._total if counters.steps < 2 * self._total else counters.steps)
        more = f" --{self._unit} {doubled}" if counters.steps >= self._total else ""
        flag, argument = "", ""
        if verdict and verdict.sampled is not None:
            self.say(
                f"It scores {score(verdict.sampled)} if its actions are sampled, so use it that"
                " way."
            )
            flag, argument = " --stochastic", ", deterministic=False"
        if counters.held_out:
            self.say(f"  Export it:    covey export {path} --onnx policy.onnx")
        else:
            self.say(f"  Evaluate it:  covey eval {path}{flag}")
        doubt = verdict.doubt if verdict else None
        if doubt or (verdict and verdict.baselines == []):
            self.say(f"  {'Find out why:' if doubt else 'Compare it:  '} covey diagnose {path}")
        if doubt != NO_BETTER:
            self.say(f"  Train on:     covey resume {path}{more}")
        elif not more:
            self.say(f"  Finish it:    covey resume {path}")
        self.say(
            f"  In Python:    covey.load({str(folder.path)!r}).act({self._arguments}{argument})"
        )

    def say_saved(self, folder: RunFolder, counters: Counters) -> None:
        command = f"covey resume {shlex.quote(str(folder.path))}"
        self.say(f"Saved at step {counters.steps:,}. After mending what follows: {command}")

    def _facts(self) -> dict[str, str]:
        counters, marks = self._counters, list(self._marks)
        done = min(counters.steps / self._total, 1)
        facts = {self._unit[:-1]: f"{counters.steps:,} of {self._total:,} ({done:.0%})"}
        if replay := self._replay:
            facts["replaying"] = f"{replay.done:,} of {replay.total:,} steps"
        if len(marks) > 1 and marks[-1][1] > marks[0][1]:
            rate = (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
            left = _duration(max(self._total - counters.steps, 0) / rate)
            facts["speed"] = f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s, {left} left"
        if self.train_return is not None:
            facts["training return"] = score(self.train_return)
        if counters.eval_score is not None and counters.best_score is not None:
            facts["evaluation"] = (
                f"{score(counters.eval_score)} (best {score(counters.best_score)})"
            )
        facts |= self._costs
        if total := sum(self._clock.spent.values()):
            shares = (f"{spent / total:.0%} {name}" for name, spent in self._clock.spent.items())
            facts["time"] = ", ".join(shares)
        return facts

    def _panel(self) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", min_width=len("training return"))
        for name, value in self._facts().items():
            table.add_row(name, Text(value))
        starting = self._counters.steps == self._first_step
        return Group(
            ProgressBar(self._total, self._counters.steps, 60, pulse=starting), Text(), table
        )


def console(quiet: bool) -> Console:
    return Console(
        file=lenient(sys.stderr), stderr=True, quiet=quiet, highlight=False, markup=False
    )


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
