"""A network of your own for the knapsack, which gives features for each item.

covey train ppo knapsack.py:Knapsack --entities items --act-on items --network items.py:ItemNetwork
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp


class ItemNetwork(eqx.Module):
    """Each item with the space that is left, and their mean. It is cheaper than attention."""

    item: eqx.nn.MLP

    def __init__(self, observation: dict[str, Any], key: jax.Array) -> None:
        inputs = observation["items"].rows.shape[1] + 1
        self.item = eqx.nn.MLP(inputs, 16, width_size=16, depth=1, key=key)

    def __call__(self, observation: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
        items, space = observation["items"], observation["space"]
        each = jax.vmap(lambda row: self.item(jnp.concatenate([row, space])))(items.rows)
        return jnp.concatenate([each.mean(0, where=items.present[:, None]), space]), each
