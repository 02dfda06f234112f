"""The reward statistics that a run keeps if it began in format 1 or 2."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms.rewards import By, Paid, Scale, Uncentered
from covey.experience import Array
from covey.networks.statistics import Moments
from covey.networks.support import LIMIT
from covey.spec import Spec


class OfRewards(Moments, Uncentered):
    size: float = eqx.field(static=True)

    @property
    def factor(self) -> Array:
        size = jnp.sqrt(self.variance + self.mean**2)[0]
        return self.size / jnp.where(size > 0, size, 1)

    def moved(self, paid: Paid, running: Array, gamma: Any) -> tuple[Any, Array]:
        return self.including(paid.reward[..., None], paid.counted), running


class OfReturns(Moments, Uncentered):
    applies: bool = eqx.field(static=True)

    @property
    def factor(self) -> Array:
        return 1 / self.std[0] if self.applies else 1.0

    def moved(self, paid: Paid, running: Array, gamma: Any) -> tuple[Any, Array]:
        running, sums = _sums(paid, running, gamma, through=False)
        return self.including(sums[..., None], paid.counted), running

    def of_rollout(self, paid: Paid, running: Array, gamma: Any) -> jax.Array:
        reward = paid.rollout.reward
        return jnp.clip(reward / self.std[0], -10, 10) if self.applies else reward


class OfSupport(Uncentered):
    moments: Moments
    largest: Array
    horizon: float = eqx.field(static=True)

    @property
    def factor(self) -> Array:
        size = jnp.maximum(jnp.sqrt(self.moments.variance[0]), self.largest / LIMIT)
        return 1 / jnp.where(size > 0, size, 1)

    def moved(self, paid: Paid, running: Array, gamma: Any) -> tuple[Any, Array]:
        running, sums = _sums(paid, running, gamma, through=True)
        size = jnp.maximum(jnp.abs(sums), self.horizon * jnp.abs(paid.reward))
        largest = jnp.maximum(self.largest, jnp.where(paid.counted, size, 0).max())
        moments = self.moments.including(sums[..., None], paid.counted)
        return replace(self, moments=moments, largest=largest), running


def first_scale(
    spec: Spec, envs: int, by: By, applies: bool, size: float, goal_horizon: float
) -> tuple[Scale, Array]:
    first, running = Moments.create(1), np.zeros((envs, *spec.reward_shape), np.float32)
    if by == "return":
        return OfReturns(first.count, first.mean, first.variance, applies), running
    if by == "support":
        return OfSupport(first, np.array(goal_horizon, np.float32), goal_horizon), running
    return OfRewards(
        first.count, first.mean, first.variance, size
    ) if applies else Uncentered(), None


def _sums(paid: Paid, running: Array, gamma: Any, through: bool) -> tuple[jax.Array, jax.Array]:
    running, env = jnp.asarray(running), paid.rollout.env
    after, sums = paid.sums(paid.reward, running[env].reshape(len(env), -1), gamma, through)
    return running.at[env].set(after.reshape(running[env].shape)), sums
