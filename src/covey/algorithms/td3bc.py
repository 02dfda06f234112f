"""TD3+BC (Fujimoto and Gu 2021), with ReBRAC's normalised critics (Tarasov et al. 2023)."""

from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from pydantic import Field

from covey.algorithms.offline import Model, Offline, Rows
from covey.algorithms.protocol import Metrics
from covey.errors import UsageError
from covey.networks.statistics import reciprocal
from covey.options import Mark, Positive
from covey.spec import Spec

_LEAST_SPREAD = 1e-3  # of half an action's range


class TD3BC(Offline):
    """TD3+BC: climb the critics, but stay near the actions of the dataset of --dataset."""

    alpha: Annotated[
        Positive,
        Field(description="about how far it strays, in the logged actions' spread in like states"),
        Mark.TRACED,
    ] = 1.5

    def fitted(self, spec: Spec) -> Self:
        if spec.action.choices or not (spec.action.continuous and spec.action.continuous.bounded):
            raise UsageError("TD3BC needs continuous actions with bounds. Use iql.")
        return super().fitted(spec)

    def helper_size(self, spec: Spec) -> int:
        """It is a clone, whose errors show how much the logged actions vary."""
        return spec.action.size

    def loss(self, model: Model, rows: Rows, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Equation 5, with distances in that spread, and Q in the spread of the advantages.

        The critics know nothing further out, so the narrower the logs, the less the policy strays.
        """
        fixed = jax.lax.stop_gradient
        now, later = model.torso(rows.now), model.torso(rows.later)
        variance = ((jnp.tanh(model.helper(fixed(now))) - rows.action) ** 2).mean(0, keepdims=True)
        spread = fixed(jnp.sqrt(variance) + _LEAST_SPREAD)
        noise = 0.5 * spread * jax.random.normal(key, rows.action.shape).clip(-2.5, 2.5)
        following: Any = model.actor(later).greedy()
        following = (following + noise).clip(-1, 1)
        target = rows.reward + rows.discount * model.targets(later, following).min(0)
        q = model.critics(now, rows.action)
        critic_loss = ((q - fixed(target)[None]) ** 2).mean()
        action = model.actor(fixed(now)).greedy()
        own = fixed(model.critics)(fixed(now), action)[0]
        weight = fixed(self.alpha * reciprocal((q[0] - own).std()))
        distance = (((action - rows.action) / spread) ** 2).mean() / 2
        policy_loss = distance - weight * own.mean()
        metrics = {"policy_loss": policy_loss, "td_error": jnp.sqrt(critic_loss), "q": q.mean()}
        return critic_loss + policy_loss + jnp.log(variance + _LEAST_SPREAD**2).mean(), metrics
