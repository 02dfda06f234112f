"""A PettingZoo parallel environment as one Gymnasium environment, which steps all its agents."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.spaces import Dict

from covey.errors import UsageError
from covey.spec import Status


class Scene(NamedTuple):
    """The observation of a whole team."""

    observations: Mapping[Any, Any]  # of at least the agents that have a status
    status: dict[Any, Status]  # leaves out those that are absent
    state: Callable[[], Any] | None = None  # only critics read it, so it is made on demand

    @property
    def acting(self) -> dict[Any, Any]:
        status = self.status
        return {name: self.observations[name] for name in status if status[name] == Status.ACTING}


class Joint(gym.Env):
    """Rewards and infos are by agent. The episode is truncated when no agent is left.

    It never terminates: whether anything can follow is told for each agent, in its status.
    """

    def __init__(self, env: Any, name: str) -> None:
        self.parallel, self.metadata = env, getattr(env, "metadata", {})
        if not getattr(env, "possible_agents", None):
            raise UsageError(f"{name} should list every agent that may appear in possible_agents.")
        pairs = {a: (env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
        kinds = list(pairs.values())
        self.agents = sorted(pairs, key=lambda agent: kinds.index(pairs[agent]))  # like together
        self.observation_space = Dict([(agent, pairs[agent][0]) for agent in self.agents])
        self.action_space = Dict([(agent, pairs[agent][1]) for agent in self.agents])
        self.state_space = getattr(env, "state_space", None)
        self.max_cycles = getattr(getattr(env, "unwrapped", env), "max_cycles", None)
        self._state = getattr(env, "state", None)
        self._acting: list[Any] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Scene, Any]:
        observations, infos = self.parallel.reset(seed=seed)
        return self._scene(observations, {}, {}), infos

    def step(self, action: Any) -> tuple[Scene, Any, bool, bool, Any]:
        if missing := [agent for agent in self._acting if agent not in action]:
            raise UsageError(f"The policy gave no action for {missing[0]}.")
        given = self.parallel.step({agent: action[agent] for agent in self._acting})
        observations, rewards, terminated, truncated, infos = given
        scene = self._scene(observations, terminated, truncated)
        return scene, rewards, False, not self._acting, infos

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def _scene(self, observations: Any, terminated: Any, truncated: Any) -> Scene:
        status = dict.fromkeys(self.parallel.agents, Status.ACTING)
        for agent, over in truncated.items():
            if over:
                status[agent] = Status.TRUNCATED
        for agent in [*status, *terminated]:
            # With no last observation there is nothing to bootstrap from.
            if terminated.get(agent) or agent not in observations:
                status[agent] = Status.TERMINATED
        self._acting = [agent for agent in status if status[agent] == Status.ACTING]
        return Scene(observations, status, self._state)
