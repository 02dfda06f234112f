"""A trained policy as its user sees it."""

from typing import Any

import numpy as np
from gymnasium import Space

from covey.acting.compiled import CompiledPolicy
from covey.envs.spaces import Spaces
from covey.networks.policies import PolicyNetwork


class Policy:
    """Maps an environment's own observations to its own actions. Get one from `covey.load`."""

    def __init__(self, network: PolicyNetwork, spaces: Spaces, step: int = 0) -> None:
        self.step = step  # how many environment steps it was trained for
        self._network, self._spaces = network, spaces
        self._compiled = CompiledPolicy(network)
        self._rng = np.random.default_rng()

    @property
    def observation_space(self) -> Space:
        return self._spaces.observation

    @property
    def action_space(self) -> Space:
        return self._spaces.action

    def act(self, observation: Any, deterministic: bool = True) -> Any:
        """The action for one observation; sampled as in training if not `deterministic`."""
        batch = tuple(part[None] for part in self._spaces.checked(observation))
        if deterministic:
            action = self._compiled.greedy(batch)
        else:
            action, _ = self._compiled.explore(batch, self._compiled.noise(self._rng, 1))
        return self._spaces.to_env(action)[0]

    def reset(self, seed: int | None = None) -> None:
        """Call between episodes. A seed makes the sampled actions that follow repeatable."""
        if seed is not None:
            # Not default_rng(seed) itself: an environment reset with that seed draws from it.
            self._rng = np.random.default_rng(seed).spawn(1)[0]

    def __repr__(self) -> str:
        return f"<Policy at step {self.step}: {self.observation_space} -> {self.action_space}>"
