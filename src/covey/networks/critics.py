"""Action-value networks."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.mlp import MLP, Activation


class Critics(eqx.Module):
    """C independent estimates of Q(s, a), for continuous actions."""

    members: tuple[MLP, ...]

    @classmethod
    def create(
        cls,
        count: int,
        sizes: Sequence[int],
        activation: Activation,
        layer_norm: bool,
        rng: np.random.Generator,
    ) -> Self:
        members = (
            MLP.create([*sizes, 1], activation, rng, layer_norm=layer_norm) for _ in range(count)
        )
        return cls(tuple(members))

    def __call__(self, features: jax.Array, action: jax.Array) -> jax.Array:
        """[N, F] and [N, A] to [C, N]."""
        x = jnp.concatenate([features, action], axis=-1)
        return jnp.stack([member(x)[:, 0] for member in self.members])


class QNetwork(eqx.Module):
    """Q(s, a) for each of a few actions, [..., F] to [..., actions]."""

    mlp: MLP  # with a dueling head, its first output is the state's value
    dueling: bool = eqx.field(static=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        output = self.mlp(features)
        if not self.dueling:
            return output
        value, advantage = output[..., :1], output[..., 1:]  # Wang et al. 2016, equation 9
        return value + advantage - advantage.mean(-1, keepdims=True)
