"""The sweep runner, for `--seeds`: whole runs side by side, here or on a cluster."""

import functools
import itertools
import logging
from collections import Counter, deque
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from covey.cluster.pool import Cluster
from covey.errors import RunError
from covey.experiments.sweep_display import SweepDisplay
from covey.processes.pool import MAX_LOSSES, Joined, LocalPool, Lost, Worker
from covey.processes.starting import ONE_THREAD, cpus
from covey.runs import checkpoints, multi_seed
from covey.runs.config import code_in
from covey.runs.folder import RunFolder
from covey.runs.metadata import policy_from
from covey.runs.metrics import Record
from covey.runs.mirror import Difference, Mirror
from covey.runs.multi_seed import Runs
from covey.runs.run import Run, equipped
from covey.system import imports, storage
from covey.training.monitor import Session
from covey.training.resources import local_workers
from covey.training.setup import Setup, for_workers
from covey.training.warm_start import initial_state

_PROGRAM = "covey.experiments.sweep_worker"
_CODE = ("env", "wrapper", "reward")
_SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

log = logging.getLogger("covey")


class Assignment(NamedTuple):
    run: Path | Difference  # on another machine, its files
    options: dict[str, Any]  # of `resume`
    given: set[str]  # those of them that stand for what the run has recorded
    first_index: int  # of its environments
    sends_policies: bool  # with each record, for a callback


class Report(NamedTuple):
    run: Run | None
    record: Record | None  # wants the callback's verdict; without one, the run has ended
    files: Difference | None
    failure: str | None = None
    policy: storage.Stored | None = None


def create(parent: RunFolder, setup: Setup, count: int) -> dict[int, RunFolder]:
    """Every run's folder with its first checkpoint, so that a worker need only resume it."""
    settings = setup.config
    members = {s: multi_seed.member(parent, s) for s in range(settings.seed, settings.seed + count)}
    for folder in members.values():
        folder.refuse_overwriting()
    for seed, folder in members.items():
        config = settings.model_copy(update={"seed": seed})
        train_state = initial_state(setup._replace(config=config))
        with folder.locked():
            folder.create(config, setup.processor.device.device_kind)
            checkpoints.write(folder, train_state, setup.metadata)
    multi_seed.write_seeds(parent, list(members))
    return members


class SweepRunner:
    def __init__(
        self, members: dict[int, RunFolder], setup: Setup, session: Session, given: Collection[str]
    ) -> None:
        """The user has `given` those settings again."""
        self._given = set(given)
        self._members, self._setup, self._cluster = members, setup, setup.cluster
        call, self._callback, clock, self._interruptions = session
        self._call, self._clock, self._code = call, clock, code_in(setup.config)
        self._runs = {seed: multi_seed.standing(folder) for seed, folder in members.items()}
        totals = {seed: folder.read_config().steps for seed, folder in members.items()}
        self._todo = deque(s for s in members if self._runs[s].steps < totals[s])
        self._busy: dict[Worker, int] = {}
        self._losses, self._failures = Counter[int](), dict[int, str]()
        self._display = SweepDisplay(totals, self._runs, clock, call.quiet)
        most = len(self._todo) if self._cluster else cpus()
        self._count = min(most if call.workers is None else max(call.workers, 1), len(self._todo))
        worker_config = setup.worker_config
        self._copies = int(
            worker_config.envs + min(worker_config.eval_copies, worker_config.actors)
        )  # the most of one run
        if worker_config.train_env.copies:
            self._count = min(self._count, worker_config.train_env.copies // self._copies)
        self._first_indices: dict[Worker, int] = {}

    def run(self, parent: RunFolder) -> Runs:
        self._display.open(self._setup, parent, self._count)
        try:
            with ExitStack() as stack:
                pool = self._pool(parent, stack)
                stack.enter_context(self._display)
                while self._assign(pool):
                    with self._interruptions.allowed():
                        news = pool.receive()
                    self._handle(*news)
        except BaseException:
            self._display.say_how_to_resume(parent)
            raise
        whole = (run for seed, run in self._runs.items() if seed not in self._failures)
        runs = Runs(parent.path, tuple(equipped(run, self._code) for run in whole))
        self._display.conclude(runs, parent)
        if self._failures:
            seeds = sorted(self._failures)
            raise RunError(
                f"{len(seeds)} of {len(self._members)} seeds failed: {', '.join(map(str, seeds))}."
                f" Seed {seeds[0]}: {self._failures[seeds[0]]}"
            )
        return runs

    def _pool(self, parent: RunFolder, stack: ExitStack) -> LocalPool | Cluster:
        factory = self._setup.worker_config.train_env
        setup = factory.source, self._setup.worker_config.code
        if self._cluster is None:
            pool = LocalPool(_PROGRAM, setup, self._count, ONE_THREAD | _SHARED_GPU)
            return stack.enter_context(closing(pool))
        for folder in self._members.values():  # here they are written to from afar
            stack.enter_context(folder.locked())
        label = f"{self._setup.label} ({parent.path})"
        self._cluster.spawn(_PROGRAM, setup, self._count, label, factory)
        return self._cluster

    def _assign(self, pool: LocalPool | Cluster) -> bool:
        """Give each idle worker a run, and say whether there is anything left to wait for."""
        limit = self._call.time_limit
        if limit is not None and self._clock.elapsed >= limit:
            self._todo.clear()
        for worker in [worker for worker in pool.workers if worker not in self._busy]:
            if self._todo:
                self._busy[worker] = self._todo.popleft()
                worker.send(self._assignment(worker))
            elif self._busy:
                pool.release(worker)
        return bool(self._todo or self._busy)

    def _assignment(self, worker: Worker) -> Assignment:
        folder = self._members[self._busy[worker]]
        taken = {self._first_indices[other] for other in self._busy if other is not worker}
        free = (first for first in itertools.count(0, self._copies) if first not in taken)
        first = self._first_indices[worker] = next(free)
        call, worker_config, limit = self._call, self._setup.worker_config, self._call.time_limit
        config = folder.read_config()
        unnamed = {name for name in _CODE if imports.UNNAMED in str(getattr(config, name))}
        given = self._given | unnamed
        config = config.model_copy(
            update={name: getattr(self._setup.config, name) for name in given}
        )
        settings = for_workers(config, self._cluster)
        share = 0 if self._cluster else min(worker_config.actors, cpus() // self._count)
        options = {
            "workers": local_workers(share, settings),
            "device": call.device,
            "target_return": call.target_return,
            "time_limit": limit and max(limit - self._clock.elapsed, 1e-3),
            "quiet": True,
        } | {name: getattr(settings, name) for name in _CODE}
        run = Mirror(folder).difference() if self._cluster else folder.root
        return Assignment(run, options, given, first, self._callback is not None)

    def _handle(self, worker: Worker, reply: Report | Lost | Joined) -> None:
        if isinstance(reply, Joined) or worker not in self._busy:
            return
        seed = self._busy[worker]
        if isinstance(reply, Lost):
            self._retry(self._busy.pop(worker), reply)
            return
        folder = self._members[seed]
        if reply.files:
            reply.files.apply(folder)
        if reply.run:
            self._runs[seed] = replace(reply.run, path=folder.path)
        if reply.record:
            self._display.show(seed, reply.record)
            verdict = None
            if self._callback and reply.policy:
                current = functools.partial(policy_from, reply.policy)
                run = equipped(replace(self._runs[seed]), self._code, current)
                verdict = self._callback(reply.record, run)
            worker.send(verdict is None or bool(verdict))
            return
        del self._busy[worker]
        if reply.failure:
            self._fail(seed, reply.failure, worker.node)

    def _retry(self, seed: int, how: Lost) -> None:
        self._losses[seed] += how.crashed
        if self._losses[seed] == MAX_LOSSES:
            self._fail(seed, f"Its process died {MAX_LOSSES} times, last with {how.cause}.")
            return
        if how.crashed:
            log.warning("Seed %d's process ended with %s. It resumes.", seed, how.cause)
        self._todo.appendleft(seed)

    def _fail(self, seed: int, failure: str, node: str = "") -> None:
        self._failures[seed] = f"On {node}: {failure}" if node else failure
        log.warning("Seed %d failed, and the others go on: %s", seed, failure.splitlines()[-1])
