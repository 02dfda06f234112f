"""Gets each job done by some worker, whichever of them die."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.acting.courier import Sender
from covey.acting.station import Collect, Evaluate, Request
from covey.acting.workers import Crew, Lost, Worker
from covey.envs.position import Position
from covey.errors import RunError
from covey.networks.policies import PolicyNetwork

MAX_LOSSES = 3  # of workers, on one job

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
    actors: set[int] = field(default_factory=set)
    unanswered: deque[Job] = field(default_factory=deque)

    def send(self, job: Job, task: Collect | Evaluate) -> None:
        job.reply = None
        self.unanswered.append(job)
        self.worker.send(Request(task, self.sender.pack(job.network)))


class Dispatcher:
    def __init__(
        self, crew: Crew, actors: int, positions: Callable[[int], Sequence[Position | None]]
    ) -> None:
        """`positions` says where an actor stands before the first of its `jobs`."""
        self._crew, self._positions = crew, positions
        self._posts = {worker: _Post(worker) for worker in crew.workers}
        self._arrivals = itertools.count()
        self.jobs = [deque[Job]() for _ in range(actors)]  # asked of each, and not yet taken

    @property
    def workers(self) -> int:
        return len(self._posts)

    def submit(self, job: Job) -> None:
        if isinstance(job.task, Collect):
            self.jobs[job.task.actor].append(job)
        self._send(job)

    def wait(self) -> None:
        """Until some job has its reply, or a lost worker's jobs have gone to others."""
        worker, reply = self._crew.receive()
        if isinstance(reply, Lost):
            self._take_over(self._posts.pop(worker), reply.cause)
        else:
            job = self._posts[worker].unanswered.popleft()
            job.reply, job.arrival = reply, next(self._arrivals)

    def _send(self, job: Job) -> None:
        posts, task = self._posts.values(), job.task
        if isinstance(task, Evaluate):
            post = min(posts, key=lambda p: sum(type(j.task) is Evaluate for j in p.unanswered))
        elif hosts := [post for post in posts if task.actor in post.actors]:
            (post,) = hosts
        else:
            post = min(posts, key=lambda post: len(post.actors))
            post.actors.add(task.actor)
            task = task._replace(positions=self._positions(task.actor))
        post.send(job, task)

    def _take_over(self, lost: _Post, cause: str) -> None:
        if lost.unanswered:
            lost.unanswered[0].losses += 1
            if lost.unanswered[0].losses == MAX_LOSSES:
                raise RunError(
                    f"A worker died {MAX_LOSSES} times on the same work, last with {cause}."
                    " To see whether the environment is the cause, run it with --workers 0."
                )
        log.warning("A worker ended with %s. Another takes over its actors.", cause)
        self._posts = {w: self._posts.get(w) or _Post(w) for w in self._crew.workers}
        # Answered jobs are done again too: only they bring the actor to where the next one starts.
        again = [job for actor in sorted(lost.actors) for job in self.jobs[actor]]
        for job in again + [job for job in lost.unanswered if isinstance(job.task, Evaluate)]:
            self._send(job)
