"""A team's policy: an encoder and a torso for all agents, and then each one's own head."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import HIDDEN_STATE, Action, Array, Observation
from covey.networks.policies import Exploration, Extras, PolicyNetwork, log_prob_of
from covey.networks.team import PerAgent, TeamEncoder, TeamTorso, agents_first
from covey.networks.torso import HiddenState


class _Heads(eqx.Module):
    groups: tuple[PerAgent, ...]


class TeamPolicy(PolicyNetwork):
    """Each agent sees only its own observation. Actions and masks are tuples by group."""

    head: Any

    @classmethod
    def create(
        cls,
        encoder: TeamEncoder,
        torso: TeamTorso,
        heads: Iterable[PerAgent],
        records_hidden_state: bool = False,
    ) -> Self:
        """`heads` has one `PerAgent` of heads for each group."""
        return cls(encoder, torso, _Heads(tuple(heads)), records_hidden_state=records_hidden_state)

    @property
    def noise_size(self) -> int:
        return sum(self._noise_sizes)

    def act(
        self,
        observation: Observation,
        hidden_state: HiddenState,
        exploration: Exploration | None,
        mask: Any = None,
    ) -> tuple[Action, Extras, HiddenState]:
        def act(head: Any, features: jax.Array, mask: Array, noise: Array) -> Action:
            masks = () if mask is None else (mask,)
            if exploration is None:
                return head.greedy(features, *masks)
            return head.explore(features, exploration._replace(noise=noise), *masks)[0]

        noises: list[Array] = [None] * len(self.head.groups)
        if exploration is not None:
            blocks = jnp.split(exploration.noise, np.cumsum(self._noise_sizes)[:-1], axis=-1)
            pairs = zip(blocks, self.encoder.layout.counts, strict=True)
            noises = [block.reshape(len(block), count, -1).swapaxes(0, 1) for block, count in pairs]
        action, after = self._mapped(act, observation, hidden_state, mask, noises)
        if self.records_hidden_state and exploration is not None and after is not None:
            return action, {HIDDEN_STATE: after}, after
        return action, {}, after

    def probabilities(
        self, observation: Observation, hidden_state: HiddenState, mask: Any = None
    ) -> Any:
        """None for a group whose mask is None: `Policy` gives one to each that has choices."""

        def of_agent(head: Any, features: jax.Array, mask: Array) -> Array:
            return None if mask is None else head.probabilities(features, mask)

        return self._mapped(of_agent, observation, hidden_state, mask)[0]

    def log_prob(
        self, observation: Observation, hidden_state: HiddenState, action: Action, mask: Any = None
    ) -> Any:
        """[B, agents] for each group."""
        each = agents_first(action, 1)
        return self._mapped(log_prob_of, observation, hidden_state, mask, each)[0]

    def _mapped(
        self,
        function: Callable[..., Any],
        observation: Observation,
        hidden_state: HiddenState,
        masks: Any,
        *more: Any,
    ) -> tuple[tuple[Any, ...], HiddenState]:
        """`function(head, features, mask, *more)` for each agent, as [B, agents, ...]."""
        inputs = self.encoder(observation)
        features, hidden_state = self.torso.step(inputs, hidden_state)
        own = inputs.mask
        if masks is not None:
            own = [a if b is None else b for a, b in zip(own, masks, strict=True)]
        own = agents_first(own, 1)
        given = zip(self.head.groups, self.torso.layout.own(features), own, *more, strict=True)
        found = tuple(heads.each(function, *arguments) for heads, *arguments in given)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), found), hidden_state

    @property
    def _noise_sizes(self) -> list[int]:
        pairs = zip(self.encoder.layout.counts, self.head.groups, strict=True)
        return [count * group.members.noise_size for count, group in pairs]
