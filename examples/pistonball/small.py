"""PettingZoo's Pistonball, seen through small grey pictures."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from pettingzoo.utils import BaseParallelWrapper

_EVERY = 7  # pixels; the ball is 80 wide


class Shrunken(BaseParallelWrapper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        like = env.observation_space(env.possible_agents[0]).low
        self._space = Box(0, 255, _shrunk(like).shape, np.uint8)

    def observation_space(self, agent: str) -> Box:
        return self._space

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed)
        return {agent: _shrunk(x) for agent, x in observations.items()}, infos

    def step(self, actions: Any) -> Any:
        observations, *rest = self.env.step(actions)
        return {agent: _shrunk(x) for agent, x in observations.items()}, *rest


def _shrunk(picture: np.ndarray) -> np.ndarray:
    """The lower half, where the pistons are, in its blue channel."""
    return picture[len(picture) // 2 :: _EVERY, ::_EVERY, 2]
