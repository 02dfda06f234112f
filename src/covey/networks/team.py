"""A team's networks are one agent's, mapped over the axis of each group of homogeneous agents.

Arrays with a value for each agent of a group have the agents on their first axis here.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array, Leaves, Observation, Rollout
from covey.networks.encoder import Encoder, Inputs, primed, without
from covey.networks.optimizer import clipped
from covey.networks.own import OwnNetwork
from covey.networks.torso import HiddenState, Torso
from covey.spec import Spec, Status


class PerAgent(eqx.Module):
    """Per-agent parameters: a module for each of a group's agents, or for several to share."""

    members: Any  # each leaf has a first axis, of the modules
    owners: tuple[int, ...] = eqx.field(static=True)  # the number of each agent's

    @classmethod
    def create(cls, make: Callable[[], Any], owners: tuple[int, ...]) -> Self:
        """`spec.team.owners` says who shares."""
        members = [make() for _ in range(max(owners) + 1)]
        return cls(jax.tree.map(lambda *leaves: np.stack(leaves), *members), owners)

    @property
    def count(self) -> int:
        """Of the modules."""
        return max(self.owners) + 1

    def each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(member, *arguments)` for each agent."""
        if self.count == 1:
            member = jax.tree.map(lambda leaf: leaf[0], self.members)
            return jax.vmap(lambda *own: function(member, *own))(*arguments)
        members = self.members
        if self.count < len(self.owners):
            members = jax.tree.map(lambda leaf: leaf[np.array(self.owners)], members)
        return jax.vmap(function)(members, *arguments)

    def map(self, function: Callable[[Any], Any]) -> "PerAgent":
        """With `function(members)` in their place, such as a head around the actors."""
        return PerAgent(function(self.members), self.owners)

    def clipped(self, max_norm: float | None) -> "PerAgent":
        """For a gradient: each member's is clipped by itself."""
        return self.map(jax.vmap(lambda one: clipped(one, max_norm), axis_size=self.count))


@dataclass(frozen=True)
class Layout:
    """Where each agent's own features lie in the team's vector."""

    counts: tuple[int, ...]  # of the agents in each group
    sizes: tuple[int, ...]  # of one agent's features
    shared: tuple[bool, ...] = ()  # whether any of them share a network

    def tags(self, group: int) -> np.ndarray:
        """[agents, ...]: a one-hot by which a shared network tells its agents apart, if needed."""
        count = self.counts[group]
        return np.eye(count, count if self.shared[group] else 0, dtype=np.float32)

    def inputs(self, group: int) -> int:
        return self.sizes[group] + self.tags(group).shape[1]

    def blocks(self, vector: jax.Array) -> list[jax.Array]:
        """For each group, its agents' features, [agents, ..., size]."""
        features, start = [], 0
        for count, size in zip(self.counts, self.sizes, strict=True):
            block = vector[..., start : (start := start + count * size)]
            features.append(jnp.moveaxis(block.reshape(*block.shape[:-1], count, size), -2, 0))
        return features

    def own(self, vector: jax.Array) -> list[jax.Array]:
        """As `blocks`, with each agent's tag."""
        return [jax.vmap(tagged)(x, self.tags(i)) for i, x in enumerate(self.blocks(vector))]

    def vector(self, blocks: Iterable[jax.Array], present: jax.Array) -> jax.Array:
        """Every agent's features, zeros if it is not there, and then who is there."""
        pairs = zip(blocks, self.split(present), strict=True)
        shown = joined(jnp.where(there[..., None], x, 0) for x, there in pairs)
        return jnp.concatenate([shown, present.astype(jnp.float32)], axis=-1)

    @property
    def size(self) -> int:
        return int(np.dot(self.counts, np.add(self.sizes, 1)))

    def of_group(self, tree: Any, group: int) -> Any:
        """One group's part of each leaf, as `split` gives it."""
        return jax.tree.map(lambda x: self.split(x)[group], tree)

    def split(self, x: jax.Array) -> list[jax.Array]:
        """From a value for each agent of the team, [..., agents], to each group's."""
        return jnp.split(jnp.moveaxis(x, -1, 0), np.cumsum(self.counts)[:-1])


def tagged(x: jax.Array, tag: Array) -> jax.Array:
    if not len(tag):  # under `vmap`, even an empty one would copy x for each agent
        return x
    return jnp.concatenate([x, jnp.broadcast_to(tag, (*x.shape[:-1], len(tag)))], axis=-1)


def agents_first(tree: Any, axis: int) -> Any:
    """With the agents' axis, which lies there in a rollout or a batch, moved to the front."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), tree)


def joined(blocks: Iterable[jax.Array]) -> jax.Array:
    """From [agents, ..., size] for each group to one joint row, [..., total]."""
    return jnp.concatenate(
        [jax.lax.collapse(jnp.moveaxis(x, 0, -2), x.ndim - 2) for x in blocks], -1
    )


class TeamCriticEncoder(Encoder):
    """Of the global state, and of agents' own leaves, which are zeros while those are not there."""

    status: int = eqx.field(static=True, default=0)  # the place of that leaf
    seats: tuple[range | None, ...] = eqx.field(static=True, default=())  # of each field's agents

    @classmethod
    def of_critic(cls, spec: Spec, normalize: bool) -> Self | None:
        assert spec.team is not None
        if (self := super().of_critic(spec, normalize)) is None:
            return None
        seats, start = list[range | None](), 0
        for group in spec.team.groups:
            agents = range(start, start := start + len(group.names))
            seats += [agents] * len(group.spec.places("critic"))
        seats += [None] * (len(self.fields) - len(seats))
        return replace(self, status=spec.places("status")[0], seats=tuple(seats))

    def _real(self, observation: Leaves) -> tuple[Array, list[jax.Array]]:
        if not any(self.seats):
            return None, []
        status, numbers, pixels = observation[self.status], [], []
        shown = (status == Status.ACTING) | (status == Status.TRUNCATED)
        for field, place, seats in zip(self.fields, self.places, self.seats, strict=True):
            shape = observation[place].shape
            there = shown[..., seats.start : seats.stop] if seats else jnp.ones((), bool)
            there = jnp.broadcast_to(jnp.expand_dims(there, range(there.ndim, len(shape))), shape)
            flat = there.reshape(*shape[: len(shape) - len(field.shape)], field.size)
            numbers += [flat] * (not field.image and not field.choices)
            pixels += [flat] * bool(field.image)
        return jnp.concatenate(numbers, -1) if numbers else None, pixels


class TeamEncoder(eqx.Module):
    """Its inputs have the team's vector, and each group's images and masks, [..., agents, ...]."""

    groups: tuple[Encoder, ...]
    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    fills_stacks: bool = eqx.field(static=True)  # before format 3, absent frames were zeros
    critic: Encoder | None = None  # of the leaves that only critics see, such as the global state

    @classmethod
    def create(cls, spec: Spec, normalize: bool) -> Self:
        assert spec.team is not None
        groups = tuple(Encoder.create(group.spec, normalize) for group in spec.team.groups)
        counts = tuple(len(group.names) for group in spec.team.groups)
        layout = Layout(counts, tuple(g.size for g in groups))
        return cls(groups, layout, spec.frames, spec.frames > 1 and spec.format >= 3)

    def status(self, observation: Observation) -> jax.Array:
        """[..., agents]."""
        return self._latest(observation["status"])

    def played_by_past(self, observation: Observation) -> jax.Array:
        """In self-play, the agents that an earlier policy plays, [..., agents]."""
        if "past" in observation.names:
            return self._latest(observation["past"])
        return jnp.zeros(self.status(observation).shape, bool)

    def present(self, observation: Observation) -> jax.Array:
        """The agents that have an observation with a value, [..., agents]."""
        status = self.status(observation)
        return (status == Status.ACTING) | (status == Status.TRUNCATED)

    def __call__(self, observation: Observation) -> Inputs:
        present = self.present(observation)
        each = [own(x) for own, x in zip(self.groups, self.by_group(observation), strict=True)]
        images: Any = tuple(
            jax.tree.map(
                lambda x: jnp.moveaxis(x, 0, present.ndim - 1), without(own, ~there).images
            )
            for own, there in zip(each, self.layout.split(present), strict=True)
        )
        masks = [x.mask if x.mask is None else jnp.moveaxis(x.mask, 0, -2) for x in each]
        critic = self.critic(observation)._replace(observation=None) if self.critic else None
        vector = self.layout.vector((own.vector for own in each), present)
        return Inputs(vector, images, masks, critic, observation)

    def of_rollout(self, rollout: Rollout, counted: jax.Array) -> Inputs:
        """As an encoder's."""
        return primed(self, rollout, counted)(rollout.observation)

    def by_agent(self, rollout: Rollout, roles: "Roles | None" = None) -> Rollout:
        """With flags for each agent, [T+1, B, agents]. A row is valid where that agent acts."""
        status = self.status(rollout.observation)
        status = roles.status(status) if roles else status
        last = rollout.last[..., None] | (status != Status.ACTING)
        terminal = (status == Status.ABSENT) | (status == Status.TERMINATED)
        return rollout._replace(last=last, terminal=terminal)

    @property
    def is_blank(self) -> Array:
        """Whether no group's statistics have seen an observation."""
        blank = [each.is_blank for each in self.groups if each.is_blank is not False]
        return jnp.stack(blank).all() if blank else False

    def including(self, rollout: Rollout, counted: jax.Array) -> "TeamEncoder":
        """Move each group's statistics by those of its acting agents that are `counted`."""
        last, groups = self.by_agent(rollout).last, []
        columns = map(self.layout.split, (last, ~jnp.broadcast_to(counted, last.shape)))
        for own, x, done, held in zip(
            self.groups, self.by_group(rollout.observation), *columns, strict=True
        ):
            done |= held & jnp.logical_not(own.is_blank)  # with none at all, every input is 0
            x, done = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, done))  # time first
            groups.append(own.including(rollout._replace(observation=x, last=done)))
        critic = self.critic and self.critic.including(rollout)
        return replace(self, groups=tuple(groups), critic=critic)

    def by_group(self, observation: Observation) -> list[Observation]:
        """Each group's observations, [agents, ..., *shape].

        An agent's first frame stands for those before it came, as at an episode's start.
        """
        status, axis = observation["status"], observation["status"].ndim - 1
        found = [
            agents_first(observation.under(f"group{i}"), axis) for i in range(len(self.groups))
        ]
        if not self.fills_stacks:
            return found

        def filled(stack: jax.Array, away: jax.Array) -> jax.Array:
            frames = list(jnp.moveaxis(stack, axis, 0))
            for frame in reversed(range(self.frames - 1)):
                before = away[..., frame:].any(-1)
                before = jnp.expand_dims(before, range(before.ndim, frames[0].ndim))
                frames[frame] = jnp.where(before, frames[frame + 1], frames[frame])
            return jnp.stack(frames, axis)

        pairs = zip(found, self.layout.split(status < Status.ACTING), strict=True)
        return [seen.map(functools.partial(filled, away=away)) for seen, away in pairs]

    def _latest(self, leaf: jax.Array) -> jax.Array:
        return leaf[..., -1, :] if self.frames > 1 else leaf


class TeamTorso(eqx.Module):
    """Each agent's own `Torso`. Its features are a team's vector, and its hidden states a row."""

    groups: tuple[PerAgent, ...]
    given: Layout = eqx.field(static=True)  # of its inputs' vector
    layout: Layout = eqx.field(static=True)  # of its features
    critic: Torso | None = None  # of the leaves that only critics see

    @classmethod
    def create(
        cls,
        encoder: TeamEncoder,
        owners: Iterable[tuple[int, ...]],
        rng: np.random.Generator,
        memory_size: int | None = None,
    ) -> Self:
        groups = tuple(
            PerAgent.create(functools.partial(Torso.create, own, rng, memory_size), each)
            for own, each in zip(encoder.groups, owners, strict=True)
        )
        sizes = tuple(group.members.size for group in groups)
        shared = tuple(group.count < len(group.owners) for group in groups)
        return cls(groups, encoder.layout, Layout(encoder.layout.counts, sizes, shared))

    @property
    def size(self) -> int:
        """Of the team's vector."""
        return self.layout.size

    @property
    def critic_size(self) -> int:
        """Of `Features.critic`."""
        return self.size + (self.critic.size if self.critic else 0)

    @property
    def has_weights(self) -> bool:
        torsos = filter(None, [self.critic, *(group.members for group in self.groups)])
        return any(each.own or each.gru or each.convolutions for each in torsos)

    @property
    def own(self) -> OwnNetwork | None:
        """The user's network in the first group, by which all are recognised."""
        return self.groups[0].members.own

    @property
    def memory_size(self) -> int:
        gru = self.groups[0].members.gru
        return 0 if gru is None else sum(self.layout.counts) * gru.of_memory.weight.shape[1]

    def empty_memory(self, envs: int) -> HiddenState:
        return np.zeros((envs, self.memory_size), np.float32) if self.memory_size else None

    def __call__(self, inputs: Inputs) -> jax.Array:
        """The features, [..., layout.size], if there is no hidden state."""
        if not self.has_weights:
            return inputs.vector
        present, each = self._each(inputs)
        blocks = (g.each(Torso.__call__, x) for g, x in zip(self.groups, each, strict=True))
        return self.layout.vector(blocks, present)

    def step(self, inputs: Inputs, memory: HiddenState) -> tuple[jax.Array, HiddenState]:
        """As a torso's. An agent that is not there keeps its hidden state."""
        if memory is None:
            return self(inputs), None
        (present, each), before = self._each(inputs), self._hidden_states(memory)
        given = zip(self.groups, each, before, strict=True)
        features, after = zip(*(group.each(Torso.step, *own) for group, *own in given), strict=True)
        kept = map(jnp.where, self.layout.split(present[:, None]), after, before)
        return self.layout.vector(features, present), joined(kept)

    def unroll(
        self, inputs: Inputs, first: jax.Array, memory: HiddenState
    ) -> tuple[jax.Array, HiddenState]:
        if memory is None:
            return self(inputs), None

        def unroll(torso: Torso, x: Inputs, hidden_state: Array, there: Array) -> Any:
            return torso.unroll(x, first, hidden_state, there)

        present, each = self._each(inputs)
        given = each, self._hidden_states(memory), self.layout.split(present)
        found = (group.each(unroll, *own) for group, *own in zip(self.groups, *given, strict=True))
        features, before = zip(*found, strict=True)
        return self.layout.vector(features, present), joined(before)

    def _each(self, inputs: Inputs) -> tuple[jax.Array, list[Inputs]]:
        """Who is there, and each group's inputs."""
        images: Any = agents_first(inputs.images, inputs.vector.ndim - 1)
        present = inputs.vector[..., -sum(self.given.counts) :] > 0
        return present, list(map(Inputs, self.given.blocks(inputs.vector), images))

    def _hidden_states(self, memory: Array) -> list[jax.Array]:
        by_agent = memory.reshape(len(memory), sum(self.layout.counts), -1)
        return self.layout.split(by_agent.swapaxes(1, 2))


class Agents(NamedTuple):
    """Each agent's part in some rows, [..., agents]."""

    status: jax.Array
    own: jax.Array  # plays by this run's policy
    learns: jax.Array

    @property
    def present(self) -> jax.Array:
        return (self.status == Status.ACTING) | (self.status == Status.TRUNCATED)

    @property
    def acting(self) -> jax.Array:
        return self.status == Status.ACTING

    @property
    def waiting(self) -> jax.Array:
        return self.status == Status.WAITING


class Roles(eqx.Module):
    """Flags for each agent. They are no part of a model, so that another run can cast it anew."""

    own: Any  # plays by this run's policy
    learns: Any  # and is not frozen
    counted: Any  # moves its group's statistics, which a frozen agent's actions depend on too
    paid_later: Any  # has been paid after leaving an episode. None before format 3.

    @classmethod
    def create(cls, spec: Spec) -> Self:
        team = spec.team
        assert team is not None
        held = [name for g in team.groups if set(g.names) & set(team.frozen) for name in g.names]
        names = np.array(team.names)
        own, learns, counted = (~np.isin(names, out) for out in (team.opponents, team.fixed, held))
        return cls(own, learns, counted, np.zeros(len(names), bool) if spec.format >= 3 else None)

    def agents(self, encoder: TeamEncoder, observation: Observation) -> Agents:
        current = ~encoder.played_by_past(observation)
        own, learns = (
            current & jnp.broadcast_to(x, current.shape) for x in (self.own, self.learns)
        )
        return Agents(self.status(encoder.status(observation)), own, learns)

    def status(self, given: jax.Array) -> jax.Array:
        """One that is paid after it has left acts on, to no effect, until the episode's end.

        So its value takes in those rewards, and passes them back to the actions that earned them.
        """
        if self.paid_later is None:
            return given
        playing = (given == Status.ACTING) | (given == Status.WAITING)
        gone = (given == Status.ABSENT) | (given == Status.TERMINATED)
        stays = (
            gone & playing.any(-1, keepdims=True) & jnp.broadcast_to(self.paid_later, gone.shape)
        )
        return jnp.where(stays, Status.ACTING, given)

    def including(self, status: jax.Array, rollout: Rollout) -> "Roles":
        if self.paid_later is None:
            return self
        gone = ((status == Status.ABSENT) | (status == Status.TERMINATED))[:-1]
        gone &= status[1:] == Status.ABSENT  # and does not join with this step
        paid = gone & rollout.valid[..., None] & (rollout.reward != 0)
        return replace(self, paid_later=self.paid_later | paid.any((0, 1)))
