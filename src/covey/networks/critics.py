"""Action-value networks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.errors import UsageError
from covey.experience import Action, split_action
from covey.networks.distributions import by_choice
from covey.networks.normalization import calibrated
from covey.networks.support import Support
from covey.spec import ActionSpec

Network = Callable[[jax.Array], jax.Array]  # an Equinox module, [..., inputs] to [..., outputs]


class Critics(eqx.Module):
    """An ensemble of K estimates of Q(s, a).

    A continuous action is an input. A choice is not: there is an output for each of its options.
    With C choices a critic runs C times, for each given the others, as in COMA (Foerster et al.
    2018). So it can learn how they interact, without an output for every combination.

    With a `support`, an output is the logits of a distribution of returns, and Q is its mean.
    """

    members: tuple[Network, ...]
    action: ActionSpec = eqx.field(static=True)
    support: Support | None = eqx.field(static=True, default=None)
    features: int | None = eqx.field(static=True, default=None)  # how many it takes

    @classmethod
    def create(
        cls,
        count: int,
        features: int,
        action: ActionSpec,
        make: Callable[[int, int], Any],
        support: Support | None = None,
    ) -> "Critics":
        """`make(inputs, outputs)` builds one member."""
        inputs, outputs = features + (action.continuous.size if action.continuous else 0), 1
        if action.choices:
            outputs = sum(action.choices.counts)
            inputs += outputs if action.choices.size > 1 else 0
        outputs *= support.atoms if support else 1
        return cls(tuple(make(inputs, outputs) for _ in range(count)), action, support, features)

    def __call__(self, features: jax.Array, action: Action) -> jax.Array:
        """Every estimate of these actions' values: [K, N], or with C choices [K × C, N]."""
        return _values(self.logits(features, action), self.support)

    def of_options(self, features: jax.Array, action: Action) -> jax.Array:
        """Each option's value if the rest of the action stays, [K, N, C, max(counts)]."""
        return _values(self.logits_of_options(features, action), self.support)

    def logits(self, features: jax.Array, action: Action) -> jax.Array:
        """As a call, with a last axis of atoms. Without a support, that holds only the value."""
        if self.action.choices is None:
            x = self._inputs(features, action)
            return jnp.stack([member(x) for member in self.members])
        each = self.logits_of_options(features, action)
        (choices, _) = split_action(self.action, action)
        chosen = (each * jax.nn.one_hot(choices, each.shape[-2])[None, ..., None]).sum(-2)
        return self._where_present(jax.lax.collapse(chosen.swapaxes(1, 2), 0, 2), features)

    def logits_of_options(self, features: jax.Array, action: Action) -> jax.Array:
        """As `of_options`, with that last axis."""
        assert self.action.choices is not None
        counts, x = self.action.choices.counts, self._inputs(features, action)
        outputs = [member(x).reshape(*x.shape[:-1], -1, sum(counts)) for member in self.members]
        if len(counts) > 1:
            outputs = [(each * _own(counts)[:, None, None]).sum(0) for each in outputs]
        return jnp.moveaxis(by_choice(jnp.stack(outputs), counts, fill=0), 2, -1)

    def _shares(self, features: jax.Array) -> jax.Array | None:
        """[N, C]: what each choice of an entity counts for. With none present, the first does."""
        if not (choices := self.action.choices) or not choices.row:
            return None
        flags = features[:, -choices.size // choices.row :].repeat(choices.row, 1)
        flags += (np.arange(choices.size) == 0)[None] & (flags.sum(1, keepdims=True) == 0)
        return flags / flags.sum(1, keepdims=True)

    def over_choices(self, each: jax.Array, features: jax.Array) -> jax.Array:
        """The mean over the last axis of [..., N, C]."""
        if (shares := self._shares(features)) is None:
            return each.mean(-1)
        return (each * jnp.broadcast_to(shares, each.shape)).sum(-1)

    def _where_present(self, estimates: jax.Array, features: jax.Array) -> jax.Array:
        """Those of `logits`, where an absent entity has the mean of the rest, and no gradient."""
        if (shares := self._shares(features)) is None:
            return estimates
        each = estimates.reshape(len(self.members), -1, *estimates.shape[1:])
        shares = shares.T[None, ..., None]
        mean = jax.lax.stop_gradient((each * shares).sum(1, keepdims=True))
        return jnp.where(shares > 0, each, mean).reshape(estimates.shape)

    def calibrated(self, features: jax.Array, action: Action) -> "Critics":
        """With the statistics of this batch in any batch normalisation."""
        x = self._inputs(features, action)
        return replace(self, members=tuple(calibrated(member, x) for member in self.members))

    def _inputs(self, features: jax.Array, action: Action) -> jax.Array:
        """[N, inputs], or with several choices [C, N, inputs]."""
        if self.features not in (None, features.shape[-1]):
            raise UsageError(
                f"The critics take {self.features} features, and got {features.shape[-1]}. With"
                " --critic-only, give them batch.now.critic or batch.later.critic."
            )
        choices, continuous = split_action(self.action, action)
        x = features if continuous is None else jnp.concatenate([features, continuous], axis=-1)
        if self.action.choices is None or len(counts := self.action.choices.counts) == 1:
            return x
        owner, option = np.repeat(range(len(counts)), counts), np.hstack(list(map(range, counts)))
        others = (choices[:, owner] == option[None])[None] & ~_own(counts)[:, None]
        return jnp.concatenate([jnp.broadcast_to(x, (len(counts), *x.shape)), others], axis=-1)


class QNetwork(eqx.Module):
    """Q(s, a) for each of a few actions, [..., F] to [..., actions]."""

    mlp: Network  # with a dueling head, its first output is the state's value
    dueling: bool = eqx.field(static=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        output = self.mlp(features)
        if not self.dueling:
            return output
        value, advantage = output[..., :1], output[..., 1:]  # Wang et al. 2016, equation 9
        return value + advantage - advantage.mean(-1, keepdims=True)


def _values(logits: jax.Array, support: Support | None) -> jax.Array:
    return logits[..., 0] if support is None else support.mean(jax.nn.softmax(logits))


def _own(counts: tuple[int, ...]) -> np.ndarray:
    """[C, options]: which options belong to each choice."""
    return np.repeat(range(len(counts)), counts) == np.arange(len(counts))[:, None]
