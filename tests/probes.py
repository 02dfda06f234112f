"""Tiny environments whose right answers are known."""

import ctypes
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from covey.testing import Aim, Delayed, Match  # noqa: F401


def vector(*values):
    return np.array(values, np.float32)


class Constant(gym.Env):
    """One state and a reward on every step. It never ends by itself."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, reward=1.0, continuous=False):
        self.reward = reward
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        return vector(0), {}

    def step(self, action):
        return vector(0), self.reward, False, False, {}


class Counting(gym.Env):
    """Shows (episode's tag, step) in one array that it reuses, and pays the step's number."""

    observation_space = Box(0, 1e6, (2,))
    action_space = Discrete(2)

    def __init__(self, length=None):
        self.length, self.shown = length, vector(0, 0)

    def reset(self, *, seed=None, options=None):
        self.shown[:] = seed % 1_000_000, 0
        self.end = self.length or 1 + seed % 5
        return self.shown, {}

    def step(self, action):
        self.shown[1] += 1
        count = float(self.shown[1])
        return self.shown, count, count == self.end, False, {"count": count, "text": "hello"}


class Nested(gym.Env):
    """One step, with every kind of space: a point for each of 4 parts copied from the cue."""

    def __init__(self):
        self.observation_space = Dict(
            noise=Box(0, 1, (2, 2), np.float64),
            cue=Tuple([Discrete(3, start=5), Dict(bit=MultiBinary(1), pair=MultiDiscrete([2, 3]))]),
        )
        self.action_space = self.observation_space["cue"]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = dict(reversed(self.observation_space.sample().items()))
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        chosen, wanted = (
            np.hstack([a, b["bit"], b["pair"]]) for a, b in (action, self.shown["cue"])
        )
        return self.shown, float((chosen == wanted).sum()), True, False, {}


class Switches(Match):
    """One step: a point for each of two switches set as the cue's sign says."""

    action_space = MultiBinary(2)

    def step(self, action):
        assert self.action_space.contains(action)
        wanted = [self.cue > 0, self.cue < 0]
        return np.zeros(1), float((action == wanted).sum()), True, False, {}


class Periodic(gym.Env):
    """Never ends. Every fourth step, and no other, pays its action."""

    observation_space = Discrete(4)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.phase = 0
        return 0, {}

    def step(self, action):
        self.phase = (self.phase + 1) % 4
        return self.phase, float(self.phase == 0 and action), False, False, {}


class Cue(gym.Env):
    """A cue shows once, `delay` steps before the only action that counts. Chance scores 1/2."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def __init__(self, delay=8):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return vector(2 * self.cue - 1, 0), {}

    def step(self, action):
        self.t += 1
        done = self.t > self.delay
        return vector(0, self.t == self.delay), float(done and action == self.cue), done, False, {}


class Boiler(gym.Env):
    """One step with a mixed action: name the cue's third, and its size. The best scores 1."""

    observation_space = Box(-1, 1, (1,))
    action_space = Tuple([Box(0, 1, (1,)), Discrete(3, start=1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        return vector(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = abs(action[0][0] - 0.5 - self.cue / 4)
        return vector(0), float(action[1] == self.cue + 2) - miss, True, False, {}


class Parity(Match):
    """Two choices score 1 if their sum's parity is the cue's, so neither has a best option."""

    action_space = MultiDiscrete([2, 2])

    def step(self, action):
        return np.zeros(1), float(action.sum() % 2 == self.cue % 2), True, False, {}


class Spot(gym.Env):
    """One step: a picture has a bright spot in its left or right half. Naming it scores 1."""

    def __init__(self, shape=(8, 8), continuous=False, in_dict=False):
        self.picture, self.in_dict = Box(0, 255, shape, np.uint8), in_dict
        self.observation_space = (
            Dict(camera=self.picture, level=Box(0, 1, (1,))) if in_dict else self.picture
        )
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        picture = np.zeros(self.picture.shape, np.uint8)
        row, column = self.np_random.integers(picture.shape[:2])
        picture[row, column], self.right = 255, column >= picture.shape[1] // 2
        self.shown = {"camera": picture, "level": vector(0.5)} if self.in_dict else picture
        return self.shown, {}

    def step(self, action):
        return self.shown, float((np.sum(action) > 0) == self.right), True, False, {}


class Bits(gym.Env):
    """Flip one bit a step to match a goal (Andrychowicz et al. 2017). Chance hardly ever does."""

    def __init__(self, size=8, cost=0.0):
        bits, self.size, self.cost = Box(0, 1, (size,)), size, cost
        self.observation_space = Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = Discrete(size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size)).astype(np.float32)
        self.t = 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action], self.t = 1 - self.bits[action], self.t + 1
        reward = self.compute_reward(self.bits, self.goal, {})
        seen = {"achieved_goal": self.bits, "desired_goal": self.goal}
        info = {"is_success": reward == 0}
        return seen, reward - self.cost, reward == 0, self.t == self.size + 2, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float((achieved_goal != desired_goal).any())  # for one pair only

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class Troubled(gym.Wrapper):
    """Pendulum, which misbehaves on its `at`-th step. With a `once` path, only one copy does."""

    def __init__(self, fault=None, at=30, once=None, delay=0.0):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=50))
        self.fault, self.at, self.once, self.delay, self.steps = fault, at, once, delay, 0

    def step(self, action):
        time.sleep(self.delay)
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == self.at and self.fault and self._is_first():
            if self.fault == "raise":
                raise ValueError("the solver did not converge")
            if self.fault == "kill":
                os.kill(os.getpid(), 9)
            if self.fault == "hang":
                time.sleep(3600)
            if self.fault == "freeze":  # in C, holding the interpreter's lock
                ctypes.PyDLL(None).sleep(3600)
            if self.fault == "print":
                ctypes.CDLL(None).puts(b"chatter from a C library")
                print("chatter from Python")
            if self.fault == "nan":
                observation[2] = np.nan
            if self.fault == "inf":
                reward = np.inf
        return observation, reward, *rest

    def _is_first(self):
        try:
            return self.once is None or Path(self.once).touch(exist_ok=False) is None
        except FileExistsError:
            return False


class Unseeded(Constant):
    """Ignores its seed, so it cannot be replayed."""

    def step(self, action):
        return vector(np.random.default_rng().random()), 1.0, False, False, {}


class OldStep(Constant):
    def step(self, action):
        return vector(0), 1.0, False, {}


class Wordy(Constant):
    observation_space = gym.spaces.Text(5)


def small_network(example, key):
    import equinox as eqx  # most processes that import this file have no use for it
    import jax

    return eqx.nn.MLP(len(example), 4, 4, 1, jax.nn.tanh, key=key)


def doubled(reward):
    return 2 * reward


def halved(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward / 2)


gym.register("ProbeOld-v0", OldStep, max_episode_steps=5)
gym.register("ProbeCounting-v0", Counting, kwargs={"length": 3})


class Gated(Counting):
    """In evaluation, an episode cannot begin until training has gone 100 steps further."""

    def __init__(self, log, waits=False):
        super().__init__(length=3)
        self.log, self.waits = Path(log), waits

    def reset(self, *, seed=None, options=None):
        if self.waits and seed > 1 and self.log.stat().st_size < 300:
            size, deadline = self.log.stat().st_size, time.monotonic() + 60
            while self.log.stat().st_size < size + 100:
                assert time.monotonic() < deadline, "training has stood still"
                time.sleep(0.01)
        return super().reset(seed=seed)

    def step(self, action):
        with self.log.open("a") as file:
            file.write("" if self.waits else ".")
        time.sleep(0.003)
        return super().step(action)
