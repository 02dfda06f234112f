"""Environments that stand for a kind of problem: slow, free, endless, mixed or partly hidden."""

import functools
import time
from typing import Any

import gymnasium as gym
import numpy as np

from covey.acting.actor import Actor

_collect = Actor.collect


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
        return self._observation, 0.0, False, self._steps == 15, {}


def canned(size: int) -> Free:
    """Each actor of this process will send its first rollout again and again."""
    if Actor.collect is _collect:
        first = functools.cache(lambda actor: _collect(actor, *actor.asked))

        def collect(actor: Any, *asked: Any) -> Any:
            actor.asked = asked
            return first(actor)

        Actor.collect = collect
    return Free(size)


class Endless(gym.Env):
    """A noisy drift that never ends, and gives its state."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._x = np.zeros(1)
        return self._x, {}

    def step(self, action: Any) -> Any:
        self._x = 0.9 * self._x + 0.1 * (action + self.np_random.normal())
        return self._x, -abs(self._x[0]), False, False, {}

    def get_state(self) -> np.ndarray:
        return self._x

    def set_state(self, state: np.ndarray) -> None:
        self._x = state


class Heater(gym.Env):
    """One step: choose the mode by one number's third, and the level by the other's size."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (1,))])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._demand = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self._demand, {}

    def step(self, action: Any) -> Any:
        first, second = self._demand.tolist()
        is_right = action[0] == (first >= -0.33) + (first >= 0.33)
        return self._demand, is_right - abs(float(action[1][0]) - abs(second)), True, False, {}
