"""From a raw observation to a network's inputs. Nothing here is trained."""

from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Leaves, Rollout, action_mask
from covey.networks.statistics import Moments
from covey.spec import Field, MaskSpec, Network, Spec

CLIP = 10.0  # standard deviations


class Inputs(NamedTuple):
    """What an `Encoder` gives. A `Torso` takes it whole, and a distribution takes its mask."""

    vector: jax.Array  # [..., size]
    images: tuple[jax.Array, ...] = ()  # [..., *shape] each
    mask: jax.Array | None = None  # [..., sum(counts)], the legal options of each choice


class Encoder(eqx.Module):
    """Its vector is the Boxes' numbers, standardised if asked, then a one-hot for each choice.

    A standardised image loses each pixel's own mean, so that a fixed background vanishes, and is
    divided by one spread for all its pixels. Any other image is passed on in its own small dtype.
    """

    fields: tuple[Field, ...] = eqx.field(static=True)
    moments: Moments | None
    pixel_moments: tuple[Moments, ...] = ()
    network: Network | None = eqx.field(static=True, default=None)  # that takes its inputs
    mask: MaskSpec | None = eqx.field(static=True, default=None)
    frames: int = eqx.field(static=True, default=1)

    @classmethod
    def create(cls, spec: Spec, normalize: bool) -> Self:
        fields = tuple(field for field in spec.seen if field.is_input)
        numbers = sum(field.size for field in fields if not (field.choices or field.image))
        moments = Moments.create(numbers) if normalize and numbers else None
        pixels = tuple(
            Moments.create(field.size, field.image.low, field.image.high - field.image.low)
            for field in fields
            if normalize and field.image
        )
        return cls(fields, moments, pixels, spec.network, spec.mask, spec.frames)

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

    def __call__(self, observation: Leaves) -> Inputs:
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
        mask = action_mask(self.mask, observation, self.frames) if self.mask else None
        return Inputs(jnp.concatenate(parts, axis=-1), tuple(images), mask)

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

    def _split(self, observation: Leaves) -> tuple[list[jax.Array], ...]:
        numbers, one_hots, images = [], [], []
        for field, array in zip(self.fields, observation, strict=False):  # the others come last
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
