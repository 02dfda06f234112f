"""What the on-policy algorithms share: hyperparameters, a model, and a gradient step."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import defaults
from covey.algorithms import hyperparameters as hp
from covey.algorithms.agents import Hooks, State
from covey.algorithms.batches import batch_of
from covey.algorithms.protocol import HUGE, Metrics, Progress
from covey.algorithms.rewards import Paid, Scale, first_scale
from covey.errors import UsageError
from covey.experience import Observation, OnPolicy, Rollout, Sequences
from covey.networks.critics import Network
from covey.networks.distributions import families
from covey.networks.encoder import Inputs
from covey.networks.mlp import MLP
from covey.networks.optimizer import norm
from covey.networks.perception import features_of, perception
from covey.networks.policies import DistributionNetwork
from covey.networks.statistics import masked_mean
from covey.options import Mark, Positive
from covey.spec import ActionSpec, Spec

_LEAST_SEQUENCE = 8  # steps of gradient through time, below which a recurrent policy is warned of


class Model(eqx.Module):
    """What the hooks of PPO and IMPALA get. In a team's, `actor` and `critic` are by group."""

    encoder: Any
    torso: Any  # both losses train it
    actor: Any  # from `features.actor` and a mask to a distribution
    critic: Any  # from `features.critic` to a value, [..., 1]
    reward_moments: Scale
    auxiliary: Any = None
    variables: Any = None


class OnPolicyOptions(Hooks):
    """Hyperparameters and factories. Each algorithm writes out its own equations."""

    acts_on_entities: ClassVar[bool] = True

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
        Positive | None,
        Field(description="the same for the critic; by default as --max-grad-norm"),
        Mark.TRACED,
    ] = None
    normalize_observations: hp.NormalizeObservations = True
    normalize_rewards: Annotated[
        bool,
        Field(description="divide rewards by the spread of the discounted return"),
        Mark.SHAPING,
    ] = True
    recurrent: hp.Recurrent = False
    memory_size: hp.HiddenStateSize = None
    critic_warmup_steps: hp.CriticWarmupSteps = 0

    def make_actor(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        """An Equinox module from [..., inputs] to [..., outputs], whose leaves are all arrays."""
        # Small last weights make the first policy the same for every observation.
        return MLP.create([inputs, *self.hidden, outputs], self.activation, rng, output_gain=0.01)

    def make_critic(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        """As `make_actor`. An off-policy algorithm calls it for each of its critics."""
        assert self.critic_hidden is not None
        return MLP.create([inputs, *self.critic_hidden, outputs], self.activation, rng)

    def fitted(self, spec: Spec) -> Self:
        self = self.preferring(**defaults.preferred(spec, self))
        size = {"memory_size": hp.hidden_state_size(self.recurrent, self.memory_size)}
        chosen = hp.critic_defaults(self.model_dump()) | size
        return self.model_copy(update=chosen | ({} if spec.team else self._family(spec.action)))

    def data(self) -> OnPolicy:
        return OnPolicy(self.epochs, self.batch_size)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        parts = self._networks(spec, rng)
        scale, running = first_scale(spec, self.envs, "return", self.normalize_rewards)
        model = Model(*parts, scale)
        acting, judging = map(self._optimizer.init, self._trained(model))
        return self._extended(State(model, acting, judging, running), spec, rng)

    def discount(self, progress: Progress) -> float | jax.Array:
        """γ, after a start with a quarter of its horizon.

        A young policy that sees far ahead learns mostly to avoid an episode's end, and often
        settles for doing nothing.
        """
        if not self.horizon_steps:
            return self.gamma
        return self.gamma ** (4 ** (1 - share_done(progress, self.horizon_steps)))

    def state_values(self, state: State, observation: Observation) -> jax.Array:
        model = state.model
        features = features_of(model.torso, model.encoder(observation))
        return self.in_own_units(model, model.critic(features.critic)[..., 0])

    def with_clone(self, model: Model, clone: Any) -> Model:
        actor = replace(clone.actor, log_std=model.actor.log_std)
        return replace(model, encoder=clone.encoder, torso=clone.torso, actor=actor)

    def value_limits(self) -> tuple[float, float]:
        """A huge value would overflow the running statistics."""
        return (
            HUGE if self.normalize_observations else math.inf,
            HUGE if self.normalize_rewards else math.inf,
        )

    def config_warnings(self) -> list[str]:
        if not self.recurrent or (steps := self.data().sequence) >= _LEAST_SEQUENCE:
            return []
        return [
            f"The recurrent policy's gradient reaches back only {steps} step{'s' * (steps > 1)}, so"
            " it will hardly learn to remember. Its sequences must divide --rollout-length, which"
            f" is {self.rollout_length}, and fit in --batch-size. Make the first a multiple of 32,"
            " and the second at least 32."
        ]

    def _family(self, action: ActionSpec) -> dict[str, Any]:
        possible = families(action)
        family = possible[0] if self.distribution == "auto" else self.distribution
        if family not in possible:
            unbounded = family in ("beta", "tanh-gaussian") and action.continuous
            raise UsageError(
                f"A {family} policy does not fit this action space"
                + (": it needs finite bounds. Bound the space, or use" if unbounded else ". Use")
                + f" --distribution {possible[0]}."
            )
        if not family.endswith("gaussian") and self.initial_std is not None:
            raise UsageError("--initial-std applies only with --distribution gaussian.")
        std = (self.initial_std or 0.5) if family.endswith("gaussian") else None
        return {"distribution": family, "initial_std": std}

    def _actor(
        self, inputs: int, action: ActionSpec, rng: np.random.Generator, torso: Any = None
    ) -> Any:
        family, std = self._family(action).values()

        def make(*sizes: int) -> Network:
            return self.make_actor(sizes[0], sizes[1], rng)

        own = torso.of_options(make, rng) if torso else make
        return DistributionNetwork.around(functools.partial(own, inputs), family, action, std)

    def _networks(self, spec: Spec, rng: np.random.Generator) -> tuple[Any, Any, Any, Any]:
        encoder, torso = perception(spec, self.normalize_observations, rng, self.memory_size)
        actor = self._actor(torso.size, spec.action, rng, torso)
        make = torso.of_whole(lambda inputs, outputs: self.make_critic(inputs, outputs, rng))
        return encoder, torso, actor, make(torso.critic_size, 1)

    def _encoded(self, state: State, rollout: Rollout) -> tuple[Inputs, Rollout]:
        """Each row's inputs, and the rollout with the rewards that are learned from."""
        encoder, roles = state.model.encoder, state.roles
        paid = Paid.of(rollout, roles.agents(encoder, rollout.observation) if roles else None)
        reward = state.model.reward_moments.of_rollout(paid, state.running_return, self.gamma)
        inputs = encoder.of_rollout(rollout, *([roles.counted] if roles else []))
        return inputs, rollout._replace(reward=reward)

    def _trained(self, model: Model) -> tuple[Any, Any]:
        """What the actor's optimiser steps, and what the critic's does."""
        torso, own = replace(model.torso, critic=None), model.torso.critic
        return (model.actor, torso), model.critic if own is None else (model.critic, own)

    def _with_trained(self, model: Model, acting: Any, judging: Any) -> Model:
        critic, own = (judging, None) if model.torso.critic is None else judging
        return replace(model, actor=acting[0], torso=replace(acting[1], critic=own), critic=critic)

    def _stepped(self, *arguments: Any) -> Any:
        return self._optimizer.apply_gradients(*arguments)

    def _gradient_step(
        self,
        state: State,
        loss: Callable[[Model], tuple[jax.Array, Metrics]],
        windows: Sequences | None,
        progress: Progress,
    ) -> tuple[State, Metrics]:
        """One step down a loss of the whole model, and down any auxiliary one on the `windows`."""
        assert self.critic_learning_rate is not None
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)

        def total(trained: Model) -> tuple[jax.Array, Metrics]:
            value, metrics = loss(trained := replace(trained, variables=model.variables))
            if windows is None:
                return value, metrics
            more, found = self._auxiliary_loss(trained, batch_of(windows, trained.torso))
            return value + more, metrics | found

        gradient, metrics = jax.grad(total, has_aux=True)(replace(model, variables=None))
        acting, judging = zip(self._trained(model), self._trained(gradient), strict=True)
        metrics |= {"gradient_norm": norm(acting[1]), "critic_gradient_norm": norm(judging[1])}
        rate = decay * self.learning_rate * progress.after(self.critic_warmup_steps)
        actor, actor_adam = self._stepped(*acting, state.actor_adam, rate, self.max_grad_norm)
        rate, most = decay * self.critic_learning_rate, self.critic_max_grad_norm
        critic, critic_adam = self._stepped(*judging, state.critic_adam, rate, most)
        model = self._with_trained(model, actor, critic)
        state = replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam)
        return self._auxiliary_step(state, gradient.auxiliary, rate), metrics


def share_done(progress: Progress, steps: int) -> jax.Array:
    """Of a start that lasts so many steps, or until the middle of a shorter run."""
    return jnp.clip(progress.steps / float(steps), 2 * progress.fraction, 1)


def as_sequences(x: jax.Array, length: int) -> jax.Array:
    """[T, B, ...] to [N, length, ...]."""
    if length == 1:  # XLA would copy it all twice, to swap that axis
        return x.reshape(x.shape[0] * x.shape[1], 1, *x.shape[2:])
    chunks = x.reshape(len(x) // length, length, *x.shape[1:]).swapaxes(1, 2)
    return jax.lax.collapse(chunks, 0, 2)


def standardized(advantage: jax.Array, valid: jax.Array) -> jax.Array:
    centred = advantage - masked_mean(advantage, valid)
    return centred / (jnp.sqrt(masked_mean(centred**2, valid)) + 1e-8)
