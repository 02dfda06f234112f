"""A network for the knapsack that scores every item with the same weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
from knapsack import ITEMS


class ItemNetwork(eqx.Module):
    """A score for each item, and a summary of those that can be packed."""

    item: eqx.nn.MLP

    def __init__(self, observation: dict[str, jax.Array], key: jax.Array) -> None:
        self.item = eqx.nn.MLP(4, 5, width_size=16, depth=1, key=key)

    def __call__(self, observation: dict[str, jax.Array]) -> jax.Array:
        numbers, legal = observation["observation"], observation["action_mask"]
        space = jnp.full(ITEMS, numbers[-1])
        rows = jnp.stack([numbers[:ITEMS], numbers[ITEMS:-1], legal, space], axis=1)
        found = jax.vmap(self.item)(rows)
        return jnp.concatenate([found[:, 0], found[:, 1:].mean(0), numbers[-1:]])
