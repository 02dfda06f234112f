"""PPO with a count-based bonus for reaching rare states, for a Discrete observation.

covey train curious.py:CuriousPPO FrozenLake-v1 --steps 1e5
"""

import jax
import numpy as np

import covey
from covey.parts import IntrinsicReward, Observation, Spec


class CuriousPPO(IntrinsicReward, covey.PPO):
    curiosity: float = 0.1

    def init_bonus(self, spec: Spec, rng: np.random.Generator) -> np.ndarray:
        (states,) = spec.observation[0].choices  # how many values the observation takes
        return np.ones(states, np.float32)

    def bonus(self, visits: jax.Array, observation: Observation) -> jax.Array:
        return self.curiosity * jax.lax.rsqrt(visits[observation["observation"]])

    def update_bonus(
        self, visits: jax.Array, observation: Observation, valid: jax.Array
    ) -> jax.Array:
        return visits.at[observation["observation"]].add(valid)
