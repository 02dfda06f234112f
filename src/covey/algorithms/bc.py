"""Behaviour cloning (Pomerleau 1989): the policy that makes a dataset's actions most likely."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from covey.algorithms import defaults, on_policy
from covey.algorithms import hyperparameters as hp
from covey.algorithms.protocol import AlgorithmOptions, Metrics, Progress
from covey.errors import UsageError
from covey.experience import Action, OnPolicy, Rollout
from covey.networks.critics import Network
from covey.networks.distributions import Family
from covey.networks.encoder import Encoder, Inputs, without
from covey.networks.mlp import MLP
from covey.networks.optimizer import ADAM, Optimizer, OptimizerState, norm
from covey.networks.policies import DistributionNetwork, PolicyNetwork, SamplingHead
from covey.networks.statistics import masked_mean
from covey.networks.torso import HiddenState, Torso
from covey.options import Mark, Whole
from covey.spec import ActionSpec, Spec


class Model(eqx.Module):
    encoder: Encoder
    torso: Torso
    actor: DistributionNetwork


class State(eqx.Module):
    model: Model
    adam: OptimizerState
    hidden_state: HiddenState  # [envs, M], before the next rollout


class Rows(NamedTuple):
    """Each array is [N, L, ...]: sequences of L steps, where L is 1 unless it is recurrent."""

    inputs: Inputs
    first: jax.Array
    action: Action
    valid: jax.Array
    hidden_state: HiddenState  # [N, M]


class BC(AlgorithmOptions):
    """Behaviour cloning: imitate the Minari dataset of --dataset."""

    uses_masks: ClassVar[bool] = True
    uses_critic_inputs: ClassVar[bool] = True  # by leaving them out
    acts_on_entities: ClassVar[bool] = True
    offline: ClassVar[bool] = True
    is_clone: ClassVar[bool] = True
    default_rules: ClassVar[str] = "bc"

    envs: Annotated[
        Whole,
        Field(ge=1, le=16_384, description="places at which the dataset is read side by side"),
        Mark.FIXED,
    ] = 128
    rollout_length: hp.RolloutLength = 32
    batch_size: hp.BatchSize = 256
    epochs: hp.Epochs = 2
    hidden: hp.Hidden = (256, 256)
    activation: hp.Activation = "relu"
    learning_rate: hp.LearningRate = 1e-3
    learning_rate_floor: hp.LearningRateFloor = 0.05
    normalize_observations: hp.NormalizeObservations = True
    recurrent: hp.Recurrent = False
    memory_size: hp.HiddenStateSize = None

    def fitted(self, spec: Spec) -> Self:
        self = self.preferring(**defaults.preferred(spec, self))
        size = hp.hidden_state_size(self.recurrent, self.memory_size)
        return self.model_copy(update={"memory_size": size})

    def data(self) -> OnPolicy:
        sequence = self.rollout_length if self.recurrent else 1
        return OnPolicy(self.epochs, self.batch_size, sequence=sequence)

    def make_actor(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        return MLP.create([inputs, *self.hidden, outputs], self.activation, rng, output_gain=0.01)

    def make_optimizer(self) -> optax.GradientTransformation:
        return ADAM

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder = Encoder.create(spec, self.normalize_observations)
        torso = Torso.create(encoder, rng, self.memory_size)
        family = distribution_for(spec.action)
        make = torso.of_options(lambda inputs, outputs: self.make_actor(inputs, outputs, rng), rng)
        actor = DistributionNetwork.around(
            lambda size: make(torso.size, size), family, spec.action, 0.5
        )
        adam = Optimizer(self.make_optimizer()).init((torso, actor))
        return State(Model(encoder, torso, actor), adam, torso.empty_memory(self.envs))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return PolicyNetwork(model.encoder, model.torso, SamplingHead(model.actor))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        valid, length = rollout.valid, self.data().sequence
        inputs = state.model.encoder.of_rollout(rollout)
        action = without(rollout.action, ~valid)
        rows = jax.tree.map(
            lambda x: on_policy.as_sequences(x[: len(valid)], length),
            Rows(inputs, rollout.first, action, valid, None),
        )
        return rows._replace(hidden_state=state.hidden_state)

    def loss(self, model: Model, rows: Rows) -> jax.Array:
        """Minus the mean log-likelihood of the actions."""
        inputs, first, action, valid = jax.tree.map(lambda x: x.swapaxes(0, 1), tuple(rows[:4]))
        features, _ = model.torso.unroll(inputs, first, rows.hidden_state)
        return -masked_mean(model.actor(features, inputs.mask).log_prob(action), valid)

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model = state.model
        rate = progress.decayed(1.0, self.learning_rate_floor) * self.learning_rate
        loss, gradient = jax.value_and_grad(self.loss)(model, rows)
        (torso, actor), adam = Optimizer(self.make_optimizer()).apply_gradients(
            (model.torso, model.actor), (gradient.torso, gradient.actor), state.adam, rate, 1.0
        )
        metrics = {"policy_loss": loss, "gradient_norm": norm((gradient.torso, gradient.actor))}
        return replace(state, model=Model(model.encoder, torso, actor), adam=adam), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        """Each column goes on in the next rollout, so its hidden state is carried over."""
        model = state.model
        if self.recurrent:
            inputs = model.encoder.of_rollout(rollout)
            _, before = model.torso.unroll(inputs, rollout.first, state.hidden_state)
            state = replace(state, hidden_state=jnp.asarray(before)[-1])
        return replace(state, model=replace(model, encoder=model.encoder.including(rollout)))

    def following(self, algorithm: Any, spec: Spec) -> Any:
        return following(algorithm, spec)


def following(algorithm: Any, spec: Spec) -> Any:
    """That algorithm, with the defaults for a start from a policy that a dataset gave."""
    family = distribution_for(spec.action)
    if dict(algorithm).get("distribution", family) not in ("auto", family):
        raise UsageError(f"The cloned policy needs --distribution {family}.")
    chosen = defaults.preferred(spec, algorithm, cloned=True) | {"distribution": family}
    return algorithm.preferring(
        **{k: v for k, v in chosen.items() if k in type(algorithm).model_fields}
    )


def distribution_for(action: ActionSpec) -> Family:
    """One whose most likely action both PPO's and SAC's policies can give exactly."""
    if action.continuous is None:
        return "categorical"
    return "tanh-gaussian" if action.continuous.bounded else "gaussian"
