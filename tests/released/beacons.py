"""A Dict observation that holds a set, and a network that treats it as one.

covey train ppo beacons.py:Beacons --network beacons.py:SetNetwork --steps 1e5
"""

from typing import Any

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

COUNT = 6


class Beacons(gym.Env):
    """Fly to the beacon whose signal is the strongest or the weakest, as ordered.

    Each of 20 steps costs the distance to it. A beacon's row is its offset and its signal.
    """

    observation_space = Dict(beacons=Box(-4, 4, (COUNT, 3)), order=Discrete(2))
    action_space = Box(-0.2, 0.2, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.beacons = self.np_random.uniform(-1, 1, (COUNT, 3)).astype(np.float32)
        self.order, self.steps = int(self.np_random.integers(2)), 0
        return {"beacons": self.beacons, "order": self.order}, {}

    def step(self, action: np.ndarray) -> Any:
        self.beacons[:, :2] = np.clip(self.beacons[:, :2] - action, -4, 4)
        self.steps += 1
        goal = self.beacons[(np.argmax, np.argmin)[self.order](self.beacons[:, 2])]
        observation = {"beacons": self.beacons, "order": self.order}
        return observation, -float(np.hypot(*goal[:2])), False, self.steps == 20, {}


class SetNetwork(eqx.Module):
    """Scores every beacon with the same weights, and attends to them by that score."""

    score: eqx.nn.MLP

    def __init__(self, observation: dict[str, jax.Array], key: jax.Array) -> None:
        inputs = observation["beacons"].shape[1] + observation["order"].size
        self.score = eqx.nn.MLP(inputs, "scalar", width_size=32, depth=1, key=key)

    def __call__(self, observation: dict[str, jax.Array]) -> jax.Array:
        beacons, order = observation["beacons"], observation["order"]
        scores = jax.vmap(lambda beacon: self.score(jnp.concatenate([beacon, order])))(beacons)
        return jax.nn.softmax(10 * scores) @ beacons
