"""Ape-X (Horgan et al. 2018): DQN's learner, fed by many actors that set the first priorities."""

from typing import Annotated, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey import returns
from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy
from covey.algorithms.dqn import QLearning, State, at
from covey.algorithms.protocol import Progress
from covey.networks.policies import Dice, EpsilonGreedyHead, Extras, PolicyNetwork
from covey.networks.statistics import Moments
from covey.options import Fraction, NonNegative
from covey.rollout import TD_ERROR, Replayed, Rollout
from covey.spec import Spec


class JudgingHead(EpsilonGreedyHead):
    """Also gives each transition the n-step TD error of its own Q-values (appendix F)."""

    reward_moments: Moments | None
    reward_scale: float = eqx.field(static=True)
    gamma: float = eqx.field(static=True)
    n_step: int = eqx.field(static=True)

    def explore(self, features: jax.Array, dice: Dice) -> tuple[jax.Array, Extras]:
        action, _ = super().explore(features, dice)
        return action, {"q": self.q(features)}

    def review(self, rollout: Rollout, features: jax.Array) -> Extras:
        q = rollout.extras["q"]
        value = jnp.concatenate([q, self.q(features)[None]]).max(-1)
        reward = rollout.reward * off_policy.reward_factor(self.reward_moments, self.reward_scale)
        target = returns.n_step(rollout._replace(reward=reward), value, self.gamma, self.n_step)
        return {TD_ERROR: jnp.abs(target - at(q, rollout.action[..., 0]))}


class ApeX(QLearning):
    """Ape-X: one discrete action, with many actors that each explore at their own rate."""

    envs: hp.Envs = 16
    lag: hp.Lag = 2
    arrival_order: hp.ArrivalOrder = False
    batch_size: hp.BatchSize = 256
    updates_per_step: off_policy.UpdatesPerStep = 0.0625
    warmup_steps: off_policy.WarmupSteps = 4000
    prioritized: off_policy.Prioritized = True
    target_every: off_policy.TargetEvery = 1000
    epsilon: Annotated[
        Fraction, Field(description="the first environment's share of random actions")
    ] = 0.4
    epsilon_exponent: Annotated[
        NonNegative, Field(description="the last environment's is ε to the power of 1 plus this")
    ] = 7.0

    def fitted(self, spec: Spec) -> Self:
        if spec.has_screens:
            self = self.preferring(batch_size=128, learning_rate=2.5e-4)
        return super().fitted(spec)

    def data(self) -> Replayed:
        return super().data()._replace(arrival_order=self.arrival_order)

    def ladder(self) -> np.ndarray:
        """ε^(1 + αi/(N − 1)) for environment i of N; a lone one has ε."""
        return self.epsilon ** np.linspace(1, 1 + self.epsilon_exponent, self.envs)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        epsilon = np.where(progress.warming_up, 1, self.ladder()).astype(np.float32)
        head = JudgingHead(
            model.online.q,
            epsilon,
            model.reward_moments,
            self.reward_scale,
            self.gamma,
            self.n_step,
        )
        return PolicyNetwork(model.encoder, model.online.torso, head)
