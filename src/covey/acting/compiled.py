"""A policy network made ready to be called thousands of times a second on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.compilation import cpu_device
from covey.networks.policies import Dice, Extras, PolicyNetwork
from covey.networks.torso import Memory
from covey.rollout import Observation, Rollout


class CompiledPolicy:
    def __init__(self, network: PolicyNetwork) -> None:
        # Flattening a module, or moving its weights, would cost more than a small network's call.
        leaves, structure = jax.tree.flatten(network)
        self._leaves = _mover()(leaves)
        self._calls, self._head = _compile(structure), network.head
        self.empty_memory = network.torso.empty_memory

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Uniform numbers strictly inside (0, 1), [*shape, noise_size]."""
        noise = rng.random((*shape, self._head.noise_size), np.float32)
        return np.maximum(noise, np.float32(2**-24))

    def greedy(self, observation: Observation, memory: Memory) -> tuple[np.ndarray, Memory]:
        action, memory = self._calls.greedy(self._leaves, observation, memory)
        return np.asarray(action), memory

    def explore(
        self, observation: Observation, memory: Memory, noise: np.ndarray, env: np.ndarray
    ) -> tuple[np.ndarray, Memory, Extras]:
        action, memory, extras = self._calls.explore(self._leaves, observation, memory, noise, env)
        return np.asarray(action), memory, extras

    def extras(self, rollout: Rollout, observation: Observation, memory: Memory) -> Extras:
        """What a finished rollout should record, given what the policy sees at its row T."""
        if not hasattr(self._head, "review"):
            return rollout.extras
        blind = rollout._replace(observation=())
        return jax.device_get(self._calls.review(self._leaves, observation, memory, blind))


def with_records(rollout: Rollout, network: PolicyNetwork) -> Rollout:
    """A blank rollout, with zeros for the extras that an actor would add. Nothing is compiled."""
    leaves, structure = jax.tree.flatten(network)
    calls, seen = _compile(structure), tuple(part[0] for part in rollout.observation)
    noise = np.zeros((len(rollout.env), network.head.noise_size), np.float32)
    *_, row = jax.eval_shape(calls.explore, leaves, seen, rollout.memory, noise, rollout.env)
    length = len(rollout.action)
    rollout = rollout._replace(
        extras={k: np.zeros((length, *v.shape), v.dtype) for k, v in row.items()}
    )
    if not hasattr(network.head, "review"):
        return rollout
    shapes = jax.eval_shape(calls.review, leaves, seen, rollout.memory, rollout)
    return rollout._replace(extras={k: np.zeros(v.shape, v.dtype) for k, v in shapes.items()})


@functools.cache
def _mover() -> Callable[[list[Any]], list[jax.Array]]:
    """Puts arrays on the CPU device in a tenth of the time that `jax.device_put` takes."""
    cpu = jax.sharding.SingleDeviceSharding(cpu_device())
    return jax.jit(lambda leaves: leaves, out_shardings=cpu)


class _Calls(NamedTuple):
    greedy: Callable[..., Any]
    explore: Callable[..., Any]
    review: Callable[..., Any]


@functools.lru_cache(maxsize=16)
def _compile(structure: Any) -> _Calls:
    def perceive(leaves: Any, observation: Observation, memory: Memory) -> tuple[Any, Any, Memory]:
        network = jax.tree.unflatten(structure, leaves)
        return network.head, *network.perceive(observation, memory)

    def greedy(*seen: Any) -> Any:
        head, features, memory = perceive(*seen)
        return head.greedy(features), memory

    def explore(leaves: Any, observation: Any, memory: Memory, noise: Any, env: Any) -> Any:
        head, features, memory = perceive(leaves, observation, memory)
        action, extras = head.explore(features, Dice(noise, env))
        return action, memory, extras

    def review(leaves: Any, observation: Any, memory: Memory, rollout: Rollout) -> Any:
        head, features, _ = perceive(leaves, observation, memory)
        return head.review(rollout, features)

    return _Calls(*map(jax.jit, (greedy, explore, review)))
