"""What the algorithms for several agents share."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms.batches import Batch
from covey.algorithms.protocol import EACH_AGENT, Metrics
from covey.errors import UsageError
from covey.networks.optimizer import Optimizer, OptimizerState
from covey.networks.team import Agents, PerAgent, Roles, TeamTorso
from covey.options import Mark
from covey.spec import Spec, Team

ShareWeights = Annotated[
    bool,
    Field(description="give a side's homogeneous agents one network, which is told who acts"),
    Mark.SHAPING,
]
CriticInput = Annotated[
    Literal["auto", "state", "observations"],
    Field(description="the environment's state(), or all observations; auto prefers the state"),
]
Groups = tuple[PerAgent, ...]


def checked_team(spec: Spec, share_weights: bool) -> Team:
    team = spec.team
    assert team is not None
    if len(team.fixed) == len(team.names):
        raise UsageError("Every agent is frozen or an opponent, so none would learn.")
    if team.self_play and not share_weights:
        raise UsageError("--self-play gives every seat one policy, so it needs --share-weights.")
    for group in team.groups:
        owners = dict(zip(group.names, team.owners(group, share_weights), strict=True))
        for frozen in (name for name in group.names if name in team.frozen):
            sharing = (name for name in group.names if owners[name] == owners[frozen])
            if learning := [name for name in sharing if name not in team.fixed]:
                raise UsageError(
                    f"{frozen} cannot be frozen while it shares its weights with {learning[0]}."
                    f" Use --no-share-weights, or --opponent {frozen}=RUN."
                )
    return team


def critic_input(team: Team, asked: str) -> str:
    if asked == "state" and team.state is None:
        raise UsageError("--critic-input state needs an environment with a state_space.")
    return "state" if team.state and asked != "observations" else "observations"


def agents_in(batch: Batch, state: Any) -> tuple[Agents, Agents, jax.Array]:
    """Now and later; and those that learn, acted, and have since had a turn or ended."""
    both = batch.now.observation, batch.later.observation
    now, later = (state.roles.agents(state.model.encoder, each) for each in both)
    return now, later, now.acting & now.learns & ~later.waiting & (batch.weight[:, None] > 0)


def held(features: jax.Array, torso: TeamTorso, roles: Roles) -> jax.Array:
    """With no gradient for the torsos of the agents that do not learn."""
    layout, fixed = torso.layout, jax.lax.stop_gradient(features)
    learns = jnp.repeat(roles.learns, np.repeat(layout.sizes, layout.counts))
    return jnp.where(jnp.pad(learns, (0, sum(layout.counts)))[None], features, fixed)


def of_critics(torso: TeamTorso) -> PerAgent:
    """The torso of what only critics see, as one more group for their optimiser."""
    return PerAgent(jax.tree.map(lambda x: x[None], torso.critic), (0,))


def with_trained(torso: TeamTorso, groups: Groups, of_critics: PerAgent) -> TeamTorso:
    return replace(torso, groups=groups, critic=jax.tree.map(lambda x: x[0], of_critics.members))


def apply_gradients_per_agent(
    optimizer: Optimizer,
    networks: Groups,
    gradient: Groups,
    state: OptimizerState,
    rate: jax.Array,
    max_norm: float | None,
) -> tuple[Groups, OptimizerState]:
    """One step, with each agent's gradient clipped by itself.

    Under Adam an agent whose gradient is always zero, as a frozen one's is, keeps its weights.
    """
    clipped = tuple(group.clipped(max_norm) for group in gradient)
    return optimizer.apply_gradients(networks, clipped, state, rate)


def of_each_agent(groups: list[Metrics], counted: jax.Array) -> Metrics:
    """From each group's metrics, [agents], to the team's. NaN leaves out an agent not `counted`."""
    return {
        EACH_AGENT + name: jnp.where(counted, jnp.concatenate([g[name] for g in groups]), jnp.nan)
        for name in groups[0]
    }
