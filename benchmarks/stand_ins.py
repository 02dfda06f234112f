"""Environments that stand for a slow simulator, and for one that costs nothing."""

import functools
import time
from typing import Any

import gymnasium as gym
import numpy as np


class Sleepy(gym.Wrapper):
    def __init__(self, env: gym.Env, seconds: float = 0.01) -> None:
        super().__init__(env)
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return self.env.step(action)


slow = functools.partial(Sleepy, seconds=0.02)


class Free(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, size: int) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (size,))
        self._observation, self._steps = np.zeros(size, np.float32), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps = 0
        return self._observation, {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return self._observation, 0.0, False, self._steps == 1000, {}
