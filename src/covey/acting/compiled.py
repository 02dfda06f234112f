"""A policy network made ready to be called thousands of times a second on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from covey.networks.policies import PolicyNetwork
from covey.rollout import Observation


class CompiledPolicy:
    def __init__(self, network: PolicyNetwork) -> None:
        # Flattening a module, or moving its weights, would cost more than a small network's call.
        leaves, structure = jax.tree.flatten(network)
        self._leaves = jax.device_put(leaves, jax.devices("cpu")[0])
        self._greedy, self._explore = _compile(structure)
        self._noise_size = network.noise_size

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Uniform numbers strictly inside (0, 1), [*shape, noise_size]."""
        return np.maximum(rng.random((*shape, self._noise_size), np.float32), np.float32(2**-24))

    def greedy(self, observation: Observation) -> np.ndarray:
        return np.asarray(self._greedy(self._leaves, observation))

    def explore(self, observation: Observation, noise: np.ndarray) -> tuple[np.ndarray, Any]:
        action, extras = self._explore(self._leaves, observation, noise)
        return np.asarray(action), extras


@functools.lru_cache(maxsize=16)
def _compile(structure: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def greedy(leaves: list[jax.Array], observation: Observation) -> Any:
        return jax.tree.unflatten(structure, leaves).greedy(observation)

    def explore(leaves: list[jax.Array], observation: Observation, noise: jax.Array) -> Any:
        return jax.tree.unflatten(structure, leaves).explore(observation, noise)

    return jax.jit(greedy), jax.jit(explore)
