"""One small world in each form of environment, with any one of the faults that it can have.

An episode has three steps. Only the door whose number is shown is open, and going through pays 1.
"""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space

SHARED = np.random.default_rng()
FAR = 1e9


class Plain(gym.Env):
    def __init__(self, fault):
        self.fault, self.action_space = fault, Discrete(3)
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)
        if fault == "flat mask":
            self.action_space = Dict({"z": Discrete(1), "a": Discrete(2)})
        if fault == "unbounded":
            self.action_space = Box(-np.inf, np.inf, (1,))
        if fault == "statistics":
            self.obs_rms = gym.wrappers.utils.RunningMeanStd()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.fault == "shared":
            SHARED.bit_generator.state = self.np_random.bit_generator.state
        self.t = 0
        return self.shown()

    def shown(self):
        self.door = (SHARED if self.fault == "shared" else self.np_random).integers(3)
        seen = np.array([self.door, self.t], float) + FAR * (self.fault == "offset")
        if self.t == 2:
            seen = {"nan": seen * np.nan, "shape": np.append(seen, 0)}.get(self.fault, seen)
        has_mask = self.fault in ("mask", "flat mask")
        return seen, {"action_mask": np.eye(3, dtype=np.int8)[self.door]} if has_mask else {}

    def step(self, action):
        assert self.fault != "mask" or action == self.door, "the door is shut"
        reward = float(np.all(action == self.door))
        if self.fault == "constant":
            reward = FAR + self.np_random.random()
        self.t += 1
        seen, info = self.shown()
        length = 8 if self.fault == "constant" else 3
        return seen, np.nan if self.fault == "nan reward" else reward, False, self.t == length, info


class Vector(gym.vector.VectorEnv):
    """Written by hand. With the fault "autoreset" it resets within a step, whatever it declares."""

    def __init__(self, num_envs, fault, mode):
        self.num_envs, self.fault, self.mode = num_envs, fault, mode
        self.copies = [Plain(fault) for _ in range(num_envs)]
        self.metadata, one = {"autoreset_mode": mode}, self.copies[0]
        self.single_observation_space = one.observation_space
        self.single_action_space = one.action_space
        self.observation_space = batch_space(one.observation_space, num_envs)
        self.action_space = batch_space(one.action_space, num_envs)
        self.max_episode_steps = 1 if fault == "limit" else None
        if fault == "statistics":
            self.obs_rms = one.obs_rms

    def reset(self, *, seed=None, options=None):
        marked = (options or {}).get("reset_mask")
        if marked is None or self.fault == "autoreset":
            seeds = [None if seed is None else seed + i for i in range(self.num_envs)]
            self.now = [each.reset(seed=s) for each, s in zip(self.copies, seeds, strict=True)]
            self.over = np.zeros(self.num_envs, bool)
            if self.fault == "autoreset" and seed is not None:
                self.copies[0].t = 1  # so that the copies end at different steps
        else:
            for i in marked.nonzero()[0]:
                self.now[i] = self.copies[i].reset()
        return self.shown()

    def shown(self):
        seen, infos = zip(*self.now, strict=True)
        shape = max(np.shape(each) for each in seen)
        seen = np.stack([np.resize(each, shape) for each in seen])
        return seen, {key: np.stack([info[key] for info in infos]) for key in infos[0]}

    def step(self, actions):
        rewards, finals = np.zeros(self.num_envs), [None] * self.num_envs
        each_action = gym.vector.utils.iterate(self.action_space, actions)
        for i, (copy, action) in enumerate(zip(self.copies, each_action, strict=True)):
            if self.over[i] and self.mode == "NextStep" and self.fault != "autoreset":
                self.now[i], self.over[i] = copy.reset(), False
                continue
            seen, rewards[i], _, self.over[i], info = copy.step(action)
            self.now[i], rewards[i] = (seen, info), rewards[i] + (self.fault == "autoreset")
            if self.over[i] and (self.mode == "SameStep" or self.fault == "autoreset"):
                finals[i], self.now[i] = seen, copy.reset()
        seen, info = self.shown()
        if self.mode == "SameStep" and self.fault != "autoreset":
            info["final_obs"] = finals
        return seen, rewards, np.zeros(self.num_envs, bool), self.over.copy(), info


class Pool(Vector):
    """As EnvPool, which is known by its module, has a `config` and is seeded only when built."""

    __module__ = "envpool.stand_in"

    def __init__(self, num_envs, fault, seed):
        super().__init__(num_envs, fault, "NextStep")
        size = num_envs + 1 if fault == "batch" else num_envs
        self.config, self.first_seed = {"batch_size": size, "max_episode_steps": 8}, seed

    def __len__(self):
        return self.num_envs

    def reset(self):
        seed, self.first_seed = self.first_seed, None
        return super().reset(seed=seed)


def pool(num_envs, fault, seed):
    return Pool(num_envs, fault, seed)


def unseeded_pool(num_envs, fault):
    return Pool(num_envs, fault, 42)


class Jax:
    """Its mask is in its observation, as it has no info."""

    def __init__(self, fault):
        self.fault, plain = fault, Plain(fault)
        self.action_space, self.observation_space = plain.action_space, Box(0, 9, (2,))
        if "mask" in fault:
            self.observation_space = Dict(seen=self.observation_space, action_mask=Box(0, 1, (3,)))
        self.max_episode_steps = 3

    def reset(self, key):
        door = SHARED.integers(3) if self.fault == "shared" else jax.random.randint(key, (), 0, 3)
        return (jnp.int32(door), 0), self.shown(door, 0)

    def shown(self, door, t):
        seen = jnp.array([door, t], jnp.float32)
        seen = jnp.where((t == 2) & (self.fault == "nan"), jnp.nan, seen)
        if "mask" in self.fault:
            return {"seen": seen, "action_mask": jax.nn.one_hot(door, 3)}
        return jnp.zeros(3) if self.fault == "shape" else seen

    def step(self, key, state, action):
        (door, t), after = state, jax.random.randint(key, (), 0, 3)
        reward = jnp.all(jax.tree.leaves(action)[0] == door)
        is_nan = (self.fault == "nan reward") | ((self.fault == "mask") & ~reward)
        return (after, t + 1), self.shown(after, t + 1), jnp.where(is_nan, jnp.nan, reward), 0, 0


class Parallel:
    """Each of two agents has a world of its own."""

    possible_agents = ("a", "b")

    def __init__(self, fault):
        self.fault, self.worlds = fault, {agent: Plain(fault) for agent in "ab"}
        self.max_cycles = 2 if fault == "longer" else None
        if fault == "statistics":
            self.obs_rms = self.worlds["a"].obs_rms

    def observation_space(self, agent):
        return self.worlds[agent].observation_space

    def action_space(self, agent):
        return self.worlds[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list("ab")
        return self.by_agent([world.reset(seed=seed) for world in self.worlds.values()])

    def step(self, actions):
        given = self.by_agent([self.worlds[agent].step(actions[agent]) for agent in "ab"])
        self.agents = [agent for agent in "ab" if not given[3][agent]]
        if self.fault == "rewards":
            given[1]["A"] = given[1].pop("a") + 1
        return given

    def by_agent(self, given):
        return tuple(dict(zip("ab", part, strict=True)) for part in zip(*given, strict=True))

    def close(self):
        pass


class TurnBased(Parallel):
    agent_iter = None

    def reset(self, seed=None, options=None):
        self.seen, self.infos = super().reset(seed)
        self.agent_selection, self._cumulative_rewards = "a", dict.fromkeys("ab", 0)
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))

    def observe(self, agent):
        return self.seen[agent]

    def step(self, action):
        me = self.agent_selection
        self.seen[me], reward, _, over, self.infos[me] = self.worlds[me].step(action)
        self.rewards = dict.fromkeys("ab", reward)
        self.agent_selection = "b" if me == "a" else "a"
        self.truncations = dict.fromkeys("ab", over and me == "b")
        for agent in "ab":
            self._cumulative_rewards[agent] += reward + (self.fault == "rewards")


def limited(make):
    """With a time limit inside, of 2 steps."""
    return lambda fault: gym.wrappers.TimeLimit(make(fault), 2)
