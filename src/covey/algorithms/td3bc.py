"""TD3+BC (Fujimoto and Gu 2021), with ReBRAC's normalised critics (Tarasov et al. 2023)."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
from pydantic import Field

from covey.algorithms.offline import Model, Offline, Rows
from covey.algorithms.protocol import Metrics
from covey.errors import UsageError
from covey.networks.statistics import reciprocal
from covey.options import Mark, Positive
from covey.spec import Spec

_TARGET_NOISE, _NOISE_CLIP = 0.2, 0.5


class TD3BC(Offline):
    """TD3+BC: climb the critics, but stay near the actions of the dataset of --dataset."""

    alpha: Annotated[
        Positive, Field(description="the weight of the critics against cloning"), Mark.TRACED
    ] = 1.0

    def fitted(self, spec: Spec) -> Self:
        if spec.action.choices or not (spec.action.continuous and spec.action.continuous.bounded):
            raise UsageError("TD3BC needs continuous actions with bounds. Use iql.")
        return super().fitted(spec)

    def loss(self, model: Model, rows: Rows, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Equation 5. Q is divided by its spread, which a constant in the rewards does not change."""
        fixed = jax.lax.stop_gradient
        now, later = model.torso(rows.now), model.torso(rows.later)
        noise = _TARGET_NOISE * jax.random.normal(key, rows.action.shape)
        following = (model.actor(later).greedy() + noise.clip(-_NOISE_CLIP, _NOISE_CLIP)).clip(
            -1, 1
        )
        target = rows.reward + rows.discount * model.targets(later, following).min(0)
        q = model.critics(now, rows.action)
        critic_loss = ((q - fixed(target)[None]) ** 2).mean()
        action = model.actor(fixed(now)).greedy()
        own = fixed(model.critics)(fixed(now), action)[0]
        weight = fixed(self.alpha * reciprocal(q[0].std()))
        policy_loss = ((action - rows.action) ** 2).mean() - weight * own.mean()
        metrics = {"policy_loss": policy_loss, "td_error": jnp.sqrt(critic_loss), "q": q.mean()}
        return critic_loss + policy_loss, metrics
