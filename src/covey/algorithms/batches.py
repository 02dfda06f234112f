"""From the replay buffer's data to the minibatch that an off-policy loss sees."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from covey.algorithms.protocol import Metrics
from covey.algorithms.rewards import REWARD_SIZE, Scale
from covey.experience import Action, Array, Sequences, Transitions
from covey.networks.encoder import Encoder, without
from covey.networks.statistics import Moments
from covey.networks.torso import Torso

Tree = TypeVar("Tree")


class Batch(NamedTuple):
    """N transitions of k ≤ n steps, whether the policy is recurrent or not."""

    features: jax.Array  # [N, F]
    mask: Array  # [N, options], the legal ones; None if there is no action mask
    action: Action  # [N, A]
    reward: jax.Array  # [N], the discounted sum of the k rewards, scaled
    discount: jax.Array  # [N], γ^k, or zero if the episode terminated
    next_features: jax.Array  # [N, F], k steps later
    next_mask: Array
    weight: jax.Array  # [N], of each TD error; zero for a sequence's row that is no transition

    def mean(self, x: jax.Array) -> jax.Array:
        """Of a value for each row, [N], leaving out those that are no transitions."""
        return x.mean(where=self.weight > 0)


def encoded(data: Any, encoder: Encoder, reward_factor: float | jax.Array = 1.0) -> Any:
    """`Transitions` or `Sequences` as rows for `prepare`: with inputs, and scaled rewards."""
    inputs, data = encoder(data.observation), data._replace(reward=data.reward * reward_factor)
    if isinstance(data, Transitions):
        data = data._replace(next_observation=encoder(data.next_observation))  # type: ignore[arg-type]
    else:  # a termination's observation is unchecked, and here it would pass through the GRU
        inputs = without(inputs, data.terminal)
    return data._replace(observation=inputs)


def batch_of(rows: Any, torso: Torso) -> Batch:
    """Pass a minibatch of `encoded` rows through a torso. Call it inside a loss to train that."""
    inputs = rows.observation
    if not isinstance(rows, Sequences):
        now, later = ((torso(each), each.mask) for each in (inputs, rows.next_observation))
        return Batch(*now, rows.action, rows.reward, rows.discount, *later, rows.weight)
    now, later = paired(rows, (unrolled(rows, inputs, torso), inputs.mask))
    batch = Batch._make([*now, rows.action, rows.reward, rows.discount, *later, rows.weight])
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)


def unrolled(rows: Sequences, inputs: Any, torso: Any) -> jax.Array:
    """The features of sequences with these inputs, [N, L+1, F]."""
    by_time, first = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, rows.first))
    return torso.unroll(by_time, first, rows.hidden_state)[0].swapaxes(0, 1)


def paired(rows: Sequences, seen: Tree) -> tuple[Tree, Tree]:
    """From arrays for each row, [N, L+1, ...], to those where each transition begins and ends."""

    def at_end(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, jnp.expand_dims(rows.next_row, range(2, x.ndim)), 1)

    return jax.tree.map(lambda x: x[:, :-1], seen), jax.tree.map(at_end, seen)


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
