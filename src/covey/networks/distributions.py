"""Distributions over actions in the policy's own space.

Actions are [..., A]; log-probabilities and entropies are summed over A. Sampling takes uniform
noise in (0, 1), [..., noise_size]: a JAX key would take far longer to compile and to use.
"""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array
from covey.spec import ActionSpec

Family = Literal["beta", "gaussian", "tanh-gaussian", "categorical", "bernoulli"]

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_EDGE = 1e-6  # how near a Beta sample may lie to a bound, where its density is zero
# The logit of an illegal option. With -inf, its share of the entropy would be NaN.
_IMPOSSIBLE = -1e9
_TRIES = 4  # each accepts at least 95% of the time, so all fail under 7 times in a million


def normal(noise: jax.Array) -> jax.Array:
    return math.sqrt(2) * jax.lax.erf_inv(2 * noise - 1)


class Gaussian(NamedTuple):
    mean: jax.Array
    log_std: jax.Array

    def greedy(self) -> jax.Array:
        return self.mean

    def sample(self, noise: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * normal(noise)

    def log_prob(self, action: jax.Array) -> jax.Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * z**2 - self.log_std - _HALF_LOG_2PI).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 + _HALF_LOG_2PI).sum(-1)


class Clipped(NamedTuple):
    """A Gaussian whose draws are clipped to ±1, so that each bound has a probability of its own."""

    mean: jax.Array
    log_std: jax.Array

    def log_prob(self, action: jax.Array) -> jax.Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        beyond = jax.scipy.special.log_ndtr(-jnp.sign(action) * z)
        within = -0.5 * z**2 - self.log_std - _HALF_LOG_2PI
        return jnp.where(jnp.abs(action) < 1, within, beyond).sum(-1)


class Beta(NamedTuple):
    """Beta(α, β), stretched from (0, 1) to (-1, 1). Both parameters are at least 1."""

    alpha: jax.Array
    beta: jax.Array

    def greedy(self) -> jax.Array:
        return (self.alpha - self.beta) / (self.alpha + self.beta)

    def sample(self, noise: jax.Array) -> jax.Array:
        draws = _gamma(jnp.concatenate([self.alpha, self.beta], axis=-1), noise)
        x, y = jnp.split(draws, 2, axis=-1)
        return (x - y) / (x + y)

    def log_prob(self, action: jax.Array) -> jax.Array:
        x = jnp.clip((action + 1) / 2, _EDGE, 1 - _EDGE)
        density = (self.alpha - 1) * jnp.log(x) + (self.beta - 1) * jnp.log1p(-x)
        return (density - self._log_normalizer()).sum(-1)

    def entropy(self) -> jax.Array:
        (a, b), (of_a, of_b, of_sum) = self, _digamma(self._with_sum)
        terms = (a + b - 2) * of_sum - (a - 1) * of_a - (b - 1) * of_b
        return (self._log_normalizer() + terms).sum(-1)

    def _log_normalizer(self) -> jax.Array:
        of_a, of_b, of_sum = _log_gamma(self._with_sum)
        return of_a + of_b - of_sum + math.log(2)

    @property
    def _with_sum(self) -> jax.Array:
        """One array takes a third of the operations, each of which must be compiled."""
        return jnp.stack([self.alpha, self.beta, self.alpha + self.beta])


class Categorical(NamedTuple):
    """A independent choices. Those with fewer than N options are padded with impossible ones."""

    log_p: jax.Array  # [..., A, N]

    def greedy(self) -> jax.Array:
        return self.log_p.argmax(-1).astype(jnp.int32)

    def sample(self, noise: jax.Array) -> jax.Array:
        gumbel = -jnp.log(-jnp.log(noise.reshape(self.log_p.shape)))
        return (self.log_p + gumbel).argmax(-1).astype(jnp.int32)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return (self.log_p * jax.nn.one_hot(action, self.log_p.shape[-1])).sum((-2, -1))

    def entropy(self) -> jax.Array:
        return -(jnp.exp(self.log_p) * self.log_p).sum((-2, -1))

    def probabilities(self) -> jax.Array:
        return jnp.exp(self.log_p)


class Bernoulli(NamedTuple):
    logits: jax.Array

    def greedy(self) -> jax.Array:
        return (self.logits > 0).astype(jnp.int32)

    def sample(self, noise: jax.Array) -> jax.Array:
        return (noise < jax.nn.sigmoid(self.logits)).astype(jnp.int32)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return (action * self.logits - jax.nn.softplus(self.logits)).sum(-1)

    def entropy(self) -> jax.Array:
        return (jax.nn.softplus(self.logits) - jax.nn.sigmoid(self.logits) * self.logits).sum(-1)

    def probabilities(self) -> jax.Array:
        return jax.nn.sigmoid(jnp.stack([-self.logits, self.logits], axis=-1))


class Product(NamedTuple):
    """Of a mixed action, whose two parts are independent given the observation."""

    choices: Categorical
    continuous: Gaussian | Beta

    def greedy(self) -> dict[str, jax.Array]:
        return {"choices": self.choices.greedy(), "continuous": self.continuous.greedy()}

    def sample(self, noise: jax.Array) -> dict[str, jax.Array]:
        first, rest = jnp.split(noise, [math.prod(self.choices.log_p.shape[-2:])], axis=-1)
        return {"choices": self.choices.sample(first), "continuous": self.continuous.sample(rest)}

    def log_prob(self, action: Any) -> jax.Array:
        of_choices = self.choices.log_prob(action["choices"])
        return of_choices + self.continuous.log_prob(action["continuous"])

    def entropy(self) -> jax.Array:
        return self.choices.entropy() + self.continuous.entropy()

    def probabilities(self) -> jax.Array:
        return self.choices.probabilities()


class PerEntity(NamedTuple):
    """Of a continuous action with a row for each entity. An absent one's is 0, and is certain."""

    rows: Any  # a distribution over [..., N, row]
    present: jax.Array  # [..., N]

    def greedy(self) -> jax.Array:
        return self._flat(self.rows.greedy())

    def sample(self, noise: jax.Array) -> jax.Array:
        return self._flat(self.rows.sample(noise.reshape(*self.present.shape, -1)))

    def log_prob(self, action: jax.Array) -> jax.Array:
        each = self.rows.log_prob(action.reshape(*self.present.shape, -1))
        return jnp.where(self.present, each, 0).sum(-1)

    def entropy(self) -> jax.Array:
        return jnp.where(self.present, self.rows.entropy(), 0).sum(-1)

    def _flat(self, rows: jax.Array) -> jax.Array:
        return jax.lax.collapse(jnp.where(self.present[..., None], rows, 0), rows.ndim - 2)


Distribution = Gaussian | Beta | Categorical | Bernoulli | Product | PerEntity


def families(action: ActionSpec) -> tuple[Family, ...]:
    """Those that can describe an action, or a mixed one's continuous part. The usual is first."""
    if action.continuous:
        return ("beta", "gaussian", "tanh-gaussian") if action.continuous.bounded else ("gaussian",)
    assert action.choices is not None
    is_flags = action.choices.binary and not action.choices.row
    return ("bernoulli", "categorical") if is_flags else ("categorical",)


def parameter_size(family: Family, action: ActionSpec) -> int:
    """How many numbers a network must give: those of the choices, and then the others."""
    if family == "bernoulli":
        return action.size
    logits = sum(action.choices.counts) if action.choices else 0
    return logits + (action.continuous.size if action.continuous else 0) * (1 + (family == "beta"))


def noise_size(family: Family, action: ActionSpec) -> int:
    if family == "bernoulli":
        return action.size
    size = action.choices.size * max(action.choices.counts) if action.choices else 0
    if action.continuous:
        size += action.continuous.size * (4 * _TRIES if family == "beta" else 1)
    return size


def categorical(logits: jax.Array, counts: tuple[int, ...], mask: Array = None) -> Categorical:
    """From the choices' logits laid end to end, [..., sum(counts)], and a mask of that shape."""
    log_p = jax.nn.log_softmax(by_choice(masked(logits, mask), counts))
    if mask is None:
        return Categorical(log_p)
    # Again, since a NaN observation would have spread to the illegal options.
    return Categorical(masked(log_p, by_choice(mask.astype(log_p.dtype), counts, fill=0) > 0))


def bernoulli(logits: jax.Array, mask: Array = None) -> Bernoulli:
    """A mask, [..., 2A], says of each bit whether it may be 0, and whether 1."""
    if mask is None:
        return Bernoulli(logits)
    return Bernoulli(masked(-masked(-logits, mask[..., 0::2]), mask[..., 1::2]))


def masked(scores: jax.Array, mask: Array) -> jax.Array:
    """Logits or values, with those of illegal options too low ever to be chosen."""
    return scores if mask is None else jnp.where(mask, scores, _IMPOSSIBLE)


def by_choice(x: jax.Array, counts: tuple[int, ...], fill: float = _IMPOSSIBLE) -> jax.Array:
    """From a value for each option, [..., sum(counts)], to [..., A, max(counts)]."""
    if len(set(counts)) == 1:
        return x.reshape(*x.shape[:-1], len(counts), -1)
    real = np.arange(max(counts)) < np.array(counts)[:, None]
    padded = x[..., real.cumsum().reshape(real.shape) - 1]
    return jnp.where(jnp.broadcast_to(real, padded.shape), padded, fill)


def _gamma(shape: jax.Array, noise: jax.Array) -> jax.Array:
    """Gamma(shape ≥ 1) by Marsaglia and Tsang 2000, with a fixed number of tries."""
    noise = noise.reshape(*shape.shape, 2, _TRIES)
    x, u = normal(noise[..., 0, :]), noise[..., 1, :]
    d = shape[..., None] - 1 / 3
    v = jnp.maximum(1 + x * jax.lax.rsqrt(9 * d), 0.0) ** 3
    accepted = jnp.log(u) < 0.5 * x**2 + d * (1 - v + jnp.log(v))
    chosen = jnp.ones_like(shape)
    for attempt in range(_TRIES):
        chosen = jnp.where(accepted[..., attempt], v[..., attempt], chosen)
    return d[..., 0] * chosen


# JAX's own two functions cover negative arguments too, and their gradients are slow to compile
# and to run. For x ≥ 1, Stirling's series at x + 3 is as exact as float32.


@jax.custom_jvp
def _log_gamma(x: jax.Array) -> jax.Array:
    z, r = x + 3, 1 / (x + 3)
    series = (1 / 12 - (1 / 360 - 1 / 1260 * r**2) * r**2) * r
    return (z - 0.5) * jnp.log(z) - z + _HALF_LOG_2PI + series - jnp.log(x * (x + 1) * (x + 2))


def _digamma(x: jax.Array) -> jax.Array:
    z, r = x + 3, 1 / (x + 3)
    series = (1 / 12 - (1 / 120 - 1 / 252 * r**2) * r**2) * r**2
    return jnp.log(z) - 0.5 * r - series - 1 / x - (2 * x + 3) / ((x + 1) * (x + 2))


_log_gamma.defjvps(lambda change, _, x: change * _digamma(x))
