"""Actors and critics for actions on entities. They take and give what the usual networks do.

Their features are those of the whole, then each entity's, then a flag for each that is present. The
number of entities follows from the size, so the same weights serve any number.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.attention import padded, room, unpadded
from covey.networks.mlp import Linear
from covey.spec import Choices, Continuous

Make = Callable[[int, int], Any]  # from the sizes of the input and the output to a network


class Layout(NamedTuple):
    """Of the entities that are acted on."""

    rows: int  # in training
    width: int  # of each one's features
    outputs: int  # of each: its options, or the numbers of its action
    ordinary: int  # options that are no entity's
    is_padded: bool

    @property
    def size(self) -> int:
        return self.rows * (self.width + 1)

    def of_whole(self, make: Make) -> Make:
        """For a network that needs no entity's own features, as a state's value."""
        return lambda inputs, outputs: Whole(make(inputs - self.size, outputs), inputs - self.size)

    def of_options(
        self, make: Make, rng: np.random.Generator, features: int, first: int, for_critic: bool
    ) -> Make:
        """For one with so many `first` outputs, and then some for each option or number.

        Its inputs beyond the `features` are an action, with as much for each entity.
        """

        def made(inputs: int, outputs: int) -> EntityHead:
            whole, action = features - self.size, (inputs - features) // self.rows
            blocks, rest = divmod(outputs - first, self.ordinary + self.rows * self.outputs)
            leading, known = first + rest, whole + self.width * bool(action)
            return EntityHead(
                make(self.width + action, self.width) if action else None,
                Linear.orthogonal(known, self.width, 0.5, rng, offset=False) if blocks else None,
                make(self.width + action, blocks * self.outputs) if blocks else None,
                make(known, leading + blocks * self.ordinary) if leading or self.ordinary else None,
                make(known, blocks * self.outputs) if for_critic and blocks and action else None,
                self,
                whole,
                action,
                leading,
            )

        return made


class Whole(eqx.Module):
    network: Any
    inputs: int = eqx.field(static=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        return self.network(features[..., : self.inputs])


class EntityHead(eqx.Module):
    """Its outputs are some `leading` ones, and then blocks such as the means and the spreads.

    A block has the ordinary options, and then each entity's. An absent entity's are 0, unless
    it has `idle`.
    """

    of_action: Any  # from an entity and its action to what is pooled of them
    context: Linear | None  # from the whole to what each entity is told of it
    each: Any
    whole: Any
    idle: Any  # with a choice for each entity, the value of a state that has none
    layout: Layout = eqx.field(static=True)
    whole_size: int = eqx.field(static=True)
    action_size: int = eqx.field(static=True)  # of each entity, among the inputs
    leading: int = eqx.field(static=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        rows, layout = features.shape[:-1], self.layout
        flat, width = features.reshape(math.prod(rows), features.shape[-1]), layout.width
        count = (flat.shape[1] - self.whole_size) // (width + 1 + self.action_size)
        ends = self.whole_size + count * width, self.whole_size + count * (width + 1)
        whole, present = flat[:, : self.whole_size], flat[:, ends[0] : ends[1]] > 0
        entities = flat[:, self.whole_size : ends[0]].reshape(flat.shape[0], count, width)
        action = (
            flat[:, ends[1] :].reshape(flat.shape[0], count, self.action_size)
            if self.action_size
            else None
        )
        most = (
            room([present], [present]) // 2 if layout.is_padded else 0
        )  # its own work is less than the torso's
        found = unpadded(
            EntityHead._within, self, (whole, entities, action, present), [present], most
        )
        return found.reshape(*rows, found.shape[-1])

    def _within(self, given: Any, cut: Callable[[jax.Array], jax.Array]) -> jax.Array:
        (whole, *own), count = given, given[-1].shape[1]
        entities, action, present = jax.tree.map(cut, own)
        flags, number = present[..., None], present.astype(jnp.float32).sum(1, keepdims=True)

        def with_action(x: jax.Array) -> jax.Array:
            return x if action is None else jnp.concatenate([x, jnp.where(flags, action, 0)], -1)

        if self.of_action is not None:
            pooled = jnp.where(flags, self.of_action(with_action(entities)), 0).sum(1)
            whole = jnp.concatenate([whole, pooled / jnp.maximum(number, 1)], -1)
        first = whole[:, :0] if self.whole is None else self.whole(whole)
        if self.context is None:
            return first
        each = self.each(with_action(entities + self.context(whole)[:, None]))
        each = jnp.where(flags, each, 0 if self.idle is None else self.idle(whole)[:, None])
        size, ordinary = self.layout.outputs, self.layout.ordinary
        leading, rest = first[:, : self.leading], first[:, self.leading :]
        if self.leading:  # a dueling head takes off the mean advantage, which padding must not move
            mean = (each.sum((1, 2))[:, None] + rest.sum(1, keepdims=True)) / jnp.maximum(
                number + ordinary, 1
            )
            each, rest = jnp.where(flags, each - mean[..., None], 0), rest - mean
        parts, each = [leading], padded(each, count)
        for block in range(each.shape[-1] // size):
            parts.append(rest[:, block * ordinary : (block + 1) * ordinary])
            parts.append(
                each[..., block * size : (block + 1) * size].reshape(each.shape[0], count * size)
            )
        return jnp.concatenate([part for part in parts if part.shape[1] != 0], -1)


def resized(module: Any, count: int, ordinary: int) -> Any:
    """A policy's head for so many entities, with the same weights."""
    if isinstance(module, Continuous):
        return dataclasses.replace(module, size=module.row * count)
    if isinstance(module, Choices):
        counts = module.counts[: module.row] * count if module.row else (ordinary + count,)
        return dataclasses.replace(module, counts=counts)
    if not isinstance(module, eqx.Module):
        return module
    twin = copy.copy(module)
    for field in dataclasses.fields(module):
        object.__setattr__(twin, field.name, resized(getattr(module, field.name), count, ordinary))
    return twin
