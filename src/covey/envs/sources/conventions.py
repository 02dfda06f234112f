"""Other ways to write several agents, each given PettingZoo's parallel interface."""

from collections.abc import Mapping
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Tuple

from covey.envs.spaces import checks, masks
from covey.envs.spaces.checks import MisfitError

Convention = Literal["parallel", "turns", "tuples"]
Step = tuple[dict[Any, Any], ...]  # observations, rewards, terminations, truncations and infos


class Parallel:
    convention: Convention

    def __init__(self, env: Any) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        self.unwrapped = getattr(env, "unwrapped", env)
        self.state_space = getattr(env, "state_space", None)

    def state(self) -> Any:
        return self.env.state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class Turns(Parallel):
    """A turn-based (AEC) environment. A step is one turn, and only its agent has an observation."""

    convention = "turns"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = getattr(env, "possible_agents", None)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.agents: list[Any] = []
        self.audits, self._accumulates = False, False

    def action_masks(self) -> Any:
        method = getattr(self.unwrapped, "action_masks", None)
        return method and {self.env.agent_selection: method()}

    def reset(self, seed: int | None = None) -> Step:
        self.env.reset(seed=seed)
        return self._next_turn(self.env.terminations, self.env.truncations), dict(self.env.infos)

    def step(self, actions: Mapping[Any, Any]) -> Step:
        """It reads each attribute once, as PettingZoo's wrappers make that slow."""
        env, before = self.env, self.agents
        owed = dict(getattr(env, "_cumulative_rewards", {})) if self.audits else {}
        env.step(*actions.values())
        if owed:
            self._audit(owed)
        # Copied now, as an agent's parting step clears the rewards and removes its entries.
        rewards = dict(env.rewards)
        infos = dict(env.infos)
        stops = env.terminations
        cuts = env.truncations
        terminated = {agent: stops.get(agent, True) for agent in before}
        truncated = {agent: cuts.get(agent, False) for agent in before}
        shown = {a: env.observe(a) for a in before if truncated[a] and not terminated[a]}
        return shown | self._next_turn(stops, cuts), rewards, terminated, truncated, infos

    def _audit(self, before: Mapping[Any, Any]) -> None:
        """Covey reads `rewards` at each step, and `last` gives their sums. They must agree."""
        now, rewards = self.env._cumulative_rewards, self.env.rewards
        self._accumulates |= any(np.any(each) for each in now.values())
        for agent in before.keys() & now.keys() if self._accumulates else ():
            paid = rewards.get(agent, 0)
            if not np.isclose(now[agent], [before[agent] + paid, paid], equal_nan=True).any():
                raise MisfitError(
                    f"In a step, the _cumulative_rewards of {agent} went from {before[agent]} to"
                    f" {now[agent]}, and its rewards say {paid}. In each step, set every agent's"
                    " entry of rewards, and then call self._accumulate_rewards()."
                )

    def _next_turn(self, stops: Mapping[Any, Any], cuts: Mapping[Any, Any]) -> dict[Any, Any]:
        env, listed = self.env, self.env.agents
        self.agents = [agent for agent in listed if not (stops[agent] or cuts[agent])]
        if not self.agents:
            return {}
        for _ in range(len(listed)):
            if (agent := env.agent_selection) in self.agents:
                return {agent: env.observe(agent)}
            env.step(None)
        raise MisfitError(
            f"Its agent_selection stays at {agent!r}, who has ended, while {self.agents} have not."
            " Have step(None) call self._was_dead_step(None)."
        )


class Tuples(Parallel):
    """A Gymnasium environment whose Tuple spaces and list of rewards have a part for each agent."""

    convention = "tuples"

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.possible_agents = [f"agent_{i}" for i in range(len(self.env.action_space))]
        self.agents = self.possible_agents  # who leaves is told by the flags

    def observation_space(self, agent: str) -> gym.Space:
        return self.env.observation_space[self.agents.index(agent)]

    def action_space(self, agent: str) -> gym.Space:
        return self.env.action_space[self.agents.index(agent)]

    def action_masks(self) -> Any:
        method = getattr(self.unwrapped, "action_masks", None)
        return method and self._by_agent(method(), "action masks")

    def reset(self, seed: int | None = None) -> Step:
        observation, info = checks.returned(self.env.reset(seed=seed), 2)
        return self._by_agent(observation, "observations"), self._infos(info)

    def step(self, actions: Mapping[str, Any]) -> Step:
        given = self.env.step(tuple(actions[agent] for agent in self.agents))
        observation, reward, terminated, truncated, info = checks.returned(given, 5)
        if checks.as_numbers(reward) is not None and np.size(reward) == 1:
            reward = [reward] * len(self.agents)
        # Its step takes an action from everyone, so all stay until the last has ended.
        stops, cuts = (
            [checks.flag(each, name) for each in np.broadcast_to(flags, len(self.agents))]
            for name, flags in {"terminated": terminated, "truncated": truncated}.items()
        )
        is_over = all(map(max, stops, cuts))
        ends = ([is_over and flag for flag in flags] for flags in (stops, cuts))
        return (
            self._by_agent(observation, "observations"),
            self._by_agent(reward, "rewards"),
            *(self._by_agent(flags, "flags") for flags in ends),
            self._infos(info),
        )

    def _infos(self, info: Any) -> dict[Any, Any]:
        if (given := checks.info(info).get(masks.KEY)) is None:
            return dict.fromkeys(self.agents, checks.info(info))
        found = self._by_agent(given, "action masks")
        return {agent: {**info, masks.KEY: mask} for agent, mask in found.items()}

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if not np.iterable(values) or len(values) != len(self.agents):  # type: ignore[arg-type]
            raise MisfitError(
                f"The {name} are {checks.shown(values)}, and should be a tuple or a list with one"
                f" for each of the {len(self.agents)} agents."
            )
        return dict(zip(self.agents, values, strict=True))


def has_a_part_for_each(env: Any) -> bool:
    """Whether its spaces allow it to be read as a team."""
    seen, taken = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    return isinstance(seen, Tuple) and isinstance(taken, Tuple) and len(seen) == len(taken)


def pays_each(env: gym.Env) -> bool:
    """Whether a step gives several rewards. It resets the environment, and takes one."""
    env.reset(seed=0)
    rewards = checks.as_numbers(checks.returned(env.step(env.action_space.sample()), 5)[1])
    return rewards is not None and rewards.size > 1
