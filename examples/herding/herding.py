"""Dogs drive a sheep into a pen: a PettingZoo parallel environment in one file."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

STEPS, PEN_RADIUS = 40, 0.1
DOG_SPEED, SHEEP_SPEED, FEAR_RADIUS = 0.15, 0.08, 0.4


class Herding(ParallelEnv):
    """The sheep runs from dogs that are near. All dogs pay for its distance from the origin."""

    metadata = {"name": "herding"}

    def __init__(self, dogs: int = 2) -> None:
        self.possible_agents = [f"dog_{index}" for index in range(dogs)]
        self._observations, self._actions = Box(-4, 4, (2 + 2 * dogs,)), Box(-1, 1, (2,))

    def observation_space(self, agent: str) -> Box:
        return self._observations

    def action_space(self, agent: str) -> Box:
        return self._actions

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents, self._steps = list(self.possible_agents), 0
        places = np.random.default_rng(seed).uniform(-1, 1, (1 + len(self.agents), 2))
        self._sheep, self._dogs = places[0], places[1:]
        return self._seen(), {dog: {} for dog in self.agents}

    def step(self, actions: dict[str, np.ndarray]) -> Any:
        moves = np.array([actions[dog] for dog in self.agents])
        self._dogs = np.clip(self._dogs + DOG_SPEED * moves, -2, 2)
        away = self._sheep - self._dogs
        distances = np.linalg.norm(away, axis=1, keepdims=True) + 1e-6
        fright = (away / distances * (distances < FEAR_RADIUS)).sum(0)
        self._sheep = np.clip(self._sheep + SHEEP_SPEED * fright, -1.5, 1.5)
        self._steps += 1

        distance, dogs = float(np.linalg.norm(self._sheep)), self.agents
        penned, late = distance < PEN_RADIUS, self._steps == STEPS
        self.agents = [] if penned or late else dogs
        rest = (-distance, penned, late, {"penned": penned})
        return self._seen(), *(dict.fromkeys(dogs, value) for value in rest)

    def _seen(self) -> dict[str, np.ndarray]:
        """The sheep, and from there the dog itself and then the others."""
        return {
            dog: np.append(self._sheep, np.roll(self._dogs, -index, 0) - self._sheep).astype("f")
            for index, dog in enumerate(self.possible_agents)
        }
