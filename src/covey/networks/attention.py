"""The default network for entities: attention among them, and messages along a graph's edges.

No weight depends on how many entities there are, or on their order.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.encoder import EntityInputs
from covey.networks.mlp import Linear
from covey.networks.product import THREADS
from covey.spec import Entities

_HEADS = 2
_FEWEST, _SIZES = 8, 4  # entities in the smallest of so many padded sizes, each twice the last
_CHUNK = 1024  # entities that are worked on at once


def _linear(inputs: int, outputs: int, rng: np.random.Generator, gain: float = 1.0) -> Linear:
    return Linear.orthogonal(inputs, outputs, gain, rng, offset=False)


class Messages(eqx.Module):
    """Each node gets the sum of a message for each of its edges, in either direction."""

    ends: (
        Linear  # a node's part in the messages of the edges that leave it, and of those that enter
    )
    edge: Linear
    received: Linear

    @classmethod
    def create(cls, width: int, features: int, rng: np.random.Generator) -> Self:
        edge = Linear.orthogonal(features, width, 1.0, rng, offset=True)
        return cls(_linear(width, 2 * width, rng), edge, _linear(2 * width, width, rng, 0.3))

    def __call__(self, nodes: jax.Array, graph: EntityInputs) -> jax.Array:
        """[B, N, width] to the same."""
        (rows, count, width), total = nodes.shape, nodes.shape[0] * nodes.shape[1]
        ends = self.ends(nodes).reshape(total, 2 * width)
        places = (graph.links + count * jnp.arange(rows)[:, None, None]).reshape(-1, 2)
        source, target = places[:, 0], places[:, 1]
        if isinstance(total, int):
            message = _rows(ends[:, :width], source) + _rows(ends[:, width:], target)
        else:  # an export leaves the size open, and has only products for that
            hits = [
                (x[:, None] == jnp.arange(total)[None]).astype(jnp.float32)
                for x in (target, source)
            ]
            message = hits[1] @ ends[:, :width] + hits[0] @ ends[:, width:]
        message = jax.nn.relu(message + self.edge(graph.edges).reshape(-1, width))
        message = jnp.where(graph.linked.reshape(-1, 1), message, 0)
        if isinstance(total, int):
            zeros = jnp.zeros((total, width))
            sums = [zeros.at[x].add(message, mode="promise_in_bounds") for x in (target, source)]
        else:
            sums = [each.T @ message for each in hits]
        x = jnp.concatenate(sums, -1).reshape(rows, count, 2 * width)
        return self.received(x * jax.lax.rsqrt(1 + 0.25 * (x**2).mean(-1, keepdims=True)))


class Layer(eqx.Module):
    """Of a transformer (Vaswani et al. 2017). Small first weights stand in for normalisation."""

    queries_keys_values: Linear
    attended: Linear
    widened: Linear
    narrowed: Linear

    @classmethod
    def create(cls, width: int, rng: np.random.Generator) -> Self:
        return cls(
            _linear(width, 3 * width, rng, math.sqrt(2)),
            _linear(width, width, rng, 0.3),
            _linear(width, 2 * width, rng, math.sqrt(2)),
            _linear(2 * width, width, rng, 0.3),
        )

    def __call__(self, x: jax.Array, present: jax.Array) -> jax.Array:
        """[B, N, width] to the same."""
        (rows, count, width), size = x.shape, x.shape[-1] // _HEADS
        parts = self.queries_keys_values(x).reshape(rows, count, 3, _HEADS, size)
        query, key, value = (parts[:, :, index].swapaxes(1, 2) for index in range(3))
        scores = (query / math.sqrt(size)) @ key.swapaxes(2, 3)
        weights = jax.nn.softmax(jnp.where(present[:, None, None], scores, -1e9))
        x += self.attended((weights @ value).swapaxes(1, 2).reshape(rows, count, width))
        return x + self.narrowed(jax.nn.relu(self.widened(x)))


class Attention(eqx.Module):
    """The observation's other fields are one more entity, and are also shown to the rest."""

    others: Linear
    embeddings: tuple[Linear, ...]  # for each set
    layers: tuple[Layer, ...]
    messages: tuple[tuple[Messages | None, ...], ...]  # for each layer and set
    acted: int | None = eqx.field(static=True)
    is_padded: bool = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        spec: Entities,
        others: int,
        sizes: Sequence[tuple[int, int | None]],
        rng: np.random.Generator,
    ) -> Self:
        """`sizes` has the features of each set's entities, and of a graph's edges."""
        width, depth = spec.width, range(spec.layers)
        return cls(
            Linear.orthogonal(others, 2 * width, 1.0, rng, offset=True),
            tuple(
                Linear.orthogonal(size, width, math.sqrt(2), rng, offset=True) for size, _ in sizes
            ),
            tuple(Layer.create(width, rng) for _ in depth),
            tuple(
                tuple(None if x is None else Messages.create(width, x, rng) for _, x in sizes)
                for _ in depth
            ),
            spec.acted,
            spec.is_padded,
        )

    @property
    def size(self) -> int:
        """Of what it pools."""
        width = len(self.embeddings[0].bias)
        return width + len(self.embeddings) * (width + 1)

    def __call__(self, others: jax.Array, sets: tuple[EntityInputs, ...]) -> tuple[jax.Array, Any]:
        """Features of the whole, [..., size], and of each entity acted on, [..., N, width]."""
        rows = others.shape[:-1]
        given = jax.tree.map(
            lambda x: x.reshape(math.prod(rows), *x.shape[len(rows) :]), (others, sets)
        )
        flags = [x for each in given[1] for x in (each.present, each.linked) if x is not None]
        most = room(flags, [each.present for each in sets]) if self.is_padded else 0
        found = unpadded(Attention._within, self, given, flags, most)
        return jax.tree.map(lambda x: x.reshape(*rows, *x.shape[1:]), found)

    def _within(self, given: Any, cut: Callable[[jax.Array], jax.Array]) -> Any:
        others, whole = given
        sets = jax.tree.map(cut, whole)
        own, shared = jnp.split(self.others(others)[:, None], 2, -1)
        parts = [
            own,
            *(embed(each.rows) + shared for embed, each in zip(self.embeddings, sets, strict=True)),
        ]
        x = jax.nn.relu(jnp.concatenate(parts, 1))
        present = jnp.concatenate(
            [jnp.ones((len(x), 1), bool), *(each.present for each in sets)], 1
        )
        ends = list(itertools.accumulate(each.shape[1] for each in parts))
        spans = [slice(a, b) for a, b in itertools.pairwise(ends)]
        for layer, messages in zip(self.layers, self.messages, strict=True):
            if any(messages):
                nodes = [
                    x[:, at] + send(x[:, at], each) if send else x[:, at]
                    for send, at, each in zip(messages, spans, sets, strict=True)
                ]
                x = jnp.concatenate([x[:, :1], *nodes], 1)
            x = layer(x, present)
        pooled, x = [x[:, 0]], jnp.where(present[..., None], x, 0)
        for at, each in zip(spans, sets, strict=True):
            count = each.present.astype(jnp.float32).sum(1, keepdims=True)
            pooled += [x[:, at].sum(1) / jnp.maximum(count, 1), jnp.log(1 + count) - 2]
        if self.acted is None:
            return jnp.concatenate(pooled, -1), None
        return jnp.concatenate(pooled, -1), padded(
            x[:, spans[self.acted]], whole[self.acted].present.shape[1]
        )


def unpadded(
    function: Callable[[Any, Any, Callable[[jax.Array], jax.Array]], Any],
    weights: Any,
    rows: Any,
    flags: Sequence[jax.Array],
    most: int,
) -> Any:
    """`function(weights, rows, cut)`, where `cut` takes what padding it can off a second axis.

    The rows, [B, ...], are sorted by the last of their `flags` that is set, [B, N] each. They are
    then taken in chunks, each at the least of a few sizes that holds it. A gradient computes each
    chunk again, since it would otherwise keep room for all those sizes.
    """
    shares = [2**i for i in range(_SIZES) if not i or most >= _FEWEST * 2**i]
    if len(shares) == 1:
        return function(weights, rows, lambda x: x)

    def at(share: int) -> Callable[..., Any]:
        def cut(x: jax.Array) -> jax.Array:
            return x[:, : -(-x.shape[1] // share)]

        return jax.checkpoint(lambda own, given: function(own, given, cut))

    def fits(share: int) -> jax.Array:
        return ~jnp.stack([x[:, -(-x.shape[1] // share) :].any(1) for x in flags]).any(0)

    def chunk(given: Any) -> Any:
        return jax.lax.switch(given[1].min(), list(map(at, shares)), weights, given[0])

    level, count = sum(fits(share).astype(jnp.int32) for share in shares[1:]), len(flags[0])
    size = 1 << max(_CHUNK // most, 1).bit_length() - 1
    if count <= size or not THREADS.get():
        return chunk((rows, level))
    order = jnp.argsort(level)
    filled = jnp.concatenate([order, jnp.full(-count % size, order[-1])]).reshape(-1, size)
    found = jax.lax.map(chunk, jax.tree.map(lambda x: _rows(x, filled), (rows, level)))
    return jax.tree.map(lambda x: _rows(jax.lax.collapse(x, 0, 2), jnp.argsort(order)), found)


def room(every: Sequence[jax.Array], entities: Sequence[jax.Array]) -> int:
    """For the most entities of a kind, by their flags. 0 if an export leaves a size open."""
    is_known = all(isinstance(flags.shape[1], int) for flags in every)
    return max(flags.shape[1] for flags in entities) if is_known else 0


def padded(x: jax.Array, count: int) -> jax.Array:
    """With zeros, to so many along its second axis."""
    return x if x.shape[1] == count else jnp.pad(x, [(0, 0), (0, count - x.shape[1]), (0, 0)])


def _rows(x: jax.Array, numbers: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[numbers].get(mode="promise_in_bounds")
