"""A policy network is one pytree with all that acting needs. Its head chooses the actions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks import distributions
from covey.networks.critics import QNetwork
from covey.networks.distributions import Distribution, Family
from covey.networks.encoder import Inputs
from covey.networks.mlp import MLP, Activation
from covey.networks.torso import Memory, Torso
from covey.rollout import Array, Observation
from covey.spec import Choices, Continuous

Extras = dict[str, jax.Array]

LOG_PROB = "log_prob"


class Dice(NamedTuple):
    """What makes each environment explore in its own way."""

    noise: jax.Array  # [B, noise_size], uniform in (0, 1)
    env: jax.Array  # [B], the environments' numbers in the run


class Head(Protocol):
    """Maps a batch of features to actions in the policy's space, [B, A].

    A head may also have `review(rollout, features)`, which is given a finished rollout and the
    features of its row T, and returns the extras to record in place of those from `explore`.
    """

    @property
    def noise_size(self) -> int:
        """How many uniform numbers `explore` takes for each observation."""

    def greedy(self, features: Array) -> jax.Array: ...

    def explore(self, features: Array, dice: Dice) -> tuple[jax.Array, Extras]:
        """A sampled action, and anything else that the rollout should record about it."""


class PolicyNetwork(eqx.Module):
    encoder: Callable[[Observation], Inputs]
    torso: Torso
    head: Head

    def perceive(self, observation: Observation, memory: Memory) -> tuple[jax.Array, Memory]:
        """The features of a batch of raw observations, and what is remembered after them."""
        return self.torso.step(self.encoder(observation), memory)


class DistributionNetwork(eqx.Module):
    """From features to a distribution over actions."""

    mlp: MLP
    log_std: Array | None  # a Gaussian's spread does not depend on the observation
    family: Family = eqx.field(static=True)
    action: Continuous | Choices = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        sizes: Sequence[int],
        activation: Activation,
        family: Family,
        action: Continuous | Choices,
        initial_std: float | None,
        rng: np.random.Generator,
    ) -> Self:
        outputs = distributions.parameter_size(family, action)
        # Small last weights make the first policy the same for every observation.
        mlp = MLP.create([*sizes, outputs], activation, rng, output_gain=0.01)
        if initial_std is None:
            return cls(mlp, None, family, action)
        return cls(mlp, np.full(action.size, math.log(initial_std), np.float32), family, action)

    def __call__(self, features: jax.Array) -> Distribution:
        output = self.mlp(features)
        if self.log_std is not None:
            return distributions.Gaussian(output, jnp.broadcast_to(self.log_std, output.shape))
        if self.family == "beta":
            return distributions.Beta(*jnp.split(1 + jax.nn.softplus(output), 2, axis=-1))
        if self.family == "bernoulli":
            return distributions.Bernoulli(output)
        assert isinstance(self.action, Choices)
        return distributions.categorical(output, self.action.counts)


class SamplingHead(eqx.Module):
    actor: DistributionNetwork
    records: bool = eqx.field(static=True, default=False)  # each action's log-probability

    @property
    def noise_size(self) -> int:
        return distributions.noise_size(self.actor.family, self.actor.action)

    def greedy(self, features: jax.Array) -> jax.Array:
        return self.actor(features).greedy()

    def explore(self, features: jax.Array, dice: Dice) -> tuple[jax.Array, Extras]:
        distribution = self.actor(features)
        action = distribution.sample(dice.noise)
        return action, {LOG_PROB: distribution.log_prob(action)} if self.records else {}


class SquashedHead(eqx.Module):
    """A Gaussian passed through tanh."""

    actor: MLP  # gives the means, then the log standard deviations
    warming_up: Array

    @property
    def noise_size(self) -> int:
        return self.actor.outputs // 2

    def greedy(self, features: jax.Array) -> jax.Array:
        return jnp.tanh(self.actor(features)[:, : self.noise_size])

    def explore(self, features: jax.Array, dice: Dice) -> tuple[jax.Array, Extras]:
        action, _ = distributions.squashed(self.actor(features), distributions.normal(dice.noise))
        return jnp.where(self.warming_up, 2 * dice.noise - 1, action), {}


class DeterministicHead(eqx.Module):
    """One action for each observation, with Gaussian noise added to explore."""

    actor: MLP
    std: Array
    warming_up: Array

    @property
    def noise_size(self) -> int:
        return self.actor.outputs

    def greedy(self, features: jax.Array) -> jax.Array:
        return jnp.tanh(self.actor(features))

    def explore(self, features: jax.Array, dice: Dice) -> tuple[jax.Array, Extras]:
        noise = self.std * distributions.normal(dice.noise)
        action = jnp.clip(self.greedy(features) + noise, -1, 1)
        return jnp.where(self.warming_up, 2 * dice.noise - 1, action), {}


class EpsilonGreedyHead(eqx.Module):
    q: QNetwork
    epsilon: Array  # [], or [envs] to give each environment its own

    @property
    def noise_size(self) -> int:
        return 2

    def greedy(self, features: jax.Array) -> jax.Array:
        return self.q(features).argmax(-1, keepdims=True).astype(jnp.int32)

    def explore(self, features: jax.Array, dice: Dice) -> tuple[jax.Array, Extras]:
        actions = self.q.mlp.outputs - self.q.dueling
        at_random = jnp.minimum(dice.noise[:, :1] * actions, actions - 1).astype(jnp.int32)
        epsilon = self.epsilon[dice.env, None] if self.epsilon.ndim else self.epsilon
        return jnp.where(dice.noise[:, 1:] < epsilon, at_random, self.greedy(features)), {}
