"""The progress of several seeds on standard error: a bar each on a terminal, lines elsewhere."""

import logging
import shlex
from collections.abc import Mapping
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from covey.runs.folder import RunFolder
from covey.runs.metrics import Record
from covey.runs.multi_seed import Runs
from covey.runs.run import Run
from covey.training.clock import Clock
from covey.training.display import LINE_SECONDS, console
from covey.training.setup import Setup
from covey.training.verdict import Verdict, score, shortfall

log = logging.getLogger("covey")


class SweepDisplay:
    def __init__(
        self, totals: Mapping[int, int], runs: Mapping[int, Run], clock: Clock, quiet: bool
    ) -> None:
        """`runs` is kept up to date by the caller."""
        self._totals, self._runs, self._clock, self._printed = totals, runs, clock, 0.0
        self._console, self._by = console(quiet), ""
        self._live = self._console.is_terminal and not quiet
        columns = BarColumn(20), TextColumn("{task.description}")
        self._bars = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._tasks = {
            seed: self._bars.add_task(self._line(seed), total=total, completed=runs[seed].steps)
            for seed, total in totals.items()
        }

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def open(self, setup: Setup, parent: RunFolder, at_once: int) -> None:
        cluster, self._by = setup.cluster, " return" * bool(setup.criteria.measure)
        where = f"on {cluster}" if cluster else f"{at_once} at a time"
        self._say(f"Training {len(self._runs)} seeds: {setup.label}, {where}, into {parent.path}")
        if setup.choices:
            self._say(setup.choices)
        if cluster:
            self._say(f"Shipped {cluster.shipment}.")

    def show(self, seed: int, record: Record) -> None:
        self._bars.update(self._tasks[seed], completed=record["step"], description=self._line(seed))
        due = "eval/return" in record or self._clock.elapsed - self._printed > LINE_SECONDS
        if due and not self._live:
            self._printed = self._clock.elapsed
            self._say(self._line(seed))

    def conclude(self, runs: Runs, parent: RunFolder) -> None:
        for seed, run in self._runs.items():
            self._say(self._line(seed))
            for line in Verdict(**run.verdict).lines if run.verdict else ():
                self._say(f"  {line}")
            limits = run.verdict["limits"] if run.verdict else {}
            if unmet := [key for key, own in limits.items() if not own["met"]]:
                log.warning("Seed %d: %s", seed, shortfall(unmet))
        if runs.mean is not None:
            count = sum(run.eval_return is not None for run in runs)
            spread = runs.interval and ", 95% interval {} to {}".format(*map(score, runs.interval))
            self._say(
                f"The last evaluations of {count} seed{'s' * (count > 1)}:"
                f" mean{self._by} {score(runs.mean)}{spread or ''}."
            )
            self._say(
                f"  Score them on the same episodes:  covey eval {shlex.quote(str(parent.path))}"
            )
        if any(self._runs[seed].steps < total for seed, total in self._totals.items()):
            self.say_how_to_resume(parent)

    def say_how_to_resume(self, parent: RunFolder) -> None:
        self._say(f"  Finish what is left:  covey resume {shlex.quote(str(parent.path))}")

    def _line(self, seed: int) -> str:
        run = self._runs[seed]
        line = f"seed {seed} | step {run.steps:,} of {self._totals[seed]:,}"
        if run.eval_return is None:
            return line
        return f"{line} | evaluation{self._by} {score(run.eval_return)}"

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True, emoji=False)
