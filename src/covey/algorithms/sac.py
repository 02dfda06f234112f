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

from covey.algorithms import off_policy
from covey.algorithms.off_policy import CriticOptions, Rows, critics_step, every, toward
from covey.algorithms.protocol import Metrics, Progress
from covey.errors import UsageError
from covey.networks.critics import Critics
from covey.networks.distributions import squashed
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import PolicyNetwork, SquashedHead
from covey.networks.statistics import Moments
from covey.networks.torso import Torso
from covey.options import Positive, Steps, Whole
from covey.rollout import Array, Observation, Rollout, Transitions
from covey.spec import Spec

_ENTROPY_STEPS = 500_000


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Moments | None
    torso: Torso
    actor: MLP
    critics: Critics
    targets: Critics
    log_alpha: Array


class State(eqx.Module):
    model: Model
    actor_adam: AdamState
    critic_adam: AdamState
    alpha_adam: AdamState


class SAC(CriticOptions):
    """Soft actor-critic: bounded continuous actions; the first choice for a slow simulator."""

    actor_objective: Annotated[
        Literal["min", "mean"], Field(description="which of the critics' values the actor raises")
    ] = "min"
    target_every: Annotated[
        Steps | None,
        Field(description="environment steps between target moves; by default every gradient step"),
    ] = None
    alpha: Annotated[Positive, Field(description="the temperature, or its first value")] = 0.05
    learn_alpha: Annotated[bool, Field(description="tune α toward --target-entropy")] = True
    alpha_learning_rate: Annotated[
        Positive | None, Field(description="the step size of log α; by default as --learning-rate")
    ] = None
    target_entropy: Annotated[
        float | Literal["auto"], Field(description="auto is minus the action's size")
    ] = "auto"
    entropy_steps: Annotated[
        Annotated[Whole, Field(ge=0)] | None,
        Field(description="steps over which the target moves there from 0; with auto, 500,000"),
    ] = None

    def fitted(self, spec: Spec) -> Self:
        self = off_policy.suited(self, spec)
        chosen = off_policy.defaults(self, spec)
        auto = self.target_entropy == "auto"
        if self.learn_alpha:
            chosen["alpha_learning_rate"] = self.alpha_learning_rate or self.learning_rate
            chosen["target_entropy"] = -float(spec.action.size) if auto else self.target_entropy
            if self.entropy_steps is None:
                chosen["entropy_steps"] = _ENTROPY_STEPS if auto else 0
        elif self.alpha_learning_rate or self.entropy_steps or not auto:
            raise UsageError(
                "--alpha-learning-rate, --target-entropy and --entropy-steps do not apply with"
                " --no-learn-alpha."
            )
        return self.model_copy(update=chosen)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder, torso, actor, critics = off_policy.networks(self, spec, 2 * spec.action.size, rng)
        log_alpha = np.array(math.log(self.alpha), np.float32)
        moments = off_policy.reward_moments(self)
        model = Model(encoder, moments, torso, actor, critics, critics, log_alpha)
        return State(model, adam_state(actor), adam_state((critics, torso)), adam_state(log_alpha))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        head = SquashedHead(model.actor, progress.warming_up)
        return PolicyNetwork(model.encoder, model.torso, head)

    def prepare(self, state: State, batch: Transitions, progress: Progress) -> Rows:
        return off_policy.encoded(state.model, batch, self.reward_scale)

    def target(self, model: Model, rows: Rows, noise: jax.Array) -> jax.Array:
        """Equation 5's target, with the soft value of equation 3 and the least of the critics."""
        features = model.torso(rows.next_inputs)
        action, log_prob = squashed(model.actor(features), noise)
        q_next = model.targets(features, action).min(0)
        return rows.reward + rows.discount * (q_next - self._alpha(model) * log_prob)

    def actor_loss(
        self, actor: MLP, model: Model, features: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Equation 9, and the policy's entropy."""
        action, log_prob = squashed(actor(features), noise)
        each = model.critics(features, action)
        q = each.min(0) if self.actor_objective == "min" else each.mean(0)
        return (self._alpha(model) * log_prob - q).mean(), -log_prob.mean()

    def wanted_entropy(self, progress: Progress) -> float | jax.Array:
        """The target, after a start at 0. A short run reaches it by its end.

        A policy that is narrow from the start keeps the first gait that works; one that stays
        wide never refines it.
        """
        assert self.target_entropy != "auto"
        if not self.entropy_steps:
            return self.target_entropy
        done = jnp.clip(progress.steps / float(self.entropy_steps), progress.fraction, 1)
        return done * self.target_entropy

    def alpha_loss(self, log_alpha: jax.Array, entropy: jax.Array, progress: Progress) -> jax.Array:
        """Equation 18, in log α so that α stays positive."""
        return log_alpha * (entropy - self.wanted_entropy(progress))

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        decay = progress.decayed(1.0, self.learning_rate_floor)
        next_noise, noise = jax.random.normal(key, (2, *rows.action.shape), jnp.float32)

        features, target = (
            state.model.torso(rows.inputs),
            self.target(state.model, rows, next_noise),
        )
        model, adam, metrics = critics_step(
            state.model, state.critic_adam, rows, target, decay * self.critic_learning_rate
        )
        targets, _ = every(
            self.in_updates(self.target_every) if self.target_every else 1,
            adam.count,
            lambda targets: (toward(targets, model.critics, self.tau), {}),
            model.targets,
        )
        state, more = every(
            self.policy_delay,
            adam.count,
            lambda state: self._actor_step(state, features, noise, progress),
            replace(state, model=replace(model, targets=targets), critic_adam=adam),
        )
        return state, metrics | more

    def observe(self, state: State, rollout: Rollout) -> State:
        return off_policy.observed(state, rollout)

    def q(self, model: Model, observation: Observation, action: jax.Array) -> jax.Array:
        return off_policy.least_q(model, observation, action, self.reward_scale)

    def _actor_step(
        self, state: State, features: jax.Array, noise: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        (loss, entropy), gradient = jax.value_and_grad(self.actor_loss, has_aux=True)(
            model.actor, model, features, noise
        )
        actor, adam = descend(model.actor, gradient, state.actor_adam, decay * self.learning_rate)
        state = replace(state, model=replace(model, actor=actor), actor_adam=adam)
        metrics = {"policy_loss": loss, "entropy": entropy, "alpha": self._alpha(model)}
        if self.alpha_learning_rate is None:
            return state, metrics
        loss, gradient = jax.value_and_grad(self.alpha_loss)(model.log_alpha, entropy, progress)
        log_alpha, adam = descend(
            model.log_alpha, gradient, state.alpha_adam, decay * self.alpha_learning_rate
        )
        state = replace(state, model=replace(state.model, log_alpha=log_alpha), alpha_adam=adam)
        return state, metrics | {"alpha_loss": loss}

    def _alpha(self, model: Model) -> jax.Array:
        # A fixed temperature is the option's, even in a model that came by `init_from`.
        return jnp.exp(model.log_alpha) if self.learn_alpha else jnp.float32(self.alpha)
