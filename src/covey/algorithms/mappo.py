"""PPO for each agent. IPPO's critic (de Witt et al. 2020) sees what its actor sees, and MAPPO's
(Yu et al. 2022) also the whole team.
"""

import functools
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms import defaults, on_policy, ppo, returns, teams
from covey.algorithms import hyperparameters as hp
from covey.algorithms.on_policy import RecurrentOptions
from covey.algorithms.ppo import PPOLosses, Targets
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.rewards import Scale, first_scale
from covey.algorithms.teams import Groups
from covey.experience import Array, OnPolicy, Rollout
from covey.networks.encoder import Encoder, Inputs, primed, without
from covey.networks.optimizer import Optimizer, OptimizerState
from covey.networks.policies import DistributionNetwork, PolicyNetwork, SamplingHead
from covey.networks.team import PerAgent, Roles, TeamEncoder, TeamTorso, agents_first
from covey.networks.team_policy import TeamPolicy
from covey.networks.torso import HiddenState, Torso
from covey.spec import Spec, Status


class Model(eqx.Module):
    encoder: TeamEncoder
    torso: TeamTorso
    state_encoder: Encoder | None
    state_torso: Torso | None
    actors: Groups
    critics: Groups
    return_moments: Scale


class State(eqx.Module):
    model: Model
    roles: Roles
    actor_adam: OptimizerState  # of the agents' torsos too
    critic_adam: OptimizerState  # of the state's torso too
    running_return: Array


class Rows(NamedTuple):
    """Each array is [N, L, ...]: sequences of L steps, where L is 1 unless it is recurrent."""

    inputs: Inputs  # of all agents
    state: Inputs | None
    first: jax.Array
    hidden_state: HiddenState
    targets: list[Targets]  # [N, L, agents, ...] for each group
    masks: list[Array]  # likewise


class IPPO(PPOLosses, RecurrentOptions):
    """Independent PPO: on-policy, for teams and games with any action spaces."""

    multi_agent: ClassVar[bool] = True

    rollout_length: hp.RolloutLength = 64
    batch_size: hp.BatchSize = 256
    epochs: hp.Epochs = 8
    gamma: hp.Gamma = 0.95
    horizon_steps: hp.HorizonSteps = 0
    entropy_bonus: hp.EntropyBonus = 0.01
    gae_lambda: ppo.GaeLambda = 0.9
    share_weights: teams.ShareWeights = True

    def fitted(self, spec: Spec) -> Self:
        options = self.preferring(**defaults.preferred(spec, self))
        for group in teams.checked_team(spec, self.share_weights).groups:
            on_policy.chosen_distribution(options, group.spec.action)
        size = hp.hidden_state_size(self.recurrent, self.memory_size)
        chosen = hp.critic_defaults(options.model_dump()) | {"memory_size": size}
        return options.model_copy(update=chosen)

    def data(self) -> OnPolicy:
        return OnPolicy(self.epochs, self.batch_size, sequence=ppo.sequence_length(self))

    def world(self, model: Model, features: jax.Array, state: Inputs | None) -> jax.Array:
        """What every critic sees beside its own agent's features."""
        return features[..., :0]

    def world_size(self, torso: TeamTorso, state_torso: Torso | None) -> int:
        return 0

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        team = spec.team
        assert team is not None
        encoder, torso = teams.perception(self, spec, rng)
        state_encoder, state_torso = teams.perception_of_state(self, spec, rng)
        actors, critics, world = [], [], self.world_size(torso, state_torso)
        for index, group in enumerate(team.groups):
            inputs, owners = torso.layout.inputs(index), torso.groups[index].owners
            actor = functools.partial(on_policy.actor_network, self, inputs, group.spec.action, rng)
            critic = functools.partial(self.make_critic, world + inputs, 1, rng)
            actors.append(PerAgent.create(actor, owners))
            critics.append(PerAgent.create(critic, owners))
        networks = state_encoder, state_torso, tuple(actors), tuple(critics)
        scale, running = first_scale(spec, self.envs, "return", self.normalize_rewards)
        model = Model(encoder, torso, *networks, scale)
        optimizers = map(Optimizer(self.make_optimizer()).init, _trained(model))
        return State(model, Roles.create(spec), *optimizers, running)  # type: ignore[call-arg]

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        heads = (group.map(SamplingHead) for group in model.actors)
        return TeamPolicy.create(model.encoder, model.torso, heads)

    def prepare(self, state: State, rollout: Rollout, progress: Progress) -> Rows:
        model, layout, seen = state.model, state.model.torso.layout, rollout.observation
        inputs = primed(model.encoder, rollout, state.roles.counted)(seen)
        whole = rollout._replace(observation=seen.under("state"))
        of_state = model.state_encoder.of_rollout(whole) if model.state_encoder else None
        features, hidden_state = model.torso.unroll(inputs, rollout.first, rollout.memory)
        own, world = layout.own(features), self.world(model, features, of_state)
        value = jnp.concatenate(_values(model.critics, own, world)).transpose(1, 2, 0)
        each, waiting = self._learners(state, rollout)
        paid = teams.paid(model.encoder, state.roles, rollout)
        scaled = each._replace(reward=on_policy.scaled_rewards(state, paid, self.gamma))
        # One that has left sees nothing to be valued by, so what it is paid later counts in full.
        status = model.encoder.status(seen)[1:]
        lambda_ = jnp.where(state.roles.status(status) != status, 1, self.gae_lambda)
        advantage, valid = returns.gae_by_turns(
            scaled, waiting, value, self.discount(progress), lambda_
        )
        masks = jax.tree.map(lambda x: x[:, :-1], model.encoder.masks(seen))
        columns = map(layout.split, (advantage, advantage + value[:-1], valid))
        groups = (model.actors, own, masks, agents_first(rollout.action, 2), *columns)
        targets = []
        for actors, x, mask, action, advantages, values, counts in zip(*groups, strict=True):
            action = on_policy.where_valid(action, counts)
            log_prob = actors.each(
                lambda net, x, m, a: net(x, m).log_prob(a), x[:, :-1], mask, action
            )
            values = jnp.where(counts, values, 0)
            targets.append(Targets(action, log_prob, advantages, values, counts))
        targets, masks = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), (targets, masks))
        of_state = of_state and without(of_state, rollout.last)
        rows = Rows(inputs, of_state, rollout.first, hidden_state, targets, masks)
        length = self.data().sequence
        return jax.tree.map(lambda x: on_policy.as_sequences(x[: len(valid)], length), rows)

    def loss(self, model: Model, rows: Rows) -> tuple[jax.Array, Metrics]:
        """PPO's, summed over the agents. Each one's advantages are standardised by themselves."""

        def policy_loss(actor: DistributionNetwork, x: Array, mask: Array, own: Targets) -> object:
            return self.policy_loss(actor(x, mask), own)

        if rows.hidden_state is None:
            rows = jax.tree.map(lambda x: x[:, 0], rows)
            features = model.torso(rows.inputs)
        else:
            rows = jax.tree.map(lambda x: x.swapaxes(0, 1), rows)
            features, _ = model.torso.unroll(rows.inputs, rows.first, rows.hidden_state[0])
        own = model.torso.layout.own(features)
        targets, masks = agents_first((rows.targets, rows.masks), features.ndim - 1)
        values = _values(model.critics, own, self.world(model, features, rows.state))
        total, metrics = jnp.float32(0), []
        for actors, x, mask, value, target in zip(
            model.actors, own, masks, values, targets, strict=True
        ):
            losses, found = actors.each(policy_loss, x, mask, target)
            value_losses = jax.vmap(self.value_loss)(value, target)
            total += (losses + value_losses).sum()
            metrics.append(found | {"value_loss": value_losses})
        counted = jnp.concatenate([jax.vmap(jnp.any)(target.valid) for target in targets])
        return total, teams.of_each_agent(metrics, counted)

    def step(
        self, state: State, rows: Rows, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        gradient, metrics = jax.grad(self.loss, has_aux=True)(model, rows)
        optimizer, count = Optimizer(self.make_optimizer()), len(model.actors)
        acting, judging = zip(_trained(model), _trained(gradient), strict=True)
        rate = decay * self.learning_rate * progress.after(self.critic_warmup_steps)
        actors, actor_adam = teams.apply_gradients_per_agent(
            optimizer, *acting, state.actor_adam, rate, self.max_grad_norm
        )
        rate = decay * self.critic_learning_rate
        critics, critic_adam = teams.apply_gradients_per_agent(
            optimizer, *judging, state.critic_adam, rate, self.critic_max_grad_norm
        )
        model = replace(
            model,
            actors=actors[:count],
            torso=replace(model.torso, groups=actors[count:]),
            critics=critics[:count],
            state_torso=jax.tree.map(lambda x: x[0], critics[-1].members),
        )
        return replace(state, model=model, actor_adam=actor_adam, critic_adam=critic_adam), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        model = state.model
        roles = state.roles.including(model.encoder.status(rollout.observation), rollout)
        paid = teams.paid(model.encoder, roles, rollout)
        scale, running = model.return_moments.moved(paid, state.running_return, self.gamma)
        model = replace(
            model,
            encoder=model.encoder.including(rollout, state.roles.counted),
            state_encoder=teams.state_including(model.state_encoder, rollout),
            return_moments=scale,
        )
        return replace(state, model=model, roles=roles, running_return=running)

    def _learners(self, state: State, rollout: Rollout) -> tuple[Rollout, jax.Array]:
        """A rollout by agent, in which only the turns of those that learn are valid; and the rows
        in which those wait.
        """
        encoder, seen = state.model.encoder, rollout.observation
        each, learns = (
            encoder.by_agent(rollout, state.roles),
            teams.learning(encoder, state.roles, seen),
        )
        waiting = (encoder.status(seen) == Status.WAITING) & learns
        return each._replace(last=each.last | ~learns), waiting


class MAPPO(IPPO):
    """Multi-agent PPO: as IPPO, with critics that see the whole environment."""

    critic_input: teams.CriticInput = "auto"

    @property
    def reads_state(self) -> bool:
        return self.critic_input != "observations"

    def fitted(self, spec: Spec) -> Self:
        assert spec.team is not None
        chosen = teams.critic_input(spec.team, self.critic_input)
        return super().fitted(spec).model_copy(update={"critic_input": chosen})

    def world(self, model: Model, features: jax.Array, state: Inputs | None) -> jax.Array:
        """An agent's torso is trained by its own losses alone."""
        if model.state_torso is None or state is None:
            return jax.lax.stop_gradient(features)
        return model.state_torso(state)

    def world_size(self, torso: TeamTorso, state_torso: Torso | None) -> int:
        return (state_torso or torso.layout).size


def _trained(model: Model) -> tuple[Groups, Groups]:
    """What the actors' optimiser steps, and what the critics' does."""
    of_state = PerAgent(jax.tree.map(lambda x: x[None], model.state_torso), (0,))
    return (*model.actors, *model.torso.groups), (*model.critics, of_state)


def _values(critics: Groups, own: list[jax.Array], world: jax.Array) -> list[jax.Array]:
    """Each group's values, [agents, ...]."""
    return [
        group.each(lambda critic, x: critic(jnp.concatenate([world, x], axis=-1))[..., 0], x)
        for group, x in zip(critics, own, strict=True)
    ]
