"""Batch normalisation and unit weights, which let a network take many large steps on few samples.

This is the recipe of Palenicek et al. 2025, "XQC". A network normalises by its running statistics,
except where a loss has `calibrated` it to a batch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from covey.networks.mlp import MLP, BatchNorm
from covey.networks.optimizer import Tree, polyak_update

_MOMENTUM = 0.05  # a batch's share of the running statistics


def with_batch_norm(network: Any) -> MLP:
    """An `MLP` with batch normalisation before each activation."""
    norms = tuple(BatchNorm.create(len(layer.bias)) for layer in network.layers[:-1])
    return replace(network, norms=norms)


def calibrated(network: Any, x: jax.Array) -> Any:
    """An `MLP` with the statistics of these inputs, through which its gradient then flows."""
    if not (isinstance(network, MLP) and network.norms):
        return network
    norms, x = [], x.reshape(-1, x.shape[-1])
    for layer, norm in zip(network.layers, network.norms, strict=False):
        x = layer(x)
        norms.append(replace(norm, mean=x.mean(0), variance=x.var(0)))
        x = network.activated(norms[-1](x))
    return replace(network, norms=tuple(norms))


def tracking(networks: Tree, of_batch: Tree) -> Tree:
    """With the running statistics moved toward those of their `calibrated` copies."""

    def moved(network: MLP, other: MLP) -> MLP:
        norms = []
        for old, new in zip(network.norms, other.norms, strict=True):
            mean, variance = polyak_update(
                (old.mean, old.variance), (new.mean, new.variance), _MOMENTUM
            )
            norms.append(replace(old, mean=mean, variance=variance))
        return replace(network, norms=tuple(norms))

    return _each_mlp(moved, networks, of_batch)


def with_unit_weights(networks: Tree) -> Tree:
    """With each normalised unit's incoming weights scaled to norm 1.

    Before a normalisation their size changes nothing but the effective learning rate, which would
    fall as they grew.
    """

    def scaled(network: MLP) -> MLP:
        if not (network.norms or network.layer_norm):
            return network
        hidden = (
            replace(each, weight=each.weight * jax.lax.rsqrt(jnp.square(each.weight).sum(0))[None])
            for each in network.layers[:-1]
        )
        return replace(network, layers=(*hidden, network.layers[-1]))

    return _each_mlp(scaled, networks)


def _each_mlp(function: Callable[..., MLP], tree: Tree, *others: Tree) -> Tree:
    return jax.tree.map(
        lambda node, *rest: function(node, *rest) if isinstance(node, MLP) else node,
        tree,
        *others,
        is_leaf=lambda node: isinstance(node, MLP),
    )
