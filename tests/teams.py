"""Tiny environments for several agents, with PettingZoo's parallel interface."""

from types import MappingProxyType

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from probes import vector


class Game:
    """One step, unless `step` is overridden. `spaces` gives each agent's two."""

    spaces, cues = MappingProxyType({}), 3

    @property
    def possible_agents(self):
        return list(self.spaces)

    def observation_space(self, agent):
        return self.spaces[agent][0]

    def action_space(self, agent):
        return self.spaces[agent][1]

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.cue = (
            self.possible_agents,
            0,
            np.random.default_rng(seed).integers(self.cues),
        )
        return self.observations(), {}

    def step(self, actions):
        assert all(self.action_space(a).contains(actions[a]) for a in self.agents)
        assert len(actions) == len(self.agents)
        self.t += 1
        rewards, over = self.rewards(actions), dict.fromkeys(self.agents, self.is_over())
        shown, self.agents = self.observations(), [] if self.is_over() else self.agents
        return shown, rewards, over, dict.fromkeys(over, False), {a: {"t": self.t} for a in over}

    def is_over(self):
        return True

    def close(self):
        pass


class Signalling(Game):
    """The speaker sees a cue and says a word; the listener's answer to that word is scored.

    All in one step: the listener's action is its answer to each word. Chance scores 1/2.
    """

    cues = 2
    spaces = MappingProxyType(
        {"speaker": (Discrete(2), Discrete(2)), "listener": (Discrete(1), MultiDiscrete([2, 2]))}
    )

    def observations(self):
        return {"speaker": self.cue, "listener": 0}

    def rewards(self, actions):
        return dict.fromkeys(actions, float(actions["listener"][actions["speaker"]] == self.cue))


class Mixed(Game):
    """Each agent has its own best answer to the cue, for which it alone scores 1."""

    state_space = Box(0, 3, (2,))

    def __init__(self, discrete=True):
        chooser = (Box(0, 3, (1,)), Discrete(3, start=1) if discrete else Box(0, 4, (1,)))
        mover = (Dict(cue=Discrete(3), noise=Box(0, 1, (2,))), Box(10, 14, (2,)))
        self.spaces = {"chooser_0": chooser, "mover": mover, "chooser_1": chooser}

    def state(self):
        return vector(self.cue, self.t)

    def observations(self):
        cue = vector(self.cue)
        return {
            "chooser_0": cue,
            "mover": {"cue": self.cue, "noise": vector(0, 1)},
            "chooser_1": cue,
        }

    def rewards(self, actions):
        best = {"chooser_0": 1 + self.cue, "chooser_1": 3 - self.cue, "mover": [11 + self.cue, 12]}
        return {a: 1 - float(np.abs(actions[a] - np.array(best[a])).mean()) for a in actions}


class Pennies(Game):
    """The matcher wins 1 from the hider if both show the same side, and loses 1 otherwise."""

    spaces = dict.fromkeys(["matcher", "hider"], (Discrete(1), Discrete(2)))

    def observations(self):
        return dict.fromkeys(self.spaces, 0)

    def rewards(self, actions):
        won = 1.0 if actions["matcher"] == actions["hider"] else -1.0
        return {"matcher": won, "hider": -won}


class Shifts(Game):
    """Five steps. `early` ends at step 2, `late` joins at step 3, and `steady` is cut off.

    Each sees the step's number and is paid it. Whatever an agent should not use is huge.
    """

    spaces = dict.fromkeys(["early", "steady", "late"], (Box(0, 1e30, (1,)), Discrete(2)))

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["early", "steady"], 0
        return dict.fromkeys(self.agents, vector(0)), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        ended = {agent: agent == "early" and self.t == 2 for agent in actions}
        self.agents = [a for a in actions if not ended[a] and self.t < 5] + ["late"] * (self.t == 3)
        shown = {a: vector(1e30 if ended.get(a) else self.t) for a in [*actions, *self.agents]}
        paid = dict.fromkeys(actions, float(self.t))
        return shown, paid, ended, dict.fromkeys(actions, self.t == 5), {}


class Crowd(Game):
    def __init__(self, count=3):
        self.spaces = {f"agent_{i}": (Box(0, 1, (4,)), Discrete(5)) for i in range(count)}

    def observations(self):
        return dict.fromkeys(self.spaces, vector(0, 0, 0, 0))

    def rewards(self, actions):
        return dict.fromkeys(actions, 0.0)
