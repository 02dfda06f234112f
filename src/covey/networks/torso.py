"""The trained layers between an observation's inputs and the features that the heads share."""

from typing import Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array
from covey.networks.convolution import ConvNet
from covey.networks.encoder import Encoder, Inputs
from covey.networks.own import OwnNetwork
from covey.networks.recurrent import GRU

HiddenState: TypeAlias = Array | None  # [B, M]; None unless the torso is recurrent


class Torso(eqx.Module):
    """Features are the vector, then each image's own, then the hidden state.

    With no image and no recurrence it has no weights, and the actor and critic share nothing.
    """

    convolutions: tuple[ConvNet, ...]
    gru: GRU | None
    size: int = eqx.field(static=True)
    own: OwnNetwork | None = None  # takes the place of the vector and the convolutions
    critic: "Torso | None" = None  # of the leaves that only critics see

    @classmethod
    def create(
        cls, encoder: Encoder, rng: np.random.Generator, memory_size: int | None = None
    ) -> Self:
        """With a `memory_size` it is recurrent."""
        own = OwnNetwork.create(encoder.network, encoder, rng) if encoder.network else None
        convolutions = () if own else tuple(ConvNet.create(f, rng) for f in encoder.images)
        size = own.size if own else encoder.size + sum(each.size for each in convolutions)
        if memory_size is None:
            return cls(convolutions, None, size, own)
        return cls(convolutions, GRU.create(size, memory_size, rng), size + memory_size, own)

    @property
    def critic_size(self) -> int:
        """Of `Features.critic`."""
        return self.size + (self.critic.size if self.critic else 0)

    @property
    def memory_size(self) -> int:
        return 0 if self.gru is None else self.gru.size

    def empty_memory(self, envs: int) -> HiddenState:
        return None if self.gru is None else np.zeros((envs, self.gru.size), np.float32)

    def __call__(self, inputs: Inputs) -> jax.Array:
        """The features that need no hidden state, [..., F]."""
        if self.own is not None:
            return self.own(inputs)
        pairs = zip(self.convolutions, inputs.images, strict=True)
        return jnp.concatenate([inputs.vector, *(net(image) for net, image in pairs)], axis=-1)

    def step(self, inputs: Inputs, memory: HiddenState) -> tuple[jax.Array, HiddenState]:
        """One row's features, [B, size], and the hidden state after it."""
        x = self(inputs)
        if self.gru is None:
            return x, None
        assert memory is not None
        memory = self.gru(x, memory)
        return jnp.concatenate([x, memory], axis=-1), memory

    def unroll(
        self, inputs: Inputs, first: jax.Array, memory: HiddenState, present: Array = None
    ) -> tuple[jax.Array, HiddenState]:
        """The features of consecutive rows, [T, B, size], and the hidden state before each."""
        x = self(inputs)
        if self.gru is None:
            return x, None
        assert memory is not None
        after = self.gru.unroll(x, first, memory, present)
        return jnp.concatenate([x, after], axis=-1), jnp.concatenate([memory[None], after[:-1]])
