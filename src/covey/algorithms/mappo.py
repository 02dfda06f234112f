"""MAPPO (Yu et al. 2022): PPO for each agent, with a critic that sees the whole team."""

import functools
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import on_policy, ppo, returns, teams
from covey.algorithms.ppo import PPOLosses, Targets
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.teams import Groups
from covey.errors import UsageError
from covey.experience import Array, OnPolicy, Rollout
from covey.networks.encoder import Encoder
from covey.networks.optimizer import Optimizer, OptimizerState
from covey.networks.policies import DistributionNetwork, PolicyNetwork, SamplingHead
from covey.networks.statistics import Moments
from covey.networks.team import PerAgent, Roles, TeamEncoder, TeamPolicy, agents_first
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
    actor_adam: OptimizerState
    critic_adam: OptimizerState
    running_return: Array  # [envs, agents]


class Rows(NamedTuple):
    features: jax.Array  # [N, F], of all agents
    world: jax.Array  # [N, S], what every critic sees
    targets: list[Targets]  # [N, agents, ...] for each group
    masks: list[Array]  # likewise


class MAPPO(PPOLosses):
    """Multi-agent PPO: on-policy, for teams and games with any action spaces."""

    multi_agent: ClassVar[bool] = True

    rollout_length: hp.RolloutLength = 64
    batch_size: hp.BatchSize = 256
    epochs: hp.Epochs = 8
    gamma: hp.Gamma = 0.95
    horizon_steps: hp.HorizonSteps = 0
    entropy_bonus: hp.EntropyBonus = 0.01
    gae_lambda: ppo.GaeLambda = 0.9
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

    def data(self) -> OnPolicy:
        return OnPolicy(self.epochs, self.batch_size)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        team = spec.team
        assert team is not None
        encoder = TeamEncoder.create(spec, self.normalize_observations, self.share_weights)
        state = Encoder.create(team.state, self.normalize_observations) if team.state else None
        actors, critics = [], []
        for index, group in enumerate(team.groups):
            inputs = encoder.layout.inputs(index)
            actor = functools.partial(on_policy.actor_network, self, inputs, group.spec.action, rng)
            critic = functools.partial(self.make_critic, (state or encoder).size + inputs, 1, rng)
            actors.append(PerAgent.create(actor, len(group.names), self.share_weights))
            critics.append(PerAgent.create(critic, len(group.names), self.share_weights))
        model = Model(encoder, state, tuple(actors), tuple(critics), Moments.create(1))
        optimizer = Optimizer(self.make_optimizer())
        optimizers = optimizer.init(model.actors), optimizer.init(model.critics)
        running = np.zeros((self.envs, len(team.names)), np.float32)
        return State(model, Roles.create(team), *optimizers, running)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        return TeamPolicy.create(model.encoder, (group.map(SamplingHead) for group in model.actors))

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        model, layout = state.model, state.model.encoder.layout
        world = features = model.encoder(rollout.observation).vector
        if model.state_encoder is not None:
            world = model.state_encoder(rollout.observation.under("state")).vector
        own = layout.own(features)
        value = jnp.concatenate(_values(model.critics, own, world)).transpose(1, 2, 0)
        each = self._learners(state, rollout)
        scaled = on_policy.scaled_rewards(self, model.return_moments, each)
        advantage = returns.gae(scaled, value, self.discount(progress), self.gae_lambda)
        columns = map(layout.split, (advantage, advantage + value[:-1], each.valid))
        masks = jax.tree.map(lambda x: x[:, :-1], model.encoder.masks(rollout.observation))
        groups = zip(
            model.actors, own, masks, agents_first(rollout.action, 2), *columns, strict=True
        )
        targets = []
        for actors, x, mask, action, advantages, values, valid in groups:
            action = on_policy.where_valid(action, valid)
            log_prob = actors.each(
                lambda net, x, m, a: net(x, m).log_prob(a), x[:, :-1], mask, action
            )
            targets.append(
                Targets(action, log_prob, advantages, jnp.where(valid, values, 0), valid)
            )
        targets, masks = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), (targets, masks))
        features, world = (
            jnp.where(rollout.valid[..., None], x[:-1], 0) for x in (features, world)
        )
        return jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2), Rows(features, world, targets, masks)
        )

    def loss(self, model: Model, rows: Rows) -> tuple[jax.Array, Metrics]:
        """PPO's, summed over the agents. Each one's advantages are standardised by themselves."""

        def policy_loss(actor: DistributionNetwork, x: Array, mask: Array, own: Targets) -> object:
            return self.policy_loss(actor(x, mask), own)

        own = model.encoder.layout.own(rows.features)
        targets, masks = agents_first((rows.targets, rows.masks), 1)
        values, total, metrics = _values(model.critics, own, rows.world), jnp.float32(0), []
        for actors, x, mask, value, target in zip(
            model.actors, own, masks, values, targets, strict=True
        ):
            losses, found = actors.each(policy_loss, x, mask, target)
            value_losses = jax.vmap(self.value_loss)(value, target)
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
        optimizer, rate = Optimizer(self.make_optimizer()), decay * self.learning_rate
        actors, actor_adam = teams.apply_gradients_per_agent(
            optimizer, model.actors, gradient.actors, state.actor_adam, rate, self.max_grad_norm
        )
        rate = decay * self.critic_learning_rate
        critics, critic_adam = teams.apply_gradients_per_agent(
            optimizer,
            model.critics,
            gradient.critics,
            state.critic_adam,
            rate,
            self.critic_max_grad_norm,
        )
        model = replace(model, actors=actors, critics=critics)
        return replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        model, each = state.model, self._learners(state, rollout)
        running, sums = returns.discounted_so_far(each, state.running_return, self.gamma)
        of_state, global_state = model.state_encoder, rollout.observation.under("state")
        model = replace(
            model,
            encoder=model.encoder.including(rollout, state.roles.counted),
            state_encoder=of_state
            and of_state.including(rollout._replace(observation=global_state)),
            return_moments=model.return_moments.including(sums[..., None], each.valid),
        )
        return replace(state, model=model, running_return=running)

    def _learners(self, state: State, rollout: Rollout) -> Rollout:
        """A rollout by agent, in which only the rows of those that learn are valid."""
        each = state.model.encoder.by_agent(rollout)
        return each._replace(last=each.last | ~state.roles.learns[None, None])


def _values(critics: Groups, own: list[jax.Array], world: jax.Array) -> list[jax.Array]:
    """Each group's values, [agents, ...]. A critic also sees its own agent's features."""
    return [
        group.each(lambda critic, x: critic(jnp.concatenate([world, x], axis=-1))[..., 0], x)
        for group, x in zip(critics, own, strict=True)
    ]
