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
from covey.algorithms.protocol import Metrics, Progress
from covey.errors import UsageError
from covey.networks.critics import QNetwork
from covey.networks.encoder import Encoder, Inputs
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import EpsilonGreedyHead, PolicyNetwork
from covey.networks.statistics import Moments
from covey.networks.torso import Torso
from covey.options import Fraction, Positive
from covey.rollout import TD_ERROR, Observation, Rollout, Transitions
from covey.spec import Choices, Spec

FOR_SCREENS = {"hidden": (), "batch_size": 32, "learning_rate": 1e-4, "learning_rate_floor": 0.3}
FOR_SCREENS |= {"warmup_steps": 10_000, "target_every": 4000, "gamma": 0.99, "n_step": 3}


class Network(eqx.Module):
    torso: Torso
    q: QNetwork

    def __call__(self, inputs: Inputs) -> jax.Array:
        return self.q(self.torso(inputs))


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Moments | None
    online: Network
    target: Network


class State(eqx.Module):
    model: Model
    adam: AdamState


class QLearning(ReplayOptions):
    """All of DQN but how it explores, which is where Ape-X differs."""

    batch_size: hp.BatchSize = 128
    warmup_steps: off_policy.WarmupSteps = 1000
    learning_rate_floor: hp.LearningRateFloor = 0.05
    gamma: hp.Gamma = 0.995
    n_step: off_policy.NStep = 5
    normalize_rewards: off_policy.NormalizeRewards = False
    double: Annotated[
        bool, Field(description="choose the target's action by the online network")
    ] = True
    dueling: Annotated[bool, Field(description="split Q into a value and advantages")] = True
    loss: Annotated[Literal["huber", "squared"], Field(description="of the TD error")] = "huber"
    max_grad_norm: hp.MaxGradNorm = 10.0
    tau: off_policy.Tau = 1.0
    target_every: off_policy.TargetEvery = 500

    def fitted(self, spec: Spec) -> Self:
        name = type(self).__name__
        if not isinstance(spec.action, Choices):
            raise UsageError(f"{name} needs a discrete action, and these are continuous.")
        if (size := spec.action.size) > 1:
            raise UsageError(f"{name} makes one choice a step, and this space has {size}.")
        if spec.has_screens:
            self = self.preferring(**FOR_SCREENS)
        return self.model_copy(update=off_policy.defaults(self, spec))

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert isinstance(spec.action, Choices)
        encoder = Encoder.create(spec, self.normalize_observations)
        torso = Torso.create(encoder, rng)
        sizes = [torso.size, *self.hidden, spec.action.counts[0] + self.dueling]
        mlp = MLP.create(sizes, self.activation, rng, output_gain=0.1, layer_norm=self.layer_norm)
        network = Network(torso, QNetwork(mlp, self.dueling))
        model = Model(encoder, off_policy.reward_moments(self), network, network)
        return State(model, adam_state(network))

    def prepare(self, state: State, batch: Transitions, progress: Progress) -> Rows:
        return off_policy.encoded(state.model, batch, self.reward_scale)

    def target(self, model: Model, rows: Rows) -> jax.Array:
        q_next = model.target(rows.next_inputs)
        chooser = model.online(rows.next_inputs) if self.double else q_next
        return rows.reward + rows.discount * at(q_next, chooser.argmax(-1))

    def q_loss(self, network: Network, rows: Rows, target: jax.Array) -> tuple[jax.Array, Metrics]:
        q = at(network(rows.inputs), rows.action[:, 0])
        each = optax.huber_loss(q, target) if self.loss == "huber" else optax.l2_loss(q, target)
        loss = (rows.weight * each).mean()
        return loss, {"q_loss": loss, "q_mean": q.mean(), TD_ERROR: jnp.abs(q - target)}

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        gradient, metrics = jax.grad(self.q_loss, has_aux=True)(
            model.online, rows, self.target(model, rows)
        )
        online, adam = descend(
            model.online, gradient, state.adam, decay * self.learning_rate, self.max_grad_norm
        )
        target, _ = every(
            self.in_updates(self.target_every),
            adam.count,
            lambda target: (toward(target, online, self.tau), {}),
            model.target,
        )
        return State(replace(model, online=online, target=target), adam), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        return off_policy.observed(state, rollout)

    def q(self, model: Model, observation: Observation, action: jax.Array) -> jax.Array:
        q = at(model.online(model.encoder(observation)), action[:, 0])
        return q / off_policy.reward_factor(model.reward_moments, self.reward_scale)


class DQN(QLearning):
    """Deep Q-learning: one discrete action."""

    initial_epsilon: Annotated[Fraction, Field(description="first share of random actions")] = 1.0
    final_epsilon: Annotated[Fraction, Field(description="last share of random actions")] = 0.04
    exploration_fraction: Annotated[
        Positive, Field(le=1, description="the share of --decay-steps over which ε falls")
    ] = 0.1

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        done = min(progress.fraction / self.exploration_fraction, 1)
        scheduled = self.initial_epsilon + (self.final_epsilon - self.initial_epsilon) * done
        epsilon, online = np.float32(1 if progress.warming_up else scheduled), state.model.online
        return PolicyNetwork(
            state.model.encoder, online.torso, EpsilonGreedyHead(online.q, epsilon)
        )


def at(values: jax.Array, index: jax.Array) -> jax.Array:
    """values[n, index[n]], as a product: a gather's gradient is a slow scatter on a CPU."""
    return (values * jax.nn.one_hot(index, values.shape[-1])).sum(-1)
