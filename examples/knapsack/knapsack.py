"""A knapsack whose illegal actions raise.

covey train ppo knapsack.py:Knapsack --entities items --act-on items --steps 3e5
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

ITEMS, CAPACITY = 30, 5.0


class Knapsack(gym.Env):
    """Pack items for their values until none fits. Some are out of stock from the start."""

    action_space = Discrete(ITEMS)
    observation_space = Dict(
        items=Box(0, 1, (ITEMS, 2)), space=Box(0, CAPACITY, (1,)), action_mask=MultiBinary(ITEMS)
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.items = self.np_random.uniform(0.05, 1, (2, ITEMS))  # weights, then values
        self.in_stock, self.space = self.np_random.random(ITEMS) < 0.7, CAPACITY
        return self._observation(), {}

    def step(self, item: int) -> Any:
        if not self.action_masks()[item]:
            raise ValueError(f"item {item} cannot be packed")
        weight, value = self.items[:, item]
        self.in_stock[item] = False
        self.space -= weight
        observation = self._observation()
        return observation, float(value), not observation["action_mask"].any(), False, {}

    def action_masks(self) -> np.ndarray:
        return self.in_stock & (self.items[0] <= self.space)

    def _observation(self) -> dict[str, np.ndarray]:
        numbers = {"items": self.items.T.astype(np.float32), "space": np.float32([self.space])}
        return numbers | {"action_mask": self.action_masks().astype(np.int8)}
