"""A policy network is one pytree with all that acting needs. Its head chooses the actions."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.errors import UsageError
from covey.experience import HIDDEN_STATE, Action, Array, Observation, Rollout
from covey.networks import distributions
from covey.networks.critics import Network, QNetwork
from covey.networks.distributions import Distribution, Family, masked
from covey.networks.mlp import MLP, Activation
from covey.networks.torso import HiddenState
from covey.spec import ActionSpec

Extras = dict[str, jax.Array]

LOG_PROB = "log_prob"


class Exploration(NamedTuple):
    """What makes each environment explore in its own way."""

    noise: jax.Array  # [B, noise_size], uniform in (0, 1)
    env: jax.Array  # [B], the environments' numbers in the run


class Head(Protocol):
    """Maps a batch of features to actions in the policy's space, [B, A].

    Where there is an action mask, [B, sum(counts)], each method gets it as one more argument.
    """

    @property
    def noise_size(self) -> int:
        """How many uniform numbers `explore` takes for each observation."""

    def greedy(self, features: Array, /) -> Action: ...

    def explore(self, features: Array, exploration: Exploration, /) -> tuple[Action, Extras]:
        """A sampled action, and anything else that the rollout should record about it."""


@runtime_checkable
class DiscreteHead(Protocol):
    """A head for choices that serves `Policy.probabilities`."""

    def probabilities(self, features: Array, mask: Array, /) -> jax.Array:
        """With which `explore` takes each option, [B, C, max(counts)]."""


def _for_actor(part: Any) -> Any:
    return replace(part, critic=None) if getattr(part, "critic", None) else part


class PolicyNetwork(eqx.Module):
    """From raw observations to actions: the encoder, then the torso, then the head.

    It leaves out what the first two hold for critics.
    """

    encoder: Any = eqx.field(converter=_for_actor)
    torso: Any = eqx.field(converter=_for_actor)
    head: Head
    records_hidden_state: bool = eqx.field(static=True, default=False, kw_only=True)  # for replay

    @property
    def noise_size(self) -> int:
        return self.head.noise_size

    def act(
        self,
        observation: Observation,
        hidden_state: HiddenState,
        exploration: Exploration | None,
        mask: Any = None,
    ) -> tuple[Action, Extras, HiddenState]:
        """Greedy without `exploration`. A `mask` takes the place of the observation's own."""
        inputs = self.encoder(observation)
        features, hidden_state = self.torso.step(inputs, hidden_state)
        mask = inputs.mask if mask is None else mask
        masks = () if mask is None else (mask,)
        if masks and len(inspect.signature(self.head.greedy).parameters) < 2:
            raise UsageError(f"The policy's {type(self.head).__name__} takes no action mask.")
        if exploration is None:
            return self.head.greedy(features, *masks), {}, hidden_state
        action, extras = self.head.explore(features, exploration, *masks)
        if self.records_hidden_state and hidden_state is not None:
            extras = extras | {HIDDEN_STATE: hidden_state}
        return action, extras, hidden_state

    def probabilities(
        self, observation: Observation, hidden_state: HiddenState, mask: Any = None
    ) -> Any:
        if not isinstance(self.head, DiscreteHead):
            raise UsageError(f"The policy's {type(self.head).__name__} gives no probabilities.")
        inputs = self.encoder(observation)
        features, _ = self.torso.step(inputs, hidden_state)
        return self.head.probabilities(features, inputs.mask if mask is None else mask)

    def log_prob(
        self, observation: Observation, hidden_state: HiddenState, action: Action, mask: Any = None
    ) -> Any:
        """With which it would explore by that action, [B]."""
        inputs = self.encoder(observation)
        features, _ = self.torso.step(inputs, hidden_state)
        return log_prob_of(self.head, features, inputs.mask if mask is None else mask, action)

    def final_extras(self, rollout: Rollout, hidden_state: HiddenState) -> Extras | None:
        """What a finished rollout should record, if not what `act` emitted.

        That rollout's observation is only row T, and the hidden state is the one before it.
        """
        return None


def log_prob_of(head: Any, features: jax.Array, mask: Array, action: Action) -> jax.Array:
    if hasattr(head, "log_prob"):
        return head.log_prob(features, action, mask)
    if not isinstance(head, DiscreteHead):
        raise UsageError(f"The policy's {type(head).__name__} has no method log_prob.")
    each = jnp.take_along_axis(head.probabilities(features, mask), action[..., None], -1)
    return jnp.log(each).sum((-2, -1))


class DistributionNetwork(eqx.Module):
    """From features, and any action mask, to a distribution over actions.

    That has `sample(noise)`, `greedy()`, `log_prob(action)` and `entropy()`.
    """

    mlp: Network
    log_std: Array | None  # a Gaussian's spread does not depend on the observation
    family: Family = eqx.field(static=True)
    action: ActionSpec = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        sizes: Sequence[int],
        activation: Activation,
        family: Family,
        action: ActionSpec,
        initial_std: float | None,
        rng: np.random.Generator,
    ) -> Self:
        def make(outputs: int) -> MLP:
            return MLP.create([*sizes, outputs], activation, rng, output_gain=0.01)

        return cls.around(make, family, action, initial_std)

    @classmethod
    def around(
        cls,
        make: Callable[[int], Network],
        family: Family,
        action: ActionSpec,
        initial_std: float | None,
    ) -> Self:
        """With the network that `make(outputs)` builds."""
        network = make(distributions.parameter_size(family, action))
        if initial_std is None or action.continuous is None:
            return cls(network, None, family, action)
        log_std = np.full(
            action.continuous.row or action.continuous.size, math.log(initial_std), np.float32
        )
        return cls(network, log_std, family, action)

    def __call__(self, features: jax.Array, mask: Array = None) -> Distribution:
        output, choices = self.mlp(features), self.action.choices
        if self.family == "bernoulli":
            return distributions.bernoulli(output, mask)
        if choices is None and (row := getattr(self.action, "row", 0)):
            present = mask[..., ::row]
            blocks = output.reshape(*present.shape[:-1], -1, present.shape[-1], row).swapaxes(
                -3, -2
            )
            return distributions.PerEntity(
                self._continuous(jax.lax.collapse(blocks, blocks.ndim - 2)), present
            )
        if choices is None:
            return self._continuous(output)
        if self.action.continuous is None:
            return distributions.categorical(output, choices.counts, mask)
        logits, rest = jnp.split(output, [sum(choices.counts)], axis=-1)
        of_choices = distributions.categorical(logits, choices.counts, mask)
        return distributions.Product(of_choices, self._continuous(rest))

    def _continuous(self, output: jax.Array) -> distributions.Gaussian | distributions.Beta:
        if self.log_std is not None:
            mean = jnp.tanh(output) if self.family == "tanh-gaussian" else output
            return distributions.Gaussian(mean, jnp.broadcast_to(self.log_std, output.shape))
        return distributions.Beta(*jnp.split(1 + jax.nn.softplus(output), 2, axis=-1))


class SamplingHead(eqx.Module):
    """Explores by sampling a `DistributionNetwork`."""

    actor: DistributionNetwork
    records: bool = eqx.field(static=True, default=False)  # each action's log-probability

    @property
    def noise_size(self) -> int:
        return distributions.noise_size(self.actor.family, self.actor.action)

    def greedy(self, features: jax.Array, mask: Array = None) -> Action:
        return self._distribution(features, mask).greedy()

    def explore(
        self, features: jax.Array, exploration: Exploration, mask: Array = None
    ) -> tuple[Action, Extras]:
        distribution = self._distribution(features, mask)
        action = distribution.sample(exploration.noise)
        return action, {LOG_PROB: distribution.log_prob(action)} if self.records else {}

    def probabilities(self, features: jax.Array, mask: Array) -> jax.Array:
        return self._distribution(features, mask).probabilities()

    def log_prob(self, features: jax.Array, action: Action, mask: Array) -> jax.Array:
        def is_gaussian(node: Any) -> bool:
            return isinstance(node, distributions.Gaussian)

        found, continuous = self._distribution(features, mask), self.actor.action.continuous
        if continuous and continuous.bounded:
            found = jax.tree.map(
                lambda x: distributions.Clipped(*x) if is_gaussian(x) else x,
                found,
                is_leaf=is_gaussian,
            )
        return found.log_prob(action)

    def _distribution(self, features: jax.Array, mask: Array) -> Any:
        return self.actor(features) if mask is None else self.actor(features, mask)


class DeterministicHead(eqx.Module):
    """The tanh of an actor's output, with Gaussian noise added to explore."""

    actor: Network
    std: Array
    warming_up: Array  # then it acts at random
    noise_size: int = eqx.field(static=True)  # the action's size

    def greedy(self, features: jax.Array) -> jax.Array:
        return jnp.tanh(self.actor(features))

    def explore(self, features: jax.Array, exploration: Exploration) -> tuple[jax.Array, Extras]:
        noise = self.std * distributions.normal(exploration.noise)
        action = jnp.clip(self.greedy(features) + noise, -1, 1)
        return jnp.where(self.warming_up, 2 * exploration.noise - 1, action), {}

    def log_prob(self, features: jax.Array, action: jax.Array, mask: None) -> jax.Array:
        noisy = distributions.Clipped(self.greedy(features), jnp.log(self.std))
        return jnp.where(self.warming_up, -self.noise_size * math.log(2), noisy.log_prob(action))


class EpsilonGreedyHead(eqx.Module):
    """The legal action with the highest Q-value, or with probability ε any legal one."""

    q: QNetwork
    epsilon: Array  # [], or [envs] to give each environment its own

    @property
    def noise_size(self) -> int:
        return 2

    def greedy(self, features: jax.Array, mask: Array = None) -> jax.Array:
        return best_action(self.q(features), mask)[:, None]

    def explore(
        self, features: jax.Array, exploration: Exploration, mask: Array = None
    ) -> tuple[jax.Array, Extras]:
        q, (pick, toss) = self.q(features), jnp.split(exploration.noise, 2, axis=1)
        legal = q.shape[1] if mask is None else mask.sum(1, keepdims=True)
        at_random = jnp.minimum(pick * legal, legal - 1).astype(jnp.int32)
        if mask is not None:  # from a rank among the legal actions to that action
            at_random = (mask.cumsum(1) <= at_random).sum(1, keepdims=True, dtype=jnp.int32)
        epsilon = self.epsilon[exploration.env, None] if self.epsilon.ndim else self.epsilon
        return jnp.where(toss < epsilon, at_random, best_action(q, mask)[:, None]), {}

    def probabilities(self, features: jax.Array, mask: Array) -> jax.Array:
        q, epsilon = self.q(features), jnp.ravel(self.epsilon)[0]
        uniform = jax.nn.softmax(masked(jnp.zeros_like(q), mask))
        greedy = jax.nn.one_hot(best_action(q, mask), q.shape[1])
        return (epsilon * uniform + (1 - epsilon) * greedy)[:, None]


def best_action(q: jax.Array, mask: Array) -> jax.Array:
    """The legal one with the highest value, from [..., actions] to [...]."""
    return (q if mask is None else jnp.where(mask, q, -jnp.inf)).argmax(-1).astype(jnp.int32)
