"""From a raw observation to a network's inputs. Nothing here is trained."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array, Leaves, Rollout, action_mask
from covey.networks.statistics import Moments, Spread
from covey.spec import Entities, Field, MaskSpec, Network, SetSpec, Spec

CLIP = 10.0  # standard deviations

Tree = TypeVar("Tree", bound=Any)


class EntityInputs(NamedTuple):
    """One kind of entity, padded to N. The rows of those that are absent are 0."""

    rows: jax.Array  # [..., N, features]
    present: jax.Array  # [..., N]
    edges: Array = None  # of a graph: [..., E, features]
    links: Array = None  # [..., E, 2], the two nodes of each
    linked: Array = None  # [..., E], the edges that are no padding


class Inputs(NamedTuple):
    """What an `Encoder` gives. A `Torso` takes it whole, and a distribution takes its mask."""

    vector: jax.Array  # [..., size]
    images: tuple[jax.Array, ...] = ()  # [..., *shape] each
    mask: Array = None  # [..., sum(counts)], the legal options of each choice
    critic: "Inputs | None" = None  # of the leaves that only critics see
    observation: Any = None  # that they were made from
    entities: tuple[EntityInputs, ...] = ()


class Encoder(eqx.Module):
    """Its vector is the Boxes' numbers, standardised if asked, then a one-hot for each choice.

    Flags stay 0 and 1. A standardised image loses each pixel's own mean, so that a fixed background
    vanishes, and is divided by one spread for all its pixels. Any other image is passed on in its
    own small dtype.
    """

    fields: tuple[Field, ...] = eqx.field(static=True)
    places: tuple[int, ...] = eqx.field(static=True)  # of those in an observation
    moments: Spread | Moments | None  # the second in a run that began before format 3
    pixel_moments: tuple[Spread | Moments, ...] = ()
    network: Network | None = eqx.field(static=True, default=None)  # that takes its inputs
    mask: MaskSpec | None = eqx.field(static=True, default=None)
    frames: int = eqx.field(static=True, default=1)
    flags: Array = None  # 1 for each number that has been a flag so far
    critic: "Encoder | None" = None  # of the leaves that only critics see
    sets: tuple["SetEncoder", ...] = ()
    entities: Entities | None = eqx.field(static=True, default=None)
    action: Any = eqx.field(static=True, default=None)  # in training, if it belongs to entities

    @classmethod
    def create(cls, spec: Spec, normalize: bool) -> Self:
        """For the leaves that a policy sees."""
        self = cls._of(spec, spec.places("input", "goal"), normalize)
        if spec.entities is None:
            return self
        sets = tuple(SetEncoder.create(spec, each, normalize) for each in spec.entities.sets)
        return replace(self, sets=sets, entities=spec.entities, action=spec.acted and spec.action)

    @classmethod
    def of_critic(cls, spec: Spec, normalize: bool) -> Self | None:
        """For the leaves that only critics see, if there are any."""
        places = spec.places("critic")
        return (
            cls._of(replace(spec, network=None, mask=None), places, normalize) if places else None
        )

    @classmethod
    def _of(cls, spec: Spec, places: tuple[int, ...], normalize: bool) -> Self:
        fields = tuple(spec.seen[place] for place in places)
        self = cls(fields, places, None, (), spec.network, spec.mask, spec.frames)
        if not normalize:
            return self
        flags = np.array([f.may_be_flags for f in self._boxes for _ in range(f.size)], np.float32)
        images = [(field.size, field.image) for field in fields if field.image]
        if spec.format < 3:
            pixels = tuple(Moments.create(n, each.low, each.high - each.low) for n, each in images)
            moments = Moments.create(flags.size) if flags.size else None
            return replace(self, moments=moments, pixel_moments=pixels)
        return replace(
            self,
            moments=Spread.create(flags.size) if flags.size else None,
            pixel_moments=tuple(Spread.create(size) for size, _ in images),
            flags=flags if flags.any() else None,
        )

    @property
    def size(self) -> int:
        """Of its vector."""
        own = sum(sum(field.choices) or field.size for field in self.fields if not field.image)
        return own + (self.entities.ordinary_options if self.entities else 0)

    @property
    def set_sizes(self) -> list[tuple[int, int | None]]:
        """The features of each set's entities, and of a graph's edges."""
        acted = self.entities and self.entities.acted
        return [
            (each.rows.size + self.options * (number == acted), each.edge_size)
            for number, each in enumerate(self.sets)
        ]

    @property
    def options(self) -> int:
        """Of each entity that is acted on. Whether they are legal is among its features."""
        choices = self.action and self.action.choices
        return (sum(choices.counts[: choices.row]) or 1) if choices else 0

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
        real, real_pixels = self._real(observation)
        if self.moments is not None:
            x = jnp.concatenate(numbers, axis=-1)
            standard = self.moments.standardized(x).clip(-CLIP, CLIP)
            if self.flags is not None:
                standard = jnp.where(jnp.broadcast_to(self.flags, x.shape) > 0, x, standard)
            numbers = [standard if real is None else jnp.where(real, standard, 0)]
        for index, (field, moments) in enumerate(
            zip(self.images, self.pixel_moments, strict=False)
        ):
            shape = images[index].shape
            flat = images[index].reshape(*shape[: len(shape) - len(field.shape)], field.size)
            x = moments.standardized(flat, True)
            if isinstance(moments, Spread) and field.image and not field.image.is_large:
                # A grid's few marked cells lie far out, and would saturate so small a network.
                x = jnp.sign(x) * jnp.log(1 + jnp.abs(x))
            x = jnp.where(real_pixels[index], x, 0) if real_pixels else x
            images[index] = x.clip(-CLIP, CLIP).reshape(shape)
        parts, mask, sets = [*numbers, *one_hots], None, [each(observation) for each in self.sets]
        if self.entities and (acted := self.entities.acted) is not None:
            own, ordinary = sets[acted], self.entities.ordinary_options
            mask = observation[-1] if self.options else own.present.repeat(self.action.row, -1)
            if self.options:
                legal = mask[..., ordinary:].reshape(*own.present.shape, self.options)
                legal = (legal & own.present[..., None]).astype(jnp.float32)
                sets[acted] = own._replace(rows=jnp.concatenate([own.rows, legal], -1))
                parts += [mask[..., :ordinary].astype(jnp.float32)] * bool(ordinary)
        elif self.mask:
            mask = action_mask(self.mask, observation, self.frames)
        if not parts:
            leaf = sets[0].present if sets else observation[self.places[0]]
            rows = leaf.shape[: leaf.ndim - (1 if sets else len(self.fields[0].shape))]
            parts = [jnp.zeros((*rows, 0), jnp.float32)]
        critic = self.critic(observation)._replace(observation=None) if self.critic else None
        return Inputs(
            jnp.concatenate(parts, axis=-1), tuple(images), mask, critic, observation, tuple(sets)
        )

    def of_rollout(self, rollout: Rollout) -> Inputs:
        """The inputs of every row, [T+1, B, ...], with zeros for a terminal one, which is unused.

        Masking a loss is not enough: an overflow in a masked row would still spoil the gradient.
        """
        return without(primed(self, rollout)(rollout.observation), rollout.terminal)

    @property
    def is_blank(self) -> Array:
        """Whether its statistics have yet to see an observation, and so make every number 0."""
        kept = (each for each in (self.moments, *self.pixel_moments) if isinstance(each, Spread))
        own = (each.count[0] == 0 for each in kept)
        return next(
            itertools.chain(
                own, (x for each in self.sets if (x := each.rows.is_blank) is not False)
            ),
            False,
        )

    def including(self, rollout: Rollout) -> "Encoder":
        """Move the statistics by the observations that were acted on."""
        seen = tuple(part[:-1] for part in rollout.observation)
        (numbers, _, images), (real, real_pixels) = self._split(seen), self._real(seen)
        valid, moments, flags = rollout.valid, self.moments, self.flags

        def counted(elements: Array) -> jax.Array:
            return valid[..., None] if elements is None else valid[..., None] & elements

        pixels = tuple(
            each.including(image.reshape(*valid.shape, -1).astype(jnp.float32), counted(there))
            for each, image, there in zip(
                self.pixel_moments, images, real_pixels or [None] * len(images), strict=False
            )
        )
        if isinstance(moments, Spread):
            x, kinds = jnp.concatenate(numbers, -1), self._kinds
            moments = moments.including(x, counted(real), kinds)
            if flags is not None:
                others = (counted(real) & (x != 0) & (x != 1)).reshape(-1, len(flags)).any(0)
                if kinds is not None:
                    others = jax.ops.segment_max(others, kinds, len(kinds))[kinds]
                flags = jnp.where(others, 0, flags)
        elif moments is not None:
            moments = moments.including(jnp.concatenate(numbers, -1), valid)
        critic = self.critic and self.critic.including(rollout)
        self = replace(self, sets=tuple(each.including(rollout) for each in self.sets))
        return replace(self, moments=moments, pixel_moments=pixels, flags=flags, critic=critic)

    def frozen(self) -> "Encoder":
        """With statistics that no more rows can move."""
        pixels = tuple(each.frozen() for each in self.pixel_moments)
        self = replace(self, sets=tuple(each.frozen() for each in self.sets))
        return replace(self, moments=self.moments and self.moments.frozen(), pixel_moments=pixels)

    @property
    def _boxes(self) -> list[Field]:
        return [field for field in self.fields if not (field.choices or field.image)]

    @property
    def _kinds(self) -> np.ndarray | None:
        """For each number, the first that shares its statistics. None if each has its own."""
        kinds, starts = list[int](), dict[Any, int]()
        for field in self._boxes:
            kind = (field.role, field.shape) if field.role == "goal" else len(kinds)
            start, columns = starts.setdefault(kind, len(kinds)), field.columns or field.size
            kinds += [start + index % columns for index in range(field.size)]
        return np.array(kinds) if len(set(kinds)) < len(kinds) else None

    def _real(self, observation: Leaves) -> tuple[Array, list[Array]]:
        """Which of its numbers, and of each image's flat pixels, are no filler; if any can be."""
        return None, []

    def _split(self, observation: Leaves) -> tuple[list[jax.Array], ...]:
        numbers, one_hots, images = [], [], []
        for field, place in zip(self.fields, self.places, strict=True):
            array = observation[place]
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


class SetEncoder(eqx.Module):
    """All entities of a kind share their statistics, and so do all its edges."""

    rows: Encoder
    edges: Encoder | None
    places: SetSpec = eqx.field(static=True)

    @classmethod
    def create(cls, spec: Spec, places: SetSpec, normalize: bool) -> Self:
        fields = tuple(each.row if each.role == "entity" else each for each in spec.observation)
        own = Spec(fields, spec.action, format=spec.format)
        rows, edges = (
            Encoder._of(own, x, normalize) if x else None
            for x in (places.columns, places.edge_columns)
        )
        assert rows is not None
        return cls(rows, edges, places)

    @property
    def edge_size(self) -> int | None:
        return None if self.places.links is None else self.edges.size if self.edges else 0

    def __call__(self, observation: Leaves) -> EntityInputs:
        present, links = observation[self.places.present], self.places.links
        rows = jnp.where(present[..., None], self.rows(observation).vector, 0)
        if links is None:
            return EntityInputs(rows, present)
        linked = observation[links + 1][..., None]
        edges = self.edges(observation).vector if self.edges else jnp.zeros((*linked.shape[:-1], 0))
        ends = jnp.where(linked, observation[links], 0)
        return EntityInputs(rows, present, jnp.where(linked, edges, 0), ends, linked[..., 0])

    def including(self, rollout: Rollout) -> Self:
        def of(flags: int) -> Rollout:
            return rollout._replace(last=rollout.last[..., None] | ~rollout.observation[flags])

        edges = self.edges and self.edges.including(of((self.places.links or 0) + 1))
        return replace(self, rows=self.rows.including(of(self.places.present)), edges=edges)

    def frozen(self) -> Self:
        return replace(self, rows=self.rows.frozen(), edges=self.edges and self.edges.frozen())


def without(tree: Tree, rows: jax.Array) -> Tree:
    """With zeros in the marked rows, wherever a value could be large."""

    def cleared(x: jax.Array) -> jax.Array:
        marked = jnp.expand_dims(rows, range(rows.ndim, x.ndim))
        return x if x.dtype.itemsize == 1 else jnp.where(marked, 0, x)

    return jax.tree.map(cleared, tree)


def primed(encoder: Tree, rollout: Rollout, *counted: Array) -> Tree:
    """For a run's first update: each part that is blank, with what it would be `including`."""
    own = replace(encoder, critic=None)
    if own.is_blank is not False:
        own = jax.lax.cond(own.is_blank, lambda x: x.including(rollout, *counted), lambda x: x, own)
    return replace(own, critic=encoder.critic and primed(encoder.critic, rollout))
