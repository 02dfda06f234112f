"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Annotated, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import on_policy, returns
from covey.algorithms.on_policy import Model, OnPolicyOptions, RecurrentOptions, State
from covey.algorithms.protocol import Metrics, Progress, is_zero
from covey.algorithms.rewards import Paid
from covey.experience import Action, OnPolicy, Rollout
from covey.networks.distributions import Distribution
from covey.networks.encoder import Inputs, without
from covey.networks.policies import PolicyNetwork, SamplingHead
from covey.networks.statistics import masked_mean
from covey.networks.torso import HiddenState
from covey.options import Fraction, NonNegative, Positive, Whole
from covey.spec import Spec

LONGEST_SEQUENCE = 32  # steps that a recurrent policy's gradient reaches back

GaeLambda = Annotated[Fraction, Field(description="λ of the advantage estimate")]
Clip = Annotated[Positive, Field(description="how far a probability ratio may leave 1")]


class Targets(NamedTuple):
    """What PPO's losses compare the networks with."""

    action: Action  # [..., A]
    log_prob: jax.Array  # under the policy that acted
    advantage: jax.Array
    value: jax.Array
    valid: jax.Array


class Rows(NamedTuple):
    """Each array is [N, L, ...]: sequences of L steps, where L is 1 unless it is recurrent."""

    inputs: Inputs
    first: jax.Array
    hidden_state: HiddenState  # before each step, of the policy that acted
    targets: Targets


class PPOLosses(OnPolicyOptions):
    """PPO's two losses, for one agent."""

    gae_lambda: GaeLambda = 0.95
    clip: Clip = 0.2

    def policy_loss(self, policy: Distribution, targets: Targets) -> tuple[jax.Array, Metrics]:
        """Minus the clipped surrogate of equation 7, with the entropy bonus of equation 9."""
        valid, advantage = targets.valid, on_policy.standardized(targets.advantage, targets.valid)
        log_ratio = policy.log_prob(targets.action) - targets.log_prob
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        loss = -masked_mean(jnp.minimum(ratio * advantage, clipped * advantage), valid)
        entropy = masked_mean(policy.entropy(), valid)
        metrics = {
            "policy_loss": loss,
            "entropy": entropy,
            "kl": masked_mean(jnp.expm1(jnp.minimum(log_ratio, 20)) - log_ratio, valid),
            "clip_fraction": masked_mean(ratio != clipped, valid),
        }
        return (
            loss if is_zero(self.entropy_bonus) else loss - self.entropy_bonus * entropy
        ), metrics

    def value_loss(self, value: jax.Array, targets: Targets) -> jax.Array:
        return 0.5 * masked_mean((value - targets.value) ** 2, targets.valid)


def sequence_length(options: RecurrentOptions) -> int:
    longest = min(LONGEST_SEQUENCE, options.batch_size) if options.recurrent else 1
    return max(n for n in range(1, longest + 1) if options.rollout_length % n == 0)


class PPO(PPOLosses, RecurrentOptions):
    """Proximal policy optimisation: on-policy, for any action space; best on a fast simulator."""

    early_entropy_bonus: Annotated[
        NonNegative, Field(description="first weight of the entropy per action dimension")
    ] = 0.0
    early_entropy_steps: Annotated[
        Whole, Field(ge=1, description="steps over which --early-entropy-bonus falls to 0")
    ] = 400_000

    def fitted(self, spec: Spec) -> Self:
        return on_policy.resolve_defaults(self, spec)

    def data(self) -> OnPolicy:
        return OnPolicy(self.epochs, self.batch_size, sequence=sequence_length(self))

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        return on_policy.first_state(self, spec, rng)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return PolicyNetwork(model.encoder, model.torso, SamplingHead(model.actor))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        model, valid = state.model, rollout.valid
        inputs = model.encoder.of_rollout(rollout)
        features, hidden_state = model.torso.unroll(inputs, rollout.first, rollout.memory)
        value = model.critic(features)[..., 0]
        scaled = rollout._replace(
            reward=on_policy.scaled_rewards(state, Paid.of(rollout), self.gamma)
        )
        advantage = returns.gae(scaled, value, self.discount(progress), self.gae_lambda)
        action = on_policy.where_valid(rollout.action, valid)
        # This model is the one that acted, so the actors need not compute log-probabilities.
        log_prob = model.actor(*jax.tree.map(lambda x: x[:-1], (features, inputs.mask))).log_prob(
            action
        )
        targets = Targets(
            action, log_prob, advantage, jnp.where(valid, advantage + value[:-1], 0), valid
        )
        rows = Rows(without(inputs, rollout.last), rollout.first, hidden_state, targets)
        length = self.data().sequence
        return jax.tree.map(lambda x: on_policy.as_sequences(x[: len(valid)], length), rows)

    def loss(self, model: Model, rows: Rows) -> tuple[jax.Array, Metrics]:
        if rows.hidden_state is None:
            rows = jax.tree.map(lambda x: x[:, 0], rows)
            features = model.torso(rows.inputs)
        else:
            rows = jax.tree.map(lambda x: x.swapaxes(0, 1), rows)
            features, _ = model.torso.unroll(rows.inputs, rows.first, rows.hidden_state[0])
        loss, metrics = self.policy_loss(model.actor(features, rows.inputs.mask), rows.targets)
        value_loss = self.value_loss(model.critic(features)[..., 0], rows.targets)
        return loss + value_loss, metrics | {"value_loss": value_loss}

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        def loss(model: Model) -> tuple[jax.Array, Metrics]:
            total, metrics = self.loss(model, rows)
            if not is_zero(self.early_entropy_bonus):
                left = 1 - on_policy.share_done(progress, self.early_entropy_steps)
                # The more dimensions share an advantage, the less each resists the bonus.
                dimensions = model.actor.action.size
                total -= self.early_entropy_bonus * left * metrics.get("entropy", 0.0) / dimensions
            return total, metrics

        return on_policy.gradient_step(self, state, loss, progress)

    def observe(self, state: State, rollout: Rollout) -> State:
        return on_policy.observed(state, rollout, self.gamma)
