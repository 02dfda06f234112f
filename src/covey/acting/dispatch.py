"""Gets each job done by some worker, whichever of them come and go."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.acting.courier import Parcel, Sender
from covey.acting.station import Collect, Dismiss, Evaluate, Failed, Request
from covey.envs import watchdog
from covey.envs.position import Position
from covey.errors import RunError
from covey.hosting.crew import MAX_LOSSES, Crew, Joined, Lost, Worker
from covey.networks.policies import PolicyNetwork

log = logging.getLogger("covey")


@dataclass(eq=False)
class Job:
    task: Collect | Evaluate
    network: PolicyNetwork
    version: int = 0  # the rounds that the network had learned from
    reply: Any = None
    arrival: int = 0  # counts the replies
    losses: int = 0


@dataclass(eq=False)
class _Post:
    """What the learner knows of one worker."""

    worker: Worker
    sender: Sender = field(default_factory=Sender)
    actors: dict[int, bool] = field(default_factory=dict)  # whether it has built each yet
    unanswered: deque[Job | None] = field(default_factory=deque)  # None: the reply is not wanted

    @property
    def evaluations(self) -> list[Job]:
        return [job for job in self.unanswered if job and isinstance(job.task, Evaluate)]

    def send(self, job: Job, task: Collect | Evaluate) -> None:
        self.unanswered.append(job)
        self.worker.send(Request(task, self.sender.pack(job.network)))

    def dismiss(self, actor: int, jobs: Sequence[Job]) -> None:
        del self.actors[actor]
        self.unanswered = deque([*(None if job in jobs else job for job in self.unanswered), None])
        self.worker.send(Request(Dismiss(actor), Parcel(None, {})))


class Dispatcher:
    def __init__(
        self, crew: Crew, actors: int, positions: Callable[[int], Sequence[Position | None]]
    ) -> None:
        """`positions` says where an actor stands before the first of its `jobs`."""
        self._crew, self._positions = crew, positions
        self._posts = {worker: _Post(worker) for worker in crew.workers}
        self._arrivals = itertools.count()
        self._unsent: list[Job] = []  # while there is no worker at all
        self.jobs = [deque[Job]() for _ in range(actors)]  # asked of each, and not yet taken

    @property
    def workers(self) -> int:
        return max(len(self._posts), 1)

    def submit(self, job: Job) -> None:
        if isinstance(job.task, Collect):
            self.jobs[job.task.actor].append(job)
        self._send(job)

    def wait(self) -> None:
        """Until some job has its reply, or the work has been shared among other workers."""
        worker, reply = self._crew.receive()
        if isinstance(reply, Lost):
            self._take_over(self._posts.pop(worker), reply)
        elif isinstance(reply, Joined):
            self._share_out()
        elif job := self._posts[worker].unanswered.popleft():
            if isinstance(reply, Failed):
                self._restart(self._posts[worker], job, reply.report)
            else:
                job.reply, job.arrival = reply, next(self._arrivals)

    def _send(self, job: Job) -> None:
        posts, task, job.reply = self._posts.values(), job.task, None
        if not posts:
            self._unsent.append(job)
        elif isinstance(task, Evaluate):
            min(posts, key=lambda post: len(post.evaluations)).send(job, task)
        else:
            actor = task.actor
            post = min(posts, key=lambda post: (actor not in post.actors, len(post.actors)))
            if not post.actors.get(actor):
                task = task._replace(positions=self._positions(actor))
            post.actors[actor] = True
            post.send(job, task)

    def _restart(self, post: _Post, job: Job, report: str) -> None:
        job.losses += 1
        if job.losses == MAX_LOSSES:
            where = f"On {post.worker.node}: " if post.worker.node else ""
            raise RunError(f"The same work failed {MAX_LOSSES} times. {where}{report}")
        log.warning("An environment is restarted after %s", report.splitlines()[-1])
        again: Sequence[Job] = [job]
        if isinstance(job.task, Collect):
            post.dismiss(job.task.actor, again := self.jobs[job.task.actor])
        for each in again:
            self._send(each)

    def _take_over(self, lost: _Post, how: Lost) -> None:
        hung = watchdog.is_hang(how.cause)
        cause = "an environment that hung past --env-timeout" if hung else how.cause
        if how.crashed and lost.unanswered and (job := lost.unanswered[0]):
            job.losses += 1
            if job.losses == MAX_LOSSES:
                raise RunError(
                    f"A worker died {MAX_LOSSES} times on the same work, last with {cause}."
                    + " To see whether the environment is the cause, run it with --workers 0."
                    * (not hung)
                )
        if how.crashed:
            log.warning("A worker ended with %s. Another takes over its actors.", cause)
        # Answered jobs are done again too: only they bring the actor to where the next one starts.
        self._unsent += [job for actor in sorted(lost.actors) for job in self.jobs[actor]]
        self._unsent += lost.evaluations
        self._share_out()

    def _share_out(self) -> None:
        """Until no worker has two actors more than another."""
        self._posts = {w: self._posts.get(w) or _Post(w) for w in self._crew.workers}
        unsent, self._unsent = self._unsent, []
        for job in unsent:
            self._send(job)
        while self._posts:
            ranked = sorted(self._posts.values(), key=lambda post: len(post.actors))
            idlest, busiest = ranked[0], ranked[-1]
            if len(busiest.actors) - len(idlest.actors) < 2:
                break
            actor = max(busiest.actors)
            busiest.dismiss(actor, self.jobs[actor])
            idlest.actors[actor] = False
            for job in self.jobs[actor]:
                self._send(job)
