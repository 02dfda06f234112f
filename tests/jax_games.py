"""JAX environments with info, masks and several agents, whose right answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Burner:
    """An action of 1 pays 1 and burns 2. The step's number is in the info too."""

    observation_space, action_space, max_episode_steps = Box(0, 9, (1,)), Discrete(2), 4

    def __init__(self, fuel=2.0):
        self.fuel = fuel

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, t, action):
        info = {"fuel": self.fuel * action, "t": t + 1, "mode": "on"}
        return t + 1, jnp.full(1, t + 1), action, False, False, info


class Nim:
    """Each takes one or two sticks in turn, and the last stick wins. Leave a multiple of three."""

    possible_agents = ("first", "second")
    _seen = Dict(sticks=Discrete(8), action_mask=Box(0, 1, (2,), np.int8))
    observation_space = Dict(dict.fromkeys(possible_agents, _seen))
    action_space = Dict(dict.fromkeys(possible_agents, Discrete(2)))

    def reset(self, key):
        return (7, 0), self._shown(7)

    def acting(self, state):
        return {"first": state[1] == 0, "second": state[1] == 1}

    def step(self, key, state, actions):
        sticks, turn = state
        left = sticks - 1 - actions["first"] - actions["second"]  # that of the one who waits is 0
        won = jnp.where(left < 0, jnp.nan, (left == 0) * (1 - 2 * turn))
        rewards = {"first": won, "second": -won}
        return (left, 1 - turn), self._shown(left), rewards, left == 0, False

    def _shown(self, sticks):
        seen = {"sticks": jnp.int32(sticks), "action_mask": jnp.int8(jnp.arange(2) < sticks)}
        return dict.fromkeys(self.possible_agents, seen)


class Pair:
    """Two allies are paid if each repeats its own cue."""

    possible_agents = ("left", "right")
    observation_space = action_space = Dict(dict.fromkeys(possible_agents, Discrete(2)))

    def reset(self, key):
        cues = dict(zip(self.possible_agents, jax.random.randint(key, (2,), 0, 2), strict=True))
        return cues, cues

    def step(self, key, cues, actions):
        paid = (actions["left"] == cues["left"]) & (actions["right"] == cues["right"])
        return cues, cues, dict.fromkeys(self.possible_agents, paid), True, False


class Crew:
    """Two kinds of agent, listed out of their groups' order. It ends in either way, or is cut."""

    possible_agents = ("a", "crane", "b")
    observation_space = Dict(a=Box(-9, 9, (1,)), crane=Box(-9, 9, (2,)), b=Box(-9, 9, (1,)))
    action_space = Dict(a=Discrete(2), crane=Box(0, 2, (1,)), b=Discrete(2))
    state_space, max_episode_steps = Box(-9, 9, (1,)), 4

    def reset(self, key):
        return 0, self._shown(0, 0.0)

    def global_state(self, state):
        return jnp.full(1, state + 0.5)

    def step(self, key, t, actions):
        a, b, (lift,) = actions["a"], actions["b"], actions["crane"]
        info = {"a": {"wear": 1.0 * a}, "b": {"wear": 3.0 * b}, "common": {"lift": lift}}
        rewards = {"a": a, "b": 2 * b, "crane": lift}
        return t + 1, self._shown(t + 1, lift), rewards, (a > b) & (t > 0), (a < b) & (t > 0), info

    def _shown(self, t, lift):
        return {"a": jnp.full(1, t + 1), "b": jnp.full(1, -t - 1), "crane": jnp.array([t, lift])}
