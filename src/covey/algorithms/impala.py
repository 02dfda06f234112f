"""IMPALA (Espeholt et al. 2018): an actor-critic whose actors act with a slightly old policy."""

from typing import Annotated, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import on_policy, returns
from covey.algorithms.on_policy import Model, RecurrentOptions, State
from covey.algorithms.protocol import Metrics, Progress, is_zero
from covey.algorithms.rewards import Paid
from covey.experience import Observation, OnPolicy, Rollout
from covey.networks.encoder import Inputs
from covey.networks.policies import LOG_PROB, PolicyNetwork, SamplingHead
from covey.networks.statistics import masked_mean
from covey.options import Fraction, Positive
from covey.spec import Spec


class IMPALA(RecurrentOptions):
    """IMPALA: any action space, with actors that go on acting while the learner learns."""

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
    vtrace_lambda: Annotated[Fraction, Field(description="λ of V-trace; the paper has 1")] = 0.95
    normalize_advantages: Annotated[
        bool, Field(description="standardise the advantages of each batch")
    ] = True

    def fitted(self, spec: Spec) -> Self:
        return on_policy.resolve_defaults(self, spec)

    def data(self) -> OnPolicy:
        return OnPolicy(
            self.epochs, self.batch_size, self.lag, self.rollout_length, self.arrival_order
        )

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        return on_policy.first_state(self, spec, rng)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return PolicyNetwork(model.encoder, model.torso, SamplingHead(model.actor, records=True))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rollout:
        """A row is one environment's whole rollout, with inputs in place of its observations."""
        valid = rollout.valid
        rollout = rollout._replace(
            reward=on_policy.scaled_rewards(state, Paid.of(rollout), self.gamma),
            observation=cast(Observation, state.model.encoder.of_rollout(rollout)),
            action=on_policy.where_valid(rollout.action, valid),
            extras={LOG_PROB: jnp.where(valid, rollout.extras[LOG_PROB], 0)},
        )
        return _transposed(rollout)

    def loss(
        self, model: Model, rollout: Rollout, gamma: float | jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The three terms of section 4.2, each averaged over the steps."""
        inputs, valid = cast(Inputs, rollout.observation), rollout.valid
        features, _ = model.torso.unroll(inputs, rollout.first, rollout.memory)
        value = model.critic(features)[..., 0]
        policy = model.actor(*jax.tree.map(lambda x: x[:-1], (features, inputs.mask)))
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
        rollout, gamma = _transposed(rows), self.discount(progress)
        return on_policy.gradient_step(
            self, state, lambda m: self.loss(m, rollout, gamma), progress
        )

    def observe(self, state: State, rollout: Rollout) -> State:
        return on_policy.observed(state, rollout, self.gamma)


def _transposed(rollout: Rollout) -> Rollout:
    """Between [T, B, ...] and [B, T, ...]."""
    swapped = jax.tree.map(lambda x: x.swapaxes(0, 1), rollout._replace(env=None, memory=None))
    return swapped._replace(memory=rollout.memory)
