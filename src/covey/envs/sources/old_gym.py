"""Environments whose `reset` or `step` is still the old Gym's."""

from typing import Any

import gymnasium as gym

from covey.envs.remote import far_side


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
        return far_side.started(self.env, seed)

    def step(self, action: Any) -> Any:
        return far_side.stepped(self.env.step(action))
