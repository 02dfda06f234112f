"""Tiny environments for several agents, with PettingZoo's parallel interface."""

from types import MappingProxyType

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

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


class TwoSteps(Game):
    """Rashid et al. 2018, table 1. Agent a picks a game: one pays 7, and one 0, 1, 1 or 8."""

    spaces, state_space = dict.fromkeys("ab", (Discrete(3), Discrete(2))), Discrete(3)

    def reset(self, seed=None, options=None):
        self.game = 0
        return super().reset(seed)

    def state(self):
        return self.game

    def observations(self):
        return dict.fromkeys("ab", self.game)

    def rewards(self, actions):
        paid = [0, 7, [0, 1, 8][actions["a"] + actions["b"]]][self.game]
        self.game = self.game or 1 + actions["a"]
        return dict.fromkeys("ab", float(paid))

    def is_over(self):
        return self.t == 2


class Recall(Game):
    """Both see a cue only at the start, and are paid for naming it at the third step."""

    spaces, cues = dict.fromkeys("ab", (Box(-1, 1, (2,)), Discrete(2))), 2

    def observations(self):
        return dict.fromkeys("ab", vector(0 if self.t else 2 * self.cue - 1, self.t / 3))

    def rewards(self, actions):
        return {a: float(self.t == 3 and action == self.cue) for a, action in actions.items()}

    def is_over(self):
        return self.t == 3


class Watched(Game):
    """Each is paid for naming the bright row of its picture. The global state is a picture too."""

    cues = 2

    def __init__(self, side=6):
        self.spaces = dict.fromkeys("ab", (Box(0, 255, (6, 6), np.uint8), Discrete(2)))
        self.state_space = Box(0, 255, (side, side, 3), np.uint8)

    def state(self):
        return np.full(self.state_space.shape, 255 * self.cue, np.uint8)

    def observations(self):
        rows = {"a": self.cue, "b": 1 - self.cue}
        return {
            a: np.repeat(np.uint8(255 * (np.arange(6) == 5 * r))[:, None], 6, 1)
            for a, r in rows.items()
        }

    def rewards(self, actions):
        return {"a": float(actions["a"] == self.cue), "b": float(actions["b"] != self.cue)}


class SitsOut(Game):
    """`slow` acts at even steps, and its pay for naming the cue comes a step later, unseen."""

    spaces, cues = dict.fromkeys(["fast", "slow"], (Discrete(2), Discrete(2))), 2

    def observations(self):
        return dict.fromkeys(["fast"] if self.t % 2 else self.spaces, self.cue)

    def step(self, actions):
        assert list(actions) == list(self.observations())
        paid = {"fast": 0.5, "slow": self.earned} if self.t % 2 else {"fast": 0.5}
        self.earned, self.t = float(actions.get("slow") == self.cue), self.t + 1
        self.agents = [] if self.t == 4 else self.agents
        over = dict.fromkeys(self.observations(), self.t == 4)
        return self.observations(), paid, over, dict.fromkeys(over, False), {}


class Relay:
    """Turn-based: a, b, c, a, b, c, a. Turn t pays a t, b 10 t and c 100 t, whoever takes it."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.agent_selection = list("abc"), 0, "a"
        self.terminations, self.truncations = (dict.fromkeys("abc", False) for _ in range(2))
        self.infos = {agent: {} for agent in "abc"}

    def observe(self, agent):
        return vector(self.t)

    def step(self, action):
        self.t += 1
        self.rewards = {agent: 10.0**i * self.t for i, agent in enumerate("abc")}
        self.agent_selection = "abc"[self.t % 3]
        self.terminations = dict.fromkeys("abc", self.t == 7)

    def agent_iter(self):
        raise NotImplementedError

    def close(self):
        pass


class Nim(Relay):
    """Take one or two of seven stones; the last one wins. The first player can force that."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return Dict(observation=Discrete(8), action_mask=Box(0, 1, (2,), np.int8))

    def reset(self, seed=None, options=None):
        super().reset()
        self.agents, self.stones = list("ab"), 7

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": np.int8([1, self.stones > 1])}

    def step(self, action):
        self.stones -= 1 + action
        assert self.stones >= 0
        self.rewards = {
            a: (not self.stones) * (2.0 * (a == self.agent_selection) - 1) for a in "ab"
        }
        self.agent_selection = "ab"[self.agent_selection == "a"]
        self.terminations = dict.fromkeys("ab", not self.stones)


class Alternating(Game):
    """Allies who are paid in turn."""

    spaces = dict.fromkeys("ab", (Discrete(1), Discrete(2)))

    def observations(self):
        return dict.fromkeys("ab", 0)

    def rewards(self, actions):
        return {"a": float(self.t % 2), "b": float(1 - self.t % 2)}

    def is_over(self):
        return self.t == 4


class InTuples(gym.Env):
    """Each agent is paid for repeating its own cue."""

    observation_space = action_space = Tuple([Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        self.cues = tuple(np.random.default_rng(seed).integers(2, size=2).tolist())
        return self.cues, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.cues, list(np.equal(action, self.cues) * 1.0), True, False, {}
