"""The trained layers between an observation's inputs and the features that the heads share."""

from typing import Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.convolution import ConvNet
from covey.networks.encoder import Encoder, Inputs
from covey.networks.recurrent import GRU
from covey.rollout import Array

Memory: TypeAlias = Array | None  # [B, M]; None unless the torso is recurrent


class Torso(eqx.Module):
    """Features are the vector, then each image's own, then the memory.

    With no image and no memory it has no weights, and the actor and critic share nothing.
    """

    convolutions: tuple[ConvNet, ...]
    gru: GRU | None
    size: int = eqx.field(static=True)

    @classmethod
    def create(
        cls, encoder: Encoder, rng: np.random.Generator, memory_size: int | None = None
    ) -> Self:
        convolutions = tuple(ConvNet.create(field, rng) for field in encoder.images)
        size = encoder.size + sum(network.size for network in convolutions)
        if memory_size is None:
            return cls(convolutions, None, size)
        return cls(convolutions, GRU.create(size, memory_size, rng), size + memory_size)

    def empty_memory(self, envs: int) -> Memory:
        return None if self.gru is None else np.zeros((envs, self.gru.size), np.float32)

    def __call__(self, inputs: Inputs) -> jax.Array:
        """The features that need no memory, [..., F]."""
        pairs = zip(self.convolutions, inputs.images, strict=True)
        return jnp.concatenate([inputs.vector, *(net(image) for net, image in pairs)], axis=-1)

    def step(self, inputs: Inputs, memory: Memory) -> tuple[jax.Array, Memory]:
        """One row's features, [B, size], and the memory after it."""
        x = self(inputs)
        if self.gru is None:
            return x, None
        assert memory is not None
        memory = self.gru(x, memory)
        return jnp.concatenate([x, memory], axis=-1), memory

    def unroll(self, inputs: Inputs, first: jax.Array, memory: Memory) -> tuple[jax.Array, Memory]:
        """Consecutive rows' features, [T, B, size], and the memory before each, [T, B, M]."""
        x = self(inputs)
        if self.gru is None:
            return x, None
        assert memory is not None
        after = self.gru.unroll(x, first, memory)
        return jnp.concatenate([x, after], axis=-1), jnp.concatenate([memory[None], after[:-1]])
