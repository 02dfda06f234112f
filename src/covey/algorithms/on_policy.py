"""What the algorithms that learn from fresh rollouts share: options, networks, functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey import returns
from covey.algorithms import hyperparameters as hp
from covey.algorithms.protocol import Metrics, Progress
from covey.errors import UsageError
from covey.networks.distributions import families
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state, descend
from covey.networks.policies import DistributionNetwork
from covey.networks.statistics import Moments, masked_mean
from covey.networks.torso import Torso
from covey.options import Options, Positive, Whole
from covey.rollout import Array, Rollout
from covey.spec import Choices, Continuous, Spec

FOR_SCREENS = {"hidden": (), "gamma": 0.99, "horizon_steps": 0, "entropy_bonus": 0.01}


class FreshOptions(Options):
    """Options only. Each algorithm that takes them writes out its own equations."""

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

    def discount(self, progress: Progress) -> float | jax.Array:
        """γ, after a start with a quarter of its horizon.

        A young policy that sees far ahead learns mostly to avoid an episode's end, and often
        settles for doing nothing. A short run reaches γ by its middle.
        """
        if not self.horizon_steps:
            return self.gamma
        done = jnp.clip(progress.steps / float(self.horizon_steps), 2 * progress.fraction, 1)
        return self.gamma ** (4 ** (1 - done))


class RecurrentOptions(FreshOptions):
    recurrent: Annotated[bool, Field(description="give the policy a memory of its episode")] = False
    memory_size: Annotated[
        Annotated[Whole, Field(ge=1, le=4096)] | None,
        Field(description="units of that memory; by default 64"),
    ] = None


class Model(eqx.Module):
    encoder: Encoder
    torso: Torso
    actor: DistributionNetwork
    critic: MLP
    return_moments: Moments


class State(eqx.Module):
    model: Model
    actor_adam: AdamState  # of the torso too
    critic_adam: AdamState
    running_return: Array  # [envs], the discounted sum so far in each


def chosen_distribution(options: FreshOptions, action: Continuous | Choices) -> dict[str, Any]:
    possible = families(action)
    family = possible[0] if options.distribution == "auto" else options.distribution
    if family not in possible:
        unbounded = family == "beta" and isinstance(action, Continuous)
        raise UsageError(
            f"A {family} policy does not fit this action space"
            + (": it needs finite bounds. Bound the space, or use" if unbounded else ". Use")
            + f" --distribution {possible[0]}."
        )
    if family != "gaussian" and options.initial_std is not None:
        raise UsageError("--initial-std applies only with --distribution gaussian.")
    std = (options.initial_std or 0.5) if family == "gaussian" else None
    return {"distribution": family, "initial_std": std}


def defaults(options: RecurrentOptions, spec: Spec) -> dict[str, Any]:
    """Values for the shared options that were left out."""
    if options.memory_size and not options.recurrent:
        raise UsageError("--memory-size applies only with --recurrent.")
    memory = {"memory_size": (options.memory_size or 64) if options.recurrent else None}
    critic = hp.critic_defaults(options.model_dump())
    return critic | chosen_distribution(options, spec.action) | memory


def first_state(options: RecurrentOptions, spec: Spec, rng: np.random.Generator) -> State:
    assert options.distribution != "auto"
    assert options.critic_hidden is not None
    encoder = Encoder.create(spec, options.normalize_observations)
    torso = Torso.create(encoder, rng, options.memory_size)
    actor = DistributionNetwork.create(
        [torso.size, *options.hidden],
        options.activation,
        options.distribution,
        spec.action,
        options.initial_std,
        rng,
    )
    critic = MLP.create([torso.size, *options.critic_hidden, 1], options.activation, rng)
    model = Model(encoder, torso, actor, critic, Moments.create(1))
    running = np.zeros(options.envs, np.float32)
    return State(model, adam_state((actor, torso)), adam_state(critic), running)


def scaled_rewards(options: FreshOptions, moments: Moments, rollout: Rollout) -> Rollout:
    if not options.normalize_rewards:
        return rollout
    return rollout._replace(reward=jnp.clip(rollout.reward / moments.std[0], -10, 10))


def standardized(advantage: jax.Array, valid: jax.Array) -> jax.Array:
    centred = advantage - masked_mean(advantage, valid)
    return centred / (jnp.sqrt(masked_mean(centred**2, valid)) + 1e-8)


def descended(
    options: FreshOptions,
    state: State,
    loss: Callable[[Model], tuple[jax.Array, Metrics]],
    progress: Progress,
) -> tuple[State, Metrics]:
    """One step down the sum of the actor's and the critic's losses. Both train the torso."""
    assert options.critic_learning_rate is not None
    model, decay = state.model, progress.decayed(1.0, options.learning_rate_floor)
    gradient, metrics = jax.grad(loss, has_aux=True)(model)
    (actor, torso), actor_adam = descend(
        (model.actor, model.torso),
        (gradient.actor, gradient.torso),
        state.actor_adam,
        decay * options.learning_rate,
        options.max_grad_norm,
    )
    critic, critic_adam = descend(
        model.critic,
        gradient.critic,
        state.critic_adam,
        decay * options.critic_learning_rate,
        options.critic_max_grad_norm,
    )
    model = replace(model, torso=torso, actor=actor, critic=critic)
    return replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam), metrics


def observed(state: State, rollout: Rollout, gamma: float) -> State:
    carried = jnp.asarray(state.running_return)
    running, each = returns.discounted_so_far(rollout, carried[rollout.env], gamma)
    model = replace(
        state.model,
        encoder=state.model.encoder.including(rollout),
        return_moments=state.model.return_moments.including(each[..., None], rollout.valid),
    )
    return replace(state, model=model, running_return=carried.at[rollout.env].set(running))
