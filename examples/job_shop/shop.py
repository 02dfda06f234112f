"""A job shop: each job visits every machine in its own order, and the last should finish early.

covey train ppo shop.py:Shop --entities jobs --act-on jobs --against shop.py:most_work_remaining
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

WORK_LEFT, DURATION = 0, 1  # columns of the table of jobs


class Shop(gym.Env):
    """Whenever a machine is free and several jobs wait for it, choose one.

    Jobs are drawn as Taillard (1993) drew them, unless `instance` names a file in the usual format:
    the numbers of jobs and of machines, and then for each job its pairs of machine and duration.
    The rewards of an episode add up to minus its makespan.
    """

    def __init__(self, jobs: int = 15, machines: int = 15, instance: str | None = None) -> None:
        self.given = None
        if instance:
            jobs, machines, *pairs = map(int, Path(instance).read_text("utf-8-sig").split())
            self.given = np.reshape(pairs, (jobs, machines, 2))
        self.jobs, self.machines, self.action_space = np.arange(jobs), machines, Discrete(jobs)
        table = Box(-np.inf, np.inf, (jobs, 11))
        self.observation_space = Dict(
            jobs=table, shop=Box(0, np.inf, (3,)), action_mask=MultiBinary(jobs)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        shape, rng = (len(self.jobs), self.machines), self.np_random
        if self.given is None:
            route, duration = rng.random(shape).argsort(1), rng.integers(1, 100, shape)
        else:
            route, duration = self.given[..., 0], self.given[..., 1]
        # A finished job goes on to a machine that does not exist.
        self.route = np.pad(route, [(0, 0), (0, 2)], constant_values=self.machines)
        self.duration = np.pad(duration, [(0, 0), (0, 2)])
        self.stage, self.ready = np.zeros((2, len(self.jobs)), int)
        self.work, self.free = duration.sum(1), np.zeros(self.machines + 1, int)
        self.load = np.bincount(self.route.ravel(), self.duration.ravel())
        self.bound = 0.0
        self._advance()
        return self._observation(), {}

    def step(self, job: int) -> Any:
        self._start(job)
        self._advance()
        before, self.bound = self.bound, self._least_makespan()
        is_over = not self.work.any()
        return self._observation(), before - self.bound, is_over, False, {"makespan": self.bound}

    def _start(self, job: int) -> None:
        machine, duration = self.route[job, self.stage[job]], self.duration[job, self.stage[job]]
        self.ready[job] = self.free[machine] = max(self.ready[job], self.free[machine]) + duration
        self.stage[job] += 1
        self.work[job] -= duration
        self.load[machine] -= duration

    def _advance(self) -> None:
        """To the next choice."""
        while True:
            self.next = self.route[self.jobs, self.stage]
            self.start = np.maximum(self.ready, self.free[self.next])
            first = np.where(self.work > 0, self.start, np.inf).argmin()
            self.now = self.start[first]
            self.waiting = (
                (self.start == self.now) & (self.next == self.next[first]) & (self.work > 0)
            )
            if self.waiting.sum() != 1:
                return
            self._start(first)

    def _least_makespan(self) -> float:
        """No job and no machine can finish sooner."""
        of_machines = np.maximum(self.free, self.now) + self.load
        return float(max((self.start + self.work).max(), of_machines.max()))

    def _observation(self) -> dict[str, np.ndarray]:
        now, after = self.now, self.route[self.jobs, self.stage + 1]
        duration, busy = self.duration[self.jobs, self.stage], np.maximum(self.free - now, 0)
        queued = busy + np.bincount(self.next, duration, len(busy))
        least, slack = self._least_makespan() - now, busy + self.load
        columns = [
            self.work,
            duration,
            self.duration[self.jobs, self.stage + 1],
            self.machines - self.stage,
            self.start - now,
            least - (self.start - now + self.work),  # how long the job could wait at no cost
            least - slack[self.next],  # likewise its machine, and the one after that
            least - slack[after],
            busy[after],
            queued[after],
            self.next == self.next[self.waiting.argmax()],
        ]
        table = np.array(columns, np.float32).T * (self.work > 0)[:, None]
        shop = np.float32([least, least - slack.max(), self.load.sum() / self.machines])
        return {"jobs": table, "shop": shop, "action_mask": self.waiting}


def most_work_remaining(observation: dict[str, np.ndarray]) -> int:
    return int(np.where(observation["action_mask"], observation["jobs"][:, WORK_LEFT], -1).argmax())


def shortest_first(observation: dict[str, np.ndarray]) -> int:
    return int(
        np.where(observation["action_mask"], observation["jobs"][:, DURATION], np.inf).argmin()
    )
