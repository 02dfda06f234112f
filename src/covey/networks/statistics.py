"""Means and variances that leave out invalid rows."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array


def masked_mean(x: jax.Array, valid: jax.Array) -> jax.Array:
    """The mean over valid rows; zero if there are none."""
    if x.shape != valid.shape:
        raise ValueError(f"a mean of shape {x.shape} cannot take a mask of shape {valid.shape}")
    return jnp.where(valid, x, 0.0).sum() / jnp.maximum(valid.sum(), 1)


class Moments(eqx.Module):
    """The running mean and variance of each of F features."""

    count: Array
    mean: Array  # [F]
    variance: Array  # [F]

    @classmethod
    def create(cls, size: int, mean: float = 0.0, std: float = 1.0) -> Self:
        """The mean and the spread are used only until the first rows are included."""
        return cls(
            np.zeros((), np.float32), *(np.full(size, x, np.float32) for x in (mean, std**2))
        )

    @property
    def std(self) -> jax.Array:
        return jnp.sqrt(self.variance + 1e-8)

    def frozen(self) -> "Moments":
        """With a count so large that no more rows can move it."""
        return Moments(np.array(1e30, np.float32), self.mean, self.variance)

    def including(self, x: jax.Array, valid: jax.Array) -> "Moments":
        """Merge in the valid rows of x, [..., F], by the formula of Chan et al. 1979."""
        x, valid = x.reshape(-1, x.shape[-1]), valid.reshape(-1, 1)
        added = valid.sum(dtype=jnp.float32)
        mean = jnp.where(valid, x, 0.0).sum(0) / jnp.maximum(added, 1)
        variance = (jnp.where(valid, x - mean[None], 0.0) ** 2).sum(0) / jnp.maximum(added, 1)
        share = added / jnp.maximum(self.count + added, 1)
        shift = mean - self.mean
        return Moments(
            self.count + added,
            self.mean + share * shift,
            (1 - share) * (self.variance + share * shift * shift) + share * variance,
        )


class ReturnScale(eqx.Module):
    """What rewards are divided by so that returns fit a `Support` (Lee et al. 2025, "SimbaV2")."""

    moments: Moments  # of the running discounted return
    largest: Array  # its size so far
    # Relabelled goals can pay at every step what real ones seldom do. Then this is 1 / (1 − γ).
    horizon: float = eqx.field(static=True)

    @classmethod
    def create(cls, horizon: float = 0.0) -> Self:
        return cls(Moments.create(1), np.array(horizon, np.float32), horizon)

    def divisor(self, limit: float) -> jax.Array:
        """The return's spread, or more if that would leave the largest beyond the limit."""
        size = jnp.maximum(jnp.sqrt(self.moments.variance[0]), self.largest / limit)
        return jnp.where(size > 0, size, 1)

    def including(self, returns: jax.Array, reward: jax.Array, valid: jax.Array) -> "ReturnScale":
        size = jnp.maximum(jnp.abs(returns), self.horizon * jnp.abs(reward))
        largest = jnp.maximum(self.largest, jnp.where(valid, size, 0).max())
        return ReturnScale(self.moments.including(returns[..., None], valid), largest, self.horizon)
