"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from covey.algorithms import on_policy, returns
from covey.algorithms.agents import State
from covey.algorithms.batches import sequences_of
from covey.algorithms.on_policy import Model, OnPolicyOptions
from covey.algorithms.protocol import Metrics, Progress, is_zero
from covey.experience import Action, OnPolicy, Rollout, Sequences, Signals
from covey.networks.distributions import Distribution
from covey.networks.encoder import Inputs, without
from covey.networks.perception import Features, features_of, unrolled
from covey.networks.policies import PolicyNetwork, SamplingHead
from covey.networks.statistics import explained_variance, masked_mean
from covey.networks.torso import HiddenState
from covey.options import Fraction, Mark, NonNegative, Positive, Whole

LONGEST_SEQUENCE = 32  # steps that a recurrent policy's gradient reaches back

GaeLambda = Annotated[
    Fraction | Literal["auto"],
    Field(description="λ of the advantage estimate; auto is 0.8, or 0.95 in an episodic task"),
    Mark.TRACED,
]


class Targets(NamedTuple):
    """What PPO's losses compare the networks with: [T, B] when made, and then a minibatch's."""

    action: Action  # [..., A]
    log_prob: jax.Array  # under the policy that acted
    advantage: jax.Array  # by GAE, of the scaled rewards; `policy_loss` standardises it
    value: jax.Array  # the critic's target, which is that advantage plus its earlier estimate
    valid: jax.Array  # the rows that are transitions
    signals: Signals = {}  # each step's own, with any that `make_targets` adds


class Rows(NamedTuple):
    """Each array is [N, L, ...]: sequences of L steps, where L is 1 unless it is recurrent."""

    inputs: Inputs
    first: jax.Array
    hidden_state: HiddenState  # before each step, of the policy that acted
    targets: Any  # a team has one for each group, [N, L, agents, ...]
    windows: Sequences | None = None  # for an auxiliary loss


class PPO(OnPolicyOptions):
    """Proximal policy optimisation: on-policy, for any action space; best on a fast simulator."""

    default_rules: ClassVar[str] = "ppo"
    takes_limits: ClassVar[bool] = True

    gae_lambda: GaeLambda = 0.95
    clip: Annotated[
        Positive, Field(description="how far a probability ratio may leave 1"), Mark.TRACED
    ] = 0.2
    early_entropy_bonus: Annotated[
        NonNegative,
        Field(description="first weight of the entropy per action dimension"),
        Mark.TRACED,
    ] = 0.0
    early_entropy_steps: Annotated[
        Whole, Field(ge=1, description="steps over which --early-entropy-bonus falls to 0")
    ] = 400_000

    def data(self) -> OnPolicy:
        longest = min(LONGEST_SEQUENCE, self.batch_size) if self.recurrent else 1
        length = max(n for n in range(1, longest + 1) if self.rollout_length % n == 0)
        return OnPolicy(self.epochs, self.batch_size, sequence=length)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return PolicyNetwork(model.encoder, model.torso, SamplingHead(model.actor))

    def advantages(self, rollout: Rollout, value: jax.Array, progress: Progress) -> returns.Pair:
        """Equation 11, from each row's value, [T+1, B]. Also gives the rows that have one."""
        assert not isinstance(self.gae_lambda, str)  # `prepare` has put a number there
        return returns.gae(rollout, value, self.discount(progress), self.gae_lambda), rollout.valid

    def make_targets(
        self, model: Model, features: Features, rollout: Rollout, progress: Progress
    ) -> Targets:
        """From one agent's features, [T+1, B, ...], and its rollout, whose rewards are scaled."""
        value = model.critic(features.critic)[..., 0]
        advantage, valid = self.advantages(rollout, value, progress)
        action, signals = without((rollout.action, rollout.signals), ~valid)
        # This model is the one that acted, so the actors need not compute log-probabilities.
        policy = model.actor(*jax.tree.map(lambda x: x[:-1], (features.actor, features.mask)))
        target = jnp.where(valid, advantage + value[:-1], 0)
        return Targets(action, policy.log_prob(action), advantage, target, valid, signals)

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
        """Half the squared error of the critic's estimates."""
        return 0.5 * masked_mean((value - targets.value) ** 2, targets.valid)

    def loss(
        self, model: Model, features: Features, targets: Targets, progress: Progress
    ) -> tuple[jax.Array, Metrics]:
        """Equation 9, for one agent's minibatch."""
        loss, metrics = self.policy_loss(model.actor(features.actor, features.mask), targets)
        value = model.critic(features.critic)[..., 0]
        loss += (value_loss := self.value_loss(value, targets))
        if not is_zero(self.early_entropy_bonus):
            left = 1 - on_policy.share_done(progress, self.early_entropy_steps)
            # The more dimensions share an advantage, the less each resists the bonus.
            dimensions = model.actor.action.size
            loss -= self.early_entropy_bonus * left * metrics.get("entropy", 0.0) / dimensions
        explained = explained_variance(value, targets.value, targets.valid)
        return loss, metrics | {"value_loss": value_loss, "explained_variance": explained}

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        if isinstance(self.gae_lambda, str):
            lambda_ = jnp.where(state.model.reward_moments.is_episodic, 0.95, 0.8)
            self = self.model_copy(update={"gae_lambda": lambda_})
        (inputs, rollout), length = self._encoded(state, rollout), self.data().sequence
        features, hidden_state = unrolled(state.model.torso, inputs, rollout.first, rollout.memory)
        targets = self._all_targets(state, features, rollout, progress)
        steps = len(rollout.reward)
        rows = Rows(without(inputs, rollout.last), rollout.first, hidden_state, targets)
        rows = jax.tree.map(lambda x: on_policy.as_sequences(x[:steps], length), rows)
        if not self._has_auxiliary_loss:
            return rows
        gamma = self.discount(progress)
        return rows._replace(windows=sequences_of(rollout, inputs, hidden_state, length, gamma))

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        def loss(model: Model) -> tuple[jax.Array, Metrics]:
            if rows.hidden_state is None:
                inputs, targets = jax.tree.map(lambda x: x[:, 0], (rows.inputs, rows.targets))
                return self._total_loss(model, features_of(model.torso, inputs), targets, progress)
            inputs, first, before, targets = jax.tree.map(lambda x: x.swapaxes(0, 1), rows[:4])
            features, _ = unrolled(model.torso, inputs, first, before[0])
            return self._total_loss(model, features, targets, progress)

        return self._gradient_step(state, loss, rows.windows, progress)

    # A team maps these two over its agents.

    def _all_targets(
        self, state: State, features: Features, rollout: Rollout, progress: Progress
    ) -> Any:
        return self.make_targets(state.model, features, rollout, progress)

    def _total_loss(
        self, model: Model, features: Features, targets: Any, progress: Progress
    ) -> tuple[jax.Array, Metrics]:
        return self.loss(model, features, targets, progress)
