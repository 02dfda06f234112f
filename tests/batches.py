"""Environments that count, as a batch and as JAX functions. Episode e lasts 2 + e % 3 steps.

An observation is (copy, episode, step) and a reward the step. Odd episodes end at a time limit.
"""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete


class One(gym.Env):
    observation_space, action_space = Box(0, 1e6, (3,)), Discrete(2)

    def __init__(self, number=0):
        self.number, self.episode = number, number - 1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.number, self.episode, 0]), {}

    def step(self, action):
        self.t += 1
        over, odd = self.t == 2 + self.episode % 3 + 4 * self.number, bool(self.episode % 2)
        seen = np.float32([self.number, self.episode, self.t])
        return seen, float(self.t), over and not odd, over and odd, {"t": self.t}


class Whole(gym.vector.SyncVectorEnv):
    """As a subclass it is stepped whole, and not through its copies."""


def counting(num_envs, mode="NextStep"):
    makers = [lambda i=i: One(i) for i in range(num_envs)]
    env = Whole(makers, autoreset_mode="NextStep" if mode == "Odd" else mode, copy=False)
    env.metadata = {"autoreset_mode": mode}
    return env


def cartpoles(num_envs):
    return gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")


def three_in_a_row():
    return gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")


class Pure:
    """The episode's number is drawn at its reset."""

    observation_space, action_space = One.observation_space, One.action_space

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, key):
        state = {"episode": jax.random.randint(key, (), 0, 1000), "t": 0, "key": key}
        return state, jnp.array([0, state["episode"], 0], jnp.float32)

    def step(self, key, state, action):
        t, episode = state["t"] + 1.0, state["episode"]
        over, odd = t == 2 + episode % 3, episode % 2 == 1
        return state | {"t": t}, jnp.array([0, episode, t]), self.pay * t, over & ~odd, over & odd


class Guess(Pure):
    """One step, which pays for naming the observation."""

    observation_space = Discrete(2)

    def reset(self, key):
        return (cue := jax.random.randint(key, (), 0, 2)), cue

    def step(self, key, state, action):
        return state, state, action == state, True, False


class Branching(Pure):
    def step(self, key, state, action):
        return super().step(key, state, action) if action else None
