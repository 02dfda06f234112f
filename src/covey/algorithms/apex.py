"""Ape-X (Horgan et al. 2018): DQN's learner, fed by many actors that set the first priorities."""

from typing import Annotated, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy, returns
from covey.algorithms.dqn import QLearning, State, at
from covey.algorithms.protocol import Progress
from covey.algorithms.rewards import Scale
from covey.experience import TD_ERROR, Array, OffPolicy, Rollout
from covey.networks.policies import (
    EpsilonGreedyHead,
    Exploration,
    Extras,
    PolicyNetwork,
    best_action,
)
from covey.networks.torso import HiddenState
from covey.options import Fraction, NonNegative


class RecordingHead(EpsilonGreedyHead):
    """Also records two Q-values: of the action that it took, and of the best legal one."""

    reward_moments: Scale

    def explore(
        self, features: jax.Array, exploration: Exploration, mask: Array = None
    ) -> tuple[jax.Array, Extras]:
        (action, _), q = super().explore(features, exploration, mask), self.q(features)
        return action, {"q": at(q, action[:, 0]), "value": at(q, best_action(q, mask))}


class PrioritizingPolicy(PolicyNetwork):
    """Gives each transition the n-step TD error of the actor's own Q-values (appendix F)."""

    head: RecordingHead
    reward_scale: float = eqx.field(static=True)
    gamma: float = eqx.field(static=True)
    n_step: int = eqx.field(static=True)

    def final_extras(self, rollout: Rollout, hidden_state: HiddenState) -> Extras:
        extras, inputs = dict(rollout.extras), self.encoder(rollout.observation)
        q = self.head.q(self.torso.step(inputs, hidden_state)[0])
        value = jnp.concatenate([extras.pop("value"), at(q, best_action(q, inputs.mask))[None]])
        reward = self.reward_scale * self.head.reward_moments.of_replay(
            rollout.reward, jnp.ones(())
        )
        target = returns.n_step(rollout._replace(reward=reward), value, self.gamma, self.n_step)
        td_error = jnp.abs(target - extras.pop("q"))
        return extras | {TD_ERROR: td_error}


class ApeX(QLearning):
    """Ape-X: one discrete action, with many actors that each explore at their own rate."""

    default_rules: ClassVar[str] = "apex dqn"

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

    def data(self) -> OffPolicy:
        return super().data()._replace(arrival_order=self.arrival_order)

    def ladder(self) -> np.ndarray:
        """ε^(1 + αi/(N − 1)) for environment i of N; a lone one has ε."""
        return self.epsilon ** np.linspace(1, 1 + self.epsilon_exponent, self.envs)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        epsilon = np.where(progress.warming_up, 1, self.ladder()).astype(np.float32)
        head = RecordingHead(model.online.q, epsilon, model.reward_moments)
        n_step = self.data().n_step
        parts = model.encoder, model.online.torso, head, self.reward_scale, self.gamma, n_step
        return PrioritizingPolicy(*parts, records_hidden_state=True)
