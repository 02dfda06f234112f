"""From a raw observation to a network's inputs. Nothing here is trained."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.statistics import Moments
from covey.rollout import Observation, Rollout
from covey.spec import Field, Spec

CLIP = 10.0  # standard deviations


class Inputs(NamedTuple):
    vector: jax.Array  # [..., size]
    images: tuple[jax.Array, ...] = ()  # [..., *shape] each, still in its own small dtype


class Encoder(eqx.Module):
    """Its vector is the Boxes' numbers, standardised if asked, then a one-hot for each choice."""

    fields: tuple[Field, ...] = eqx.field(static=True)
    moments: Moments | None

    @classmethod
    def create(cls, spec: Spec, normalize: bool) -> Self:
        numbers = sum(field.size for field in spec.seen if not (field.choices or field.image))
        return cls(spec.seen, Moments.create(numbers) if normalize and numbers else None)

    @property
    def size(self) -> int:
        return sum(sum(field.choices) or field.size for field in self.fields if not field.image)

    def __call__(self, observation: Observation) -> Inputs:
        """From [..., *shape] for each field."""
        numbers, one_hots = self._split(observation)
        if self.moments is not None:
            x = jnp.concatenate(numbers, axis=-1)
            mean, std = (
                jnp.broadcast_to(m, x.shape) for m in (self.moments.mean, self.moments.std)
            )
            numbers = [jnp.clip((x - mean) / std, -CLIP, CLIP)]
        rows = observation[0].shape[: observation[0].ndim - len(self.fields[0].shape)]
        vector = jnp.concatenate([jnp.zeros((*rows, 0), jnp.float32), *numbers, *one_hots], axis=-1)
        pairs = zip(self.fields, observation, strict=True)
        return Inputs(vector, tuple(array for field, array in pairs if field.image))

    def of_rollout(self, rollout: Rollout) -> Inputs:
        """The inputs of every row, [T+1, B, ...], with zeros for a terminal one, which is unused.

        Masking a loss is not enough: an overflow in a masked row would still spoil the gradient.
        """
        return without(self(rollout.observation), rollout.terminal)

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
            elif not field.image:
                numbers.append(flat.astype(jnp.float32))
        return numbers, one_hots


def without(inputs: Inputs, rows: jax.Array) -> Inputs:
    """With zeros in the marked rows, wherever a value could be large."""

    def cleared(x: jax.Array) -> jax.Array:
        marked = jnp.expand_dims(rows, range(rows.ndim, x.ndim))
        return x if x.dtype.itemsize == 1 else jnp.where(marked, 0, x)

    return jax.tree.map(cleared, inputs)
