"""Environments with one mistake each."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Oven(gym.Env):
    """Heat and a fan keep it at a set point. Without a `mistake` it is sound."""

    observation_space = Dict(kelvin=Box(0, 900, (1,)), wanted=Box(0, 900, (2,)))
    action_space = Dict(fan=Box(0, 1, (1,)), heat=Box(0, 40, (1,)))
    steps_taken = 0

    def __init__(self, mistake=None):
        self.mistake = mistake

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.element = 0, 0.0
        self.kelvin, self.wanted = self.np_random.uniform(440, 560, 2)
        self.first = self.kelvin
        return self.seen(), {}

    def seen(self):
        kelvin = {"stuck": 273.0, "frozen": self.first}.get(self.mistake, self.kelvin)
        wanted = [self.wanted, self.np_random.uniform(0, 900)]
        return {"kelvin": np.float32([kelvin]), "wanted": np.float32(wanted)}

    def step(self, action):
        Oven.steps_taken, self.t = Oven.steps_taken + 1, self.t + 1
        fan, heat = float(action["fan"][0]), float(action["heat"][0])
        if self.mistake == "crash" and fan == 1:
            raise OverflowError("The solver failed.")
        if self.mistake == "late":
            heat, self.element = self.element, heat
        self.kelvin += heat - 20 - (0 if self.mistake in ("loose", "idle") else 10 * fan - 5)
        error = abs(self.kelvin - self.wanted)
        reward = 0.0 if self.mistake == "unpaid" else -error - fan * (self.mistake == "idle")
        ends = self.t == 20, False
        ends = ends if self.mistake == "limit" else ends[::-1]
        return self.seen(), reward, *ends, {"error": error}


def negated(reward):
    return -reward


class Cart(gym.Env):
    """It should stay at 0, and shows where it is but not how fast."""

    observation_space, action_space = Box(-50, 50, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.x, self.speed) = 0, self.np_random.normal(0, [1, 0.2])
        return np.float32([self.x]), {}

    def step(self, action):
        self.t, self.speed = self.t + 1, self.speed + 0.1 * (action - 1)
        self.x += self.speed
        return np.float32([self.x]), -abs(self.x), False, self.t == 30, {}


class Orchard(gym.Env):
    """Resting pays a little at once. Watering pays far more, at the harvest."""

    observation_space, action_space = Box(0, 40, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = self.water = 0
        return np.zeros(2, "f"), {}

    def step(self, action):
        self.t, self.water = self.t + 1, self.water + action
        reward = 0.2 * (1 - action) + (self.t == 40) * self.water
        return np.float32([self.t, self.water]), reward, self.t == 40, False, {}


class Ledge(gym.Env):
    """Each step costs, and stepping off ends that. With a `prize`, that end is a goal."""

    observation_space, action_space = Box(-9, 9, (1,)), Discrete(3)

    def __init__(self, prize=0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(-1, 1)
        return np.float32([self.x]), {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.x + 0.5 * (action - 1)
        is_off = abs(self.x) > 3
        reward = -1 - 0.1 * abs(self.x) + is_off * self.prize
        return np.float32([self.x]), reward, is_off, self.t == 50, {}


class Corridor(gym.Env):
    """Sutton and Barto's short corridor: its cells look alike, and the second swaps the actions."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.x = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t, self.x = self.t + 1, max(self.x + (2 * action - 1) * (-1 if self.x == 1 else 1), 0)
        return np.zeros(1, "f"), -1.0, self.x == 3, self.t == 60, {}


class Gearbox(Cart):
    """It shows all, but its option 3 was never handled."""

    observation_space, action_space = Box(-50, 50, (2,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.x, self.speed]), {}

    def step(self, action):
        _, *rest = super().step(1 if action == 3 else action)
        return np.float32([self.x, self.speed]), *rest
