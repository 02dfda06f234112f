"""Soft actor-critic. Equations are numbered as in Haarnoja et al. 2018, "Soft Actor-Critic
Algorithms and Applications"."""

import math
from dataclasses import replace
from typing import Annotated, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy
from covey.algorithms.off_policy import ReplayOptions, Rows, critics_loss, every, toward
from covey.algorithms.protocol import Metrics, Progress
from covey.errors import UsageError
from covey.networks.critics import Critics
from covey.networks.distributions import squashed
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import SquashedPolicy
from covey.networks.statistics import Moments
from covey.options import Positive
from covey.rollout import Array, Rollout, Transitions
from covey.spec import Spec


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Moments | None
    actor: MLP
    critics: Critics
    targets: Critics
    log_alpha: Array


class State(eqx.Module):
    model: Model
    actor_adam: AdamState
    critic_adam: AdamState
    alpha_adam: AdamState


class SAC(ReplayOptions):
    """Soft actor-critic: bounded continuous actions; the first choice for a slow simulator."""

    critics: off_policy.CriticCount = 2
    critic_hidden: hp.CriticHidden = None
    critic_learning_rate: hp.CriticLearningRate = None
    actor_objective: Annotated[
        Literal["min", "mean"], Field(description="which of the critics' values the actor raises")
    ] = "min"
    policy_delay: off_policy.PolicyDelay = 2
    tau: off_policy.Tau = 0.01
    target_every: off_policy.TargetEvery = 1
    alpha: Annotated[Positive, Field(description="the temperature, or its first value")] = 0.05
    learn_alpha: Annotated[bool, Field(description="tune α toward --target-entropy")] = True
    alpha_learning_rate: Annotated[
        Positive | None, Field(description="the step size of log α; by default as --learning-rate")
    ] = None
    target_entropy: Annotated[
        float | Literal["auto"], Field(description="auto is minus the action's size")
    ] = "auto"

    def fitted(self, spec: Spec) -> Self:
        off_policy.require_bounded("SAC", spec)
        chosen = off_policy.defaults(self, spec)
        if self.learn_alpha:
            chosen["alpha_learning_rate"] = self.alpha_learning_rate or self.learning_rate
            if self.target_entropy == "auto":
                chosen["target_entropy"] = -float(spec.action.size)
        elif self.alpha_learning_rate or self.target_entropy != "auto":
            raise UsageError(
                "--alpha-learning-rate and --target-entropy do not apply with --no-learn-alpha."
            )
        return self.model_copy(update=chosen)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert self.critic_hidden is not None
        encoder, size = (
            Encoder.create(spec.observation, self.normalize_observations),
            spec.action.size,
        )
        sizes = [encoder.size, *self.hidden, 2 * size]
        actor = MLP.create(sizes, self.activation, rng, output_gain=0.01)
        sizes = [encoder.size + size, *self.critic_hidden]
        critics = Critics.create(self.critics, sizes, self.activation, self.layer_norm, rng)
        log_alpha = np.array(math.log(self.alpha), np.float32)
        model = Model(encoder, off_policy.reward_moments(self), actor, critics, critics, log_alpha)
        return State(model, adam_state(actor), adam_state(critics), adam_state(log_alpha))

    def policy(self, state: State, progress: Progress) -> SquashedPolicy:
        return SquashedPolicy(state.model.encoder, state.model.actor, progress.warming_up)

    def prepare(self, state: State, batch: Transitions, progress: Progress) -> Rows:
        return off_policy.encoded(state.model, batch, self.reward_scale)

    def target(self, model: Model, rows: Rows, noise: jax.Array) -> jax.Array:
        """Equation 5's target, with the soft value of equation 3 and the least of the critics."""
        action, log_prob = squashed(model.actor(rows.next_features), noise)
        q_next = model.targets(rows.next_features, action).min(0)
        return rows.reward + rows.discount * (q_next - self._alpha(model) * log_prob)

    def actor_loss(
        self, actor: MLP, model: Model, rows: Rows, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Equation 9, and the policy's entropy."""
        action, log_prob = squashed(actor(rows.features), noise)
        each = model.critics(rows.features, action)
        q = each.min(0) if self.actor_objective == "min" else each.mean(0)
        return (self._alpha(model) * log_prob - q).mean(), -log_prob.mean()

    def alpha_loss(self, log_alpha: jax.Array, entropy: jax.Array) -> jax.Array:
        """Equation 18, in log α so that α stays positive."""
        assert self.target_entropy != "auto"
        return log_alpha * (entropy - self.target_entropy)

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        decay = progress.decayed(1.0, self.learning_rate_floor)
        next_noise, noise = jax.random.normal(key, (2, *rows.action.shape), jnp.float32)

        model = state.model
        target = self.target(model, rows, next_noise)
        gradient, metrics = jax.grad(critics_loss, has_aux=True)(model.critics, rows, target)
        critics, adam = descend(
            model.critics, gradient, state.critic_adam, decay * self.critic_learning_rate
        )
        targets, _ = every(
            self.in_updates(self.target_every),
            adam.count,
            lambda targets: (toward(targets, critics, self.tau), {}),
            model.targets,
        )
        state = replace(
            state, model=replace(model, critics=critics, targets=targets), critic_adam=adam
        )

        state, more = every(
            self.policy_delay, adam.count, lambda s: self._actor_step(s, rows, noise, decay), state
        )
        return state, metrics | more

    def observe(self, state: State, rollout: Rollout) -> State:
        return off_policy.observed(state, rollout)

    def _actor_step(
        self, state: State, rows: Rows, noise: jax.Array, decay: jax.Array
    ) -> tuple[State, Metrics]:
        model = state.model
        (loss, entropy), gradient = jax.value_and_grad(self.actor_loss, has_aux=True)(
            model.actor, model, rows, noise
        )
        actor, adam = descend(model.actor, gradient, state.actor_adam, decay * self.learning_rate)
        state = replace(state, model=replace(model, actor=actor), actor_adam=adam)
        metrics = {"policy_loss": loss, "entropy": entropy, "alpha": self._alpha(model)}
        if self.alpha_learning_rate is None:
            return state, metrics
        loss, gradient = jax.value_and_grad(self.alpha_loss)(model.log_alpha, entropy)
        log_alpha, adam = descend(
            model.log_alpha, gradient, state.alpha_adam, decay * self.alpha_learning_rate
        )
        state = replace(state, model=replace(state.model, log_alpha=log_alpha), alpha_adam=adam)
        return state, metrics | {"alpha_loss": loss}

    def _alpha(self, model: Model) -> jax.Array:
        # A fixed temperature is the option's, even in a model that came by `init_from`.
        return jnp.exp(model.log_alpha) if self.learn_alpha else jnp.float32(self.alpha)
