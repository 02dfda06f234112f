"""Environments with illegal actions. Each raises if it is sent one."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import teams
from probes import vector

ACTIONS = {
    "one": (Discrete(4, start=-1), [4]),
    "several": (MultiDiscrete([3, 2]), [3, 2]),
    "bits": (MultiBinary(2), [2, 2]),
    "mixed": (Tuple([Box(0, 1, (1,)), Discrete(4)]), [4]),
}


def drawn(rng, counts):
    """About half of each choice's options, and at least one."""
    return [(rng.random(n) < 0.4) | (np.arange(n) == rng.integers(n)) for n in counts]


class Doors(gym.Env):
    """Three steps. Higher options pay more, so the highest legal ones are best, and score 1 each.

    The mask is offered in the places that `offers` names, and is empty at the end.
    """

    def __init__(self, offers="observation info method", kind="one", spoil=None, seeded=True):
        self.action_space, self.counts = ACTIONS[kind]
        self.offers, self.kind, self.spoil, self.seeded = offers.split(), kind, spoil, seeded
        self.observation_space = Box(0, 3, (1,))
        if "observation" in self.offers:
            flags = MultiBinary(sum(self.counts))
            self.observation_space = Dict(t=self.observation_space, action_mask=flags)
        if "method" in self.offers:
            self.action_masks = self.mask

    def mask(self):
        return self.spoil(self.legal) if self.spoil and self.t == 2 else np.hstack(self.legal)

    def reset(self, *, seed=None, options=None):
        self.rng, self.t = np.random.default_rng(seed if self.seeded else None), 0
        return self.shown()

    def step(self, action):
        chosen = np.ravel(action[-1] if self.kind == "mixed" else action) + (self.kind == "one")
        pairs = list(zip(self.legal, chosen, strict=True))
        assert all(legal[option] for legal, option in pairs), "an illegal action was sent"
        reward = 1 + np.mean([option - legal.nonzero()[0].max() for legal, option in pairs])
        self.t += 1
        observation, info = self.shown()
        return observation, reward, self.t == 3, False, info

    def shown(self):
        self.legal = [each & (self.t < 3) for each in drawn(self.rng, self.counts)]
        observation = vector(self.t)
        if "observation" in self.offers:
            observation = {"t": observation, "action_mask": self.mask()}
        return observation, {"action_mask": self.mask()} if "info" in self.offers else {}


class Duel(teams.Game):
    """Two agents pass three doors each, beside one with continuous actions and no mask."""

    def __init__(self, offers="observation"):
        self.doors = {name: Doors(offers) for name in ("left", "right")}
        self.spaces = {a: (d.observation_space, d.action_space) for a, d in self.doors.items()}
        self.spaces["drifter"] = (Box(0, 3, (1,)), Box(0, 1, (1,)))
        if "method" in offers:
            self.action_masks = lambda: {name: door.mask() for name, door in self.doors.items()}

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        found = {a: d.reset(seed=2 * seed + i) for i, (a, d) in enumerate(self.doors.items())}
        return self.by_part(found | {"drifter": (vector(0), {})})

    def step(self, actions):
        found = {name: door.step(actions[name]) for name, door in self.doors.items()}
        over = found["left"][2]
        self.agents = [] if over else self.agents
        return self.by_part(found | {"drifter": (vector(0), 0.0, over, False, {})})

    def by_part(self, found):
        return tuple(
            dict(zip(found, part, strict=True)) for part in zip(*found.values(), strict=True)
        )
