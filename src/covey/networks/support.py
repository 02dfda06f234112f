"""A categorical distribution of returns, as a critic's output (Bellemare et al. 2017)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LIMIT = 5.0


class Support(NamedTuple):
    """So many atoms, evenly spaced from `-limit` to `limit`. A critic gives a logit for each."""

    atoms: int
    limit: float = LIMIT

    @property
    def values(self) -> np.ndarray:
        return np.linspace(-self.limit, self.limit, self.atoms, dtype=np.float32)

    def mean(self, probabilities: jax.Array) -> jax.Array:
        """From [..., atoms] to [...]."""
        return (probabilities * jnp.broadcast_to(self.values, probabilities.shape)).sum(-1)

    def backed_up(
        self, probabilities: jax.Array, reward: jax.Array, discount: jax.Array
    ) -> jax.Array:
        """The distribution of reward + discount × Z, projected onto the atoms (equation 7).

        Takes Z's probabilities, [N, atoms], and two of [N]. Each shifted atom is shared between
        its two neighbours.
        """
        shifted = reward[:, None] + discount[:, None] * self.values[None]
        place = jnp.clip(
            (shifted + self.limit) * ((self.atoms - 1) / (2 * self.limit)), 0, self.atoms - 1
        )
        below = jnp.minimum(place.astype(jnp.int32), self.atoms - 2)
        upper, rows = probabilities * (place - below), np.arange(len(place))[:, None]
        projected = jnp.zeros_like(probabilities).at[rows, below].add(probabilities - upper)
        return projected.at[rows, below + 1].add(upper)


def cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    """Of estimates, [..., N, atoms], against target probabilities, [N, atoms]. Gives [..., N]."""
    return -(jnp.broadcast_to(target, logits.shape) * jax.nn.log_softmax(logits)).sum(-1)
