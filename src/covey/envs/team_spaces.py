"""Translation between a team's dicts and joint rows, in which like agents lie side by side."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from covey.envs import keys
from covey.envs.checks import MisfitError
from covey.envs.joint import Scene
from covey.envs.spaces import Spaces, View
from covey.errors import UsageError, suggestion
from covey.spec import Continuous, Field, Group, Spec, Status, Team

_SHOWN = (Status.ACTING, Status.TRUNCATED)  # the others' observations are zeros


class TeamSpaces(Spaces):
    def __init__(self, observation: Any, action: Any, state: Space | None, view: View) -> None:
        """The first two are Dicts by agent, with like agents next to each other."""
        observation, action = keys.plain_space(observation), keys.plain_space(action)
        state = None if state is None else keys.plain_space(state)
        self.observation, self.action, self.state, self.view = observation, action, state, view
        self.agents = list(observation)
        flat = View(view.frames, "none")
        self.members: list[tuple[list[Any], Spaces]] = []
        for spaces, alike in itertools.groupby(self.agents, lambda a: (observation[a], action[a])):
            self.members.append((list(alike), Spaces(*spaces, flat)))
        self._state = None if state is None else Spaces(state, action[self.agents[0]], flat)

        groups = tuple(Group(tuple(map(str, agents)), own.spec) for agents, own in self.members)
        team = Team(groups, self._state.spec if self._state else None, view.opponents, view.frozen)
        for name in (*view.opponents, *view.frozen):
            refuse_unknown_agent(name, team.names)
        fields = [Field((len(self.agents),), "int8")]
        self._places = {}  # each agent's number, spaces, first field, and row in its fields
        for agents, own in self.members:
            for row, agent in enumerate(agents):
                self._places[agent] = self.agents.index(agent), own, len(fields), row
            fields += [field.repeated(len(agents)) for field in own.spec.observation]
        fields += team.state.observation if team.state else ()
        joint = Continuous(team.columns[-1].stop, bounded=False)  # it holds choices exactly too
        self.spec = Spec(tuple(fields), joint, view.frames, team)

    def split(self, observation: Scene, terminal: bool = False) -> list[Any]:
        arrays = [np.zeros(field.shape, field.dtype) for field in self.spec.observation]
        for agent, status in observation.status.items():
            if agent not in self._places:
                raise UsageError(f"{agent!r} is not among the possible agents, {self.agents}.")
            number, own, first, row = self._places[agent]
            arrays[0][number] = status
            if status in _SHOWN:
                try:
                    parts = own.split(observation.observations[agent])
                except MisfitError as misfit:
                    raise MisfitError(f"For the agent {agent!r}: {misfit}") from None
                for field, part in enumerate(parts, first):
                    arrays[field][row] = part
        if self._state and observation.state:
            over = not any(status in _SHOWN for status in observation.status.values())
            try:
                parts = self._state.split(observation.state(), over)
            except MisfitError as misfit:
                raise MisfitError(f"For state(), with state_space: {misfit}") from None
            arrays[-len(parts) :] = self._state.copied(parts)
        return arrays

    def checked(self, observation: Any) -> tuple[np.ndarray, ...]:
        """From a dict with the observations of any of the agents."""
        if not isinstance(observation, Mapping):
            raise MisfitError(
                "A team's policy takes a dict of observations by agent, such as"
                f" {{{self.agents[0]!r}: ...}}, not a {type(observation).__name__}."
            )
        given = keys.to_plain(observation)
        if agents := [agent for agent in given if agent in self._places]:
            # Beside agents' own, a text key such as "common" is the environment's affair.
            agents += [key for key in given if key not in self._places and not isinstance(key, str)]
        return tuple(self.split(Scene(given, dict.fromkeys(agents or given, Status.ACTING))))

    def field_name(self, index: int) -> str:
        names = ["status"]
        for agents, own in self.members:
            count = len(own.spec.observation)
            names += [f"{own.field_name(i)} of {agents[0]} or a like agent" for i in range(count)]
        return names[index] if index < len(names) else "state"

    def to_env(self, actions: np.ndarray) -> Sequence[Any]:
        values: list[dict[Any, Any]] = [{} for _ in actions]
        start = 0
        for agents, own in self.members:
            kind = own.spec.action
            block = actions[:, start : (start := start + len(agents) * kind.size)]
            each = iter(own.to_env(block.reshape(-1, kind.size).astype(kind.dtype)))
            for row in values:
                row.update(zip(agents, each, strict=False))
        return values

    def mismatch(self, other: Spaces) -> str | None:
        if not isinstance(other, TeamSpaces):
            return "it has several agents, not one"
        if self.agents != other.agents:
            return f"its agents are {self.agents}, not {other.agents}"
        ours, theirs = (
            [own for agents, own in spaces.members for _ in agents] for spaces in (self, other)
        )
        for agent, own, others in zip(self.agents, ours, theirs, strict=True):
            if difference := own.mismatch(others):
                return f"for {agent}, {difference}"
        return None


def refuse_unknown_agent(name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise UsageError(
            f"There is no agent {name}.{suggestion(name, names)}"
            f" The agents are: {', '.join(names)}."
        )
