"""IMPALA (Espeholt et al. 2018): an actor-critic whose actors act with a slightly old policy."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import on_policy, returns
from covey.algorithms.agents import State
from covey.algorithms.batches import sequences_of
from covey.algorithms.on_policy import Model, OnPolicyOptions
from covey.algorithms.protocol import Metrics, Progress, is_zero
from covey.experience import OnPolicy, Rollout
from covey.networks.encoder import without
from covey.networks.perception import unrolled
from covey.networks.policies import LOG_PROB, PolicyNetwork, SamplingHead
from covey.networks.statistics import explained_variance, masked_mean
from covey.options import Fraction, Mark, Positive


class IMPALA(OnPolicyOptions):
    """IMPALA: any action space, with actors that go on acting while the learner learns."""

    default_rules: ClassVar[str] = "impala"

    envs: hp.Envs = 32
    rollout_length: hp.RolloutLength = 32
    batch_size: hp.BatchSize = 256
    epochs: hp.Epochs = 2
    lag: hp.Lag = 1
    arrival_order: hp.ArrivalOrder = False
    rho_clip: Annotated[Positive, Field(description="ρ̄, which bounds a TD error's weight")] = 1.0
    trace_clip: Annotated[Positive, Field(description="c̄, which bounds the traces")] = 1.0
    advantage_clip: Annotated[
        Positive, Field(description="bounds the weight of the policy gradient")
    ] = 1.0
    vtrace_lambda: Annotated[
        Fraction, Field(description="λ of V-trace; the paper has 1"), Mark.TRACED
    ] = 0.95
    normalize_advantages: Annotated[
        bool, Field(description="standardise the advantages of each batch")
    ] = True

    def data(self) -> OnPolicy:
        return OnPolicy(
            self.epochs, self.batch_size, self.lag, self.rollout_length, self.arrival_order
        )

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return PolicyNetwork(model.encoder, model.torso, SamplingHead(model.actor, records=True))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rollout:
        """A row is one environment's whole rollout, with inputs in place of its observations."""
        inputs: Any
        inputs, rollout = self._encoded(state, rollout)
        action, extras = without((rollout.action, rollout.extras), ~rollout.valid)
        return _transposed(rollout._replace(observation=inputs, action=action, extras=extras))

    def loss(
        self, model: Model, rollout: Rollout, gamma: float | jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The three terms of section 4.2, each averaged over the steps."""
        inputs: Any = rollout.observation
        features, _ = unrolled(model.torso, inputs, rollout.first, rollout.memory)
        value, valid = model.critic(features.critic)[..., 0], rollout.valid
        policy = model.actor(*jax.tree.map(lambda x: x[:-1], (features.actor, features.mask)))
        log_prob = policy.log_prob(rollout.action)
        log_ratio = log_prob - rollout.extras[LOG_PROB]
        target, advantage = returns.vtrace(
            rollout,
            *jax.lax.stop_gradient((value, log_ratio)),
            gamma=gamma,
            lambda_=self.vtrace_lambda,
            rho_clip=self.rho_clip,
            trace_clip=self.trace_clip,
            advantage_clip=self.advantage_clip,
        )
        if self.normalize_advantages:
            advantage = on_policy.standardized(advantage, valid)
        metrics = {
            "policy_loss": -masked_mean(advantage * log_prob, valid),
            "value_loss": 0.5 * masked_mean((value[:-1] - target) ** 2, valid),
            "explained_variance": explained_variance(value[:-1], target, valid),
            "entropy": masked_mean(policy.entropy(), valid),
            "kl": masked_mean(jnp.expm1(jnp.minimum(log_ratio, 20)) - log_ratio, valid),
        }
        loss = metrics["policy_loss"] + metrics["value_loss"]
        return (
            loss if is_zero(self.entropy_bonus) else loss - self.entropy_bonus * metrics["entropy"]
        ), metrics

    def step(
        self, state: State, rows: Rollout, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        rollout, gamma, windows = _transposed(rows), self.discount(progress), None
        if self._has_auxiliary_loss:
            inputs: Any = rollout.observation
            before = jax.tree.map(lambda x: x[None], rollout.memory)
            windows = sequences_of(rollout, inputs, before, len(rollout.reward), gamma)
        return self._gradient_step(state, lambda m: self.loss(m, rollout, gamma), windows, progress)


def _transposed(rollout: Rollout) -> Rollout:
    """Between [T, B, ...] and [B, T, ...]."""
    swapped = jax.tree.map(lambda x: x.swapaxes(0, 1), rollout._replace(env=None, memory=None))
    return swapped._replace(memory=rollout.memory)
