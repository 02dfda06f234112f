"""A team's policy is one agent's, mapped over the axis of each group of homogeneous agents.

Arrays with a value for each agent of a group have the agents on their first axis here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Action, Array, Observation, Rollout
from covey.networks.encoder import Encoder, Inputs
from covey.networks.optimizer import clipped
from covey.networks.policies import Exploration, Extras, PolicyNetwork
from covey.networks.torso import HiddenState, Torso
from covey.spec import Spec, Status, Team


class PerAgent(eqx.Module):
    """Per-agent parameters: a module for each of a group's agents, or one that they share."""

    members: Any  # each leaf has a first axis, of the agents or of 1
    shared: bool = eqx.field(static=True)

    @classmethod
    def create(cls, make: Callable[[], Any], count: int, shared: bool) -> Self:
        members = [make() for _ in range(1 if shared else count)]
        return cls(jax.tree.map(lambda *leaves: np.stack(leaves), *members), shared)

    def each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(member, *arguments)` for each agent."""
        if not self.shared:
            return jax.vmap(function)(self.members, *arguments)
        member = jax.tree.map(lambda leaf: leaf[0], self.members)
        return jax.vmap(lambda *own: function(member, *own))(*arguments)

    def map(self, function: Callable[[Any], Any]) -> "PerAgent":
        """With `function(members)` in their place, such as a head around the actors."""
        return PerAgent(function(self.members), self.shared)

    def clipped(self, max_norm: float | None) -> "PerAgent":
        """For a gradient: each member's is clipped by itself."""
        return PerAgent(jax.vmap(lambda one: clipped(one, max_norm))(self.members), self.shared)


@dataclass(frozen=True)
class Layout:
    """Where each agent's own features lie in the team's vector."""

    counts: tuple[int, ...]  # of the agents in each group
    sizes: tuple[int, ...]  # of one agent's features
    shared: bool

    def tags(self, group: int) -> np.ndarray:
        """[agents, ...]: a one-hot by which a shared network tells its agents apart, if needed."""
        count = self.counts[group]
        return np.eye(count, count if self.shared and count > 1 else 0, dtype=np.float32)

    def inputs(self, group: int) -> int:
        return self.sizes[group] + self.tags(group).shape[1]

    def own(self, vector: jax.Array) -> list[jax.Array]:
        """For each group, its agents' features and tags, [agents, ..., inputs]."""
        features, start = [], 0
        for group, (count, size) in enumerate(zip(self.counts, self.sizes, strict=True)):
            block = vector[..., start : (start := start + count * size)]
            x = jnp.moveaxis(block.reshape(*block.shape[:-1], count, size), -2, 0)
            features.append(jax.vmap(tagged)(x, self.tags(group)))
        return features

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


class TeamEncoder(eqx.Module):
    """Its vector is every agent's features, zeros if it is not there, and then who is there."""

    groups: tuple[Encoder, ...]
    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    @classmethod
    def create(cls, spec: Spec, normalize: bool, shared: bool) -> Self:
        assert spec.team is not None
        groups = tuple(Encoder.create(group.spec, normalize) for group in spec.team.groups)
        counts = tuple(len(group.names) for group in spec.team.groups)
        return cls(groups, Layout(counts, tuple(g.size for g in groups), shared), spec.frames)

    @property
    def size(self) -> int:
        return int(np.dot(self.layout.counts, np.add(self.layout.sizes, 1)))

    def status(self, observation: Observation) -> jax.Array:
        """[..., agents]."""
        return observation["status"][..., -1, :] if self.frames > 1 else observation["status"]

    def present(self, observation: Observation) -> jax.Array:
        """The agents that have an observation with a value, [..., agents]."""
        status = self.status(observation)
        return (status == Status.ACTING) | (status == Status.TRUNCATED)

    def __call__(self, observation: Observation) -> Inputs:
        present = self.present(observation)
        parts = zip(
            self.groups, self.by_group(observation), self.layout.split(present), strict=True
        )
        blocks = (jnp.where(there[..., None], own(x).vector, 0) for own, x, there in parts)
        return Inputs(jnp.concatenate([joined(blocks), present.astype(jnp.float32)], axis=-1))

    def masks(self, observation: Observation) -> list[Array]:
        """Each group's action masks, [agents, ..., options], or None if it has none."""
        pairs = zip(self.groups, self.by_group(observation), strict=True)
        return [own(x).mask if own.mask else None for own, x in pairs]

    def by_agent(self, rollout: Rollout) -> Rollout:
        """With flags for each agent, [T+1, B, agents], as if each had an episode of its own."""
        acting = self.status(rollout.observation) == Status.ACTING
        last = rollout.last[..., None] | ~acting
        return rollout._replace(last=last, terminal=~self.present(rollout.observation))

    def including(self, rollout: Rollout, counted: jax.Array) -> "TeamEncoder":
        """Move each group's statistics by those of its acting agents that are `counted`."""
        last = self.by_agent(rollout).last
        last |= ~jnp.broadcast_to(counted, last.shape)
        groups = []
        for own, x, done in zip(
            self.groups, self.by_group(rollout.observation), self.layout.split(last), strict=True
        ):
            x, done = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, done))  # time first
            groups.append(own.including(rollout._replace(observation=x, last=done)))
        return TeamEncoder(tuple(groups), self.layout, self.frames)

    def by_group(self, observation: Observation) -> list[Observation]:
        """Each group's observations, [agents, ..., *shape]."""
        axis = observation["status"].ndim - 1
        return [agents_first(observation.under(f"group{i}"), axis) for i in range(len(self.groups))]


class _Heads(eqx.Module):
    groups: tuple[PerAgent, ...]


class TeamPolicy(PolicyNetwork):
    """Each agent sees only its own observation. Actions and masks are tuples by group."""

    encoder: TeamEncoder
    head: Any

    @classmethod
    def create(cls, encoder: TeamEncoder, heads: Iterable[PerAgent]) -> Self:
        return cls(encoder, Torso((), None, encoder.size), _Heads(tuple(heads)))

    @property
    def noise_size(self) -> int:
        return sum(self._noise_sizes)

    def act(
        self,
        observation: Observation,
        hidden_state: HiddenState,
        exploration: Exploration | None,
        mask: Any = None,
    ) -> tuple[Action, Extras, HiddenState]:
        def act(policy: PolicyNetwork, seen: Observation, mask: Array, noise: Array) -> Action:
            own = exploration and exploration._replace(noise=noise)
            return policy.act(seen, None, own, mask)[0]

        noises: list[Array] = [None] * len(self.head.groups)
        if exploration is not None:
            blocks = jnp.split(exploration.noise, np.cumsum(self._noise_sizes)[:-1], axis=-1)
            pairs = zip(blocks, self.encoder.layout.counts, strict=True)
            noises = [block.reshape(len(block), count, -1) for block, count in pairs]
        return self._mapped(act, observation, mask, noises), {}, None

    def probabilities(
        self, observation: Observation, hidden_state: HiddenState, mask: Any = None
    ) -> Any:
        """None for a group whose mask is None: `Policy` gives one to each that has choices."""

        def of_agent(policy: PolicyNetwork, seen: Observation, mask: Array) -> Array:
            return None if mask is None else policy.probabilities(seen, None, mask)

        return self._mapped(of_agent, observation, mask)

    def _mapped(
        self, function: Callable[..., Any], observation: Observation, masks: Any, *more: Any
    ) -> tuple[Any, ...]:
        """`function(policy, observation, mask, *more)` for each agent, as [B, agents, ...]."""

        def of_group(index: int, seen: Observation, *given: Any) -> Any:
            def of_agent(head: Any, tag: Array, *arguments: Any) -> Any:
                def encode(own: Observation) -> Inputs:
                    inputs = self.encoder.groups[index](own)
                    return inputs._replace(vector=tagged(inputs.vector, tag))

                return function(PolicyNetwork(encode, self.torso, head), *arguments)

            tags = self.encoder.layout.tags(index)
            found = self.head.groups[index].each(of_agent, tags, seen, *agents_first(given, 1))
            return jax.tree.map(lambda x: x.swapaxes(0, 1), found)

        groups = self.encoder.by_group(observation)
        return tuple(
            map(of_group, range(len(groups)), groups, masks or [None] * len(groups), *more)
        )

    @property
    def _noise_sizes(self) -> list[int]:
        pairs = zip(self.encoder.layout.counts, self.head.groups, strict=True)
        return [count * group.members.noise_size for count, group in pairs]


class Roles(eqx.Module):
    """Flags for each agent. They are no part of a model, so that another run can cast it anew."""

    own: Any  # plays by this run's policy
    learns: Any  # and is not frozen
    counted: Any  # moves its group's statistics, which a frozen agent's actions depend on too

    @classmethod
    def create(cls, team: Team) -> Self:
        held = [name for g in team.groups if set(g.names) & set(team.frozen) for name in g.names]
        names = np.array(team.names)
        return cls(*(~np.isin(names, out) for out in (team.opponents, team.fixed, held)))
