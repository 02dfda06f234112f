"""The trained layers between an observation's inputs and the features that the heads share."""

from typing import Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array
from covey.networks.attention import Attention
from covey.networks.convolution import ConvNet
from covey.networks.encoder import Encoder, Inputs
from covey.networks.entity_heads import Layout, Make
from covey.networks.own import OwnNetwork
from covey.networks.recurrent import GRU

HiddenState: TypeAlias = Array | None  # [B, M]; None unless the torso is recurrent


class Torso(eqx.Module):
    """Features are the vector, then each image's own, then what attention pools of any entities,
    then the hidden state. Last come the features of each entity that is acted on.

    With no image and no recurrence it has no weights, and the actor and critic share nothing.
    """

    convolutions: tuple[ConvNet, ...]
    gru: GRU | None
    size: int = eqx.field(static=True)
    own: OwnNetwork | None = None  # takes the place of the vector and the convolutions
    critic: "Torso | None" = None  # of the leaves that only critics see
    attention: Attention | None = None
    acted: Layout | None = eqx.field(static=True, default=None)
    acted_set: int | None = eqx.field(static=True, default=None)

    @classmethod
    def create(
        cls, encoder: Encoder, rng: np.random.Generator, memory_size: int | None = None
    ) -> Self:
        """With a `memory_size` it is recurrent."""
        own = OwnNetwork.create(encoder.network, encoder, rng) if encoder.network else None
        convolutions = () if own else tuple(ConvNet.create(f, rng) for f in encoder.images)
        size = own.size if own else encoder.size + sum(each.size for each in convolutions)
        entities, attention, acted = getattr(encoder, "entities", None), None, None
        if entities and not own:
            attention = Attention.create(entities, size, encoder.set_sizes, rng)
            size += attention.size
        if entities and (action := encoder.action):
            count = (
                action.size // action.row
                if action.row
                else action.counts[0] - entities.ordinary_options
            )
            width, outputs = own.width if own else entities.width, encoder.options or action.row
            acted = Layout(count, width, outputs, entities.ordinary_options, entities.is_padded)
        gru = None if memory_size is None else GRU.create(size, memory_size, rng)
        size += (memory_size or 0) + (acted.size if acted else 0)
        return cls(
            convolutions, gru, size, own, None, attention, acted, entities and entities.acted
        )

    def of_whole(self, make: Make) -> Make:
        """`make(inputs, outputs)`, for a network whose outputs belong to no entity."""
        return self.acted.of_whole(make) if self.acted else make

    def of_options(
        self, make: Make, rng: np.random.Generator, for_critic: bool = False, first: int = 0
    ) -> Make:
        """Likewise, for one that has outputs for each part of the action, or takes that."""
        features = self.critic_size if for_critic else self.size
        return self.acted.of_options(make, rng, features, first, for_critic) if self.acted else make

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
        whole, each = self._parts(inputs)
        return jnp.concatenate([whole, *each], axis=-1) if each else whole

    def _parts(self, inputs: Inputs) -> tuple[jax.Array, list[jax.Array]]:
        """Those of the whole, and any of the entities that are acted on."""
        if self.own is not None:
            whole, each = self.own(inputs)
        else:
            pairs = zip(self.convolutions, inputs.images, strict=True)
            whole = jnp.concatenate([inputs.vector, *(net(image) for net, image in pairs)], axis=-1)
        if self.attention is not None:
            pooled, each = self.attention(whole, inputs.entities)
            whole = jnp.concatenate([whole, pooled], axis=-1)
        if self.acted_set is None:
            return whole, []
        present = inputs.entities[self.acted_set].present
        flat = each.reshape(*present.shape[:-1], each.shape[-2] * each.shape[-1])
        return whole, [flat, present.astype(jnp.float32)]

    def step(self, inputs: Inputs, memory: HiddenState) -> tuple[jax.Array, HiddenState]:
        """One row's features, [B, size], and the hidden state after it."""
        if self.gru is None:
            return self(inputs), None
        assert memory is not None
        x, each = self._parts(inputs)
        memory = self.gru(x, memory)
        return jnp.concatenate([x, memory, *each], axis=-1), memory

    def unroll(
        self, inputs: Inputs, first: jax.Array, memory: HiddenState, present: Array = None
    ) -> tuple[jax.Array, HiddenState]:
        """The features of consecutive rows, [T, B, size], and the hidden state before each."""
        if self.gru is None:
            return self(inputs), None
        assert memory is not None
        x, each = self._parts(inputs)
        after = self.gru.unroll(x, first, memory, present)
        before = jnp.concatenate([memory[None], after[:-1]])
        return jnp.concatenate([x, after, *each], axis=-1), before
