"""Agents that are played at random, by another run, or by this run's earlier self."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.acting.compiled import CompiledPolicy
from covey.envs.spaces import masks, space_json
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.compiled import chosen
from covey.experience import Action, Array, Leaves, Observation, from_origins, join_action
from covey.networks.policies import Exploration, PolicyNetwork
from covey.networks.torso import HiddenState
from covey.spec import ActionSpec, Origins, Spec

STOCHASTIC = "stochastic"  # in a player's header: it samples its actions


class Player(NamedTuple):
    """A policy for all agents, of which an opponent takes its own part."""

    network: PolicyNetwork
    header: dict[str, Any]  # with which it is stored

    def origins(self, spec: Spec) -> Origins:
        """An earlier self has no spaces in its header, and the run's own origins."""
        own = self.header.get("spaces")
        return spec.origins if own is None else space_json.origins_in(own)

    def compiled(self, spec: Spec) -> CompiledPolicy:
        return CompiledPolicy(self.network, replace(spec, origins=self.origins(spec)))


Opponents = Mapping[str, Player | None]  # None plays at random


class Matchup(NamedTuple):
    """In self-play, what a round acts with."""

    current: PolicyNetwork
    past: PolicyNetwork


def sampling(opponents: Opponents) -> Opponents:
    return {
        name: each and each._replace(header=each.header | {STOCHASTIC: True})
        for name, each in opponents.items()
    }


class _Seat(NamedTuple):
    group: int
    row: int
    policy: CompiledPolicy | None
    samples: bool


class OpponentPolicies:
    """Their hidden states lie side by side in one array."""

    def __init__(self, spaces: Spaces, opponents: Opponents) -> None:
        self._spaces, self._seats = spaces, list[_Seat]()
        for name, player in opponents.items():
            for group, (agents, _) in enumerate(spaces.agent_spaces()):
                if name in (names := list(map(str, agents))):
                    policy = player and player.compiled(spaces.spec)
                    samples = bool(player and player.header.get(STOCHASTIC))
                    self._seats.append(_Seat(group, names.index(name), policy, samples))

    def replaced(
        self,
        action: Action,
        seen: Leaves,
        hidden_state: HiddenState,
        rng: np.random.Generator,
        mask: Any = None,
    ) -> tuple[Action, HiddenState]:
        """Joint actions with the opponents' own put in. None stands for a hidden state of zeros."""
        if not self._seats:
            return action, None
        spaces, rows, after = self._spaces, len(seen[0]), list[Any]()
        action = jax.tree.map(np.array, action)
        mask = mask or spaces.masks(seen, spaces.view.frames)
        for group, row, policy, samples in self._seats:
            seat = operator.itemgetter(np.s_[:, row])
            if policy is None:
                kind = spaces.agent_spaces()[group][1].spec.action
                own = masks.random_action(kind, jax.tree.map(seat, mask[group]), rng, rows)
            else:
                before = policy.empty_hidden_state(rows)
                if before is not None and hidden_state is not None:
                    before, hidden_state = np.hsplit(hidden_state, [before.shape[1]])
                joint, state = _acted(policy, seen, before, rng if samples else None, mask)
                own, after = jax.tree.map(seat, joint[group]), after + [state] * (state is not None)
            jax.tree.map(np.copyto, jax.tree.map(seat, action[group]), own)
        return action, np.hstack(after) if after else None


def with_past(
    past: CompiledPolicy,
    spaces: Spaces,
    action: Action,
    seen: Leaves,
    hidden_state: HiddenState,
    rng: np.random.Generator,
) -> tuple[Action, HiddenState]:
    """As `replaced`, for the seats that the observation marks."""
    if hidden_state is None:
        hidden_state = past.empty_hidden_state(len(seen[0]))
    theirs, hidden_state = _acted(past, seen, hidden_state, rng, None)
    marked = _marked(spaces.spec, seen)
    ends = np.cumsum([len(agents) for agents, _ in spaces.agent_spaces()])
    joint = (
        jax.tree.map(lambda a, b, flags=flags: np.where(flags[..., None], a, b), one, other)
        for flags, one, other in zip(np.hsplit(marked, ends[:-1]), theirs, action, strict=True)
    )
    return tuple(joint), hidden_state


class Rival(eqx.Module):
    """An opponent within compiled code."""

    network: PolicyNetwork | None  # None plays at random
    seats: Array  # a flag for each agent; None stands for those that the observation marks
    samples: bool = eqx.field(static=True)
    origins: Origins = eqx.field(static=True)

    def replaced(
        self, spaces: Spaces, action: Action, seen: Observation, state: HiddenState, keys: Array
    ) -> tuple[Action, HiddenState]:
        """As that of `OpponentPolicies`, with a key for each row."""
        spec, rows, groups = spaces.spec, len(keys), spaces.agent_spaces()
        if self.network is None:
            legal = zip(groups, spaces.masks(seen, spec.frames), strict=True)
            theirs = tuple(
                jax.vmap(functools.partial(_at_random, own.spec.action, len(agents), i))(keys, mask)
                for i, ((agents, own), mask) in enumerate(legal)
            )
        else:
            exploration = drawn(self.network, keys) if self.samples else None
            theirs, _, state = self.network.act(
                from_origins(self.origins, seen), state, exploration
            )
        if self.seats is None:
            seats = _marked(spec, seen)
        else:
            seats = jnp.broadcast_to(self.seats, (rows, len(self.seats)))
        ends = np.cumsum([len(agents) for agents, _ in groups])
        return tuple(map(chosen, jnp.split(seats, ends[:-1], 1), theirs, action)), state


def drawn(network: PolicyNetwork, keys: Array) -> Exploration:
    """Each row explores as the run's first environment does."""
    noise = jax.vmap(lambda key: jax.random.uniform(key, (network.noise_size,), minval=2**-24))
    return Exploration(noise(keys), jnp.zeros(len(keys), jnp.int32))


def rivals_of(opponents: Opponents, spec: Spec) -> tuple[Rival, ...]:
    """One for all the seats of each player."""
    players = {id(player): player for player in opponents.values()}.values()
    return tuple(
        Rival(
            player and player.network,
            np.array([name in opponents and opponents[name] is player for name in spec.agents]),
            bool(player and player.header.get(STOCHASTIC)),
            player.origins(spec) if player else (),
        )
        for player in players
    )


def _at_random(spec: ActionSpec, agents: int, group: int, key: Array, mask: Array) -> Action:
    """As `masks.random_action`, for one row of a group."""
    one, other = jax.random.split(jax.random.fold_in(key, group))
    choices = continuous = None
    if spec.choices:
        lots = jax.random.uniform(one, (agents, sum(spec.choices.counts)))
        legal: Any = lots if mask is None else jnp.where(mask, lots, -1)
        parts = masks.by_choice(legal, spec.choices.counts)
        choices = jnp.stack([each.argmax(-1) for each in parts], -1).astype(jnp.int32)
    if kind := spec.continuous:
        shape = (agents, kind.size)
        uniform = jax.random.uniform(other, shape, minval=-1)
        continuous = uniform if kind.bounded else jax.random.normal(other, shape)
    return join_action(choices, continuous)


def _marked(spec: Spec, seen: Leaves) -> Array:
    """The seats that an earlier policy has in self-play, [B, agents]."""
    (seats,) = (seen[place] for place in spec.places("seat"))
    return seats[:, -1] if spec.frames > 1 else seats


def _acted(
    policy: CompiledPolicy,
    seen: Leaves,
    hidden_state: HiddenState,
    rng: np.random.Generator | None,
    mask: Any,
) -> tuple[Action, HiddenState]:
    rows = len(seen[0])
    noise, env = (policy.noise(rng, rows), np.zeros(rows, np.int32)) if rng else (None, None)
    action, _, after = policy.act(seen, hidden_state, noise, env, mask)
    return action, after
