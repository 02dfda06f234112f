"""The twin of tank.c in Python. Both train to the very same weights."""

import math
from typing import Any

import gymnasium as gym
import numpy as np


class Tank(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 2, (1,)), gym.spaces.Box(0, 0.2, (1,))

    def __init__(self, leak: float = 0.1) -> None:
        self.leak = leak

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.luck, self.steps = (seed or 0) * 2654435761, 0
        self.level = 2 * self._drawn()
        return np.float32([self.level]), {}

    def step(self, action: np.ndarray) -> Any:
        self.level += float(action[0]) - self.leak * (0.5 + self._drawn()) * math.sqrt(self.level)
        spilled = max(self.level - 2, 0)
        self.level, self.steps = max(self.level - spilled, 0), self.steps + 1
        reward, info = -abs(self.level - 1), {"spilled": spilled}
        return np.float32([self.level]), reward, False, self.steps == 100, info

    def _drawn(self) -> float:
        self.luck = (self.luck * 1664525 + 1013904223) % 2**32
        return self.luck / 2**32
