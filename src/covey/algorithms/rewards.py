"""From the environment's rewards to those that are learned from, whatever their unit and origin.

A constant in the reward changes no decision while every episode that terminates has one length, and
then the mean is taken off (Naik et al. 2024). Otherwise the task is *episodic*, and a constant pays
for surviving, or for hurrying.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from covey.algorithms.returns import discounted_while
from covey.errors import UsageError
from covey.experience import Array, Rollout
from covey.networks.statistics import Spread, reciprocal, root_mean_square
from covey.networks.support import LIMIT
from covey.networks.team import Agents
from covey.spec import Spec, Status

# What is brought to a standard size: a reward, the discounted return, or a categorical critic's.
By = Literal["reward", "return", "support"]

REWARD_SIZE = 0.2  # keeps Q within about ±20, which a network reaches in few updates
_RAREST = 10  # no reward is scaled to more than so many times the standard size
_NEVER = np.float32(1e30)
_RECENCY = 3  # the origin follows what the policy of the day earns


class Paid(NamedTuple):
    """A rollout's rewards and ends. A single agent is a team of one."""

    reward: jax.Array  # [T, B, agents]
    counted: jax.Array  # [T, B, agents], the steps of those that learn
    rollout: Rollout
    terminated: jax.Array  # [T, B], the step ended its episode for some agent
    truncated: jax.Array  # [T, B], and was cut off for some agent
    is_whole: Array = True  # every agent was there throughout

    @classmethod
    def of(cls, rollout: Rollout, agents: Agents | None = None) -> Self:
        valid, ended = rollout.valid, rollout.valid & rollout.last[1:]
        if agents is None:
            ends = valid & rollout.terminal[1:], ended & ~rollout.terminal[1:]
            return cls(rollout.reward[..., None], valid[..., None], rollout, *ends)
        playing, status = agents.acting | agents.waiting, agents.status[1:]
        counted = (playing & agents.learns)[:-1] & valid[..., None]
        terminated = (status == Status.TERMINATED) | (status == Status.ABSENT)
        ends = ended & terminated.any(-1), ended & ~terminated.all(-1)
        return cls(rollout.reward, counted, rollout, *ends, (playing[:-1].all(-1) | ~valid).all())

    def sums(self, reward: jax.Array, before: jax.Array, gamma: Any, through: bool) -> Any:
        """`discounted_while`, within each episode or else `through` its time limit."""
        return discounted_while(reward, self.counted, before, gamma, self.restarts(through))

    def restarts(self, through: bool) -> jax.Array:
        rollout = self.rollout
        ends = rollout.terminal if through else rollout.last & ~rollout.paused
        return ends[:-1, :, None] | (rollout.valid[..., None] & ~self.counted)


class Scale(Protocol):
    """A reward r is learned from as (r − origin) × factor."""

    @property
    def origin(self) -> Array:
        """For each agent, if there are several."""

    @property
    def factor(self) -> Array: ...

    @property
    def is_episodic(self) -> Array:
        """Whether an episode has been seen to terminate sooner than another ended."""

    def value(self, gamma: float) -> Array:
        """That of being paid the origin at every step of an episode."""

    def moved(self, paid: Paid, running: Array, gamma: Any) -> tuple[Any, Array]:
        """After a rollout, with what the next one needs to know of each environment's episode."""

    def of_rollout(self, paid: Paid, running: Array, gamma: Any) -> jax.Array:
        """Its rewards, for an algorithm that learns from them at once."""

    def of_replay(self, reward: jax.Array, span: jax.Array) -> jax.Array:
        """Discounted sums of rewards, in which the discounts sum to `span`."""


class RewardScale(eqx.Module):
    rewards: Spread  # of each agent
    recent: Spread
    returns: Spread  # the running discounted sums: as they are, and of centred rewards
    largest_return: Array  # of each of those
    low: Array  # each agent's least reward
    high: Array
    shortest: Array  # of the episodes that terminated
    longest: Array  # of all, with a step more for one that was cut off
    by: By = eqx.field(static=True)
    size: float = eqx.field(static=True)
    # Relabelled goals can pay at every step what real ones seldom do. Then this is 1 / (1 − γ).
    goal_horizon: float = eqx.field(static=True)

    @property
    def is_episodic(self) -> Array:
        return self.longest > self.shortest

    @property
    def is_centered(self) -> jax.Array:
        """Not while every step has cost the same, which makes the unvisited states look best."""
        is_toll = ((self.low == self.high) & (self.high < 0)).all() & (not self.goal_horizon)
        return ~jnp.logical_or(self.is_episodic, is_toll)

    @property
    def origin(self) -> jax.Array:
        return jnp.squeeze(self._origins)

    @property
    def factor(self) -> jax.Array:
        rewards, origin, column = self.rewards, self._origins, self.is_centered.astype(int)
        seen = rewards.count > 0
        largest = jnp.where(seen, jnp.maximum(self.high - origin, origin - self.low), 0).max()
        if self.goal_horizon:
            size = largest * (self.goal_horizon / LIMIT if self.by == "support" else 1)
        elif self.by == "reward":
            offset = jnp.where(self.is_centered, 0, rewards.mean)
            size = root_mean_square(jnp.hypot(rewards.std, offset), seen)
        else:
            # Returns that hardly vary would otherwise make a reward that stays far too large.
            mean = jnp.where(self.is_centered, 0, root_mean_square(rewards.mean, seen))
            size = jnp.maximum(jnp.asarray(self.returns.std)[column], mean)
        if self.by == "support":
            size = jnp.maximum(size, jnp.asarray(self.largest_return)[column] / LIMIT)
        return self.size * reciprocal(jnp.maximum(size, largest / _RAREST))

    def value(self, gamma: float) -> jax.Array:
        return self.origin * _discounts(gamma, self.shortest)

    def value_before(self, steps: np.ndarray | None, gamma: float) -> Array:
        """What `value` has too much, once so many steps of an episode have been taken."""
        if not (1 < self.shortest < _NEVER and self.origin):
            return 0.0
        if steps is None:
            raise UsageError(
                f"These episodes all end after {self.shortest:.0f} steps, so a value depends on how"
                " many have been taken. Pass that for each observation, as in steps_taken=[0]."
            )
        return self.value(gamma) - self.origin * _discounts(gamma, self.shortest - steps)

    def moved(self, paid: Paid, running: Array, gamma: Any) -> tuple["RewardScale", jax.Array]:
        """`running`, [envs, agents, 3], has the two sums and the episode's length so far."""
        reward, counted, rollout = paid[:3]
        recent = self.recent.including(reward, counted, recency=_RECENCY)
        every_step = paid._replace(counted=jnp.broadcast_to(rollout.valid[..., None], reward.shape))
        # Values bootstrap through a time limit, so for a support only a termination ends a sum.
        restarts = paid.restarts(through=self.by == "support")
        after, each = discounted_while(
            jnp.stack([reward, recent.centered(reward), jnp.ones_like(reward)], -1),
            jnp.stack([counted, counted, every_step.counted], -1),
            jnp.asarray(running)[rollout.env],
            jnp.array([[[gamma, gamma, 1.0]]], jnp.float32),
            jnp.stack([restarts, restarts, every_step.restarts(through=False)], -1),
        )
        sums, lengths = each[..., :2], each[..., 0, 2]
        shortest = jnp.where(paid.terminated, lengths, _NEVER).min()
        largest = jnp.where(counted[..., None], jnp.abs(sums), 0).max((0, 1, 2))
        self = replace(
            self._spanning(reward, counted),
            rewards=self.rewards.including(reward, counted),
            recent=recent,
            shortest=jnp.minimum(self.shortest, jnp.where(paid.is_whole, shortest, 0)),
            longest=jnp.maximum(self.longest, (lengths + paid.truncated).max()),
            returns=self.returns.including(sums, counted),
            largest_return=jnp.maximum(self.largest_return, largest),
        )
        return self, jnp.asarray(running).at[rollout.env].set(after)

    def of_rollout(self, paid: Paid, running: Array, gamma: Any) -> jax.Array:
        return self.moved(paid, running, gamma)[0]._scaled(paid.rollout.reward, 1.0)

    def of_replay(self, reward: jax.Array, span: jax.Array) -> jax.Array:
        if self.goal_horizon:  # they may pay what no real step has yet
            self = self._spanning(reward.reshape(-1, 1), True)
        return self._scaled(reward, jnp.expand_dims(span, range(jnp.ndim(span), reward.ndim)))

    @property
    def _origins(self) -> jax.Array:
        """A goal that is reached earns 0, so that values are never above that."""
        return jnp.where(self.is_centered, self.high if self.goal_horizon else self.recent.mean, 0)

    def _scaled(self, reward: jax.Array, span: Array) -> jax.Array:
        return (reward - span * jnp.broadcast_to(self.origin, reward.shape)) * self.factor

    def _spanning(self, reward: jax.Array, counted: Array) -> "RewardScale":
        rows, is_new = tuple(range(reward.ndim - 1)), self.rewards.count == 0
        low = jnp.minimum(
            jnp.where(is_new, jnp.inf, self.low), jnp.where(counted, reward, jnp.inf).min(rows)
        )
        high = jnp.maximum(
            jnp.where(is_new, -jnp.inf, self.high), jnp.where(counted, reward, -jnp.inf).max(rows)
        )
        return replace(
            self, low=jnp.where(low <= high, low, 0), high=jnp.where(low <= high, high, 0)
        )


class Uncentered(eqx.Module):
    """A `Scale` that only multiplies, and by itself by 1."""

    @property
    def origin(self) -> Array:
        return 0.0

    @property
    def factor(self) -> Array:
        return 1.0

    @property
    def is_episodic(self) -> Array:
        return False

    def value(self, gamma: float) -> Array:
        return 0.0

    def moved(self, paid: Paid, running: Array, gamma: Any) -> tuple[Any, Array]:
        return self, running

    def of_rollout(self, paid: Paid, running: Array, gamma: Any) -> jax.Array:
        return paid.rollout.reward * self.factor

    def of_replay(self, reward: jax.Array, span: jax.Array) -> jax.Array:
        return reward * self.factor


def _discounts(gamma: float, steps: Array) -> Array:
    """Their sum."""
    return jnp.minimum(steps, 1e6) if gamma == 1 else (1 - gamma**steps) / (1 - gamma)


def first_scale(
    spec: Spec, envs: int, by: By, applies: bool, size: float = 1.0, goal_horizon: float = 0.0
) -> tuple[Scale, Array]:
    """With the first `running`."""
    if spec.format < 3:
        from covey.algorithms import rewards_of_format_2  # which builds on this module

        return rewards_of_format_2.first_scale(spec, envs, by, applies, size, goal_horizon)
    if not applies:
        return Uncentered(), None
    agents = len(spec.agents) or 1
    each, (low, high) = Spread.create(agents), np.zeros((2, agents), np.float32)
    returns, largest = Spread.create(2), np.zeros(2, np.float32)
    shortest, longest = np.array(_NEVER), np.zeros((), np.float32)
    scale = RewardScale(
        each, each, returns, largest, low, high, shortest, longest, by, size, goal_horizon
    )
    return scale, np.zeros((envs, agents, 3), np.float32)


def forgotten(state: Any, first: Any) -> Any:
    """An algorithm's state, with the reward statistics of its `first`, for another task."""

    def is_scale(node: Any) -> bool:
        return isinstance(node, RewardScale)

    if not any(map(is_scale, jax.tree.leaves(state, is_scale))):
        return state

    def kept(path: tuple[Any, ...], now: Any, then: Any) -> Any:
        return then if is_scale(now) or path[-1:] == (GetAttrKey("running_return"),) else now

    return jax.tree.map_with_path(kept, state, first, is_leaf=is_scale)
