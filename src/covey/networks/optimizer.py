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


def descend(
    network: Network,
    gradient: Network,
    state: AdamState,
    rate: float | jax.Array,
    max_norm: float | None = None,
) -> tuple[Network, AdamState]:
    if max_norm is not None:
        gradient, _ = optax.clip_by_global_norm(max_norm).update(gradient, optax.EmptyState())
    direction, state = _ADAM.update(gradient, state)
    return jax.tree.map(lambda weight, step: weight - rate * step, network, direction), state
