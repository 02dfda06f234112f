"""Translation between a team's dicts and joint rows, where homogeneous agents are an axis."""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from gymnasium import Space

from covey.envs.sources.joint import TeamObservation
from covey.envs.spaces import keys
from covey.envs.spaces.checks import MisfitError
from covey.envs.spaces.images import UnknownChannelsError
from covey.envs.spaces.translation import Spaces, View
from covey.errors import UsageError, suggestion
from covey.experience import Action
from covey.spec import Group, Status, Team

_SHOWN = (Status.ACTING, Status.TRUNCATED)  # the others' observations are zeros


class TeamSpaces(Spaces):
    def __init__(self, observation: Any, action: Any, state: Space | None, view: View) -> None:
        """The first two are Dicts by agent, with homogeneous agents next to each other."""
        observation, action = keys.plain_space(observation), keys.plain_space(action)
        state = None if state is None else keys.plain_space(state)
        self.observation, self.action, self.state = observation, action, state
        self.agents, self._wishes = list(observation), view
        own_view = View(view.frames, view.channels, network=view.network, format=view.format)
        self.members: list[tuple[list[Any], Spaces]] = []
        for spaces, alike in itertools.groupby(self.agents, lambda a: (observation[a], action[a])):
            masked = own_view._replace(action_mask=view.action_mask, critic_only=view.critic_only)
            self.members.append((list(alike), _member(*spaces, masked)))
        self.of_state = None
        if state is not None:
            self.of_state = _member(state, action[self.agents[0]], own_view._replace(network=None))
        groups = tuple(Group(tuple(map(str, agents)), own.spec) for agents, own in self.members)
        names = [name for group in groups for name in group.names]
        for name in itertools.chain(view.opponents, view.frozen, *view.sides):
            refuse_unknown_agent(name, names)
        spec = Team.spec_of(
            groups,
            self.of_state.spec if self.of_state else None,
            opponents=view.opponents,
            frozen=view.frozen,
            sides=_complete(view.sides, names),
            self_play=view.self_play,
        )
        self.spec = replace(spec, origins=view.origins, signals=view.signals)
        sources = (own.view.action_mask for _, own in self.members if own.spec.mask)
        self.view = view._replace(action_mask=next(sources, "none"))
        (self._status,) = self.spec.places("status")
        self._lay_out()

    @functools.cached_property
    def for_actor(self) -> "TeamSpaces":
        twin = copy.copy(self)
        twin.members = [(agents, own.for_actor) for agents, own in self.members]
        twin.of_state = None
        twin._lay_out()
        return twin

    def _lay_out(self) -> None:
        self._fields, self._places, first = list[slice](), {}, self._status + 1
        for agents, own in self.members:
            for row, agent in enumerate(agents):  # its number, spaces, first field, and row there
                self._places[agent] = self.agents.index(agent), own, first, row
            self._fields.append(slice(first, first := first + len(own.spec.observation)))
        self._state_start = first

    def with_sides(self, sides: tuple[tuple[str, ...], ...]) -> "TeamSpaces":
        return TeamSpaces(
            self.observation, self.action, self.state, self._wishes._replace(sides=sides)
        )

    def split(self, observation: TeamObservation, terminal: bool = False) -> list[Any]:
        arrays = [np.zeros(field.shape, field.dtype) for field in self.spec.observation]
        for agent, status in observation.status.items():
            if agent not in self._places:
                raise UsageError(f"{agent!r} is not among the possible agents, {self.agents}.")
            number, own, first, row = self._places[agent]
            arrays[self._status][number] = int(status)
            if status in _SHOWN:
                try:
                    parts = own.split(observation.observations[agent])
                except MisfitError as misfit:
                    raise _of_agent(agent, misfit) from None
                for field, part in enumerate(parts, first):
                    arrays[field][row] = part
        # With every agent gone nothing is learned from the state, and some environments raise.
        statuses = observation.status.values()
        if self.of_state and observation.state and any(each in _SHOWN for each in statuses):
            try:
                parts = self.of_state.split(observation.state())
            except MisfitError as misfit:
                raise MisfitError(f"For state(), with state_space: {misfit}") from None
            arrays[self._state_start : self._state_start + len(parts)] = self.of_state.copied(parts)
        return arrays

    def include_mask(self, arrays: list[Any], given: Any, live: bool, name: str = "") -> None:
        """What is `given` is a dict by agent."""
        given, status = _by_agent(given), arrays[self._status].tolist()
        for agent, (number, own, first, row) in self._places.items():
            if own.spec.mask and status[number] in _SHOWN:
                parts = [array[row] for array in arrays[first : first + len(own.routes)]]
                try:
                    acts = live and status[number] == Status.ACTING
                    own.include_mask(parts, given.get(agent), acts, name)
                except MisfitError as misfit:
                    raise _of_agent(agent, misfit) from None
                arrays[first + len(parts) - 1][row] = parts[-1]

    def mask_in(self, holder: Any) -> Any:
        by_agent = holder.items() if isinstance(holder, Mapping) else ()
        found = {agent: Spaces.mask_in(self, own) for agent, own in by_agent}
        return {agent: mask for agent, mask in found.items() if mask is not None} or None

    def masks(self, observation: Sequence[Any], frames: int = 1) -> Any:
        """A tuple by group, [..., agents, options]."""
        found = []
        for (_, own), fields in zip(self.members, self._fields, strict=True):
            leaves, axis = observation[fields], observation[self._status].ndim - 1
            if frames > 1:
                leaves = [leaf.swapaxes(axis - 1, axis) for leaf in leaves]
            found.append(own.masks(leaves, frames))
        return tuple(found)

    def narrowed(self, arrays: Sequence[Any], given: Any) -> Any:
        given, found = _by_agent(keys.to_plain(self.as_dict(given))), []
        for agent in given.keys() - self._places.keys():
            refuse_unknown_agent(str(agent), self.spec.agents)
        given = {
            a: m
            for a, m in given.items()
            if arrays[self._status][self._places[a][0]] == Status.ACTING
        }
        for (agents, own), fields in zip(self.members, self._fields, strict=True):
            rows = [
                own.narrowed([array[row] for array in arrays[fields]], given.get(agent))
                for row, agent in enumerate(agents)
            ]
            found.append(None if rows[0] is None else np.stack(rows))
        return tuple(found)

    def checked(self, observation: Any, mask: Any = None, live: bool = True) -> tuple[Any, ...]:
        """From a dict with the observations of any of the agents."""
        observation, mask = self.as_dict(observation), self.as_dict(mask)
        if not isinstance(observation, Mapping):
            raise MisfitError(
                "A team's policy takes a dict of observations by agent, such as"
                f" {{{self.agents[0]!r}: ...}}, not a {type(observation).__name__}."
            )
        given = keys.to_plain(observation)
        if agents := [agent for agent in given if agent in self._places]:
            # Beside agents' own, a text key such as "common" is the environment's affair.
            agents += [key for key in given if key not in self._places and not isinstance(key, str)]
        arrays = self.split(TeamObservation(given, dict.fromkeys(agents or given, Status.ACTING)))
        if self.view.action_mask != "none":
            self.include_mask(arrays, keys.to_plain(mask), live, "as passed")
        return tuple(arrays)

    def as_dict(self, parts: Any) -> Any:
        """By agent, also where the environment gives a tuple with a part for each."""
        if self.view.convention != "tuples" or not isinstance(parts, tuple | list | np.ndarray):
            return parts
        if len(parts) != len(self.agents):
            raise MisfitError(f"There are {len(self.agents)} agents, and {len(parts)} were given.")
        return {f"agent_{number}": part for number, part in enumerate(parts)}

    def field_name(self, index: int) -> str:
        for (agents, own), fields in zip(self.members, self._fields, strict=True):
            if fields.start <= index < fields.stop:
                return f"{own.field_name(index - fields.start)} of an agent in {agents[0]}'s group"
        return "status" if index == self._status else "global state"

    def to_env(self, actions: Action) -> Sequence[Any]:
        values: list[dict[Any, Any]] = [{} for _ in jax.tree.leaves(actions)[0]]
        for (agents, own), action in zip(self.members, actions, strict=True):
            each = iter(own.to_env(jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), action)))
            for row in values:
                row.update(zip(agents, each, strict=False))
        return values

    def batch_to_env(self, actions: Action) -> Any:
        return {
            agent: own.batch_to_env(jax.tree.map(itemgetter(np.s_[:, row]), group))
            for (agents, own), group in zip(self.members, actions, strict=True)
            for row, agent in enumerate(agents)
        }

    def checked_action(self, action: Any) -> Action:
        """From a dict with the actions of any of the agents. The others' are zeros."""
        given = keys.to_plain(self.as_dict(action))
        if not isinstance(given, Mapping):
            raise UsageError(
                f"A team's actions are a dict by agent, not a {type(action).__name__}."
            )
        joint = self.spec.action.zeros()
        for (agents, own), group in zip(self.members, joint, strict=True):
            for row, agent in enumerate(agents):
                if agent in given:
                    seat = jax.tree.map(itemgetter(row), group)
                    jax.tree.map(np.copyto, seat, own.checked_action(given[agent]))
        return joint

    def by_choice(self, probabilities: Any) -> Any:
        return {
            agent: own.by_choice(rows[row])
            for (agents, own), rows in zip(self.members, probabilities, strict=True)
            for row, agent in enumerate(agents if rows is not None else ())
        }

    def for_user(self, answer: Any, observation: Any) -> Any:
        """Only for the agents that were asked about."""
        answer = super().for_user(answer, observation)
        asked = [agent for agent in self.as_dict(observation) if keys.plain(agent) in answer]
        found = {agent: answer[agent] for agent in asked}
        return found if isinstance(observation, Mapping) else tuple(found.values())

    def agent_spaces(self) -> list[tuple[list[Any], Spaces]]:
        return self.members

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


def _member(observation: Space, action: Space, view: View) -> Spaces:
    """An array whose channels could lie on either axis is taken as a vector, until that is said."""
    try:
        return Spaces(observation, action, view)
    except UnknownChannelsError:
        return Spaces(observation, action, view._replace(channels="none"))


def _complete(
    sides: Sequence[tuple[str, ...]], names: Sequence[str]
) -> tuple[tuple[str, ...], ...]:
    named = [name for side in sides for name in side]
    if twice := [name for name in named if named.count(name) > 1]:
        raise UsageError(f"--team names {twice[0]} twice. An agent is on one side.")
    rest = tuple(name for name in names if name not in named)
    return (*sides, rest) if sides and rest else tuple(sides)


def _by_agent(given: Any) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise MisfitError(
            f"The action masks are a {type(given).__name__}, and should be a dict by agent."
        )
    return given or {}


def _of_agent(agent: Any, misfit: MisfitError) -> MisfitError:
    return MisfitError(f"For the agent {agent!r}: {misfit}")


def refuse_unknown_agent(name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise UsageError(
            f"There is no agent {name}.{suggestion(name, names)}"
            f" The agents are: {', '.join(names)}."
        )
