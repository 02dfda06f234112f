"""Environments with costs, for judging.py."""

from typing import Any

import gymnasium as gym
import numpy as np

SPEEDS = {"Hopper": 0.7402, "HalfCheetah": 3.2096, "Walker2d": 2.3415, "Ant": 2.6222}


class Velocity(gym.Wrapper):
    """Safety-Gymnasium's velocity tasks (Ji et al. 2023): a step above a speed costs 1."""

    def __init__(self, robot: str) -> None:
        super().__init__(gym.make(f"{robot}-v4"))
        self._most, self._is_planar = SPEEDS[robot], robot != "Ant"

    def step(self, action: Any) -> Any:
        *given, info = self.env.step(action)
        forward = info["x_velocity"]
        speed = forward if self._is_planar else np.hypot(forward, info["y_velocity"])
        return *given, {"cost": float(speed > self._most)}


class Irrigation(gym.Env):
    """Each of 50 days gives some water and some power. A use u of either yields need × √u.

    The needs are drawn anew each day, so the best use within a budget goes as the need's square.
    """

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Box(0, 1, (2,))
    DAYS, BUDGETS = 50, (10.0, 5.0)

    def __init__(self, power_unit: float = 1.0) -> None:
        self._power_unit = power_unit

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._day, self._needs = 0, self.np_random.random(2, np.float32)
        return self._needs, {}

    def step(self, action: Any) -> Any:
        reward = float(self._needs @ np.sqrt(action))
        info = {"water": float(action[0]), "power": float(action[1]) * self._power_unit}
        self._day, self._needs = self._day + 1, self.np_random.random(2, np.float32)
        return self._needs, reward, False, self._day == self.DAYS, info

    @classmethod
    def optimum(cls, needs: np.ndarray) -> np.ndarray:
        """The mean of a need's square is a third."""
        return (3 * np.array(cls.BUDGETS) / cls.DAYS * needs**2).astype(np.float32)
