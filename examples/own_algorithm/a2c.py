"""Advantage actor-critic (Mnih et al. 2016), written outside Covey.

covey train a2c.py:A2C CartPole-v1 --steps 2e5 --entropy-bonus 0.02
"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from pydantic import Field

from covey import parts
from covey.parts import Progress, Rollout, Spec


class Model(eqx.Module):
    encoder: parts.Encoder
    torso: parts.Torso
    actor: parts.DistributionNetwork
    critic: parts.MLP


class State(eqx.Module):
    model: Model
    optimizer: Any


class A2C(parts.Options):
    uses_masks: ClassVar[bool] = True

    envs: int = 16
    rollout_length: int = 8
    gamma: Annotated[float, Field(ge=0, le=1, description="discount per step")] = 0.99
    learning_rate: Annotated[float, Field(gt=0, description="the first learning rate")] = 3e-3
    entropy_bonus: Annotated[float, Field(ge=0, description="weight of the entropy")] = 0.001
    hidden: tuple[int, ...] = (64, 64)

    def fitted(self, spec: Spec) -> Self:
        return self

    def data(self) -> parts.OnPolicy:
        return parts.OnPolicy(epochs=1, batch_size=self.envs * self.rollout_length)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder = parts.Encoder.create(spec, normalize=True)
        torso = parts.Torso.create(encoder, rng)
        sizes = [torso.size, *self.hidden]
        family, std = ("gaussian", 0.5) if spec.action.continuous else ("categorical", None)
        actor = parts.DistributionNetwork.create(sizes, "tanh", family, spec.action, std, rng)
        critic = parts.MLP.create([*sizes, 1], "tanh", rng)
        return State(
            Model(encoder, torso, actor, critic), parts.Optimizer().init((torso, actor, critic))
        )

    def policy(self, state: State, progress: Progress) -> parts.PolicyNetwork:
        model = state.model
        return parts.PolicyNetwork(model.encoder, model.torso, parts.SamplingHead(model.actor))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Any:
        model = state.model
        inputs = model.encoder.of_rollout(rollout)
        value = model.critic(model.torso(inputs))[..., 0]
        advantage = parts.gae(rollout, value, self.gamma, 1.0)
        seen = jax.tree.map(lambda x: x[:-1], inputs)
        rows = seen, rollout.action, advantage, advantage + value[:-1], rollout.valid
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows)  # [T, B] to [N]

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, parts.Metrics]:
        inputs, action, advantage, target, valid = rows

        def loss(networks: Any) -> tuple[jax.Array, parts.Metrics]:
            torso, actor, critic = networks
            features = torso(inputs)
            policy = actor(features, inputs.mask)
            policy_loss = -parts.masked_mean(advantage * policy.log_prob(action), valid)
            value_loss = parts.masked_mean((critic(features)[:, 0] - target) ** 2, valid) / 2
            entropy = parts.masked_mean(policy.entropy(), valid)
            metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
            return policy_loss + value_loss - self.entropy_bonus * entropy, metrics

        model = state.model
        networks = model.torso, model.actor, model.critic
        gradient, metrics = jax.grad(loss, has_aux=True)(networks)
        rate = self.learning_rate * progress.decayed(1.0, 0.1)
        networks, optimizer = parts.Optimizer().apply_gradients(
            networks, gradient, state.optimizer, rate
        )
        return State(Model(model.encoder, *networks), optimizer), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        encoder = state.model.encoder.including(rollout)
        return replace(state, model=replace(state.model, encoder=encoder))
