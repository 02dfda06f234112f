"""SAC's policy: a Gaussian passed through tanh, and a categorical for each choice."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from covey.experience import Action, Array, join_action, split_action
from covey.networks.critics import Network
from covey.networks.distributions import Categorical, categorical, normal
from covey.networks.policies import Exploration, Extras
from covey.spec import ActionSpec


class Sample(NamedTuple):
    """An action drawn from the policy."""

    action: Action  # [N, A]
    log_prob: Array  # [N], of its continuous part; 0 if it has none
    choices: Categorical | None  # the distribution of its discrete part


def sample(output: jax.Array, spec: ActionSpec, mask: Array, noise: tuple[Array, Array]) -> Sample:
    """From an actor's output: means, log standard deviations, and then the choices' logits.

    `noise` is standard normal for the first part, [N, D], and uniform for the second.
    """
    size = spec.continuous.size if spec.continuous else 0
    mean, log_std, logits = jnp.split(output, [size, 2 * size], axis=-1)
    log_std = jnp.clip(log_std, -10, 2)
    u = mean + jnp.exp(log_std) * noise[0]
    log_prob = _log_density(noise[0], u, log_std, present := _present(spec, mask))
    u = u if present is None else jnp.where(present, u, 0)
    choices = categorical(logits, spec.choices.counts, mask) if spec.choices else None
    chosen = choices and choices.sample(noise[1])
    return Sample(join_action(chosen, jnp.tanh(u) if size else None), log_prob, choices)


class SoftHead(eqx.Module):
    actor: Network
    warming_up: Array  # then it acts at random
    action: ActionSpec = eqx.field(static=True)

    @property
    def noise_size(self) -> int:
        return sum(noise_sizes(self.action))

    def greedy(self, features: jax.Array, mask: Array = None) -> Action:
        output, (size, _) = self.actor(features), noise_sizes(self.action)
        choices = self._choices(output, mask).greedy() if self.action.choices else None
        return join_action(choices, jnp.tanh(output[:, :size]) if size else None)

    def explore(
        self, features: jax.Array, exploration: Exploration, mask: Array = None
    ) -> tuple[Action, Extras]:
        output, (size, _) = self.actor(features), noise_sizes(self.action)
        uniform, rest = jnp.split(exploration.noise, [size], axis=-1)
        action = sample(output, self.action, mask, (normal(uniform), rest)).action
        choices = self._choices(0 * output, mask).sample(rest) if self.action.choices else None
        at_random = join_action(choices, 2 * uniform - 1 if size else None)
        return jax.tree.map(lambda a, b: jnp.where(self.warming_up, a, b), at_random, action), {}

    def probabilities(self, features: jax.Array, mask: Array) -> jax.Array:
        output = jnp.where(self.warming_up, 0, self.actor(features))
        return self._choices(output, mask).probabilities()

    def log_prob(self, features: jax.Array, action: Action, mask: Array) -> jax.Array:
        output, (size, _) = self.actor(features), noise_sizes(self.action)
        (choices, continuous), found = split_action(self.action, action), jnp.zeros(len(output))
        if size:
            mean, log_std = output[:, :size], jnp.clip(output[:, size : 2 * size], -10, 2)
            u = jnp.arctanh(jnp.clip(continuous, -1 + 1e-7, 1 - 1e-7))
            density = _log_density(
                (u - mean) * jnp.exp(-log_std), u, log_std, _present(self.action, mask)
            )
            found += jnp.where(self.warming_up, -size * math.log(2), density)
        if self.action.choices:
            found += self._choices(jnp.where(self.warming_up, 0, output), mask).log_prob(choices)
        return found

    def _choices(self, output: jax.Array, mask: Array) -> Categorical:
        assert self.action.choices is not None
        counts = self.action.choices.counts
        return categorical(output[:, -sum(counts) :], counts, mask)


def noise_sizes(action: ActionSpec) -> tuple[int, int]:
    """For the continuous part, and for the choices."""
    choices, continuous = action.choices, action.continuous
    options = choices.size * max(choices.counts) if choices else 0
    return continuous.size if continuous else 0, options


def noises(key: jax.Array, rows: int, action: ActionSpec) -> list[tuple[Array, Array]]:
    """For the target's action, and for the actor's."""
    size, options = noise_sizes(action)
    gaussian = jax.random.normal(key, (2, rows, size), jnp.float32)
    uniform = jax.random.uniform(jax.random.fold_in(key, 1), (2, rows, options), minval=1e-7)
    return list(zip(gaussian, uniform, strict=True))


def _present(spec: ActionSpec, mask: Array) -> Array:
    """Of a continuous action on entities, whose mask flags the numbers of those that are there."""
    return mask if spec.continuous and spec.continuous.row else None


def _log_density(z: jax.Array, u: jax.Array, log_std: jax.Array, present: Array) -> jax.Array:
    """Of the action tanh(u), where u is z spreads from its mean (Haarnoja et al. 2018, eq. 21)."""
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))  # log(1 - tanh²u), kept finite
    each = -0.5 * z**2 - log_std - 0.5 * math.log(2 * math.pi) - log_slope
    return (each if present is None else jnp.where(present, each, 0)).sum(-1)
