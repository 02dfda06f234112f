"""From a raw observation to a network's inputs. Nothing here is trained."""

from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.statistics import Moments
from covey.rollout import Observation, Rollout
from covey.spec import Field, Network, Spec

CLIP = 10.0  # standard deviations


class Inputs(NamedTuple):
    vector: jax.Array  # [..., size]
    images: tuple[jax.Array, ...] = ()  # [..., *shape] each


class Encoder(eqx.Module):
    """Its vector is the Boxes' numbers, standardised if asked, then a one-hot for each choice.

    A standardised image loses each pixel's own mean, so that a fixed background vanishes, and is
    divided by one spread for all its pixels. Any other image is passed on in its own small dtype.
    """

    fields: tuple[Field, ...] = eqx.field(static=True)
    moments: Moments | None
    pixel_moments: tuple[Moments, ...] = ()
    network: Network | None = eqx.field(static=True, default=None)  # that takes its inputs

    @classmethod
    def create(cls, spec: Spec, normalize: bool) -> Self:
        if not normalize:
            return cls(spec.seen, None, (), spec.network)
        numbers = sum(field.size for field in spec.seen if not (field.choices or field.image))
        pixels = tuple(
            Moments.create(field.size, field.image.low, field.image.high - field.image.low)
            for field in spec.seen
            if field.image
        )
        return cls(spec.seen, Moments.create(numbers) if numbers else None, pixels, spec.network)

    @property
    def size(self) -> int:
        return sum(sum(field.choices) or field.size for field in self.fields if not field.image)

    @property
    def images(self) -> list[Field]:
        """Those of its inputs."""
        return [
            replace(field, image=replace(field.image, low=0, high=1))
            if self.pixel_moments
            else field
            for field in self.fields
            if field.image
        ]

    def __call__(self, observation: Observation) -> Inputs:
        """From [..., *shape] for each field."""
        numbers, one_hots, images = self._split(observation)
        if self.moments is not None:
            x = jnp.concatenate(numbers, axis=-1)
            numbers = [_standardized(x, self.moments.mean, self.moments.std)]
        for index, (field, moments) in enumerate(
            zip(self.images, self.pixel_moments, strict=False)
        ):
            spread = jnp.sqrt(moments.variance.mean() + 1e-8)
            images[index] = _standardized(images[index], moments.mean.reshape(field.shape), spread)
        rows = observation[0].shape[: observation[0].ndim - len(self.fields[0].shape)]
        parts = [*numbers, *one_hots] or [jnp.zeros((*rows, 0), jnp.float32)]
        return Inputs(jnp.concatenate(parts, axis=-1), tuple(images))

    def of_rollout(self, rollout: Rollout) -> Inputs:
        """The inputs of every row, [T+1, B, ...], with zeros for a terminal one, which is unused.

        Masking a loss is not enough: an overflow in a masked row would still spoil the gradient.
        """
        return without(self(rollout.observation), rollout.terminal)

    def including(self, rollout: Rollout) -> "Encoder":
        """Move the statistics by the observations that were acted on."""
        numbers, _, images = self._split(tuple(part[:-1] for part in rollout.observation))
        valid, moments = rollout.valid, self.moments
        pixels = tuple(
            each.including(image.reshape(*valid.shape, -1).astype(jnp.float32), valid)
            for each, image in zip(self.pixel_moments, images, strict=False)
        )
        moments = moments and moments.including(jnp.concatenate(numbers, -1), valid)
        return replace(self, moments=moments, pixel_moments=pixels)

    def _split(self, observation: Observation) -> tuple[list[jax.Array], ...]:
        numbers, one_hots, images = [], [], []
        for field, array in zip(self.fields, observation, strict=True):
            flat = array.reshape(*array.shape[: array.ndim - len(field.shape)], field.size)
            if field.image:
                images.append(array)
            elif field.choices:
                spread = flat[..., np.repeat(np.arange(field.size), field.choices)]
                ranges = zip(field.starts, field.choices, strict=True)
                values = np.concatenate([start + np.arange(count) for start, count in ranges])
                hot = spread == jnp.broadcast_to(values, spread.shape)
                one_hots.append(hot.astype(jnp.float32))
            else:
                numbers.append(flat.astype(jnp.float32))
        return numbers, one_hots, images


def without(inputs: Inputs, rows: jax.Array) -> Inputs:
    """With zeros in the marked rows, wherever a value could be large."""

    def cleared(x: jax.Array) -> jax.Array:
        marked = jnp.expand_dims(rows, range(rows.ndim, x.ndim))
        return x if x.dtype.itemsize == 1 else jnp.where(marked, 0, x)

    return jax.tree.map(cleared, inputs)


def _standardized(x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
    mean, std = jnp.broadcast_to(mean, x.shape), jnp.broadcast_to(std, x.shape)
    return jnp.clip((x - mean) / std, -CLIP, CLIP)
