"""A PettingZoo parallel environment as one Gymnasium environment, which steps all its agents."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.spaces import Dict

from covey.envs.sources.conventions import Convention
from covey.envs.spaces import checks
from covey.envs.spaces.checks import MisfitError
from covey.errors import UsageError
from covey.spec import Status


class TeamObservation(NamedTuple):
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
        self.env, self.metadata = env, getattr(env, "metadata", {})
        if not getattr(env, "possible_agents", None):
            raise UsageError(f"{name} should list every agent that may appear in possible_agents.")
        pairs = {a: (env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
        kinds = list(pairs.values())
        self.agents = sorted(pairs, key=lambda agent: kinds.index(pairs[agent]))
        self.observation_space = Dict([(agent, pairs[agent][0]) for agent in self.agents])
        self.action_space = Dict([(agent, pairs[agent][1]) for agent in self.agents])
        self.state_space = getattr(env, "state_space", None)
        self.max_cycles = getattr(getattr(env, "unwrapped", env), "max_cycles", None)
        self._state = getattr(env, "state", None)
        self.convention: Convention = getattr(env, "convention", "parallel")
        self.acting: list[Any] = []
        self.waiting: list[Any] = []
        self._possible = set(self.agents)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[TeamObservation, Any]:
        observations, infos = checks.returned(self.env.reset(seed=seed), 2)
        return self._scene(observations, {}, {}), infos

    def step(self, action: Any) -> tuple[TeamObservation, Any, bool, bool, Any]:
        if missing := [agent for agent in self.acting if agent not in action]:
            raise UsageError(f"The policy gave no action for {missing[0]}.")
        given = self.env.step({agent: action[agent] for agent in self.acting})
        observations, rewards, terminated, truncated, infos = checks.returned(given, 5)
        ends = self._ended(terminated, "terminated"), self._ended(truncated, "truncated")
        scene = self._scene(observations, *ends)
        return scene, rewards, False, not (self.acting or self.waiting), infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _ended(self, flags: Any, name: str) -> dict[Any, bool]:
        """Other keys than agents are ignored, but for RLlib's "__all__"."""
        _require_dict(flags, f"{name} flags")
        ended = {
            agent: flag if type(flag) is bool else checks.flag(flag, f"{name}[{agent!r}]")
            for agent, flag in flags.items()
            if agent in self._possible
        }
        if checks.flag(flags.get("__all__"), f"{name}['__all__']"):
            ended |= dict.fromkeys([*self.acting, *self.waiting], True)
        return ended

    def _scene(self, observations: Any, terminated: Any, truncated: Any) -> TeamObservation:
        _require_dict(observations, "observations")
        status = dict.fromkeys(self.env.agents, Status.ACTING)
        if not self._possible.issuperset(status):
            raise MisfitError(
                f"Its agents are {list(status)}, and its possible_agents only {self.agents}."
                " List every agent that may appear there."
            )
        for agent, over in truncated.items():
            if over:
                status[agent] = Status.TRUNCATED
        for agent in [*status, *terminated]:
            # With no last observation there is nothing to bootstrap from.
            if terminated.get(agent) or (truncated.get(agent) and agent not in observations):
                status[agent] = Status.TERMINATED
            elif agent not in observations and agent in status:
                status[agent] = Status.WAITING
        self.acting = [agent for agent in status if status[agent] == Status.ACTING]
        self.waiting = [agent for agent in status if status[agent] == Status.WAITING]
        strays = observations.keys() - self._possible
        if status and strays and len(strays) == len(observations) and not any(terminated.values()):
            raise MisfitError(
                f"The observations are under the keys {list(observations)}, and none is an agent."
                f" Use those of possible_agents, {self.agents}."
            )
        return TeamObservation(observations, status, self._state)


def _require_dict(value: Any, name: str) -> None:
    if not isinstance(value, Mapping):
        raise MisfitError(f"The {name} are {checks.shown(value)}, and should be a dict by agent.")
