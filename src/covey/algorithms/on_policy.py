"""What the on-policy algorithms share: hyperparameters, factories and a gradient step."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from covey.algorithms import defaults
from covey.algorithms import hyperparameters as hp
from covey.algorithms.protocol import HUGE, AlgorithmOptions, Metrics, Progress
from covey.algorithms.rewards import Paid, Scale, first_scale
from covey.errors import UsageError
from covey.experience import Action, Array, OnPolicy, Rollout
from covey.networks.critics import Network
from covey.networks.distributions import families
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import ADAM, Optimizer, OptimizerState
from covey.networks.policies import DistributionNetwork
from covey.networks.statistics import masked_mean
from covey.networks.torso import Torso
from covey.options import Positive
from covey.spec import ActionSpec, Spec

Recurrent = TypeVar("Recurrent", bound="RecurrentOptions")

_LEAST_SEQUENCE = 8  # steps of gradient through time, below which a recurrent policy is warned of


class OnPolicyOptions(AlgorithmOptions):
    """Hyperparameters and factories. Each algorithm writes out its own equations."""

    uses_masks: ClassVar[bool] = True

    envs: hp.Envs = 16
    rollout_length: hp.RolloutLength = 128
    batch_size: hp.BatchSize = 128
    epochs: hp.Epochs = 10
    gamma: hp.Gamma = 0.995
    horizon_steps: hp.HorizonSteps = 120_000
    entropy_bonus: hp.EntropyBonus = 0.0
    distribution: hp.Distribution = "auto"
    initial_std: hp.InitialStd = None
    hidden: hp.Hidden = (64, 64)
    critic_hidden: hp.CriticHidden = None
    activation: hp.Activation = "tanh"
    learning_rate: hp.LearningRate = 1e-3
    critic_learning_rate: hp.CriticLearningRate = None
    learning_rate_floor: hp.LearningRateFloor = 0.05
    max_grad_norm: hp.MaxGradNorm = 0.5
    critic_max_grad_norm: Annotated[
        Positive | None, Field(description="the same for the critic; by default as --max-grad-norm")
    ] = None
    normalize_observations: hp.NormalizeObservations = True
    normalize_rewards: Annotated[
        bool, Field(description="divide rewards by the spread of the discounted return")
    ] = True

    def make_actor(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        """Small last weights make the first policy the same for every observation."""
        return MLP.create([inputs, *self.hidden, outputs], self.activation, rng, output_gain=0.01)

    def make_critic(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        assert self.critic_hidden is not None
        return MLP.create([inputs, *self.critic_hidden, outputs], self.activation, rng)

    def make_optimizer(self) -> optax.GradientTransformation:
        return ADAM

    def value_limits(self) -> tuple[float, float]:
        """A huge value would overflow the running statistics."""
        return (
            HUGE if self.normalize_observations else math.inf,
            HUGE if self.normalize_rewards else math.inf,
        )

    def discount(self, progress: Progress) -> float | jax.Array:
        """γ, after a start with a quarter of its horizon.

        A young policy that sees far ahead learns mostly to avoid an episode's end, and often
        settles for doing nothing.
        """
        if not self.horizon_steps:
            return self.gamma
        return self.gamma ** (4 ** (1 - share_done(progress, self.horizon_steps)))


def share_done(progress: Progress, steps: int) -> jax.Array:
    """Of a start that lasts so many steps, or until the middle of a shorter run."""
    return jnp.clip(progress.steps / float(steps), 2 * progress.fraction, 1)


class RecurrentOptions(OnPolicyOptions):
    recurrent: hp.Recurrent = False
    memory_size: hp.HiddenStateSize = None
    critic_warmup_steps: hp.CriticWarmupSteps = 0

    def with_clone(self, model: "Model", clone: Any) -> "Model":
        actor = replace(clone.actor, log_std=model.actor.log_std)
        return replace(model, encoder=clone.encoder, torso=clone.torso, actor=actor)

    def data(self) -> OnPolicy:
        return OnPolicy(self.epochs, self.batch_size)

    def config_warnings(self) -> list[str]:
        if not self.recurrent or (steps := self.data().sequence) >= _LEAST_SEQUENCE:
            return []
        return [
            f"The recurrent policy's gradient reaches back only {steps} step{'s' * (steps > 1)}, so"
            " it will hardly learn to remember. Its sequences must divide --rollout-length, which"
            f" is {self.rollout_length}, and fit in --batch-size. Make the first a multiple of 32,"
            " and the second at least 32."
        ]


class Model(eqx.Module):
    encoder: Encoder
    torso: Torso
    actor: DistributionNetwork
    critic: Network
    return_moments: Scale


class State(eqx.Module):
    model: Model
    actor_adam: OptimizerState  # of the torso too
    critic_adam: OptimizerState
    running_return: Array  # what the rewards' scale keeps of each environment's episode


def chosen_distribution(options: OnPolicyOptions, action: ActionSpec) -> dict[str, Any]:
    possible = families(action)
    family = possible[0] if options.distribution == "auto" else options.distribution
    if family not in possible:
        unbounded = family in ("beta", "tanh-gaussian") and action.continuous
        raise UsageError(
            f"A {family} policy does not fit this action space"
            + (": it needs finite bounds. Bound the space, or use" if unbounded else ". Use")
            + f" --distribution {possible[0]}."
        )
    if not family.endswith("gaussian") and options.initial_std is not None:
        raise UsageError("--initial-std applies only with --distribution gaussian.")
    std = (options.initial_std or 0.5) if family.endswith("gaussian") else None
    return {"distribution": family, "initial_std": std}


def resolve_defaults(options: Recurrent, spec: Spec) -> Recurrent:
    """With values for the hyperparameters that were left out."""
    options = options.preferring(**defaults.preferred(spec, options))
    hidden_state = {"memory_size": hp.hidden_state_size(options.recurrent, options.memory_size)}
    critic = hp.critic_defaults(options.model_dump())
    return options.model_copy(
        update=critic | chosen_distribution(options, spec.action) | hidden_state
    )


def actor_network(
    options: OnPolicyOptions, inputs: int, action: ActionSpec, rng: np.random.Generator
) -> DistributionNetwork:
    family, std = chosen_distribution(options, action).values()
    return DistributionNetwork.around(
        lambda outputs: options.make_actor(inputs, outputs, rng), family, action, std
    )


def first_state(options: RecurrentOptions, spec: Spec, rng: np.random.Generator) -> State:
    encoder = Encoder.create(spec, options.normalize_observations)
    torso = Torso.create(encoder, rng, options.memory_size)
    actor = actor_network(options, torso.size, spec.action, rng)
    critic = options.make_critic(torso.size, 1, rng)
    scale, running = first_scale(spec, options.envs, "return", options.normalize_rewards)
    model, optimizer = (
        Model(encoder, torso, actor, critic, scale),
        Optimizer(options.make_optimizer()),
    )
    return State(model, optimizer.init((actor, torso)), optimizer.init(critic), running)


def where_valid(action: Action, valid: jax.Array) -> Action:
    """With zeros in the other rows, whose actions mean nothing."""
    return jax.tree.map(lambda leaf: jnp.where(valid[..., None], leaf, 0), action)


def as_sequences(x: jax.Array, length: int) -> jax.Array:
    """[T, B, ...] to [N, length, ...]."""
    if length == 1:  # XLA would copy it all twice, to swap that axis
        return x.reshape(x.shape[0] * x.shape[1], 1, *x.shape[2:])
    chunks = x.reshape(len(x) // length, length, *x.shape[1:]).swapaxes(1, 2)
    return jax.lax.collapse(chunks, 0, 2)


def scaled_rewards(state: Any, paid: Paid, gamma: float) -> jax.Array:
    return state.model.return_moments.of_rollout(paid, state.running_return, gamma)


def standardized(advantage: jax.Array, valid: jax.Array) -> jax.Array:
    centred = advantage - masked_mean(advantage, valid)
    return centred / (jnp.sqrt(masked_mean(centred**2, valid)) + 1e-8)


def gradient_step(
    options: RecurrentOptions,
    state: State,
    loss: Callable[[Model], tuple[jax.Array, Metrics]],
    progress: Progress,
) -> tuple[State, Metrics]:
    """One step down the sum of the actor's and the critic's losses. Both train the torso."""
    assert options.critic_learning_rate is not None
    model, decay = state.model, progress.decayed(1.0, options.learning_rate_floor)
    gradient, metrics = jax.grad(loss, has_aux=True)(model)
    optimizer = Optimizer(options.make_optimizer())
    (actor, torso), actor_adam = optimizer.apply_gradients(
        (model.actor, model.torso),
        (gradient.actor, gradient.torso),
        state.actor_adam,
        decay * options.learning_rate * progress.after(options.critic_warmup_steps),
        options.max_grad_norm,
    )
    critic, critic_adam = optimizer.apply_gradients(
        model.critic,
        gradient.critic,
        state.critic_adam,
        decay * options.critic_learning_rate,
        options.critic_max_grad_norm,
    )
    model = replace(model, torso=torso, actor=actor, critic=critic)
    return replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam), metrics


def observed(state: State, rollout: Rollout, gamma: float) -> State:
    model = state.model
    scale, running = model.return_moments.moved(Paid.of(rollout), state.running_return, gamma)
    model = replace(model, encoder=model.encoder.including(rollout), return_moments=scale)
    return replace(state, model=model, running_return=running)
