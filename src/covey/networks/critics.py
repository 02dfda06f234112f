"""Action-value networks."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Action, split_action
from covey.networks.distributions import by_choice
from covey.spec import ActionSpec

Network = Callable[[jax.Array], jax.Array]  # an Equinox module, [..., inputs] to [..., outputs]


class Critics(eqx.Module):
    """An ensemble of K estimates of Q(s, a).

    A continuous action is an input. A choice is not: there is an output for each of its options.
    With C choices a critic runs C times, for each given the others, as in COMA (Foerster et al.
    2018). So it can learn how they interact, without an output for every combination.
    """

    members: tuple[Network, ...]
    action: ActionSpec = eqx.field(static=True)

    @classmethod
    def create(
        cls, count: int, features: int, action: ActionSpec, make: Callable[[int, int], Any]
    ) -> "Critics":
        """`make(inputs, outputs)` builds one member."""
        inputs, outputs = features + (action.continuous.size if action.continuous else 0), 1
        if action.choices:
            outputs = sum(action.choices.counts)
            inputs += outputs if action.choices.size > 1 else 0
        return cls(tuple(make(inputs, outputs) for _ in range(count)), action)

    def __call__(self, features: jax.Array, action: Action) -> jax.Array:
        """Every estimate of these actions' values: [K, N], or with C choices [K × C, N]."""
        choices, continuous = split_action(self.action, action)
        if choices is None:
            x = jnp.concatenate([features, continuous], axis=-1)
            return jnp.stack([member(x)[:, 0] for member in self.members])
        q = self.of_options(features, action)
        chosen = (q * jax.nn.one_hot(choices, q.shape[-1])[None]).sum(-1)
        return chosen.swapaxes(1, 2).reshape(-1, len(features))

    def of_options(self, features: jax.Array, action: Action) -> jax.Array:
        """Each option's value if the rest of the action stays, [K, N, C, max(counts)]."""
        assert self.action.choices is not None
        counts, (choices, continuous) = (
            self.action.choices.counts,
            split_action(self.action, action),
        )
        x = features if continuous is None else jnp.concatenate([features, continuous], axis=-1)
        if len(counts) == 1:
            return jnp.stack([member(x)[:, None] for member in self.members])
        owner, option = np.repeat(range(len(counts)), counts), np.hstack(list(map(range, counts)))
        own = (owner == np.arange(len(counts))[:, None])[:, None]  # [C, 1, options]
        others = (choices[:, owner] == option[None])[None] & ~own
        x = jnp.concatenate([jnp.broadcast_to(x, (len(counts), *x.shape)), others], axis=-1)
        q = jnp.stack([(member(x) * own).sum(0) for member in self.members])
        return by_choice(q, counts, fill=0)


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
