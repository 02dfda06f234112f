"""TD3 (Fujimoto et al. 2018, algorithm 1), and DDPG (Lillicrap et al. 2016) as a preset of it."""

from dataclasses import replace
from typing import Annotated, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import off_policy
from covey.algorithms.off_policy import CriticOptions, Rows, critics_step, every, toward
from covey.algorithms.protocol import Metrics, Progress
from covey.networks.critics import Critics
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import DeterministicHead, PolicyNetwork
from covey.networks.statistics import Moments
from covey.networks.torso import Torso
from covey.options import NonNegative, Positive
from covey.rollout import Observation, Rollout, Transitions
from covey.spec import Spec

TargetNoise = Annotated[
    NonNegative, Field(description="standard deviation of the noise on the target's action")
]


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Moments | None
    torso: Torso
    actor: MLP
    critics: Critics
    target_actor: MLP
    targets: Critics


class State(eqx.Module):
    model: Model
    actor_adam: AdamState
    critic_adam: AdamState


class TD3(CriticOptions):
    """Twin delayed DDPG: bounded continuous actions, with a deterministic policy."""

    exploration_noise: off_policy.ExplorationNoise = 0.25
    target_noise: TargetNoise = 0.2
    target_noise_clip: Annotated[Positive, Field(description="the bound of that noise")] = 0.5
    saturation_penalty: Annotated[
        NonNegative, Field(description="keeps the actor's tanh from sticking at a bound")
    ] = 0.01

    def fitted(self, spec: Spec) -> Self:
        self = off_policy.suited(self, spec)
        return self.model_copy(update=off_policy.defaults(self, spec))

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder, torso, actor, critics = off_policy.networks(self, spec, spec.action.size, rng)
        moments = off_policy.reward_moments(self)
        model = Model(encoder, moments, torso, actor, critics, actor, critics)
        return State(model, adam_state(actor), adam_state((critics, torso)))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model, std = state.model, np.float32(self.exploration_noise)
        head = DeterministicHead(model.actor, std, progress.warming_up)
        return PolicyNetwork(model.encoder, model.torso, head)

    def prepare(self, state: State, batch: Transitions, progress: Progress) -> Rows:
        return off_policy.encoded(state.model, batch, self.reward_scale)

    def target(self, model: Model, rows: Rows, noise: jax.Array) -> jax.Array:
        """The least of the critics, at an action smoothed by standard normal noise, [N, A]."""
        features = model.torso(rows.next_inputs)
        action = jnp.tanh(model.target_actor(features))
        if self.target_noise:
            bound = self.target_noise_clip
            action = jnp.clip(action + jnp.clip(self.target_noise * noise, -bound, bound), -1, 1)
        return rows.reward + rows.discount * model.targets(features, action).min(0)

    def actor_loss(self, actor: MLP, critics: Critics, features: jax.Array) -> jax.Array:
        """The deterministic policy gradient, through the first critic."""
        output = actor(features)
        q = Critics(critics.members[:1])(features, jnp.tanh(output))
        # Beyond ±2 tanh is nearly flat, and an actor that strays there gets no gradient back.
        excess = jnp.maximum(jnp.abs(output) - 2, 0)
        return -q.mean() + self.saturation_penalty * (excess**2).mean()

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        target = self.target(model, rows, jax.random.normal(key, rows.action.shape, jnp.float32))
        features = model.torso(rows.inputs)
        model, adam, metrics = critics_step(
            model, state.critic_adam, rows, target, decay * self.critic_learning_rate
        )
        state, more = every(
            self.policy_delay,
            adam.count,
            lambda state: self._actor_step(state, features, decay),
            replace(state, model=model, critic_adam=adam),
        )
        return state, metrics | more

    def observe(self, state: State, rollout: Rollout) -> State:
        return off_policy.observed(state, rollout)

    def q(self, model: Model, observation: Observation, action: jax.Array) -> jax.Array:
        return off_policy.least_q(model, observation, action, self.reward_scale)

    def _actor_step(
        self, state: State, features: jax.Array, decay: jax.Array
    ) -> tuple[State, Metrics]:
        """The delayed part: the actor, then both kinds of target."""
        model = state.model
        loss, gradient = jax.value_and_grad(self.actor_loss)(model.actor, model.critics, features)
        actor, adam = descend(model.actor, gradient, state.actor_adam, decay * self.learning_rate)
        model = replace(
            model,
            actor=actor,
            target_actor=toward(model.target_actor, actor, self.tau),
            targets=toward(model.targets, model.critics, self.tau),
        )
        return replace(state, model=model, actor_adam=adam), {"policy_loss": loss}


class DDPG(TD3):
    """Deep deterministic policy gradient: TD3 with one critic, no delay and no target noise."""

    critics: off_policy.CriticCount = 1
    policy_delay: off_policy.PolicyDelay = 1
    tau: off_policy.Tau = 0.01
    exploration_noise: off_policy.ExplorationNoise = 0.15
    target_noise: TargetNoise = 0.0
