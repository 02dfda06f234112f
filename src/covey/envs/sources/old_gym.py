"""Environments whose `reset` or `step` is still the old Gym's."""

import inspect
from typing import Any

import gymnasium as gym


def old_gym(env: gym.Env) -> gym.Env:
    """A wrapper for a `reset` that takes no seed or gives no info, and a `step` of four values.

    The seed goes to its method `seed`, if it has one. An end counts as a termination, unless
    `info["TimeLimit.truncated"]` is set.
    """
    if not isinstance(env, gym.Wrapper):
        return _Renewed(env)
    env.env = old_gym(env.env)  # Gymnasium's own wrappers need the new interface within them
    return env


class _Renewed(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        env: Any = self.env
        takes_seed = "seed" in inspect.signature(env.reset).parameters
        if not takes_seed and callable(getattr(env, "seed", None)):
            env.seed(seed)
        given = env.reset(seed=seed) if takes_seed else env.reset()
        is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], dict)
        return given if is_pair else (given, {})

    def step(self, action: Any) -> Any:
        given: Any = self.env.step(action)
        if len(given) != 4:
            return given
        observation, reward, is_over, info = given
        is_cut = bool(is_over and info and info.get("TimeLimit.truncated"))
        return observation, reward, bool(is_over) and not is_cut, is_cut, info
