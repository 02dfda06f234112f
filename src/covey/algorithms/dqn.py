"""DQN (Mnih et al. 2015), with double Q (van Hasselt et al. 2016) and a dueling head."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from covey.algorithms import batches, off_policy
from covey.algorithms import hyperparameters as hp
from covey.algorithms.batches import Batch, every
from covey.algorithms.off_policy import EpsilonSchedule, SingleAgentOptions
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.rewards import Scale
from covey.errors import UsageError
from covey.experience import TD_ERROR, Array, Observation
from covey.networks.critics import QNetwork
from covey.networks.encoder import Encoder
from covey.networks.optimizer import OptimizerState, norm, polyak_update
from covey.networks.policies import EpsilonGreedyHead, PolicyNetwork, best_action
from covey.networks.statistics import explained_variance
from covey.networks.team import Roles
from covey.networks.torso import Torso
from covey.options import Mark
from covey.spec import Spec


class Network(eqx.Module):
    torso: Torso
    q: QNetwork


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Scale
    online: Network
    target: Network


class State(eqx.Module):
    model: Any
    adam: OptimizerState
    running_return: Array
    roles: Roles | None = None  # of a team's agents


class QLearning(SingleAgentOptions):
    """All of DQN but how it explores, which is where Ape-X differs."""

    default_rules: ClassVar[str] = "dqn"
    acts_on_entities: ClassVar[bool] = True

    batch_size: hp.BatchSize = 128
    warmup_steps: off_policy.WarmupSteps = 1000
    learning_rate_floor: hp.LearningRateFloor = 0.01
    n_step: off_policy.NStep = 1
    double: Annotated[
        bool, Field(description="choose the target's action by the online network")
    ] = True
    dueling: Annotated[
        bool, Field(description="split Q into a value and advantages"), Mark.SHAPING
    ] = True
    loss: Annotated[Literal["huber", "squared"], Field(description="of the TD error")] = "huber"
    max_grad_norm: hp.MaxGradNorm = 10.0
    tau: off_policy.Tau = 1.0
    target_every: off_policy.TargetEvery = 500

    def fitted(self, spec: Spec) -> Self:
        name = type(self).__name__
        if spec.action.continuous:
            which = "some of these" if spec.action.choices else "these"
            raise UsageError(f"{name} needs a discrete action, and {which} are continuous.")
        if (size := spec.action.size) > 1:
            raise UsageError(f"{name} makes one choice a step, and this space has {size}.")
        return off_policy.resolve_defaults(self, spec)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert spec.action.choices is not None
        encoder = Encoder.create(spec, self.normalize_observations)
        torso = Torso.create(encoder, rng, self.memory_size)
        make = torso.of_options(
            lambda inputs, outputs: self.make_critic(inputs, outputs, rng), rng, first=self.dueling
        )
        critic = make(torso.size, spec.action.choices.counts[0] + self.dueling)
        network = Network(torso, QNetwork(critic, self.dueling))
        moments, running = self.first_scale(spec)
        model = Model(encoder, moments, network, network)
        return State(model, self._optimizer.init(network), running)

    def target(self, batch: Batch, q_next: jax.Array, q_next_online: jax.Array) -> jax.Array:
        """From the target and the online network's values of the next state, [N, actions]."""
        best = best_action(q_next_online if self.double else q_next, batch.next_mask)
        return batch.reward + batch.discount * at(q_next, best)

    def critic_loss(self, q: jax.Array, target: jax.Array, batch: Batch) -> jax.Array:
        """For the values of the actions that were taken, [N]."""
        each = optax.huber_loss(q, target) if self.loss == "huber" else optax.l2_loss(q, target)
        return (batch.weight * each).mean()

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        q_next = model.target.q(batches.batch_of(rows, model.target.torso).next_features)

        def loss(online: Network) -> tuple[jax.Array, Metrics]:
            batch = batches.batch_of(rows, online.torso)
            fixed = jax.lax.stop_gradient(batch)
            target = self.target(fixed, q_next, model.online.q(fixed.next_features))
            q = at(online.q(batch.features), batch.action[:, 0])
            loss = self.critic_loss(q, target, batch)
            metrics = {"q_loss": loss, "q_mean": batch.mean(q), TD_ERROR: jnp.abs(q - target)}
            metrics["explained_variance"] = explained_variance(q, target, batch.weight > 0)
            return loss, metrics

        gradient, metrics = jax.grad(loss, has_aux=True)(model.online)
        metrics["gradient_norm"] = norm(gradient)
        online, adam = self._optimizer.apply_gradients(
            model.online, gradient, state.adam, decay * self.learning_rate, self.max_grad_norm
        )
        target, _ = every(
            self.in_updates(self.target_every),
            self._optimizer.steps_taken(adam),
            lambda target: (polyak_update(target, online, self.tau), {}),
            model.target,
        )
        return replace(
            state, model=replace(model, online=online, target=target), adam=adam
        ), metrics

    def q_values(self, model: Model, observation: Observation, action: jax.Array) -> jax.Array:
        q = at(model.online.q(model.online.torso(model.encoder(observation))), action[:, 0])
        return self.in_own_units(model, q)


class DQN(EpsilonSchedule, QLearning):
    """Deep Q-learning: off-policy, for one discrete action."""

    preset: off_policy.Preset = None

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        online = state.model.online
        head = EpsilonGreedyHead(online.q, self.epsilon_at(progress))
        return PolicyNetwork(state.model.encoder, online.torso, head, records_hidden_state=True)


def at(values: jax.Array, index: jax.Array) -> jax.Array:
    """values[n, index[n]], as a product: a gather's gradient is a slow scatter on a CPU."""
    return (values * jax.nn.one_hot(index, values.shape[-1])).sum(-1)
