"""MAPPO (Yu et al. 2022): PPO for each agent, with a critic that sees the whole team."""

import functools
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey import returns
from covey.algorithms import hyperparameters as hp
from covey.algorithms import on_policy, ppo, teams
from covey.algorithms.on_policy import FreshOptions
from covey.algorithms.ppo import Targets
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.teams import Groups
from covey.errors import UsageError
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, adam_state
from covey.networks.policies import DistributionNetwork, PolicyNetwork, SamplingHead
from covey.networks.statistics import Moments
from covey.networks.team import Ensemble, Roles, TeamEncoder, team_policy
from covey.rollout import Array, Fresh, Rollout
from covey.spec import Spec


class Model(eqx.Module):
    encoder: TeamEncoder
    state_encoder: Encoder | None
    actors: Groups
    critics: Groups
    return_moments: Moments


class State(eqx.Module):
    model: Model
    roles: Roles
    actor_adam: AdamState
    critic_adam: AdamState
    running_return: Array  # [envs, agents]


class Rows(NamedTuple):
    features: jax.Array  # [N, F], of all agents
    world: jax.Array  # [N, S], what every critic sees
    targets: list[Targets]  # [N, agents, ...] for each group


class MAPPO(FreshOptions):
    """Multi-agent PPO: teams and games with any action spaces; best when steps are cheap."""

    multi_agent: ClassVar[bool] = True

    rollout_length: hp.RolloutLength = 64
    batch_size: hp.BatchSize = 256
    epochs: hp.Epochs = 8
    gamma: hp.Gamma = 0.95
    horizon_steps: hp.HorizonSteps = 0
    entropy_bonus: hp.EntropyBonus = 0.01
    gae_lambda: ppo.GaeLambda = 0.9
    clip: ppo.Clip = 0.2
    share_weights: teams.ShareWeights = True
    critic_input: Annotated[
        Literal["auto", "state", "observations"],
        Field(description="the environment's state(), or all observations; auto prefers the state"),
    ] = "auto"

    @property
    def reads_state(self) -> bool:
        return self.critic_input != "observations"

    def fitted(self, spec: Spec) -> Self:
        team = teams.checked_team(spec, self.share_weights)
        for group in team.groups:
            on_policy.chosen_distribution(self, group.spec.action)
        if self.critic_input == "state" and team.state is None:
            raise UsageError("--critic-input state needs an environment with a state_space.")
        chosen = {"critic_input": "state" if team.state and self.reads_state else "observations"}
        return self.model_copy(update=hp.critic_defaults(self.model_dump()) | chosen)

    def data(self) -> Fresh:
        return Fresh(self.epochs, self.batch_size)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        team = spec.team
        assert team is not None
        assert self.critic_hidden is not None
        encoder = TeamEncoder.create(spec, self.normalize_observations, self.share_weights)
        state = Encoder.create(team.state, self.normalize_observations) if team.state else None
        actors, critics = [], []
        for index, group in enumerate(team.groups):
            inputs, action = encoder.layout.inputs(index), group.spec.action
            family, std = on_policy.chosen_distribution(self, action).values()
            sizes = [inputs, *self.hidden]
            actor = functools.partial(
                DistributionNetwork.create, sizes, self.activation, family, action, std, rng
            )
            sizes = [(state or encoder).size + inputs, *self.critic_hidden, 1]
            critic = functools.partial(MLP.create, sizes, self.activation, rng)
            actors.append(Ensemble.create(actor, len(group.names), self.share_weights))
            critics.append(Ensemble.create(critic, len(group.names), self.share_weights))
        model = Model(encoder, state, tuple(actors), tuple(critics), Moments.create(1))
        adams = adam_state(model.actors), adam_state(model.critics)
        running = np.zeros((self.envs, len(team.names)), np.float32)
        return State(model, Roles.create(team), *adams, running)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return team_policy(model.encoder, (SamplingHead(group.members) for group in model.actors))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        model, layout = state.model, state.model.encoder.layout
        world = features = model.encoder(rollout.observation).vector
        if model.state_encoder is not None:
            world = model.state_encoder(_state_of(model, rollout).observation).vector
        own = layout.own(features)
        value = jnp.concatenate(_values(model.critics, own, world)).transpose(1, 2, 0)
        each = self._learners(state, rollout)
        scaled = on_policy.scaled_rewards(self, model.return_moments, each)
        advantage = returns.gae(scaled, value, self.discount(progress), self.gae_lambda)
        columns = map(layout.split, (advantage, advantage + value[:-1], each.valid))
        targets, start = [], 0
        for actors, x, advantages, values, valid in zip(model.actors, own, *columns, strict=True):
            kind = actors.members.action
            block = rollout.action[..., start : (start := start + len(x) * kind.size)]
            action = jnp.moveaxis(block.reshape(*block.shape[:2], len(x), -1), 2, 0)
            action = jnp.where(valid[..., None], action, 0).astype(kind.dtype)
            log_prob = actors.each(lambda net, x, a: net(x).log_prob(a), x[:, :-1], action)
            group = Targets(action, log_prob, advantages, jnp.where(valid, values, 0), valid)
            targets.append(jax.tree.map(lambda array: jnp.moveaxis(array, 0, 2), group))
        features, world = (
            jnp.where(rollout.valid[..., None], x[:-1], 0) for x in (features, world)
        )
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), Rows(features, world, targets))

    def loss(self, model: Model, rows: Rows) -> tuple[jax.Array, Metrics]:
        """PPO's, summed over the agents. Each one's advantages are standardised by themselves."""

        def actor_loss(actor: DistributionNetwork, x: jax.Array, targets: Targets) -> object:
            return ppo.surrogate(actor(x), targets, self.clip, self.entropy_bonus)

        own = model.encoder.layout.own(rows.features)
        targets = jax.tree.map(lambda x: x.swapaxes(0, 1), rows.targets)
        values, total, metrics = _values(model.critics, own, rows.world), jnp.float32(0), []
        for actors, x, value, target in zip(model.actors, own, values, targets, strict=True):
            losses, found = actors.each(actor_loss, x, target)
            value_losses = jax.vmap(ppo.value_loss)(value, target)
            total += (losses + value_losses).sum()
            metrics.append(found | {"value_loss": value_losses})
        counted = jnp.concatenate([target.valid.any(1) for target in targets])
        return total, teams.of_each_agent(metrics, counted)

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        gradient, metrics = jax.grad(self.loss, has_aux=True)(model, rows)
        rate = decay * self.learning_rate
        actors, actor_adam = teams.descend_each(
            model.actors, gradient.actors, state.actor_adam, rate, self.max_grad_norm
        )
        rate = decay * self.critic_learning_rate
        critics, critic_adam = teams.descend_each(
            model.critics, gradient.critics, state.critic_adam, rate, self.critic_max_grad_norm
        )
        model = replace(model, actors=actors, critics=critics)
        return replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        model, each = state.model, self._learners(state, rollout)
        running, sums = returns.discounted_so_far(each, state.running_return, self.gamma)
        of_state = model.state_encoder
        model = replace(
            model,
            encoder=model.encoder.including(rollout, state.roles.counted),
            state_encoder=of_state and of_state.including(_state_of(model, rollout)),
            return_moments=model.return_moments.including(sums[..., None], each.valid),
        )
        return replace(state, model=model, running_return=running)

    def _learners(self, state: State, rollout: Rollout) -> Rollout:
        """A rollout by agent, in which only the rows of those that learn are valid."""
        each = state.model.encoder.by_agent(rollout)
        return each._replace(last=each.last | ~state.roles.learns[None, None])


def _state_of(model: Model, rollout: Rollout) -> Rollout:
    assert model.state_encoder is not None
    return rollout._replace(observation=rollout.observation[-len(model.state_encoder.fields) :])


def _values(critics: Groups, own: list[jax.Array], world: jax.Array) -> list[jax.Array]:
    """Each group's values, [agents, ...]. A critic also sees its own agent's features."""
    return [
        group.each(lambda critic, x: critic(jnp.concatenate([world, x], axis=-1))[..., 0], x)
        for group, x in zip(critics, own, strict=True)
    ]
