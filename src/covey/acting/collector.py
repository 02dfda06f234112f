"""Where the loop gets its experience: a collector, and the one that uses rollout workers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from covey.acting.actor import Experience, WorkerConfig
from covey.acting.dispatch import Dispatcher, Job
from covey.acting.worker import Collect, Evaluate
from covey.envs import frames
from covey.envs.episodes import Episode
from covey.envs.position import Position, advanced, stack_of
from covey.envs.vector import Replaying
from covey.experience import Rollout, side_by_side
from covey.networks.policies import PolicyNetwork
from covey.processes.pool import WorkerPool

MAX_LAG = 32  # rounds; in arrival order, a rollout that would be older is waited for


class Round(NamedTuple):
    rollout: Rollout  # as the policy saw it, with its frames stacked
    episodes: list[Episode]  # those that ended in it
    exact: bool  # every environment was where the run had left it
    lag: float  # rounds that were learned from since its policy was made
    busy_seconds: float  # that a worker spent on it, on average
    notices: set[str]


class Collector(Protocol):
    """All that the loop knows of environments, and of where they run."""

    def restore(
        self, positions: Sequence[Position | None], on_replay: Callable[[Replaying], None]
    ) -> None:
        """Go on from a `state`, before any request. None stands for an environment's beginning.

        During a long replay, `on_replay` is called about once a second, and may raise to end it.
        """

    def request(self, round_: int, policies: list[PolicyNetwork]) -> None:
        """That round acts with the first policy, and those ahead of it with the others."""

    def collect(self) -> Round:
        """Wait for that round."""

    def state(self) -> list[Position | None]:
        """Where each environment stands after the last round that was collected."""

    def evaluate(
        self, network: PolicyNetwork, seeds: Sequence[int], at_random: Sequence[str], seconds: float
    ) -> list[Episode] | None:
        """An episode for each seed, in the seeds' order; or None if they take longer than that."""


class WorkerCollector:
    """A `Collector` whose actors run on a pool of workers: inline, local or on a cluster."""

    def __init__(self, config: WorkerConfig, pool: WorkerPool, arrival_order: bool) -> None:
        self._config, self._arrival_order = config, arrival_order
        self._positions: list[Position | None] = [None] * config.envs
        self._dispatcher = Dispatcher(pool, config, self._positions_of)
        self._jobs = self._dispatcher.jobs
        self._round, self._policies = 0, list[PolicyNetwork]()
        self._draws = Counter[int]()  # how often each actor has been asked during this round

    def restore(
        self, positions: Sequence[Position | None], on_replay: Callable[[Replaying], None]
    ) -> None:
        self._positions, self._dispatcher.on_replay = list(positions), on_replay

    def state(self) -> list[Position | None]:
        return list(self._positions)

    def request(self, round_: int, policies: list[PolicyNetwork]) -> None:
        """Keep every actor asked for a rollout with each of the policies, the newest last."""
        self._round, self._policies = round_, policies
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
            rollout=side_by_side([part.rollout for part in parts]),
            episodes=[episode for part in parts for episode in part.episodes],
            exact=all(part.exact for part in parts),
            lag=self._round - sum(job.version for job in taken) / len(taken),
            busy_seconds=sum(part.seconds for part in parts) / self._dispatcher.workers,
            notices=set().union(*(part.notices for part in parts)),
        )

    def evaluate(
        self,
        network: PolicyNetwork,
        seeds: Sequence[int],
        at_random: Sequence[str] = (),
        seconds: float = math.inf,
    ) -> list[Episode] | None:
        count = int(min(self._dispatcher.workers, len(seeds), self._config.eval_copies or 1))
        jobs = [Job(Evaluate(seeds[i::count], at_random, seconds), network) for i in range(count)]
        for job in jobs:
            self._dispatcher.submit(job)
        while any(job.reply is None for job in jobs):
            self._dispatcher.wait()
        if sum(len(job.reply) for job in jobs) < len(seeds):
            return None
        return [jobs[i % count].reply[i // count] for i in range(len(seeds))]

    def _ask(self, actor: int) -> None:
        lag, ahead = len(self._policies) - 1, len(self._jobs[actor])
        draw: tuple[int, ...] = (self._round + ahead,)
        if self._arrival_order:
            ahead, draw = lag, (self._round, self._draws[actor])
            self._draws[actor] += 1
        version = max(self._round + ahead - lag, 0)
        self._dispatcher.submit(Job(Collect(actor, draw), self._policies[ahead], version))

    def _next_to_arrive(self) -> int:
        while True:
            heads = {actor: jobs[0] for actor, jobs in enumerate(self._jobs)}
            oldest = min(heads, key=lambda actor: heads[actor].version)
            if self._round - heads[oldest].version >= MAX_LAG:
                return oldest
            if ready := [actor for actor, job in heads.items() if job.reply is not None]:
                return min(ready, key=lambda actor: heads[actor].arrival)
            self._dispatcher.wait()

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
