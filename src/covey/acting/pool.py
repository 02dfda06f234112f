"""The learner's view of its actors: rounds in order, whoever hosts them and whatever dies."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from covey.acting.actor import Experience, Plan
from covey.acting.station import Assignment, Collect, Evaluate, Request
from covey.acting.workers import InlineWorker, ProcessWorker, Worker, WorkerLost
from covey.envs.episodes import Episode
from covey.envs.position import Position, advanced
from covey.errors import RunError
from covey.networks.policies import PolicyNetwork
from covey.rollout import side_by_side

MAX_LOSSES = 3  # of one worker in a row, with no work finished in between

log = logging.getLogger("covey")


@dataclass(eq=False)
class _Job:
    request: Request
    reply: Any = None


class _Post:
    """A worker's place in the pool. It outlives the worker, and briefs each replacement."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self._start = start
        self.worker = start()
        self.jobs: deque[_Job] = deque()  # sent and not yet consumed

    def submit(self, request: Request) -> _Job:
        self.jobs.append(_Job(request))
        self.worker.send(request)
        return self.jobs[-1]

    def consume(self, job: _Job) -> Any:
        losses = 0
        while job.reply is None:
            try:
                next(j for j in self.jobs if j.reply is None).reply = self.worker.receive()
            except WorkerLost as lost:
                losses += 1
                if losses == MAX_LOSSES:
                    raise RunError(
                        f"A worker died {losses} times on the same work, last with {lost}."
                        " To see whether the environment is the cause, run it with --workers 0."
                    ) from None
                log.warning("A worker ended with %s. Another takes over its actors.", lost)
                self._replace()
        self.jobs.remove(job)
        return job.reply

    def _replace(self) -> None:
        self.worker.close()
        self.worker = self._start()
        for job in self.jobs:
            job.reply = None
            self.worker.send(job.request)


class Pool:
    """Spreads the actors over `workers` processes, or hosts them all inline if that is 0."""

    def __init__(self, plan: Plan, workers: int, positions: Sequence[Position | None]) -> None:
        self._plan = plan
        self._positions = list(positions)
        self._rounds: deque[list[_Job]] = deque()
        self._posts: list[_Post] = []
        self._host: Callable[[Assignment], Worker] = ProcessWorker if workers else InlineWorker
        count = max(workers, 1)
        for index in range(count):
            actors = range(index * plan.actors // count, (index + 1) * plan.actors // count)
            self._posts.append(_Post(functools.partial(self._start, actors)))

    @property
    def in_flight(self) -> int:
        return len(self._rounds)

    def request(self, round_: int, network: PolicyNetwork) -> None:
        self._rounds.append([post.submit(Collect(round_, network)) for post in self._posts])

    def collect(self) -> tuple[Experience, list[Position | None]]:
        """The oldest requested round from all actors, and where it left the environments."""
        jobs = zip(self._posts, self._rounds.popleft(), strict=True)
        parts: list[Experience] = [part for post, job in jobs for part in post.consume(job)]
        rollout = side_by_side([part.rollout for part in parts])
        self._positions = [advanced(old, rollout, env) for env, old in enumerate(self._positions)]
        episodes = [episode for part in parts for episode in part.episodes]
        return Experience(rollout, episodes, all(part.exact for part in parts)), self._positions

    def evaluate(self, network: PolicyNetwork, seeds: Sequence[int]) -> list[Episode]:
        """An episode for each seed, in the seeds' order."""
        posts = self._posts[: len(seeds)]
        jobs = [
            post.submit(Evaluate(seeds[i :: len(posts)], network)) for i, post in enumerate(posts)
        ]
        replies = [post.consume(job) for post, job in zip(posts, jobs, strict=True)]
        return [replies[i % len(posts)][i // len(posts)] for i in range(len(seeds))]

    def close(self) -> None:
        if len(self._posts) == 1:  # an inline environment may need to close on its own thread
            self._posts[0].worker.close()
            return
        with ThreadPoolExecutor(len(self._posts)) as threads:
            list(threads.map(lambda post: post.worker.close(), self._posts))

    def _start(self, actors: range) -> Worker:
        return self._host(Assignment(self._plan, actors, self._positions))
