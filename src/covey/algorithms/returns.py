"""Returns and advantages over a rollout, with its episode boundaries handled here."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from covey.experience import Rollout

Pair = tuple[jax.Array, jax.Array]


def gae(rollout: Rollout, value: jax.Array, gamma: float | jax.Array, lambda_: float) -> jax.Array:
    """Generalised advantage estimates (Schulman et al. 2016, equation 16).

    Takes the value of every row, [T+1, B]. Gives [T, B], with zero in the invalid rows.
    """
    delta = rollout.reward + gamma * _next_value(rollout, value) - value[:-1]
    return _traced(delta, gamma * lambda_, rollout.valid)


def gae_by_turns(
    rollout: Rollout, waiting: jax.Array, value: jax.Array, gamma: Any, lambda_: Any
) -> Pair:
    """As `gae`, for an agent whose transition runs from one of its turns to the next.

    `waiting` marks the rows between them, [T+1, B]. Also gives the rows that have an
    estimate: a turn has none if the rollout, or a time limit, ends before the next.
    """

    def earlier(later: tuple[Any, ...], row: tuple[jax.Array, ...]) -> tuple[Any, Pair]:
        (worth, trace, known), (reward, v_t, valid, waits, is_known, lambda_t) = later, row
        # Both go back through the rows of waiting, gathering their rewards on the way.
        worth, trace = reward + gamma * worth, gamma * trace
        counts = valid & known
        advantage = jnp.where(counts, worth - v_t + lambda_t * trace, 0.0)
        passed, own = (worth, trace, known), (v_t, advantage, is_known)
        return tuple(map(jnp.where, [waits] * 3, passed, own)), (advantage, counts)

    value = jnp.where(rollout.terminal | waiting, 0.0, value)
    waits = waiting[:-1] & ~rollout.first[1:]  # an episode's final row passes nothing on
    lambda_ = jnp.broadcast_to(lambda_, waits.shape)
    rows = (rollout.reward, value[:-1], rollout.valid, waits, ~waiting[:-1], lambda_)
    start = (value[-1], jnp.zeros_like(value[-1]), ~waiting[-1])
    return jax.lax.scan(earlier, start, rows, reverse=True)[1]


def vtrace(
    rollout: Rollout,
    value: jax.Array,
    log_ratio: jax.Array,
    gamma: float | jax.Array,
    *,
    lambda_: float = 1.0,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
    advantage_clip: float = 1.0,
) -> Pair:
    """V-trace targets and advantages (Espeholt et al. 2018, equation 1 and section 4.2).

    Takes the value of every row, [T+1, B], and log π/μ of every action, [T, B]. Gives two of
    [T, B], with zero in the invalid rows.
    """
    valid, v_t = rollout.valid, value[:-1]
    rho, c, weight = (
        jnp.exp(jnp.minimum(log_ratio, math.log(clip)))
        for clip in (rho_clip, trace_clip, advantage_clip)
    )
    delta = rollout.reward + gamma * _next_value(rollout, value) - v_t
    correction = _traced(rho * delta, gamma * lambda_ * c, valid)  # v_s − V(x_s)
    correction_next = jnp.concatenate([correction[1:], jnp.zeros_like(correction[:1])])
    advantage = weight * (delta + gamma * correction_next)
    return jnp.where(valid, v_t + correction, 0.0), jnp.where(valid, advantage, 0.0)


def n_step(rollout: Rollout, value: jax.Array, gamma: float, n: int) -> jax.Array:
    """Up to n discounted rewards and then a value, stopping at an episode's or the rollout's end.

    Takes the value of every row, [T+1, B]. Gives [T, B].
    """
    v_next = _next_value(rollout, value)
    total = rollout.reward + gamma * v_next
    for _ in range(n - 1):
        later = jnp.concatenate([total[1:], v_next[-1:]])
        total = rollout.reward + gamma * jnp.where(rollout.last[1:], v_next, later)
    return total


def discounted_while(
    reward: jax.Array, paid: jax.Array, carried: jax.Array, gamma: Any, restarts: jax.Array
) -> Pair:
    """The running sum `gamma * sum + reward` over the rows that are `paid`.

    Takes the sums before row 0. Gives the sums after the last row, and after each. Any other row
    begins a sum anew if it `restarts`.
    """

    def later(total: jax.Array, row: tuple[jax.Array, ...]) -> Pair:
        reward_t, paid_t, restarts_t = row
        total = jnp.where(paid_t, gamma * total + reward_t, jnp.where(restarts_t, 0.0, total))
        return total, total

    return jax.lax.scan(later, carried, (reward, paid, restarts))


def _next_value(rollout: Rollout, value: jax.Array) -> jax.Array:
    if value.shape != rollout.last.shape:
        raise ValueError(f"values have shape {value.shape}, but rows {rollout.last.shape}")
    return jnp.where(rollout.terminal[1:], 0.0, value[1:])


def _traced(delta: jax.Array, decay: float | jax.Array, valid: jax.Array) -> jax.Array:
    """x[t] = delta[t] + decay[t] × x[t+1], within each episode."""

    def earlier(x_next: jax.Array, row: tuple[jax.Array, ...]) -> Pair:
        delta_t, decay_t, valid_t = row
        # The zero in an episode's final row keeps the next episode out of this one's sum.
        x_t = jnp.where(valid_t, delta_t + decay_t * x_next, 0.0)
        return x_t, x_t

    rows = (delta, jnp.broadcast_to(decay, delta.shape), valid)
    return jax.lax.scan(earlier, jnp.zeros_like(delta[0]), rows, reverse=True)[1]
