"""What the algorithms for several agents share."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import batches
from covey.algorithms.protocol import EACH_AGENT, Metrics
from covey.algorithms.rewards import Paid
from covey.errors import UsageError
from covey.experience import Action, Array, Observation, Rollout, Sequences, Transitions
from covey.networks.encoder import Encoder, Inputs
from covey.networks.optimizer import Optimizer, OptimizerState
from covey.networks.team import PerAgent, Roles, TeamEncoder, TeamTorso
from covey.networks.torso import Torso
from covey.spec import Spec, Status, Team

ShareWeights = Annotated[
    bool, Field(description="give a side's homogeneous agents one network, which is told who acts")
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


def perception(options: Any, spec: Spec, rng: np.random.Generator) -> tuple[TeamEncoder, TeamTorso]:
    """All that lies between the agents' observations and their features."""
    assert spec.team is not None
    encoder = TeamEncoder.create(spec, options.normalize_observations)
    owners = [spec.team.owners(group, options.share_weights) for group in spec.team.groups]
    return encoder, TeamTorso.create(encoder, owners, rng, options.memory_size)


def perception_of_state(
    options: Any, spec: Spec, rng: np.random.Generator
) -> tuple[Encoder | None, Torso | None]:
    if spec.team is None or spec.team.state is None:
        return None, None
    encoder = Encoder.create(spec.team.state, options.normalize_observations)
    return encoder, Torso.create(encoder, rng)


def state_including(encoder: Encoder | None, rollout: Rollout) -> Encoder | None:
    global_state = rollout._replace(observation=rollout.observation.under("state"))
    return encoder and encoder.including(global_state)


def learning(encoder: TeamEncoder, roles: Roles, observation: Observation) -> jax.Array:
    """The agents whose experience is learned from, [..., agents]."""
    past = encoder.played_by_past(observation)
    return ~past & jnp.broadcast_to(roles.learns, past.shape)


def paid(encoder: TeamEncoder, roles: Roles, rollout: Rollout) -> Paid:
    status, valid = roles.status(encoder.status(rollout.observation)), rollout.valid
    playing = (status == Status.ACTING) | (status == Status.WAITING)
    counted = (playing & learning(encoder, roles, rollout.observation))[:-1] & valid[..., None]
    ended, terminated = (
        valid & rollout.last[1:],
        (status[1:] == Status.TERMINATED) | (status[1:] == Status.ABSENT),
    )
    ends = ended & terminated.any(-1), ended & ~terminated.all(-1)
    return Paid(rollout.reward, counted, rollout, *ends, (playing[:-1].all(-1) | ~valid).all())


def observed(state: Any, rollout: Rollout, gamma: float) -> Any:
    """An off-policy state, with its model's `encoder` and `reward_moments` moved by a rollout."""
    model = state.model
    roles = state.roles.including(model.encoder.status(rollout.observation), rollout)
    given = paid(model.encoder, roles, rollout)
    scale, running = model.reward_moments.moved(given, state.running_return, gamma)
    encoder = model.encoder.including(rollout, roles.counted)
    model = replace(model, encoder=encoder, reward_moments=scale)
    return replace(state, model=model, roles=roles, running_return=running)


class Scene(NamedTuple):
    """A team's observation as a loss sees it. The agents' axis comes after those of the rows."""

    features: Any  # of all agents; their inputs, until it has passed a torso
    state: Inputs | None
    masks: list[Array]  # for each group
    status: jax.Array
    own: jax.Array  # plays by this run's policy
    learns: jax.Array

    @property
    def present(self) -> jax.Array:
        return (self.status == Status.ACTING) | (self.status == Status.TRUNCATED)


class TeamBatch(NamedTuple):
    """N joint transitions, whether the policy is recurrent or not."""

    now: Scene
    action: Action
    reward: jax.Array  # [N, agents]
    discount: jax.Array  # [N]
    later: Scene
    weight: jax.Array  # [N]

    @property
    def counted(self) -> jax.Array:
        """[N, agents]: those that learn, acted, and have since had a turn or ended."""
        acted = (self.now.status == Status.ACTING) & self.now.learns
        return acted & (self.later.status != Status.WAITING) & (self.weight[:, None] > 0)


def encoded(data: Any, encoder: TeamEncoder, of_state: Encoder | None, roles: Roles) -> Any:
    """`Transitions` or `Sequences` with a `Scene` for each observation."""

    def scene(observation: Observation) -> Scene:
        status, past = encoder.status(observation), encoder.played_by_past(observation)
        return Scene(
            features=encoder(observation),
            state=of_state(observation.under("state")) if of_state else None,
            masks=jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2), encoder.masks(observation)),
            status=roles.status(status),
            own=~past & jnp.broadcast_to(roles.own, past.shape),
            learns=learning(encoder, roles, observation),
        )

    if isinstance(data, Transitions):
        data = data._replace(next_observation=scene(data.next_observation))  # type: ignore[arg-type]
    return data._replace(observation=scene(data.observation))


def batch_of(rows: Any, torso: TeamTorso) -> TeamBatch:
    """Pass a minibatch of `encoded` rows through a torso. Call it inside a loss to train that."""
    seen = rows.observation
    if not isinstance(rows, Sequences):
        now, later = (s._replace(features=torso(s.features)) for s in (seen, rows.next_observation))
        return TeamBatch(now, rows.action, rows.reward, rows.discount, later, rows.weight)
    now, later = batches.paired(
        rows, seen._replace(features=batches.unrolled(rows, seen.features, torso))
    )
    batch = TeamBatch(now, rows.action, rows.reward, rows.discount, later, rows.weight)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)


def held(features: jax.Array, torso: TeamTorso, roles: Roles) -> jax.Array:
    """With no gradient for the torsos of the agents that do not learn."""
    layout, fixed = torso.layout, jax.lax.stop_gradient(features)
    learns = jnp.repeat(roles.learns, np.repeat(layout.sizes, layout.counts))
    return jnp.where(jnp.pad(learns, (0, sum(layout.counts)))[None], features, fixed)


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
