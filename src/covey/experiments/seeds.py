"""`--seeds`: runs that differ only in their seeds, trained side by side."""

import logging
from collections import deque
from collections.abc import Collection

from covey.errors import RunError
from covey.experiments import sweep
from covey.experiments.sweep_display import SweepDisplay
from covey.runs import multi_seed
from covey.runs.config import code_in
from covey.runs.folder import RunFolder
from covey.runs.metrics import Record
from covey.runs.multi_seed import Runs
from covey.runs.run import Run, equipped
from covey.training.monitor import Session
from covey.training.setup import Setup

log = logging.getLogger("covey")


def create(parent: RunFolder, setup: Setup, count: int) -> dict[int, RunFolder]:
    first = setup.config.seed
    members = {seed: multi_seed.member(parent, seed) for seed in range(first, first + count)}
    for folder in members.values():
        folder.refuse_overwriting()
    for seed, folder in members.items():
        sweep.create(folder, setup._replace(config=setup.config.model_copy(update={"seed": seed})))
    multi_seed.write_seeds(parent, list(members))
    return members


def train(
    parent: RunFolder,
    members: dict[int, RunFolder],
    setup: Setup,
    session: Session,
    given: Collection[str],
) -> Runs:
    seeds = _Seeds(members, session)
    runner, display = sweep.SweepRunner(setup, session, len(seeds.todo), given), seeds.display
    display.open(setup, parent, runner.count)
    try:
        with display:
            runner.run(seeds, parent)
    except BaseException:
        display.say_how_to_resume(parent)
        raise
    whole = (run for seed, run in seeds.runs.items() if seed not in seeds.failures)
    runs = Runs(parent.path, tuple(equipped(run, code_in(setup.config)) for run in whole))
    display.conclude(runs, parent)
    if failed := sorted(seeds.failures):
        raise RunError(
            f"{len(failed)} of {len(members)} seeds failed: {', '.join(map(str, failed))}."
            f" Seed {failed[0]}: {seeds.failures[failed[0]]}"
        )
    return runs


class _Seeds:
    def __init__(self, members: dict[int, RunFolder], session: Session) -> None:
        self._seeds = {folder.root: seed for seed, folder in members.items()}
        self._callback, self.wants_policies = session.callback, session.callback is not None
        self.runs = {seed: multi_seed.standing(folder) for seed, folder in members.items()}
        totals = {seed: folder.read_config().steps for seed, folder in members.items()}
        self.todo = deque(each for each in members.values() if not multi_seed.is_finished(each))
        self.failures: dict[int, str] = {}
        self.display = SweepDisplay(totals, self.runs, session.clock, session.call.quiet)

    @property
    def is_exhausted(self) -> bool:
        return not self.todo

    def next(self) -> RunFolder | None:
        return self.todo.popleft() if self.todo else None

    def watch(self, folder: RunFolder, record: Record, run: Run) -> bool:
        self.runs[seed := self._seeds[folder.root]] = run
        self.display.show(seed, record)
        verdict = self._callback and self._callback(record, run)
        return verdict is None or bool(verdict)

    def ended(self, folder: RunFolder, run: Run | None, failure: str | None) -> None:
        seed = self._seeds[folder.root]
        self.runs[seed] = run or self.runs[seed]
        if failure:
            self.failures[seed] = failure
            log.warning("Seed %d failed, and the others go on: %s", seed, failure.splitlines()[-1])
