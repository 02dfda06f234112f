"""What IQL and TD3+BC share: critics and an actor that learn from a dataset's transitions alone."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import bc, defaults
from covey.algorithms import hyperparameters as hp
from covey.algorithms.off_policy import Tau
from covey.algorithms.protocol import AlgorithmOptions, Metrics, Progress
from covey.experience import Action, Array, OnPolicy, Rollout
from covey.networks.critics import Critics, Network
from covey.networks.encoder import Encoder, Inputs
from covey.networks.mlp import MLP
from covey.networks.optimizer import Optimizer, OptimizerState, norm, polyak_update
from covey.networks.policies import DistributionNetwork, PolicyNetwork, SamplingHead
from covey.networks.statistics import Spread, reciprocal
from covey.networks.torso import Torso
from covey.options import Mark, Whole
from covey.spec import Spec


class Model(eqx.Module):
    encoder: Encoder
    rewards: Spread  # of a step's reward, and of whether it terminates
    torso: Torso
    actor: DistributionNetwork
    critics: Critics
    targets: Critics
    helper: Network  # from the features, for what else the loss needs


class State(eqx.Module):
    model: Model
    adam: OptimizerState


class Rows(NamedTuple):
    now: Inputs
    later: Inputs
    action: Action
    reward: jax.Array  # as `scale` has it
    discount: jax.Array


class Offline(AlgorithmOptions):
    """A subclass gives `loss`, in which each network gets its gradient from its own term."""

    uses_masks: ClassVar[bool] = True
    uses_critic_inputs: ClassVar[bool] = True  # by leaving them out
    offline: ClassVar[bool] = True
    counts_updates: ClassVar[bool] = True
    is_clone: ClassVar[bool] = True
    default_rules: ClassVar[str] = "iql"
    rollout_length: ClassVar[int] = 1

    envs: Annotated[
        Whole, Field(ge=1, le=16_384, description="transitions drawn for each round"), Mark.FIXED
    ] = 12_800
    batch_size: Annotated[hp.BatchSize, Mark.FIXED] = 256
    gamma: Annotated[hp.Gamma, Field(lt=1)] = 0.99
    tau: Tau = 0.03
    hidden: hp.Hidden = (64, 64)
    activation: hp.Activation = "relu"
    learning_rate: hp.LearningRate = 1e-3
    learning_rate_floor: hp.LearningRateFloor = 0.01
    normalize_observations: hp.NormalizeObservations = True

    def loss(self, model: Model, rows: Rows, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """The metrics have `td_error`, the root of the critics' mean squared error."""
        raise NotImplementedError

    def helper_size(self, spec: Spec) -> int:
        raise NotImplementedError

    def fitted(self, spec: Spec) -> Self:
        return self.preferring(**defaults.preferred(spec, self))

    def data(self) -> OnPolicy:
        return OnPolicy(1, self.batch_size)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        def make(inputs: int, outputs: int, gain: float = 0.1, is_critic: bool = True) -> Network:
            sizes = [inputs, *self.hidden, outputs]
            return MLP.create(sizes, self.activation, rng, output_gain=gain, layer_norm=is_critic)

        encoder = Encoder.create(spec, self.normalize_observations)
        torso, family = Torso.create(encoder, rng, None), bc.distribution_for(spec.action)
        actor = DistributionNetwork.around(
            lambda size: make(torso.size, size, 0.01, False), family, spec.action, 0.5
        )
        critics = Critics.create(2, torso.size, spec.action, make)
        helper = make(torso.size, self.helper_size(spec))
        model = Model(encoder, Spread.create(2), torso, actor, critics, critics, helper)
        return State(model, Optimizer().init(_trained(model)))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return PolicyNetwork(model.encoder, model.torso, SamplingHead(model.actor))

    def scale(self, rewards: Spread) -> tuple[Array, Array]:
        """A level that is taken off each reward, and the unit of values.

        What that level would have paid after a termination is taken off there, so every value moves
        alike. It leaves a mean of 0, and so no large constant for the critics to find.
        """
        (mean, share), horizon = rewards.first + rewards.shift, self.gamma / (1 - self.gamma)
        level = mean / (1 + share * horizon)
        spread = jnp.hypot(rewards.std[0], level * horizon * rewards.std[1])
        return level, spread / jnp.sqrt(1 - self.gamma**2)

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        model, ends = state.model, rollout.terminal[1]
        rewards = jax.lax.cond(
            model.rewards.count[0] == 0, _including, lambda x, _: x, model.rewards, rollout
        )
        inputs, (level, unit) = model.encoder.of_rollout(rollout), self.scale(rewards)
        now, later, action = (
            jax.tree.map(lambda x, row=row: x[row], each)
            for each, row in [(inputs, 0), (inputs, 1), (rollout.action, 0)]
        )
        reward = rollout.reward[0] - level * jnp.where(ends, 1 / (1 - self.gamma), 1)
        return Rows(now, later, action, reward * reciprocal(unit), jnp.where(ends, 0, self.gamma))

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        before = state.model
        gradient, metrics = jax.grad(self.loss, has_aux=True)(before, rows, key)
        rate = progress.decayed(1.0, self.learning_rate_floor) * self.learning_rate
        (torso, actor, critics, helper), adam = Optimizer().apply_gradients(
            _trained(before), _trained(gradient), state.adam, rate
        )
        targets = polyak_update(before.targets, critics, self.tau)
        model = Model(before.encoder, before.rewards, torso, actor, critics, targets, helper)
        return State(model, adam), self._shown(before, metrics) | {
            "gradient_norm": norm(gradient.actor)
        }

    def observe(self, state: State, rollout: Rollout) -> State:
        model = state.model
        encoder, rewards = model.encoder.including(rollout), _including(model.rewards, rollout)
        return replace(state, model=replace(model, encoder=encoder, rewards=rewards))

    def errors(self, state: State, rollout: Rollout) -> Metrics:
        rows = self.prepare(state, rollout, Progress(1.0))
        _, metrics = self.loss(state.model, rows, jax.random.key(0))
        return {"td_error": self._shown(state.model, metrics)["td_error"]}

    def following(self, algorithm: Any, spec: Spec) -> Any:
        return bc.following(algorithm, spec)

    def _shown(self, model: Model, metrics: Metrics) -> Metrics:
        """In the units of the rewards."""
        level, unit = self.scale(model.rewards)
        q = metrics["q"] * unit + level / (1 - self.gamma)
        return metrics | {"td_error": metrics["td_error"] * unit, "q": q}


def _trained(model: Model) -> tuple[Any, ...]:
    return model.torso, model.actor, model.critics, model.helper


def _including(rewards: Spread, rollout: Rollout) -> Spread:
    return rewards.including(jnp.stack([rollout.reward, rollout.terminal[1:]], -1), rollout.valid)
