"""Tiny environments with entities."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence


class Bids(gym.Env):
    """Three steps, each with up to `room` bids. A point for the highest, or for passing if none is
    above 0. `form` says how they are shown, and `acts` may ask for each one's sign or value.
    """

    def __init__(self, room=6, form="table", acts="choose", poison=0.0, masked=False, passes=1):
        self.room, self.form, self.acts, self.poison = room, form, acts, poison
        self.masked, self.passes = masked, passes
        parts = {
            "table": {"bids": Box(-1, 1, (room, 2)), "real": Box(0, 1, (room,))},
            "stack": {"bids": Sequence(Box(-1, 1, (2,)), stack=True)},
            "dicts": {"bids": Sequence(Dict(value=Box(-1, 1, ()), kind=Discrete(2, start=1)))},
        }[form]
        self.observation_space = Dict(clock=Box(0, 3, (1,)), **parts)
        self.action_space = {
            "choose": Discrete(room + passes),
            "sign": MultiDiscrete([2] * room),
            "value": Box(8, 12, (room, 1)),
        }[acts]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.drawn()

    def drawn(self):
        count = self.np_random.integers(self.room + 1)
        bids = self.np_random.uniform(-1, 1, (self.room, 2)).astype("f")
        self.values, self.real = bids[:, 0].copy(), np.arange(self.room) < count
        if self.form == "table":
            self.real = self.np_random.permutation(self.real)
            bids[~self.real] = self.poison
            shown = {"bids": bids, "real": self.real.astype("f")}
        elif self.form == "stack":
            shown = {"bids": bids[:count]}
        else:
            shown = {"bids": tuple({"value": x, "kind": 1 + int(y > 0)} for x, y in bids[:count])}
        self.legal = np.append(bids[:, 1] > -0.5, np.ones(self.passes, bool)) | (not self.masked)
        info = {"action_mask": self.legal} if self.masked else {}
        return shown | {"clock": np.float32([self.t])}, info

    def step(self, action):
        assert self.action_space.contains(action)
        if self.acts == "choose":
            assert self.legal[action]
            assert action == self.room or self.real[action]
            offers = np.where(self.real & self.legal[: self.room], self.values, -9)
            reward = float(action == np.append(offers, 0).argmax())
        elif self.acts == "sign":
            reward = 1 - ((action != (self.values > 0)) & self.real).sum() / self.room
        else:
            reward = 1 - np.abs(action[:, 0] - 10 - self.values)[self.real].sum() / self.room
        self.t += 1
        observation, info = self.drawn()
        return observation, float(reward), False, self.t == 3, info


def highest(observation):
    values = np.where(observation["real"], observation["bids"][:, 0], -9)
    return int(np.append(values, 0).argmax())


class Heaviest(gym.Env):
    """A point for the end of the heavier of two edges from the marked node, among others."""

    observation_space = Graph(Discrete(2), Box(0, 1, (1,)))

    def __init__(self, nodes=5, last=0):
        self.action_space, self.nodes, self.last = Discrete(nodes), nodes, last

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        order, weights = self.np_random.permutation(self.nodes), self.np_random.random((4, 1), "f")
        self.right = order[1 + weights[:2].argmax()]
        links = order[[[0, 1], [0, 2], [3, 4], [4, 3]]] + self.last
        self.shown = GraphInstance((np.arange(self.nodes) == order[0]).astype(int), weights, links)
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.right), True, False, {}


class Unacted(Bids):
    """A point for saying whether any bid is above 0."""

    def __init__(self, room=6):
        super().__init__(room, "stack")
        self.action_space = Discrete(2)

    def step(self, action):
        reward = float(action == (self.values[self.real] > 0).any())
        return self.drawn()[0], reward, True, False, {}
