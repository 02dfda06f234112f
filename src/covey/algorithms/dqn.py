"""DQN (Mnih et al. 2015), with double Q (van Hasselt et al. 2016) and a dueling head."""

from dataclasses import replace
from typing import Annotated, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy
from covey.algorithms.off_policy import ReplayOptions, Rows, every, toward
from covey.algorithms.protocol import TD_ERROR, Metrics, Progress
from covey.errors import UsageError
from covey.networks.critics import QNetwork
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import EpsilonGreedyPolicy
from covey.networks.statistics import Moments
from covey.options import Fraction, Positive
from covey.rollout import Rollout, Transitions
from covey.spec import Choices, Spec


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Moments | None
    q: QNetwork
    target: QNetwork


class State(eqx.Module):
    model: Model
    adam: AdamState


class DQN(ReplayOptions):
    """Deep Q-learning: one discrete action."""

    batch_size: hp.BatchSize = 128
    warmup_steps: off_policy.WarmupSteps = 1000
    learning_rate_floor: hp.LearningRateFloor = 0.05
    n_step: off_policy.NStep = 3
    normalize_rewards: off_policy.NormalizeRewards = False
    double: Annotated[
        bool, Field(description="choose the target's action by the online network")
    ] = True
    dueling: Annotated[bool, Field(description="split Q into a value and advantages")] = True
    loss: Annotated[Literal["huber", "squared"], Field(description="of the TD error")] = "huber"
    max_grad_norm: hp.MaxGradNorm = 10.0
    tau: off_policy.Tau = 1.0
    target_every: off_policy.TargetEvery = 500
    initial_epsilon: Annotated[Fraction, Field(description="first share of random actions")] = 1.0
    final_epsilon: Annotated[Fraction, Field(description="last share of random actions")] = 0.04
    exploration_fraction: Annotated[
        Positive, Field(le=1, description="the share of --decay-steps over which ε falls")
    ] = 0.1

    def fitted(self, spec: Spec) -> Self:
        if not isinstance(spec.action, Choices):
            raise UsageError("DQN needs a discrete action, and these are continuous.")
        if spec.action.size > 1:
            raise UsageError(f"DQN makes one choice a step, and this space has {spec.action.size}.")
        return self.model_copy(update=off_policy.defaults(self, spec))

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert isinstance(spec.action, Choices)
        encoder = Encoder.create(spec.observation, self.normalize_observations)
        sizes = [encoder.size, *self.hidden, spec.action.counts[0] + self.dueling]
        mlp = MLP.create(sizes, self.activation, rng, output_gain=0.1, layer_norm=self.layer_norm)
        q = QNetwork(mlp, self.dueling)
        return State(Model(encoder, off_policy.reward_moments(self), q, q), adam_state(q))

    def policy(self, state: State, progress: Progress) -> EpsilonGreedyPolicy:
        done = min(progress.fraction / self.exploration_fraction, 1)
        scheduled = self.initial_epsilon + (self.final_epsilon - self.initial_epsilon) * done
        epsilon = np.float32(1 if progress.warming_up else scheduled)
        return EpsilonGreedyPolicy(state.model.encoder, state.model.q, epsilon)

    def prepare(self, state: State, batch: Transitions, progress: Progress) -> Rows:
        return off_policy.encoded(state.model, batch, self.reward_scale)

    def target(self, model: Model, rows: Rows) -> jax.Array:
        q_next = model.target(rows.next_features)
        chooser = model.q(rows.next_features) if self.double else q_next
        return rows.reward + rows.discount * _at(q_next, chooser.argmax(-1))

    def q_loss(self, network: QNetwork, rows: Rows, target: jax.Array) -> tuple[jax.Array, Metrics]:
        q = _at(network(rows.features), rows.action[:, 0])
        each = optax.huber_loss(q, target) if self.loss == "huber" else optax.l2_loss(q, target)
        loss = (rows.weight * each).mean()
        return loss, {"q_loss": loss, "q_mean": q.mean(), TD_ERROR: jnp.abs(q - target)}

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model, rate = (
            state.model,
            progress.decayed(1.0, self.learning_rate_floor) * self.learning_rate,
        )
        gradient, metrics = jax.grad(self.q_loss, has_aux=True)(
            model.q, rows, self.target(model, rows)
        )
        q, adam = descend(model.q, gradient, state.adam, rate, self.max_grad_norm)
        target, _ = every(
            self.in_updates(self.target_every),
            adam.count,
            lambda target: (toward(target, q, self.tau), {}),
            model.target,
        )
        return State(replace(model, q=q, target=target), adam), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        return off_policy.observed(state, rollout)


def _at(values: jax.Array, index: jax.Array) -> jax.Array:
    """values[n, index[n]], as a product: a gather's gradient is a slow scatter on a CPU."""
    return (values * jax.nn.one_hot(index, values.shape[-1])).sum(-1)
