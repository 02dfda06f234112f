"""Each environment catches one kind of mistake. A return of `solved` is beyond chance."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Match(gym.Env):
    """One step: see a cue, and score 1 for the action that it names. Chance scores 1/3."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space: gym.Space = Discrete(3, start=-1)
    solved = 1.0

    def __init__(self, offset: float = 0.0) -> None:
        self.offset = offset  # a large one needs normalised observations

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        return np.array([self.cue + self.offset]), {}

    def step(self, action: Any) -> Step:
        assert self.action_space.contains(action)
        return np.array([self.offset]), float(action == self.cue), True, False, {}


class Aim(gym.Env):
    """One step: the best action is (0.25, 12) or (0.75, 18), by the cue, and scores 0."""

    observation_space = Discrete(2)
    solved = -0.15

    def __init__(self, bounded: bool = True) -> None:
        low, high = np.array([[0, 10], [1, 20]] if bounded else [[-np.inf] * 2, [np.inf] * 2], "f")
        self.action_space, self.bounded = Box(low, high), bounded

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action: Any) -> Step:
        assert self.action_space.contains(action)
        share = (action - [0, 10]) / [1, 10] if self.bounded else action
        miss = np.abs(share - [[0.25, 0.2], [0.75, 0.8]][self.cue]).sum()
        return 0, -float(miss), True, False, {}


class Delayed(gym.Env):
    """Four steps. A first action above 0 costs 0.1 at once, and pays 1.1 on the last."""

    observation_space = Box(0, 1, (2,))
    solved = 1.0

    def __init__(self, continuous: bool = False) -> None:
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.t, self.invested = 0, False
        return np.zeros(2, np.float32), {}

    def step(self, action: Any) -> Step:
        self.invested = self.invested if self.t else bool(np.sum(action) > 0)
        self.t += 1
        reward = self.invested * {1: -0.1, 4: 1.1}.get(self.t, 0.0)
        return np.array([self.t / 4, self.invested], np.float32), reward, self.t == 4, False, {}


class Cash(Delayed):
    """An action above 0 pays 1, and a time limit cuts the episode. Any other ends it with 1.2.

    Going on is worth 1 / (1 − γ), so it is the better for γ > 1/6, and returns 1 before the cut.
    An algorithm that takes a time limit for an end cashes in. `info["right"]` tells which it did.
    """

    def step(self, action: Any) -> Step:
        stays = bool(np.sum(action) > 0)
        return np.zeros(2, np.float32), 1.0 if stays else 1.2, not stays, stays, {"right": stays}
