"""Adam, with its rate given at each step so that a schedule can follow environment steps."""

from typing import Any, TypeVar

import jax
import numpy as np
import optax

Network = TypeVar("Network")
AdamState = Any

_ADAM = optax.scale_by_adam(eps=1e-5)


def adam_state(network: Any) -> AdamState:
    """Adam's zeros, made in NumPy because JAX would compile something for each shape."""
    shapes = jax.eval_shape(_ADAM.init, network)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def clipped(gradient: Network, max_norm: float | None) -> Network:
    if max_norm is None:
        return gradient
    return optax.clip_by_global_norm(max_norm).update(gradient, optax.EmptyState())[0]


def descend(
    network: Network,
    gradient: Network,
    state: AdamState,
    rate: float | jax.Array,
    max_norm: float | None = None,
) -> tuple[Network, AdamState]:
    direction, state = _ADAM.update(clipped(gradient, max_norm), state)
    return jax.tree.map(lambda weight, step: weight - rate * step, network, direction), state
