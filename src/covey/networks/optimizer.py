"""Gradient steps and target updates. The learning rate is given at each step, for schedules."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

Tree = TypeVar("Tree")
OptimizerState = Any

ADAM = optax.scale_by_adam(eps=1e-5)


class Optimizer(NamedTuple):
    """An Optax transformation that gives a direction, with no learning rate and no minus sign."""

    direction: optax.GradientTransformation = ADAM

    def init(self, network: Any) -> OptimizerState:
        if self.direction is not ADAM:
            return jax.device_get(self._counting.init(network))
        shapes = jax.eval_shape(ADAM.init, network)  # JAX would compile each array of zeros
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def apply_gradients(
        self,
        network: Tree,
        gradient: Tree,
        state: OptimizerState,
        rate: float | jax.Array,
        max_norm: float | None = None,
    ) -> tuple[Tree, OptimizerState]:
        """The network and the state after one step, with the gradient's norm clipped if asked."""
        direction, state = self._counting.update(clipped(gradient, max_norm), state, network)
        return jax.tree.map(lambda weight, step: weight - rate * step, network, direction), state

    def steps_taken(self, state: OptimizerState) -> jax.Array:
        return jax.tree.leaves(state)[0]

    @property
    def _counting(self) -> Any:
        """Its state begins with a count of steps, as Adam's does."""
        if self.direction is ADAM:
            return ADAM
        return optax.chain(optax.scale_by_schedule(lambda count: 1.0), self.direction)


def norm(gradient: Any) -> jax.Array:
    """Of all its arrays as one vector."""
    flat, _ = ravel_pytree(gradient)  # a sum for each array would be many more operations
    return jnp.sqrt(flat @ flat)


def clipped(gradient: Tree, max_norm: float | None) -> Tree:
    if max_norm is None:
        return gradient
    factor = max_norm / jnp.maximum(norm(gradient), max_norm)
    return jax.tree.map(lambda leaf: factor * leaf, gradient)


def polyak_update(target: Tree, online: Tree, tau: float) -> Tree:
    """A target network, moved a share τ of the way to the online one."""
    return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, online)
