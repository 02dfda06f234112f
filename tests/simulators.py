"""Environments as people write them."""

import enum
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import teams


class Drift(gym.Env):
    """Tidy. The others differ from it in one way each."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))

    def __init__(self, limit=20, delay=0.0):
        self.limit, self.delay = limit, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(-1, 1, 2)
        return self.x.astype(np.float32), {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.t, self.x = self.t + 1, 0.9 * self.x + 0.1 * action[0] + self.noise()
        return self.x.astype(np.float32), -abs(self.x[0]), False, self.t >= self.limit, {}

    def noise(self):
        return 0.01 * self.np_random.normal()


class Scripted(gym.Env):
    """Gives its usual values, but for those in `late`, which it gives on its third step."""

    action_space = Discrete(2)

    def __init__(self, space=None, usual=None, **late):
        self.observation_space = space or Box(0, 1, (2,))
        self.usual, self.late = np.zeros(2, np.float32) if usual is None else usual, late

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.usual, {}

    def step(self, action):
        self.t += 1
        values = {"observation": self.usual, "reward": 1.0, "terminated": self.t == 5}
        values |= {"truncated": False, "info": {}} | (self.late if self.t == 3 else {})
        return tuple(values.values())


class GlobalNumpy(Drift):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def noise(self):
        return 0.1 * np.random.randn()


class GlobalPython(Drift):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def noise(self):
        return random.gauss(0, 0.1)


class Chaotic(Drift):
    """BLAS splits a long dot product among its threads, and chaos shows the rounding."""

    def reset(self, *, seed=None, options=None):
        given, self.limit = super().reset(seed=seed), 100
        self.u = self.np_random.uniform(0.1, 0.9, 20_000)
        return given

    def noise(self):
        self.u = 3.95 * self.u * (1 - self.u) + 0.01 * (np.full(20_000, 5e-5) @ self.u)
        return self.u[0]


class Curriculum(Drift):
    """Its rewards grow with the episodes that it has seen: at each step, or only at the last."""

    def __init__(self, sparse=False, **options):
        super().__init__(**options)
        self.sparse, self.episodes = sparse, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        scale = self.episodes if truncated or not self.sparse else 1
        return observation, scale * reward, terminated, truncated, info


class Saved(Curriculum):
    def get_state(self):
        return {"t": self.t, "x": self.x, "episodes": self.episodes}

    def set_state(self, state):
        vars(self).update(state)


class Forgetful(Drift):
    def get_state(self):
        return self.t

    def set_state(self, state):
        self.t = state


class Seat(Drift):
    """A second live copy with the same number fails, in any process. Each signs `seats.log`."""

    def __init__(self, seat=0, flavour=None, **options):
        super().__init__(**options)
        self.lock = filelock.FileLock(f"seat-{seat}.lock", blocking=False)
        self.lock.acquire()
        with Path("seats.log").open("a") as log:
            log.write(f"{seat}\n")

    def close(self):
        self.lock.release()


class Homely(Drift):
    """Moves into a folder of its own, and keeps its position in a file there."""

    def __init__(self, number=0):
        super().__init__()
        Path(f"work/{number}").mkdir(parents=True, exist_ok=True)
        os.chdir(f"work/{number}")

    def reset(self, *, seed=None, options=None):
        given = super().reset(seed=seed)
        np.save("x.npy", self.x)
        return given

    def step(self, action):
        self.x = np.load("x.npy")
        given = super().step(action)
        np.save("x.npy", self.x)
        return given


def _echo(pipe):
    while True:
        pipe.send(pipe.recv())


class Parent(Drift):
    """Keeps a forked child, and a program with a session and variables of its own."""

    def __init__(self, fault=None, closing=0.0, tidy=True, **options):
        super().__init__(**options)
        self.fault, self.closing, self.tidy = fault, closing, tidy
        self.pipe, theirs = multiprocessing.Pipe()
        self.child = multiprocessing.get_context("fork").Process(target=_echo, args=(theirs,))
        self.child.start()
        self.programs = [
            subprocess.Popen(["/bin/sleep", "600"], start_new_session=True),
            subprocess.Popen(["/bin/sleep", "600"], env={}),
        ]
        with Path("pids").open("a") as file:
            file.writelines(f"{each.pid}\n" for each in (self.child, *self.programs))

    def step(self, action):
        self.pipe.send(0)
        self.pipe.recv()
        if self.t == 18 and not Path("reached").exists():
            Path("reached").touch()
            if self.fault == "crash":
                os.kill(os.getpid(), 9)
            if self.fault == "hang":
                time.sleep(600)
        return super().step(action)

    def close(self):
        time.sleep(self.closing)
        if self.tidy:
            self.child.terminate()
            self.child.join()
            for program in self.programs:
                program.kill()
                program.wait()
            with Path("closed").open("a") as file:
                file.write("closed\n")


class Quitter(Drift):
    def step(self, action):
        if self.t == 2:
            sys.exit()
        return super().step(action)


class Part(enum.Enum):
    ARM = enum.auto()
    LEG = enum.auto()


class Keyed(gym.Env):
    """One step, which pays for copying the cue."""

    def __init__(self, keys=tuple(Part)):
        self.keys = keys
        self.observation_space = self.action_space = Dict([(key, Discrete(2)) for key in keys])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = {key: int(self.np_random.integers(2)) for key in self.keys}
        return self.cue, {}

    def step(self, action):
        assert [type(key) for key in action] == [type(key) for key in self.keys]
        return self.cue, float(action == self.cue), True, False, {}


class Named(teams.Game):
    """Each agent earns 1 for action 1. `extra` is added to the dicts that a step gives."""

    def __init__(self, agents=("a", "b"), **extra):
        self.spaces, self.extra = dict.fromkeys(agents, (Discrete(1), Discrete(2))), extra

    def observations(self):
        return dict.fromkeys(self.spaces, 0) | self.extra.get("observations", {})

    def rewards(self, actions):
        return {agent: float(action) for agent, action in actions.items()}

    def step(self, actions):
        names = ("observations", "rewards", "terminated", "truncated", "infos")
        given = dict(zip(names, super().step(actions), strict=True))
        return tuple(
            self.extra.get(f"only_{name}", given[name] | self.extra.get(name, {})) for name in names
        )
