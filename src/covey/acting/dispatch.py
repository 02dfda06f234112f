"""Gets each job done by some worker, whichever of them come and go."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.acting.actor import WorkerConfig
from covey.acting.weight_sync import WeightSender
from covey.acting.worker import Apart, Await, Collect, Dismiss, Enclosed, Evaluate, Failed
from covey.envs.sources import watchdog
from covey.envs.stepping.position import Position
from covey.envs.stepping.separate import Replaying, traces_to_replay
from covey.errors import RunError
from covey.processes.pool import MAX_LOSSES, Joined, Lost, Worker, WorkerPool

REPLAY_SECONDS = 1.0  # between reports of a long replay

_RIVAL_COPIES = """
A first copy was built without trouble. If each needs a port, a licence or a device to itself, give
them numbers with --env-index NAME (also at a resume), or train anew with --env-copies N."""

log = logging.getLogger("covey")


@dataclass(eq=False)
class Job:
    task: Collect | Evaluate
    network: Any  # a policy, or a matchup
    version: int = 0  # the rounds that the network had learned from
    reply: Any = None
    losses: int = 0


@dataclass(eq=False)
class _WorkerState:
    """What the learner knows of one worker."""

    worker: Worker
    sender: WeightSender
    held: Any = None  # the network that it was sent last
    actors: dict[int, bool] = field(default_factory=dict)  # whether it has built each yet
    unanswered: deque[Job | Dismiss | None] = field(default_factory=deque)  # None: unwanted
    apart: deque[Job] = field(default_factory=deque)  # evaluations that it has delegated
    eval_index: int | None = None  # the number of its copy for evaluation

    @property
    def evaluations(self) -> list[Job]:
        jobs = (job for job in self.unanswered if isinstance(job, Job))
        return [*self.apart, *(job for job in jobs if isinstance(job.task, Evaluate))]

    def send(self, job: Job, task: Collect | Evaluate) -> None:
        self.unanswered.append(job)
        self.worker.send(task, self.sender.parcel(self.held, job.network))
        self.held = job.network

    def dismiss(self, actor: int, jobs: Sequence[Job]) -> None:
        del self.actors[actor]
        kept = (None if job in jobs else job for job in self.unanswered)
        self.unanswered = deque([*kept, Dismiss(actor)])
        self.worker.send(Dismiss(actor))


class Dispatcher:
    def __init__(
        self,
        pool: WorkerPool,
        config: WorkerConfig,
        positions: Callable[[int], Sequence[Position | None]],
    ) -> None:
        """`positions` says where an actor stands before the first of its `jobs`."""
        self._pool, self._config, self._positions = pool, config, positions
        self._sender = WeightSender()
        self._hosts = {worker: _WorkerState(worker, self._sender) for worker in pool.workers}
        self._homes: dict[int, _WorkerState] = {}  # by actor
        self._vacant: list[_WorkerState] = []  # those with the fewest actors, the next one last
        self.on_reply: Callable[[Job], None] = lambda job: None
        self._unsent: list[Job] = []  # while there is no worker for them
        self.jobs = [deque[Job]() for _ in range(config.actors)]  # asked of each, and not yet taken
        self._leaving = Counter[int]()  # actors whose old copies must close before new ones open
        self._replaying: dict[int, Replaying] = {}  # actors that are sent only their first job
        self._replayed = 0  # steps, by those that have arrived since the last time that all had
        self.on_replay: Callable[[Replaying], None] = lambda progress: None

    @property
    def workers(self) -> int:
        return max(len(self._hosts), 1)

    def submit(self, job: Job) -> None:
        if isinstance(job.task, Collect):
            self.jobs[job.task.actor].append(job)
        self._send(job)

    def wait(self) -> None:
        """Until some job has its reply, or the work has been shared among other workers."""
        worker, reply = self._pool.receive()
        if isinstance(reply, Lost):
            self._take_over(self._hosts.pop(worker), reply)
        elif isinstance(reply, Joined):
            self._share_out()
        else:
            host = self._hosts[worker]
            reply, results = reply if isinstance(reply, Enclosed) else (reply, ())
            self._replied(host, host.unanswered.popleft(), reply)
            for result in results:
                self._replied(host, host.apart.popleft(), result)

    def finish(self, evaluations: Sequence[Job]) -> None:
        """Wait for their replies."""
        while any(job.reply is None for job in evaluations):
            for host in self._hosts.values():
                if host.apart and not host.unanswered:
                    host.unanswered.append(None)
                    host.worker.send(Await())
            self.wait()

    def _replied(self, host: _WorkerState, job: Job | Dismiss | None, reply: Any) -> None:
        if isinstance(job, Dismiss):
            self._send_all(self._left(job.actor))
        elif job and isinstance(reply, Failed):
            self._restart(host, job, reply)
        elif job and isinstance(reply, Apart):
            host.apart.append(job)
        elif job:
            self._answered(job, reply)

    def _answered(self, job: Job, reply: Any) -> None:
        actor = job.task.actor if isinstance(job.task, Collect) else -1
        if isinstance(reply, Replaying):
            self._replaying[actor] = reply
            self._send(job)
            done, total = map(sum, zip(*self._replaying.values(), strict=True))
            self.on_replay(Replaying(self._replayed + done, self._replayed + total))
            return
        job.reply = reply
        self.on_reply(job)
        if actor in self._replaying:
            self._replayed += self._replaying.pop(actor).total
            self._replayed *= bool(self._replaying)
            self._send_all(list(self.jobs[actor])[1:])

    def _send_all(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._send(job)

    def _send(self, job: Job) -> None:
        task, job.reply = job.task, None
        if not self._hosts:
            self._unsent.append(job)
        elif isinstance(task, Evaluate):
            host = self._evaluator()
            host.send(job, task._replace(copy=host.eval_index or 0))
        else:
            self._send_to_actor(job, task)

    def _send_to_actor(self, job: Job, task: Collect) -> None:
        actor, host = task.actor, self._host(task.actor)
        if self._leaving[actor] or (actor in self._replaying and job is not self.jobs[actor][0]):
            return
        if not host.actors[actor]:
            host.actors[actor], positions = True, self._positions(actor)
            task = task._replace(positions=positions)
            if steps := self._steps_to_replay(positions):
                self._replaying[actor] = Replaying(0, steps)
        if actor in self._replaying:
            task = task._replace(patience=REPLAY_SECONDS)
        host.send(job, task)

    def _host(self, actor: int) -> _WorkerState:
        if actor not in self._homes:
            if not self._vacant:
                least = min(len(host.actors) for host in self._hosts.values())
                self._vacant = [h for h in self._hosts.values() if len(h.actors) == least][::-1]
            self._homes[actor] = self._vacant.pop()
            self._homes[actor].actors[actor] = False
        return self._homes[actor]

    def _evaluator(self) -> _WorkerState:
        """The least busy of the workers that have a copy for evaluation, or may build one."""
        if not self._config.eval_copies:
            return self._host(0)
        taken = {host.eval_index for host in self._hosts.values()} - {None}
        room = len(taken) < self._config.eval_copies
        able = [host for host in self._hosts.values() if room or host.eval_index is not None]
        host = min(able, key=lambda host: (len(host.evaluations), host.eval_index is None))
        if host.eval_index is None:
            host.eval_index = next(i for i in itertools.count(self._config.envs) if i not in taken)
        return host

    def _steps_to_replay(self, positions: Sequence[Position | None]) -> int:
        return sum(
            trace.steps
            for column, position in enumerate(positions)
            if position
            for trace in traces_to_replay(position, self._config.restore, column).values()
        )

    def _left(self, actor: int) -> Sequence[Job]:
        """One of its old hosts has closed it. Gives the jobs that were waiting for that."""
        if not self._leaving[actor]:
            return ()
        self._leaving[actor] -= 1
        return self.jobs[actor]

    def _restart(self, host: _WorkerState, job: Job, failure: Failed) -> None:
        report = failure.report
        job.losses += 1
        if job.losses == MAX_LOSSES:
            where = f"On {host.worker.node}: " if host.worker.node else ""
            hint = _RIVAL_COPIES if failure.was_building else ""
            raise RunError(f"The same work failed {MAX_LOSSES} times. {where}{report}{hint}")
        log.warning("An environment is restarted after %s", report.splitlines()[-1])
        if isinstance(job.task, Collect):
            self._move(job.task.actor, host, host)
        else:
            self._send(job)

    def _move(self, actor: int, old: _WorkerState, new: _WorkerState) -> None:
        old.dismiss(actor, self.jobs[actor])
        new.actors[actor], self._homes[actor] = False, new
        self._leaving[actor] += self._config.train_env.is_scarce
        self._send_all(self.jobs[actor])

    def _take_over(self, lost: _WorkerState, how: Lost) -> None:
        hung = watchdog.is_hang(how.cause)
        cause = "an environment that hung past --env-timeout" if hung else how.cause
        if how.crashed and lost.unanswered and isinstance(job := lost.unanswered[0], Job):
            job.losses += 1
            if job.losses == MAX_LOSSES:
                raise RunError(
                    f"A worker died {MAX_LOSSES} times on the same work, last with {cause}."
                    + " To see whether the environment is the cause, run it with --workers 0."
                    * (not hung)
                )
        if how.crashed:
            log.warning("A worker ended with %s. Another takes over its actors.", cause)
        for actor in lost.actors:
            del self._homes[actor]
        dismissed = [task.actor for task in lost.unanswered if isinstance(task, Dismiss)]
        actors = {*lost.actors, *filter(self._left, dismissed)}
        # Answered jobs are done again too: only they bring the actor to where the next one starts.
        self._unsent += [job for actor in sorted(actors) for job in self.jobs[actor]]
        self._unsent += lost.evaluations
        self._share_out()

    def _share_out(self) -> None:
        """Until no worker has two actors more than another. Actor 0, which may lend, stays."""
        self._hosts = {
            w: self._hosts.get(w) or _WorkerState(w, self._sender) for w in self._pool.workers
        }
        unsent, self._unsent, self._vacant = self._unsent, [], []
        self._send_all(unsent)
        while self._hosts:
            ranked = sorted(self._hosts.values(), key=lambda host: len(host.actors))
            idlest, busiest = ranked[0], ranked[-1]
            if len(busiest.actors) - len(idlest.actors) < 2:
                break
            self._move(max(busiest.actors), busiest, idlest)
            self._vacant = []
