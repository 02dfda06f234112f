"""Environments that tell more than a policy may see: in a part of the observation, or in `info`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv


class Secret(gym.Env):
    """One step, which pays for matching the cue, and also a secret that no action changes."""

    observation_space = Dict(
        cue=Discrete(2), hidden=Dict(pay=Box(0, 1e3, (1,)), odd=Discrete(2, start=5))
    )

    def __init__(self, continuous=False):
        self.action_space = Box(0, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.pay = int(self.np_random.integers(2)), self.np_random.uniform(0, 4, 1)
        return {"cue": self.cue, "hidden": {"pay": self.pay, "odd": 5}}, {}

    def step(self, action):
        reward = 1 - abs(np.ravel(action)[0] - self.cue) + self.pay[0]
        return None, reward, True, False, {}


class Blind(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Dict(cue=Discrete(2))

    def observation(self, observation):
        return observation and {"cue": observation["cue"]}


class Metered(gym.Env):
    """It shows a count. A step from count t pays t + 1 and costs ten times that."""

    observation_space, action_space = Box(0, 1e3, (1,)), Box(-1, 1, (1,))

    def __init__(self, key="cost", spoiled=None):
        self.key, self.spoiled = key, spoiled

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, int(self.np_random.integers(2, 7))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        over, cost = self.t == self.length, self.spoiled or 10.0 * self.t
        ends = over and self.t % 2 == 0, over and self.t % 2 == 1
        return np.float32([self.t]), float(self.t), *ends, {self.key: cost}


class Whole(gym.vector.SyncVectorEnv):
    """As a subclass it is stepped whole, and not through its copies."""


def meters(num_envs, mode):
    return Whole([Metered] * num_envs, autoreset_mode=mode)


class Toll(gym.Env):
    """Action 1 pays 1 and costs 1. Action 0 does neither."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {"cost": action}


class Secrets(ParallelEnv):
    """Two agents, each in a `Secret` of its own, at a cost of its number plus one."""

    possible_agents = ["a", "b"]

    def __init__(self):
        self.envs = {name: Secret() for name in self.possible_agents}

    def observation_space(self, agent):
        return Secret.observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        seen = {a: env.reset(seed=2 * seed + i)[0] for i, (a, env) in enumerate(self.envs.items())}
        return seen, {}

    def step(self, actions):
        rewards, self.agents = {a: env.step(actions[a])[1] for a, env in self.envs.items()}, []
        infos = {a: {"cost": i + 1} for i, a in enumerate(self.envs)}
        return {}, rewards, dict.fromkeys(self.envs, True), dict.fromkeys(self.envs, False), infos
