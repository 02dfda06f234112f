"""The travelling salesman, one city at a time.

covey train ppo tour.py:Tour --act-on cities --against tour.py:nearest --steps 1e6
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence


class Tour(gym.Env):
    """Visit random points of the unit square and come home. Each leg costs its length.

    It shows the cities that are left, as seen from here when facing home: each one's two
    coordinates, its distance from here, and its distance from home.
    """

    observation_space = Dict(cities=Sequence(Box(-2, 2, (4,)), stack=True), home=Box(0, 2, (1,)))

    def __init__(self, cities: int = 20) -> None:
        self.action_space, self.count = Discrete(cities - 1), cities

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.points = self.np_random.random((self.count, 2)) @ [1, 1j]
        self.home, self.here, self.left = self.points[0], self.points[0], self.points[1:]
        return self._observation(), {}

    def step(self, city: int) -> Any:
        length, self.here = abs(self.left[city] - self.here), self.left[city]
        self.left = np.delete(self.left, city)
        if is_over := len(self.left) == 1:  # no choice is left
            length += abs(self.left[0] - self.here) + abs(self.home - self.left[0])
        return self._observation(), -float(length), is_over, False, {}

    def _observation(self) -> dict[str, np.ndarray]:
        way = self.home - self.here
        seen = (self.left - self.here) * (abs(way) / way if way else 1)
        rows = np.array([seen.real, seen.imag, abs(seen), abs(self.left - self.home)], np.float32)
        return {"cities": rows.T, "home": np.float32([abs(way)])}


def nearest(observation: dict[str, np.ndarray]) -> int:
    """Go to the nearest city."""
    return int(observation["cities"][:, 2].argmin())
