"""The learner's view of its actors: a round at a time, wherever they run."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from covey import frames
from covey.acting.actor import Experience, Plan
from covey.acting.dispatch import Dispatcher, Job
from covey.acting.station import Collect, Evaluate
from covey.envs.episodes import Episode
from covey.envs.position import Position, advanced, stack_of
from covey.envs.stepper import Replaying
from covey.hosting.crew import Crew
from covey.networks.policies import PolicyNetwork
from covey.rollout import Rollout, side_by_side

MAX_LAG = 32  # rounds; in arrival order, a rollout that would be older is waited for


class Round(NamedTuple):
    rollout: Rollout  # as the policy saw it, with its frames stacked
    episodes: list[Episode]  # those that ended in it
    exact: bool  # every environment was where the run had left it
    positions: list[Position | None]  # of every environment, after it
    lag: float  # rounds that were learned from since its policy was made
    busy_seconds: float  # that a worker spent on it, on average
    notices: set[str]


class Pool:
    def __init__(
        self, plan: Plan, crew: Crew, positions: Sequence[Position | None], arrival_order: bool
    ) -> None:
        self._plan, self._arrival_order = plan, arrival_order
        self._positions = list(positions)
        self._dispatcher = Dispatcher(crew, plan, self._positions_of)
        self._jobs = self._dispatcher.jobs
        self._round, self._policies = 0, list[PolicyNetwork]()
        self._draws = Counter[int]()  # how often each actor has been asked during this round

    def watch_replays(self, watcher: Callable[[Replaying], None]) -> None:
        """It is called about once a second during a long replay, and may raise to end the wait."""
        self._dispatcher.on_replay = watcher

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
        for actor in range(self._plan.actors):
            if self._arrival_order:
                actor = self._next_to_arrive()
            taken.append(self._take(actor))
            if self._arrival_order and len(taken) < self._plan.actors:
                self._ask(actor)
        parts: list[Experience] = [job.reply for job in taken]
        return Round(
            rollout=side_by_side([part.rollout for part in parts]),
            episodes=[episode for part in parts for episode in part.episodes],
            exact=all(part.exact for part in parts),
            positions=list(self._positions),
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
        """An episode for each seed, in the seeds' order; or None if they take longer than that."""
        count = int(min(self._dispatcher.workers, len(seeds), self._plan.eval_copies or 1))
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
        rollout, memory = job.reply.rollout, job.reply.memory
        if self._plan.frames > 1:
            row = tuple(part[0] for part in rollout.observation)
            stack = stack_of(self._positions_of(actor), row, self._plan.frames)
            rollout = frames.stacked(rollout, stack)
            job.reply = job.reply._replace(rollout=rollout)
        for column, env in enumerate(self._plan.envs_of(actor)):
            before, state = self._positions[env], job.reply.states[column]
            self._positions[env] = advanced(
                before, rollout, column, self._plan.restore, memory, state
            )
        return job

    def _positions_of(self, actor: int) -> list[Position | None]:
        return [self._positions[env] for env in self._plan.envs_of(actor)]
