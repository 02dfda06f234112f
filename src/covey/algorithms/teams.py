"""What the algorithms for several agents share."""

from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from covey.algorithms.protocol import EACH_AGENT, Metrics
from covey.errors import UsageError
from covey.networks.optimizer import Optimizer, OptimizerState
from covey.networks.team import PerAgent
from covey.spec import Spec, Team

ShareWeights = Annotated[
    bool, Field(description="give homogeneous agents one network, which is told who acts")
]
Groups = tuple[PerAgent, ...]


def checked_team(spec: Spec, share_weights: bool) -> Team:
    team = spec.team
    assert team is not None
    if len(team.fixed) == len(team.names):
        raise UsageError("Every agent is frozen or an opponent, so none would learn.")
    for group in team.groups:
        frozen = [name for name in group.names if name in team.frozen]
        learning = [name for name in group.names if name not in team.fixed]
        if share_weights and frozen and learning:
            raise UsageError(
                f"{frozen[0]} cannot be frozen while it shares its weights with {learning[0]}."
                f" Use --no-share-weights, or --opponent {frozen[0]}=RUN."
            )
    return team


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
