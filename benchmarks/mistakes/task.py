"""What the environments share."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


def box(low: Any, high: Any) -> Box:
    return Box(np.array(low, "f", ndmin=1), np.array(high, "f", ndmin=1))


def fields(**bounds: tuple[Any, Any]) -> Dict:
    return Dict({key: box(*pair) for key, pair in bounds.items()})


class Task(gym.Env):
    """A subclass has `start`, `read` and `move`, which returns the reward and may set `over` and
    `info`. Where the mistake is in its code, `mended` puts that right.
    """

    limit = 100
    spaces: tuple[gym.Space, gym.Space]  # of observations and of actions

    def __init__(self, mended: bool = False) -> None:
        self.mended = mended
        self.observation_space, self.action_space = copy.deepcopy(self.spaces)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.t, self.over, self.rng = 0, False, self.np_random
        self.start()
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self.t, self.info = self.t + 1, {}
        reward = float(self.move(action))
        return self._observation(), reward, bool(self.over), self.t >= self.limit, self.info

    def drift(self, x: float, mean: float, spread: float, pull: float = 0.05) -> float:
        return x + pull * (mean - x) + spread * self.rng.normal()

    def _observation(self) -> Any:
        if isinstance(values := self.read(), dict):
            return {key: np.array(value, "f", ndmin=1) for key, value in values.items()}
        return np.array(values, "f")


def clip(x: float, low: float, high: float) -> float:
    return float(min(max(x, low), high))
