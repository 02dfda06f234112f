"""Small plants whose measures, limits and optima are known, and controllers for them."""

import os

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import teams


class Valve(gym.Env):
    """Five steps. An opening u in [0, 1] pays gain × √u and a little luck, and spills u × unit."""

    observation_space, action_space = Box(0, 9, (1,)), Box(0, 1, (1,))

    def __init__(self, gain=1.0, unit=1.0, leak=0.0, label="", spoil=None):
        self.gain, self.unit, self.leak, self.spoil = gain, unit, leak, spoil

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.luck = 0, self.np_random.normal(0, 0.05)
        return np.float32([0]), {"t": 0}

    def step(self, action):
        self.t, opening = self.t + 1, float(action[0])
        info = {"spill": self.spoil or opening * self.unit + self.leak, "t": self.t}
        info |= {"gain": self.gain, "pid": os.getpid()} | ({"end": 7} if self.t == 5 else {})
        reward = self.gain * opening**0.5 + self.luck
        return np.float32([self.t]), reward, False, self.t == 5, info


class Tracker(gym.Env):
    """Ten steps. It pays minus the squared distance of the action from what it shows."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.drawn(), {}

    def drawn(self):
        self.shown = np.float32(self.np_random.uniform(-0.8, 0.8, 1))
        return self.shown

    def step(self, action):
        self.t, miss = self.t + 1, float(action[0] - self.shown[0])
        return self.drawn(), -(miss**2), False, self.t == 10, {"miss": abs(miss)}


class Sized(Valve):
    def __init__(self, size=1):
        super().__init__()
        self.action_space = Box(0, 1, (size,))


class Valves(teams.Game):
    """Each of two allies is paid 1 for opening, at a cost of 1."""

    spaces = dict.fromkeys("ab", (Discrete(1), Discrete(2)))

    def observations(self):
        return dict.fromkeys("ab", 0)

    def rewards(self, actions):
        return {agent: float(each) for agent, each in actions.items()}

    def step(self, actions):
        return *super().step(actions)[:4], {a: {"cost": x} for a, x in actions.items()}


def quarter(observation):
    return np.float32([0.25])


def wide(observation):
    return np.float32([1])


def too_wide(observation):
    return np.float32([1.5])


def half(observation):
    return observation / 2


def raising(observation):
    raise ValueError("no sensor")


def all_open(observations):
    return dict.fromkeys(observations, 1)


class Ramp:
    """It opens by a fifth more at each step, and so needs a new start for each episode."""

    def __init__(self):
        self.opening = 0.0

    def __call__(self, observation):
        self.opening += 0.2
        return np.float32([min(self.opening, 1)])


def perfect_nim(observations):
    return {a: int(x["observation"] % 3 == 2) for a, x in observations.items()}


class Mute(Tracker):
    def step(self, action):
        return *super().step(action)[:4], {}


class Days(Valve):
    """It ignores its seed, and each day pays more than the one before."""

    day = 0

    def reset(self, *, seed=None, options=None):
        found, self.day = super().reset(seed=0), self.day + 1
        self.luck = self.day
        return found
