"""From observations to the features of each role, for one agent or for a team."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.experience import Array, Observation
from covey.networks.encoder import Encoder, Inputs
from covey.networks.team import TeamCriticEncoder, TeamEncoder, TeamTorso
from covey.networks.torso import HiddenState, Torso
from covey.spec import Spec


class Features(NamedTuple):
    """Observations as a loss sees them. A team's hold those of all its agents, end to end."""

    actor: jax.Array  # [..., torso.size], all that the policy sees
    privileged: Array  # [..., P], of the leaves that only critics see; None if there are none
    mask: Array  # [..., options], the legal ones; None if there is no action mask
    observation: Observation  # [..., *shape], raw

    @property
    def critic(self) -> jax.Array:
        """[..., torso.critic_size]: all that a critic sees."""
        if self.privileged is None:
            return self.actor
        return jnp.concatenate([self.privileged, self.actor], axis=-1)


def perception(
    spec: Spec,
    normalize: bool,
    rng: np.random.Generator,
    memory_size: int | None = None,
    share_weights: bool = True,
) -> tuple[Any, Any]:
    """An encoder and a torso, each with a part for the leaves that only critics see.

    For a team they are a `TeamEncoder` and a `TeamTorso`.
    """
    encoder: Any
    torso: Any
    if spec.team is None:
        encoder = Encoder.create(spec, normalize)
        torso = Torso.create(encoder, rng, memory_size)
    else:
        encoder = TeamEncoder.create(spec, normalize)
        owners = [spec.team.owners(group, share_weights) for group in spec.team.groups]
        torso = TeamTorso.create(encoder, owners, rng, memory_size)
    critic = (TeamCriticEncoder if spec.team else Encoder).of_critic(spec, normalize)
    of_critic = critic and Torso.create(critic, rng)
    return replace(encoder, critic=critic), replace(torso, critic=of_critic)


def features_of(torso: Any, inputs: Inputs) -> Features:
    """For a torso with no hidden state, and rows of any shape."""
    return _beside(torso(inputs), torso, inputs)


def unrolled(
    torso: Any, inputs: Inputs, first: jax.Array, hidden_state: HiddenState
) -> tuple[Features, HiddenState]:
    """Of consecutive rows, [T, B, ...], with the hidden state before each if there is one."""
    features, before = torso.unroll(inputs, first, hidden_state)
    return _beside(features, torso, inputs), before


def _beside(features: jax.Array, torso: Any, inputs: Inputs) -> Features:
    privileged = torso.critic(inputs.critic) if getattr(torso, "critic", None) else None
    return Features(features, privileged, inputs.mask, inputs.observation)
