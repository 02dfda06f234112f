"""Means and variances that leave out invalid rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array

_FROZEN = 1e30  # a count so large that no more rows can move a mean


def masked_mean(x: jax.Array, valid: jax.Array) -> jax.Array:
    """The mean over valid rows; zero if there are none."""
    if x.shape != valid.shape:
        raise ValueError(f"a mean of shape {x.shape} cannot take a mask of shape {valid.shape}")
    return jnp.where(valid, x, 0.0).sum() / jnp.maximum(valid.sum(), 1)


def explained_variance(estimate: jax.Array, target: jax.Array, valid: jax.Array) -> jax.Array:
    """1 for perfect estimates, 0 for a constant one, and NaN if the targets do not vary."""
    left, whole = (
        masked_mean((x - masked_mean(x, valid)) ** 2, valid) for x in (target - estimate, target)
    )
    return jnp.where(whole > 0, 1 - left / jnp.where(whole > 0, whole, 1), jnp.nan)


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

    def standardized(self, x: jax.Array, together: bool = False) -> jax.Array:
        """Features that are taken `together` have one spread."""
        std = jnp.sqrt(self.variance.mean() + 1e-8) if together else self.std
        return (x - jnp.broadcast_to(self.mean, x.shape)) / jnp.broadcast_to(std, x.shape)

    def frozen(self) -> "Moments":
        return Moments(np.array(_FROZEN, np.float32), self.mean, self.variance)

    def including(self, x: jax.Array, valid: jax.Array) -> Self:
        """Merge in the valid rows of x, [..., F], by the formula of Chan et al. 1979."""
        x, valid = x.reshape(-1, x.shape[-1]), valid.reshape(-1, 1)
        added = valid.sum(dtype=jnp.float32)
        mean = jnp.where(valid, x, 0.0).sum(0) / jnp.maximum(added, 1)
        variance = (jnp.where(valid, x - mean[None], 0.0) ** 2).sum(0) / jnp.maximum(added, 1)
        share = added / jnp.maximum(self.count + added, 1)
        shift = mean - self.mean
        return replace(
            self,
            count=self.count + added,
            mean=self.mean + share * shift,
            variance=(1 - share) * (self.variance + share * shift * shift) + share * variance,
        )


class Spread(eqx.Module):
    """The running mean and standard deviation of each of F features, in any units.

    A value counts by its distance from the first one, so a constant has no spread at all, however
    large it is. Nothing is squared before it has been scaled, and nothing is added to a variance.
    """

    count: Array  # [F], as are the others
    first: Array
    shift: Array  # from that to the mean
    std: Array

    @classmethod
    def create(cls, size: int) -> Self:
        return cls(*np.zeros((4, size), np.float32))

    @property
    def mean(self) -> jax.Array:
        return self.first + self.shift

    def centered(self, x: jax.Array) -> jax.Array:
        return x - jnp.broadcast_to(self.first, x.shape) - jnp.broadcast_to(self.shift, x.shape)

    def standardized(self, x: jax.Array, together: bool = False) -> jax.Array:
        """Zero for a feature that has never varied. Features taken `together` have one spread."""
        factor = reciprocal(root_mean_square(self.std) if together else self.std)
        return self.centered(x) * jnp.broadcast_to(factor, x.shape)

    def frozen(self) -> "Spread":
        """But for a feature that has never varied, which would otherwise stay 0 for good."""
        return replace(self, count=np.where(self.std > 0, np.float32(_FROZEN), self.count))

    def including(
        self, x: jax.Array, valid: jax.Array, kinds: np.ndarray | None = None, recency: float = 0.0
    ) -> "Spread":
        """Merge in x, [..., F], where it is valid, [...] or [..., F].

        Features of one of the `kinds`, [F], share their statistics. A kind is known by the number
        of its first feature. A row's weight grows as its place in the run to the power `recency`.
        """
        x = x.reshape(-1, x.shape[-1])
        valid = jnp.broadcast_to(valid.reshape(len(x), -1), x.shape)

        def pooled(each: jax.Array, reduce: Callable[..., jax.Array]) -> jax.Array:
            return each if kinds is None else reduce(each, kinds, len(kinds))[kinds]

        def total(rows: jax.Array) -> jax.Array:
            return pooled(jnp.where(valid, rows, 0.0).sum(0), jax.ops.segment_sum)

        added = total(jnp.ones_like(x))
        earliest = jnp.take_along_axis(x, valid.argmax(0)[None], 0)[0]
        earliest = earliest if kinds is None else earliest[kinds]
        first = jnp.where((self.count == 0) & (added > 0), earliest, self.first)
        x = jnp.where(valid, x - first[None], 0.0)
        unit = pooled(jnp.abs(x).max(0), jax.ops.segment_max)
        unit = jnp.maximum(unit, jnp.maximum(jnp.abs(self.shift), self.std))
        factor = reciprocal(unit)
        x, before, spread = x * factor[None], self.shift * factor, self.std * factor
        mean = total(x) / jnp.maximum(added, 1)
        variance = total((x - mean[None]) ** 2) / jnp.maximum(added, 1)
        weight = (1 + recency) * added * (self.count < _FROZEN)
        share, step = weight / jnp.maximum(self.count + weight, 1), mean - before
        variance = (1 - share) * (spread**2 + share * step**2) + share * variance
        std = jnp.where(share > 0, unit * jnp.sqrt(variance), self.std)
        return Spread(self.count + added, first, self.shift + unit * share * step, std)


def reciprocal(size: jax.Array) -> jax.Array:
    """Zero for a size of zero."""
    return jnp.where(size > 0, 1 / jnp.where(size > 0, size, 1), 0)


def root_mean_square(x: jax.Array, where: Array = None) -> jax.Array:
    """Zero if there is nothing to average. No square overflows or vanishes."""
    where = jnp.ones(x.shape, bool) if where is None else where
    unit = jnp.where(where, jnp.abs(x), 0).max()
    return unit * jnp.sqrt(masked_mean((x * reciprocal(unit)) ** 2, where))
