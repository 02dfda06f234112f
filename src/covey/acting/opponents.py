"""Agents that are played at random or by another run's policy, in place of this run's own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.acting.compiled import CompiledPolicy
from covey.networks.policies import PolicyNetwork
from covey.rollout import Observation
from covey.spec import Choices, Spec


class Player(NamedTuple):
    """A whole team's policy, of which an opponent takes its own part."""

    network: PolicyNetwork
    header: dict[str, Any]  # with which it is stored


Opponents = Mapping[str, Player | None]  # None plays at random


class Lineup:
    def __init__(self, spec: Spec, opponents: Opponents) -> None:
        self._parts = []
        for name, player in opponents.items():
            assert spec.team is not None
            columns = spec.team.columns[spec.team.names.index(name)]
            (group,) = (group for group in spec.team.groups if name in group.names)
            self._parts.append(
                (columns, group.spec.action, player and CompiledPolicy(player.network))
            )

    def replaced(
        self, action: np.ndarray, seen: Observation, rng: np.random.Generator
    ) -> np.ndarray:
        """Joint actions, [B, A], with the opponents' own put in. A trained one does not explore."""
        for columns, kind, policy in self._parts:
            action, shape = action.copy(), (len(action), kind.size)
            if policy is not None:
                action[:, columns] = policy.greedy(seen, None)[0][:, columns]
            elif isinstance(kind, Choices):
                action[:, columns] = rng.integers(kind.counts, size=shape)
            else:
                action[:, columns] = (
                    rng.uniform(-1, 1, shape) if kind.bounded else rng.normal(size=shape)
                )
        return action
