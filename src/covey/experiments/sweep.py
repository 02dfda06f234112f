"""The sweep runner, for `--seeds` and `tune`: whole runs side by side, here or on a cluster."""

import functools
import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from covey.cluster.pool import Cluster
from covey.processes.pool import MAX_LOSSES, Joined, LocalPool, Lost, Worker
from covey.processes.starting import cpus
from covey.runs import checkpoints
from covey.runs.config import code_in
from covey.runs.folder import RunFolder
from covey.runs.metadata import policy_from
from covey.runs.metrics import Record
from covey.runs.mirror import Difference, Mirror
from covey.runs.run import Run, equipped
from covey.runs.settings import Call
from covey.system import imports, storage
from covey.training.monitor import Session
from covey.training.resources import local_workers
from covey.training.setup import Setup, for_workers
from covey.training.warm_start import initial_state

_PROGRAM = "covey.experiments.sweep_worker"
_ENVS_TO_FILL_A_GPU = 4096
_MOST_MAPPED = 16  # Python's work for each run soon takes longer than the GPU's for all
_CODE = ("env", "wrapper", "reward", "against", "init_from")

log = logging.getLogger("covey")


class Assignment(NamedTuple):
    run: Path | Difference  # on another machine, its files
    options: dict[str, Any]  # of `resume`
    given: set[str]  # those of them that stand for what the run has recorded
    first_index: int  # of its environments
    sends_policies: bool  # with each record, for a callback


class Report(NamedTuple):
    first_index: int  # of its assignment
    run: Run | None
    record: Record | None  # wants the callback's verdict; without one, the run has ended
    files: Difference | None
    failure: str | None = None
    policy: storage.Stored | None = None


class Sweep(Protocol):
    """Says which runs to train, and hears how they do. It may choose each by those before it."""

    @property
    def wants_policies(self) -> bool:
        """With each record."""

    @property
    def is_exhausted(self) -> bool:
        """Whether `next` will never give another."""

    def next(self) -> RunFolder | None:
        """One with its first checkpoint; or None, if there is none to begin for now."""

    def watch(self, folder: RunFolder, record: Record, run: Run) -> bool:
        """Whether that run should go on."""

    def ended(self, folder: RunFolder, run: Run | None, failure: str | None) -> None: ...


def mapped(setup: Setup, call: Call, runs: int) -> Setup:
    """With the default of `mapped_runs`. On a CPU, runs are quicker in processes of their own."""
    config, gpus = setup.config, _gpus(setup, call)
    if config.mapped_runs or not (gpus and setup.scans) or setup.metadata.spaces.spec.has_pixels:
        return setup
    width = min(math.ceil(runs / gpus), _MOST_MAPPED, _ENVS_TO_FILL_A_GPU // config.algorithm.envs)
    chosen = {"mapped_runs": width if width > 1 else None}
    return setup._replace(config=config.model_copy(update=chosen))


def _gpus(setup: Setup, call: Call) -> int:
    if setup.cluster:
        return setup.cluster.connected.gpus if call.device == "gpu" else 0
    return 0 if setup.processor.cpu_threads else len(setup.processor.devices)


def create(folder: RunFolder, setup: Setup) -> None:
    """A run's folder with its first checkpoint, so that a worker need only resume it."""
    train_state = initial_state(setup)
    with folder.locked():
        folder.create(
            setup.config, None if setup.cluster else setup.processor.devices[0].device_kind
        )
        checkpoints.write(folder, train_state, setup.metadata)


class SweepRunner:
    def __init__(
        self, setup: Setup, session: Session, most: int, given: Collection[str] = ()
    ) -> None:
        """It has at `most` so many runs to train. The user has `given` those settings again."""
        self._given, self._setup, self._cluster = set(given), setup, setup.cluster
        self._call = session.call
        self._clock = session.clock
        self._interruptions = session.interruptions
        self._code = code_in(setup.config)
        self._busy: dict[Worker, dict[int, RunFolder]] = {}  # each run by its first index
        self._again, self._losses = deque[RunFolder](), Counter[Path]()
        self._locks: dict[Path, ExitStack] = {}
        workers, config = self._call.workers, setup.worker_config
        self._width = setup.config.mapped_runs or 1  # runs of one worker
        usual = most if self._cluster else cpus()
        if self._width > 1:  # one worker fills a GPU
            usual = _gpus(setup, self._call) or usual
        wanted = usual if workers is None else max(workers, 1)
        self._workers = min(wanted, math.ceil(most / self._width))
        self._copies = int(config.envs + min(config.eval_copies, config.actors))  # of one run
        if config.train_env.copies:
            self._workers = min(self._workers, config.train_env.copies // self._copies)
        self.count = min(self._workers * self._width, most)  # runs at a time

    @property
    def is_late(self) -> bool:
        return self._clock.elapsed >= (self._call.time_limit or math.inf)

    def run(self, sweep: Sweep, parent: RunFolder) -> None:
        self._sweep = sweep
        with ExitStack() as stack:
            self._stack = stack
            pool = self._pool(parent, stack)
            while self._assign(pool):
                with self._interruptions.allowed():
                    news = pool.receive()
                self._handle(*news)

    def _pool(self, parent: RunFolder, stack: ExitStack) -> LocalPool | Cluster:
        factory = self._setup.worker_config.train_env
        setup = factory.source, self._setup.worker_config.code
        if self._cluster is None:
            pool = LocalPool(_PROGRAM, setup, self._workers, self._setup.processor.for_each_run)
            return stack.enter_context(closing(pool))
        label = f"{self._setup.label} ({parent.path})"
        on_gpus = self._call.device == "gpu"
        self._cluster.spawn(_PROGRAM, setup, self._workers, label, factory, on_gpus)
        return self._cluster

    def _assign(self, pool: LocalPool | Cluster) -> bool:
        """Give each idle worker its runs, and say whether there is anything left to wait for."""
        for worker in [worker for worker in pool.workers if worker not in self._busy]:
            taken = {first for runs in self._busy.values() for first in runs}
            free = (first for first in itertools.count(0, self._copies) if first not in taken)
            if runs := dict(zip(free, self._next_group(), strict=False)):
                self._busy[worker] = runs
                worker.send(list(itertools.starmap(self._assignment, runs.items())))
            elif self._busy and self._sweep.is_exhausted:
                pool.release(worker)
        if not pool.workers and (folder := self._next()):
            self._again.appendleft(folder)
        return bool(self._busy or (self._again and not self.is_late))

    def _next_group(self) -> Iterator[RunFolder]:
        """One that may have crashed its process goes alone, or it would take the others along."""
        for count, folder in enumerate(itertools.islice(iter(self._next, None), self._width)):
            if self._losses[folder.root] and count:
                self._again.appendleft(folder)
                return
            yield folder
            if self._losses[folder.root]:
                return

    def _next(self) -> RunFolder | None:
        if self.is_late:
            return None
        folder = self._again.popleft() if self._again else self._sweep.next()
        if folder and self._cluster and folder.root not in self._locks:  # it is written from afar
            self._locks[folder.root] = self._stack.enter_context(ExitStack())
            self._locks[folder.root].enter_context(folder.locked())
        return folder

    def _assignment(self, first: int, folder: RunFolder) -> Assignment:
        call, worker_config, limit = self._call, self._setup.worker_config, self._call.time_limit
        config = folder.read_config()
        unnamed = {name for name in _CODE if imports.UNNAMED in str(getattr(config, name))}
        given = self._given | unnamed
        config = config.model_copy(
            update={name: getattr(self._setup.config, name) for name in given}
        )
        settings = for_workers(config, self._cluster)
        share = 0 if self._cluster else min(worker_config.actors, cpus() // self.count)
        options = {
            "workers": 0 if worker_config.form.is_compiled else local_workers(share, settings),
            "device": call.device,
            "target_return": call.target_return,
            "time_limit": limit and max(limit - self._clock.elapsed, 1e-3),
            "quiet": True,
        } | {name: getattr(settings, name) for name in _CODE}
        run = Mirror(folder).difference() if self._cluster else folder.root
        return Assignment(run, options, given, first, self._sweep.wants_policies)

    def _handle(self, worker: Worker, reply: Report | Lost | Joined) -> None:
        if isinstance(reply, Joined) or worker not in self._busy:
            return
        if isinstance(reply, Lost):
            for folder in reversed(self._busy.pop(worker).values()):
                self._retry(folder, reply)
            return
        folder = self._busy[worker][reply.first_index]
        if reply.files:
            reply.files.apply(folder)
        current = reply.policy and functools.partial(policy_from, reply.policy)
        run = reply.run and equipped(replace(reply.run, path=folder.path), self._code, current)
        if reply.record and run:
            worker.send(self._sweep.watch(folder, reply.record, run))
            return
        del self._busy[worker][reply.first_index]
        if not self._busy[worker]:
            del self._busy[worker]
        where = f"On {worker.node}: " if worker.node else ""
        self._end(folder, run, reply.failure and where + reply.failure)

    def _retry(self, folder: RunFolder, how: Lost) -> None:
        self._losses[folder.root] += how.crashed
        if self._losses[folder.root] == MAX_LOSSES:
            self._end(folder, None, f"Its process died {MAX_LOSSES} times, last with {how.cause}.")
            return
        if how.crashed:
            log.warning("The process of %s ended with %s. It resumes.", folder.path, how.cause)
        self._again.appendleft(folder)

    def _end(self, folder: RunFolder, run: Run | None, failure: str | None) -> None:
        self._locks.pop(folder.root, ExitStack()).close()
        self._sweep.ended(folder, run, failure)
