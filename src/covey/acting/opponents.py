"""Agents that are played at random or by another run's policy, in place of this run's own."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.acting.compiled import CompiledPolicy
from covey.envs import masks
from covey.envs.spaces import Spaces
from covey.experience import Action, Leaves
from covey.networks.policies import PolicyNetwork


class Player(NamedTuple):
    """A policy for all agents, of which an opponent takes its own part."""

    network: PolicyNetwork
    header: dict[str, Any]  # with which it is stored


Opponents = Mapping[str, Player | None]  # None plays at random


class OpponentPolicies:
    def __init__(self, spaces: Spaces, opponents: Opponents) -> None:
        self._spaces, self._seats = spaces, []
        for name, player in opponents.items():
            for group, (agents, own) in enumerate(spaces.agent_spaces()):
                if name in (names := list(map(str, agents))):
                    policy = player and CompiledPolicy(player.network, spaces.spec)
                    self._seats.append((group, names.index(name), own.spec.action, policy))

    def replaced(
        self, action: Action, seen: Leaves, rng: np.random.Generator, mask: Any = None
    ) -> Action:
        """Joint actions with the opponents' own put in. A trained one does not explore."""
        if not self._seats:
            return action
        action = jax.tree.map(np.array, action)
        mask = mask or self._spaces.masks(seen, self._spaces.view.frames)
        for group, row, kind, policy in self._seats:
            seat = operator.itemgetter(np.s_[:, row])
            if policy is None:
                own = masks.random_action(kind, jax.tree.map(seat, mask[group]), rng, len(seen[0]))
            else:
                own = jax.tree.map(seat, policy.act(seen, None, mask=mask)[0][group])
            jax.tree.map(np.copyto, jax.tree.map(seat, action[group]), own)
        return action
