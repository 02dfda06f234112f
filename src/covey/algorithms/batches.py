"""From the buffer's data to the minibatch that a loss sees, for one agent or for a team."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms.protocol import Metrics
from covey.algorithms.rewards import REWARD_SIZE, Scale
from covey.experience import Action, Array, Rollout, Sequences, Signals, Transitions
from covey.networks.encoder import Inputs, without
from covey.networks.perception import Features, features_of, unrolled
from covey.networks.statistics import Moments
from covey.networks.torso import HiddenState

Tree = TypeVar("Tree")


class Batch(NamedTuple):
    """N transitions of k ≤ n steps, whether the policy is recurrent or not.

    A team's rewards and signals have a last axis of agents, and its actions are a tuple by group.
    """

    now: Features  # [N, ...]
    action: Action  # [N, A]
    reward: jax.Array  # [N], the discounted sum of the k rewards, scaled
    discount: jax.Array  # [N], γ^k, or zero if the episode terminated
    later: Features  # [N, ...], k steps later
    weight: jax.Array  # [N], of each TD error; zero for a row that is no transition
    signals: Signals  # [N], each summed as the rewards are, in its own units
    extras: dict[str, Array]  # [N, ...], what the policy emitted beside the action

    @property
    def features(self) -> jax.Array:
        """`now.actor`."""
        return self.now.actor

    @property
    def next_features(self) -> jax.Array:
        """`later.actor`."""
        return self.later.actor

    @property
    def mask(self) -> Array:
        """`now.mask`."""
        return self.now.mask

    @property
    def next_mask(self) -> Array:
        """`later.mask`."""
        return self.later.mask

    def mean(self, x: jax.Array) -> jax.Array:
        """Of a value for each row, [N], leaving out those that are no transitions."""
        return jnp.where(self.weight > 0, x, 0).sum() / jnp.maximum((self.weight > 0).sum(), 1)


def encoded(data: Any, encoder: Any, reward_factor: float | jax.Array = 1.0) -> Any:
    """`Transitions` or `Sequences` as rows for `prepare`: with `Inputs`, and scaled rewards."""
    inputs, data = encoder(data.observation), data._replace(reward=data.reward * reward_factor)
    if isinstance(data, Transitions):
        data = data._replace(next_observation=encoder(data.next_observation))
    else:  # a termination's observation is unchecked, and here it would pass through the GRU
        inputs = without(inputs, data.terminal)
    return data._replace(observation=inputs)


def sequences_of(
    rollout: Rollout, inputs: Inputs, hidden_state: HiddenState, length: int, gamma: Array
) -> Sequences:
    """A rollout as `encoded` windows of single steps, given the hidden state before each row."""
    starts, valid = np.arange(0, len(rollout.reward), length)[:, None], rollout.valid

    def windows(tree: Any, size: int) -> Any:
        rows = starts + np.arange(size)[None]
        return jax.tree.map(lambda x: jax.lax.collapse(x[rows].swapaxes(1, 2), 0, 2), tree)

    def steps(tree: Any) -> Any:
        return windows(without(tree, ~valid), length)

    weight = windows(valid, length).astype(jnp.float32)
    return Sequences(
        observation=windows(inputs, length + 1),
        action=steps(rollout.action),
        reward=steps(rollout.reward),
        discount=steps(gamma * ~rollout.terminal[1:]),
        next_row=jnp.broadcast_to(1 + jnp.arange(length)[None], weight.shape),
        weight=weight,
        first=windows(rollout.first, length + 1),
        terminal=windows(rollout.terminal, length + 1),
        hidden_state=jax.tree.map(lambda x: x[:, 0], windows(hidden_state, 1)),
        span=weight,
        signals=steps(rollout.signals),
        extras=steps(rollout.extras),
    )


def batch_of(rows: Any, torso: Any) -> Batch:
    """Pass a minibatch of `encoded` rows through a torso. Call it inside a loss to train that."""

    def batch(now: Features, later: Features) -> Batch:
        paid = rows.reward, rows.discount
        return Batch(now, rows.action, *paid, later, rows.weight, rows.signals, rows.extras)

    if isinstance(rows, Transitions):
        both: Any = rows.observation, rows.next_observation
        return batch(*(features_of(torso, inputs) for inputs in both))

    def swapped(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

    def at_end(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, jnp.expand_dims(rows.next_row, range(2, x.ndim)), 1)

    inputs, first = swapped((rows.observation, rows.first))
    seen = swapped(unrolled(torso, inputs, first, rows.hidden_state)[0])
    whole = batch(jax.tree.map(lambda x: x[:, :-1], seen), jax.tree.map(at_end, seen))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), whole)


def reward_factor(
    moments: Moments | Scale | None, reward_scale: float, wanted_size: float = REWARD_SIZE
) -> float | jax.Array:
    """What brings rewards with these running moments to the wanted size, times the scale."""
    if moments is None:
        return reward_scale
    if type(moments) is not Moments:  # a built-in algorithm's, which knows its wanted size
        return reward_scale * cast(Scale, moments).factor
    size = jnp.sqrt(moments.variance + moments.mean**2)[0]
    return reward_scale * wanted_size / jnp.where(size > 0, size, 1)


def every(
    period: int, count: jax.Array, update: Callable[[Tree], tuple[Tree, Metrics]], state: Tree
) -> tuple[Tree, Metrics]:
    """Apply `update` when `count` is a multiple of the period. Otherwise its metrics are NaN."""
    if period == 1:
        return update(state)

    def skip(state: Tree) -> tuple[Tree, Metrics]:
        _, shapes = jax.eval_shape(update, state)
        return state, {
            name: jnp.full(like.shape, jnp.nan, like.dtype) for name, like in shapes.items()
        }

    return jax.lax.cond(count % period == 0, update, skip, state)
