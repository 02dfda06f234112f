"""Where the loop gets its experience: a collector, and the one that uses rollout workers."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from covey.acting.actor import Experience, WorkerConfig
from covey.acting.dispatch import Dispatcher, Job
from covey.acting.worker import Collect, Evaluate
from covey.envs.spaces import frames
from covey.envs.stepping.episodes import Episode, Totals, tally
from covey.envs.stepping.position import Position, Positions, advanced, stack_of
from covey.envs.stepping.separate import Replaying
from covey.experience import Rollout, side_by_side
from covey.networks.policies import PolicyNetwork
from covey.processes.pool import WorkerPool

MAX_LAG = 32  # rounds; in arrival order, a rollout that would be older is waited for


class Round(NamedTuple):
    rollout: Rollout  # as the policy saw it, with its frames stacked
    steps: int  # its valid rows
    episodes: Totals  # of those that ended in it
    exact: bool  # every environment was where the run had left it
    lag: float  # rounds that were learned from since its policy was made
    busy_seconds: float  # that a worker spent on it, on average
    notices: set[str]


class Scoring(NamedTuple):
    """An evaluation that is under way."""

    is_done: Callable[[], bool]  # as far as is known without waiting
    # Waits for each task's episodes, in its seeds' order. None if they took too long.
    episodes: Callable[[], list[list[Episode]] | None]


class Collector(Protocol):
    """All that the loop knows of environments, and of where they run."""

    def restore(self, positions: Positions, on_replay: Callable[[Replaying], None]) -> None:
        """Go on from a `state`, before any request. None stands for an environment's beginning.

        During a long replay, `on_replay` is called about once a second, and may raise to end it.
        """

    def request(self, round_: int, policies: Sequence[Any]) -> None:
        """That round acts with the first policy, and those ahead of it with the others."""

    def collect(self) -> Round:
        """Wait for that round."""

    def state(self) -> Positions:
        """Where each environment stands after the last round that was collected."""

    def evaluate(self, network: PolicyNetwork, tasks: Sequence[Evaluate]) -> Scoring:
        """Begin to play their episodes. Rounds may be collected meanwhile."""


class WorkerCollector:
    """A `Collector` whose actors run on a pool of workers: inline, local or on a cluster."""

    def __init__(self, config: WorkerConfig, pool: WorkerPool, arrival_order: bool) -> None:
        self._config, self._arrival_order = config, arrival_order
        self._positions: list[Position | None] = [None] * config.envs
        self._dispatcher = Dispatcher(pool, config, self._positions_of)
        self._jobs = self._dispatcher.jobs
        self._round, self._policies = 0, list[Any]()
        self._draws = Counter[int]()  # how often each actor has been asked during this round
        self._asked, self._arrived = deque[Job](), deque[Job]()  # each also holds stale ones
        if arrival_order:
            self._dispatcher.on_reply = self._arrived.append

    def restore(self, positions: Positions, on_replay: Callable[[Replaying], None]) -> None:
        assert isinstance(positions, list)
        self._positions, self._dispatcher.on_replay = list(positions), on_replay

    def state(self) -> list[Position | None]:
        return list(self._positions)

    def request(self, round_: int, policies: Sequence[Any]) -> None:
        """Keep every actor asked for a rollout with each of the policies, the newest last."""
        self._round, self._policies = round_, list(policies)
        self._draws.clear()
        for ahead in range(len(policies)):
            for actor, jobs in enumerate(self._jobs):
                if len(jobs) == ahead:
                    self._ask(actor)

    def collect(self) -> Round:
        """A rollout from each actor; or in arrival order, as many from whichever are quickest."""
        taken = []
        for actor in range(self._config.actors):
            if self._arrival_order:
                actor = self._next_to_arrive()
            taken.append(self._take(actor))
            if self._arrival_order and len(taken) < self._config.actors:
                self._ask(actor)
        parts: list[Experience] = [job.reply for job in taken]
        return Round(
            rollout=(rollout := side_by_side([part.rollout for part in parts])),
            steps=int(rollout.valid.sum()),
            episodes=tally([episode for part in parts for episode in part.episodes]),
            exact=all(part.exact for part in parts),
            lag=self._round - sum(job.version for job in taken) / len(taken),
            busy_seconds=sum(part.seconds for part in parts) / self._dispatcher.workers,
            notices=set().union(*(part.notices for part in parts)),
        )

    def evaluate(self, network: PolicyNetwork, tasks: Sequence[Evaluate]) -> Scoring:
        most = int(min(self._dispatcher.workers, self._config.eval_copies or 1))
        shares = [
            [
                Job(task._replace(seeds=task.seeds[i::most]), network)
                for i in range(min(most, len(task.seeds)))
            ]
            for task in tasks
        ]
        jobs = [job for share in shares for job in share]
        for job in jobs:
            self._dispatcher.submit(job)

        def episodes() -> list[list[Episode]] | None:
            self._dispatcher.finish(jobs)
            if sum(len(job.reply) for job in jobs) < sum(len(task.seeds) for task in tasks):
                return None
            return [
                [share[i % most].reply[i // most] for i in range(len(task.seeds))]
                for task, share in zip(tasks, shares, strict=True)
            ]

        return Scoring(lambda: all(job.reply is not None for job in jobs), episodes)

    def _ask(self, actor: int) -> None:
        lag, ahead = len(self._policies) - 1, len(self._jobs[actor])
        draw: tuple[int, ...] = (self._round + ahead,)
        if self._arrival_order:
            ahead, draw = lag, (self._round, self._draws[actor])
            self._draws[actor] += 1
        version = max(self._round + ahead - lag, 0)
        job = Job(Collect(actor, draw), self._policies[ahead], version)
        if self._arrival_order:
            self._asked.append(job)
        self._dispatcher.submit(job)

    def _next_to_arrive(self) -> int:
        """Jobs are asked for in the order of their versions, and each actor answers in order."""
        while self._actor_of(self._asked[0]) is None:
            self._asked.popleft()
        if self._round - self._asked[0].version >= MAX_LAG:
            return self._asked[0].task.actor  # type: ignore[union-attr]
        while True:
            while not self._arrived:
                self._dispatcher.wait()
            job = self._arrived.popleft()
            if (actor := self._actor_of(job)) is not None and job.reply is not None:
                return actor

    def _actor_of(self, job: Job) -> int | None:
        """None unless it is a rollout that has yet to be taken."""
        task = job.task
        return task.actor if isinstance(task, Collect) and job in self._jobs[task.actor] else None

    def _take(self, actor: int) -> Job:
        while self._jobs[actor][0].reply is None:
            self._dispatcher.wait()
        job = self._jobs[actor].popleft()
        rollout, hidden_state = job.reply.rollout, job.reply.hidden_state
        if self._config.frames > 1:
            row = tuple(part[0] for part in rollout.observation)
            stack = stack_of(self._positions_of(actor), row, self._config.frames)
            rollout = frames.stacked(rollout, stack)
            job.reply = job.reply._replace(rollout=rollout)
        for column, env in enumerate(self._config.envs_of(actor)):
            before, state = self._positions[env], job.reply.states[column]
            self._positions[env] = advanced(
                before, rollout, column, self._config.restore, hidden_state, state
            )
        return job

    def _positions_of(self, actor: int) -> list[Position | None]:
        return [self._positions[env] for env in self._config.envs_of(actor)]
