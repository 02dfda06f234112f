"""A JAX environment: bring a drifting craft to rest at the origin.

covey train ppo docking.py:Docking --envs 256 --rollout-length 32 --batch-size 1024
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box


class State(NamedTuple):
    position: jax.Array
    velocity: jax.Array
    steps: jax.Array


class Docking:
    """Both functions are for one copy, and are traced: use jnp.where, and not `if`."""

    observation_space = Box(-10, 10, (4,))
    action_space = Box(-1, 1, (2,))

    def __init__(self, turbulence: float = 0.1) -> None:
        self.turbulence = turbulence

    def reset(self, key: jax.Array) -> tuple[State, jax.Array]:
        state = State(jax.random.uniform(key, (2,), minval=-1), jnp.zeros(2), jnp.int32(0))
        return state, jnp.concatenate(state[:2])

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[object, ...]:
        velocity = state.velocity + 0.1 * (action + self.turbulence * jax.random.normal(key, (2,)))
        state = State(state.position + 0.1 * velocity, velocity, state.steps + 1)
        distance = jnp.linalg.norm(state.position)
        is_lost, is_late = distance > 3, state.steps >= 100
        return state, jnp.concatenate(state[:2]), 1 - distance / 3, is_lost, is_late
