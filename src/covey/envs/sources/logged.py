"""What stands for the environment of a run that has only a dataset."""

import itertools
from typing import Any

import gymnasium as gym
import jax

from covey.envs.sources import datasets
from covey.envs.spaces import masks

NO_ENV = "none"
_EPISODES = 20


class Logged(gym.Env):
    """It shows a dataset's first episodes whatever is done, for the checks that precede a run."""

    def __init__(self, dataset: str) -> None:
        with datasets.opened(dataset) as (own, _):
            self.observation_space, self.action_space = own.observation_space, own.action_space
            self._episodes = list(itertools.islice(filter(len, own.iterate_episodes()), _EPISODES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._episode, self._step = self._episodes[(seed or 0) % len(self._episodes)], 0
        return self._shown()

    def step(self, action: Any) -> Any:
        episode, self._step = self._episode, self._step + 1
        observation, info = self._shown()
        reward, terminated = episode.rewards[self._step - 1], episode.terminations[self._step - 1]
        return observation, reward, terminated, self._step == len(episode), info

    def _shown(self) -> tuple[Any, dict[str, Any]]:
        mask = (self._episode.infos or {}).get(masks.KEY)
        info = {} if mask is None else {masks.KEY: mask[min(self._step, len(mask) - 1)]}
        return jax.tree.map(lambda x: x[self._step], self._episode.observations), info
