"""From a raw observation to one vector of features."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.statistics import Moments
from covey.rollout import Observation, Rollout
from covey.spec import Field

CLIP = 10.0  # standard deviations


class Encoder(eqx.Module):
    """The Boxes' numbers, standardised if asked, then a one-hot vector for each choice."""

    fields: tuple[Field, ...] = eqx.field(static=True)
    moments: Moments | None

    @classmethod
    def create(cls, fields: tuple[Field, ...], normalize: bool) -> Self:
        numbers = sum(field.size for field in fields if not field.choices)
        return cls(fields, Moments.create(numbers) if normalize and numbers else None)

    @property
    def size(self) -> int:
        return sum(sum(field.choices) or field.size for field in self.fields)

    def __call__(self, observation: Observation) -> jax.Array:
        """[..., *shape] for each field, to [..., size]."""
        numbers, one_hots = self._split(observation)
        if self.moments is not None:
            x = jnp.concatenate(numbers, axis=-1)
            mean, std = (
                jnp.broadcast_to(m, x.shape) for m in (self.moments.mean, self.moments.std)
            )
            numbers = [jnp.clip((x - mean) / std, -CLIP, CLIP)]
        return jnp.concatenate(numbers + one_hots, axis=-1)

    def including(self, rollout: Rollout) -> "Encoder":
        """Move the statistics by the observations that were acted on."""
        if self.moments is None:
            return self
        numbers = jnp.concatenate(self._split(rollout.observation)[0], axis=-1)
        return Encoder(self.fields, self.moments.including(numbers[:-1], rollout.valid))

    def _split(self, observation: Observation) -> tuple[list[jax.Array], list[jax.Array]]:
        numbers, one_hots = [], []
        for field, array in zip(self.fields, observation, strict=True):
            flat = array.reshape(*array.shape[: array.ndim - len(field.shape)], field.size)
            if field.choices:
                spread = flat[..., np.repeat(np.arange(field.size), field.choices)]
                ranges = zip(field.starts, field.choices, strict=True)
                values = np.concatenate([start + np.arange(count) for start, count in ranges])
                hot = spread == jnp.broadcast_to(values, spread.shape)
                one_hots.append(hot.astype(jnp.float32))
            else:
                numbers.append(flat.astype(jnp.float32))
        return numbers, one_hots
