"""Returns and advantages over a rollout, with its episode boundaries handled here."""

import jax
import jax.numpy as jnp

from covey.rollout import Rollout

Pair = tuple[jax.Array, jax.Array]


def gae(rollout: Rollout, value: jax.Array, gamma: float | jax.Array, lambda_: float) -> jax.Array:
    """Generalised advantage estimates (Schulman et al. 2016, equation 16).

    Takes the value of every row, [T+1, B]. Gives [T, B], with zero in the invalid rows.
    """
    if value.shape != rollout.last.shape:
        raise ValueError(f"values have shape {value.shape}, but rows {rollout.last.shape}")
    v_t, v_next = value[:-1], jnp.where(rollout.terminal[1:], 0.0, value[1:])
    delta = rollout.reward + gamma * v_next - v_t

    def earlier(advantage_next: jax.Array, row: Pair) -> Pair:
        delta_t, valid_t = row
        # The zero in an episode's final row keeps the next episode out of this one's sum.
        advantage = jnp.where(valid_t, delta_t + gamma * lambda_ * advantage_next, 0.0)
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(value[0]), (delta, rollout.valid), reverse=True)[1]


def discounted_so_far(rollout: Rollout, carried: jax.Array, gamma: float) -> Pair:
    """Each episode's running sum `gamma * sum + reward`, whose spread gives rewards their scale.

    Takes the sums before row 0, [B]. Gives the sums after the last row, and after each, [T, B].
    """

    def later(total: jax.Array, row: Pair) -> Pair:
        reward_t, valid_t = row
        total = jnp.where(valid_t, gamma * total + reward_t, 0.0)
        return total, total

    return jax.lax.scan(later, carried, (rollout.reward, rollout.valid))
