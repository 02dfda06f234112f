"""Proximal policy optimisation (Schulman et al. 2017), with a separate actor and critic."""

from dataclasses import replace
from typing import Annotated, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey import returns
from covey.algorithms import hyperparameters as hp
from covey.algorithms.protocol import Metrics, Progress
from covey.errors import UsageError
from covey.networks.distributions import families
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import DistributionNetwork, StochasticPolicy
from covey.networks.statistics import Moments, masked_mean
from covey.options import Fraction, NonNegative, Options, Positive, Whole
from covey.rollout import Array, Fresh, Rollout
from covey.spec import Continuous, Spec


class Model(eqx.Module):
    encoder: Encoder
    actor: DistributionNetwork
    critic: MLP
    return_moments: Moments


class State(eqx.Module):
    model: Model
    actor_adam: AdamState
    critic_adam: AdamState
    running_return: Array  # [B], the discounted sum so far in each environment


class Rows(NamedTuple):
    features: jax.Array  # [N, F]
    action: jax.Array  # [N, A]
    log_prob: jax.Array  # [N], under the policy that acted
    advantage: jax.Array  # [N]
    value_target: jax.Array  # [N]
    valid: jax.Array  # [N]


class PPO(Options):
    """Proximal policy optimisation: any action space; best when steps are cheap."""

    envs: hp.Envs = 16
    rollout_length: hp.RolloutLength = 128
    batch_size: hp.BatchSize = 128
    epochs: Annotated[Whole, Field(ge=1, le=1000, description="passes over each rollout")] = 10
    gamma: hp.Gamma = 0.995
    horizon_steps: Annotated[
        Whole,
        Field(ge=0, description="steps over which the discount rises from γ⁴ to γ; 0 for none"),
    ] = 120_000
    gae_lambda: Annotated[Fraction, Field(description="λ of the advantage estimate")] = 0.95
    clip: Annotated[Positive, Field(description="how far a probability ratio may leave 1")] = 0.2
    entropy_bonus: Annotated[NonNegative, Field(description="weight of the policy's entropy")] = 0.0
    distribution: Annotated[
        Literal["auto", "beta", "gaussian", "categorical", "bernoulli"],
        Field(description="the policy's family; auto is beta for bounded continuous actions"),
    ] = "auto"
    initial_std: Annotated[
        Positive | None,
        Field(description="a Gaussian policy's first spread, where bounds are ±1; by default 0.5"),
    ] = None
    hidden: hp.Hidden = (64, 64)
    critic_hidden: hp.CriticHidden = None
    activation: hp.Activation = "tanh"
    learning_rate: hp.LearningRate = 1e-3
    critic_learning_rate: hp.CriticLearningRate = None
    learning_rate_floor: hp.LearningRateFloor = 0.05
    max_grad_norm: hp.MaxGradNorm = 0.5
    critic_max_grad_norm: Annotated[
        Positive | None, Field(description="the same for the critic; by default as --max-grad-norm")
    ] = None
    normalize_observations: hp.NormalizeObservations = True
    normalize_rewards: Annotated[
        bool, Field(description="divide rewards by the spread of the discounted return")
    ] = True

    def fitted(self, spec: Spec) -> Self:
        possible = families(spec.action)
        family = possible[0] if self.distribution == "auto" else self.distribution
        if family not in possible:
            unbounded = family == "beta" and isinstance(spec.action, Continuous)
            raise UsageError(
                f"A {family} policy does not fit this action space"
                + (": it needs finite bounds. Bound the space, or use" if unbounded else ". Use")
                + f" --distribution {possible[0]}."
            )
        if family != "gaussian" and self.initial_std is not None:
            raise UsageError("--initial-std applies only with --distribution gaussian.")
        std = (self.initial_std or 0.5) if family == "gaussian" else None
        chosen = {"distribution": family, "initial_std": std}
        return self.model_copy(update=hp.critic_defaults(self.model_dump()) | chosen)

    def data(self) -> Fresh:
        return Fresh(self.epochs, self.batch_size)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert self.distribution != "auto"
        assert self.critic_hidden is not None
        encoder = Encoder.create(spec.observation, self.normalize_observations)
        actor = DistributionNetwork.create(
            [encoder.size, *self.hidden],
            self.activation,
            self.distribution,
            spec.action,
            self.initial_std,
            rng,
        )
        critic = MLP.create([encoder.size, *self.critic_hidden, 1], self.activation, rng)
        model = Model(encoder, actor, critic, Moments.create(1))
        return State(model, adam_state(actor), adam_state(critic), np.zeros(self.envs, np.float32))

    def policy(self, state: State, progress: Progress) -> StochasticPolicy:
        return StochasticPolicy(state.model.encoder, state.model.actor)

    def discount(self, progress: Progress) -> float | jax.Array:
        """γ, after a start with a quarter of its horizon.

        A young policy that sees far ahead learns mostly to avoid an episode's end, and often
        settles for doing nothing. A short run reaches γ by its middle.
        """
        if not self.horizon_steps:
            return self.gamma
        done = jnp.clip(progress.steps / float(self.horizon_steps), 2 * progress.fraction, 1)
        return self.gamma ** (4 ** (1 - done))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        model, valid = state.model, rollout.valid
        features = model.encoder(rollout.observation)
        value = model.critic(features)[..., 0]
        if self.normalize_rewards:
            scaled = jnp.clip(rollout.reward / model.return_moments.std[0], -10, 10)
            rollout = rollout._replace(reward=scaled)
        advantage = returns.gae(rollout, value, self.discount(progress), self.gae_lambda)
        # Masking a loss is not enough: an overflow in a masked row would still spoil the gradient.
        features = jnp.where(valid[..., None], features[:-1], 0)
        action = jnp.where(valid[..., None], rollout.action, 0)
        value_target = jnp.where(valid, advantage + value[:-1], 0)
        # This model is the one that acted, so the actors need not compute log-probabilities.
        log_prob = model.actor(features).log_prob(action)
        rows = Rows(features, action, log_prob, advantage, value_target, valid)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows)

    def actor_loss(self, actor: DistributionNetwork, rows: Rows) -> tuple[jax.Array, Metrics]:
        """The clipped surrogate of equation 7, with the entropy bonus of equation 9."""
        centred = rows.advantage - masked_mean(rows.advantage, rows.valid)
        advantage = centred / (jnp.sqrt(masked_mean(centred**2, rows.valid)) + 1e-8)
        distribution = actor(rows.features)
        log_ratio = distribution.log_prob(rows.action) - rows.log_prob
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        loss = -masked_mean(jnp.minimum(ratio * advantage, clipped * advantage), rows.valid)
        entropy = masked_mean(distribution.entropy(), rows.valid)
        metrics = {
            "policy_loss": loss,
            "entropy": entropy,
            "kl": masked_mean(ratio - 1 - log_ratio, rows.valid),
            "clip_fraction": masked_mean(ratio != clipped, rows.valid),
        }
        return (loss - self.entropy_bonus * entropy if self.entropy_bonus else loss), metrics

    def critic_loss(self, critic: MLP, rows: Rows) -> jax.Array:
        return 0.5 * masked_mean((critic(rows.features)[:, 0] - rows.value_target) ** 2, rows.valid)

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        gradient, metrics = jax.grad(self.actor_loss, has_aux=True)(model.actor, rows)
        actor, actor_adam = descend(
            model.actor, gradient, state.actor_adam, decay * self.learning_rate, self.max_grad_norm
        )
        value_loss, gradient = jax.value_and_grad(self.critic_loss)(model.critic, rows)
        critic, critic_adam = descend(
            model.critic,
            gradient,
            state.critic_adam,
            decay * self.critic_learning_rate,
            self.critic_max_grad_norm,
        )
        model = replace(model, actor=actor, critic=critic)
        state = replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam)
        return state, metrics | {"value_loss": value_loss}

    def observe(self, state: State, rollout: Rollout) -> State:
        running, each = returns.discounted_so_far(rollout, state.running_return, self.gamma)
        model = replace(
            state.model,
            encoder=state.model.encoder.including(rollout),
            return_moments=state.model.return_moments.including(each[..., None], rollout.valid),
        )
        return replace(state, model=model, running_return=running)
