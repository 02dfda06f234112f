"""Implicit Q-learning (Kostrikov et al. 2022). It never asks what an unlogged action is worth."""

from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from covey.algorithms.offline import Model, Offline, Rows
from covey.algorithms.protocol import Metrics
from covey.networks.statistics import reciprocal
from covey.options import Mark, Positive
from covey.spec import Spec

_MOST_WEIGHT = 100.0


class IQL(Offline):
    """Implicit Q-learning: imitate the better actions of the dataset of --dataset."""

    expectile: Annotated[
        float,
        Field(gt=0, lt=1, description="0.5 values the logged behaviour, and near 1 the best of it"),
        Mark.TRACED,
    ] = 0.8
    beta: Annotated[
        Positive,
        Field(description="how sharply actions are weighted by their advantage, in its own spread"),
        Mark.TRACED,
    ] = 6.0

    def helper_size(self, spec: Spec) -> int:
        """It gives a state's value."""
        return 1

    def loss(self, model: Model, rows: Rows, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Equations 5 to 7. The advantage is divided by its spread, so that β has no unit."""
        fixed = jax.lax.stop_gradient
        now, later = model.torso(rows.now), fixed(model.torso(rows.later))
        advantage = fixed(model.targets(now, rows.action).min(0)) - model.helper(now)[:, 0]
        value_loss = (jnp.abs(self.expectile - (advantage < 0)) * advantage**2).mean()
        q = model.critics(now, rows.action)
        error = q - fixed(rows.reward + rows.discount * model.helper(later)[:, 0])[None]
        exponent = self.beta * advantage * reciprocal(advantage.std())
        weight = fixed(jnp.exp(jnp.minimum(exponent, jnp.log(_MOST_WEIGHT))))
        likelihood = model.actor(fixed(now), rows.now.mask).log_prob(rows.action)
        policy_loss, critic_loss = -(weight * likelihood).mean(), (error**2).mean()
        metrics = {"policy_loss": policy_loss, "td_error": jnp.sqrt(critic_loss), "q": q.mean()}
        return value_loss + critic_loss + policy_loss, metrics
