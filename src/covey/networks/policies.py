"""Policy networks: each is one pytree with all that acting needs, statistics included."""

import math
from collections.abc import Sequence
from typing import Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks import distributions
from covey.networks.critics import QNetwork
from covey.networks.distributions import Distribution, Family
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP, Activation
from covey.rollout import Array, Observation
from covey.spec import Choices, Continuous

Extras = dict[str, jax.Array]


class PolicyNetwork(Protocol):
    """Maps a batch of raw observations to actions in the policy's space, [B, A]."""

    @property
    def noise_size(self) -> int:
        """How many uniform numbers `explore` takes for each observation."""

    def greedy(self, observation: Observation) -> jax.Array: ...

    def explore(self, observation: Observation, noise: jax.Array) -> tuple[jax.Array, Extras]:
        """A sampled action, and anything else that the rollout should record about it."""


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


class StochasticPolicy(eqx.Module):
    encoder: Encoder
    actor: DistributionNetwork

    @property
    def noise_size(self) -> int:
        return distributions.noise_size(self.actor.family, self.actor.action)

    def greedy(self, observation: Observation) -> jax.Array:
        return self.actor(self.encoder(observation)).greedy()

    def explore(self, observation: Observation, noise: jax.Array) -> tuple[jax.Array, Extras]:
        return self.actor(self.encoder(observation)).sample(noise), {}


class SquashedPolicy(eqx.Module):
    """A Gaussian passed through tanh."""

    encoder: Encoder
    actor: MLP  # gives the means, then the log standard deviations
    warming_up: Array

    @property
    def noise_size(self) -> int:
        return self.actor.outputs // 2

    def greedy(self, observation: Observation) -> jax.Array:
        return jnp.tanh(self.actor(self.encoder(observation))[:, : self.noise_size])

    def explore(self, observation: Observation, noise: jax.Array) -> tuple[jax.Array, Extras]:
        output = self.actor(self.encoder(observation))
        action, _ = distributions.squashed(output, distributions.normal(noise))
        return jnp.where(self.warming_up, 2 * noise - 1, action), {}


class DeterministicPolicy(eqx.Module):
    """One action for each observation, with Gaussian noise added to explore."""

    encoder: Encoder
    actor: MLP
    std: Array
    warming_up: Array

    @property
    def noise_size(self) -> int:
        return self.actor.outputs

    def greedy(self, observation: Observation) -> jax.Array:
        return jnp.tanh(self.actor(self.encoder(observation)))

    def explore(self, observation: Observation, noise: jax.Array) -> tuple[jax.Array, Extras]:
        action = jnp.clip(self.greedy(observation) + self.std * distributions.normal(noise), -1, 1)
        return jnp.where(self.warming_up, 2 * noise - 1, action), {}


class EpsilonGreedyPolicy(eqx.Module):
    encoder: Encoder
    q: QNetwork
    epsilon: Array

    @property
    def noise_size(self) -> int:
        return 2

    def greedy(self, observation: Observation) -> jax.Array:
        return self.q(self.encoder(observation)).argmax(-1, keepdims=True).astype(jnp.int32)

    def explore(self, observation: Observation, noise: jax.Array) -> tuple[jax.Array, Extras]:
        actions = self.q.mlp.outputs - self.q.dueling
        at_random = jnp.minimum(noise[:, :1] * actions, actions - 1).astype(jnp.int32)
        return jnp.where(noise[:, 1:] < self.epsilon, at_random, self.greedy(observation)), {}
