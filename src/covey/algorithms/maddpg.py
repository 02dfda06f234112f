"""MADDPG (Lowe et al. 2017): actors see their own observations, and critics everything."""

import functools
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy, teams
from covey.algorithms.agents import State
from covey.algorithms.batches import batch_of, every
from covey.algorithms.off_policy import CriticOptions
from covey.algorithms.protocol import Metrics, Progress, is_zero
from covey.algorithms.rewards import Scale, first_scale
from covey.algorithms.teams import Groups
from covey.errors import UsageError
from covey.experience import TD_ERROR, Array
from covey.networks import distributions
from covey.networks.critics import Critics, Network
from covey.networks.optimizer import norm, polyak_update
from covey.networks.perception import perception
from covey.networks.policies import DeterministicHead, Exploration, Extras, PolicyNetwork
from covey.networks.team import (
    PerAgent,
    Roles,
    TeamEncoder,
    TeamTorso,
    agents_first,
    joined,
    tagged,
)
from covey.networks.team_policy import TeamPolicy
from covey.options import Mark, NonNegative, Positive
from covey.spec import ActionSpec, Continuous, Spec


class Model(eqx.Module):
    encoder: TeamEncoder
    torso: TeamTorso  # which the critics train
    reward_moments: Scale
    actors: Groups
    critics: Groups
    target_actors: Groups
    targets: Groups
    actions: tuple[ActionSpec, ...] = eqx.field(static=True)  # of one agent in each group


class Rows(NamedTuple):
    features: jax.Array  # [N, F], what only critics see, and then those of all agents
    action: jax.Array  # [N, W], of all agents, with choices as one-hots
    reward: jax.Array  # [N, agents]
    discount: jax.Array  # [N, agents]
    next_features: jax.Array
    next_acting: jax.Array  # [N, agents]
    weight: jax.Array  # [N, agents], zero for an agent that did not act or does not learn
    masks: list[Array]  # [N, agents, options] for each group, or None
    next_masks: list[Array]


class ChoosingHead(eqx.Module):
    actor: Network
    counts: tuple[int, ...] = eqx.field(static=True)
    warming_up: Array

    @property
    def noise_size(self) -> int:
        return len(self.counts) * max(self.counts)

    def greedy(self, features: jax.Array, mask: Array = None) -> jax.Array:
        return distributions.categorical(self.actor(features), self.counts, mask).greedy()

    def explore(
        self, features: jax.Array, exploration: Exploration, mask: Array = None
    ) -> tuple[jax.Array, Extras]:
        return self._exploring(features, mask).sample(exploration.noise), {}

    def probabilities(self, features: jax.Array, mask: Array) -> jax.Array:
        return self._exploring(features, mask).probabilities()

    def _exploring(self, features: jax.Array, mask: Array) -> distributions.Categorical:
        logits = jnp.where(self.warming_up, 0, self.actor(features))
        return distributions.categorical(logits, self.counts, mask)


class MADDPG(CriticOptions):
    """Multi-agent DDPG: teams and games, with discrete or bounded continuous actions."""

    default_rules: ClassVar[str] = "maddpg"
    multi_agent: ClassVar[bool] = True
    uses_critic_inputs: ClassVar[bool] = True

    envs: hp.Envs = 16
    batch_size: hp.BatchSize = 512
    updates_per_step: off_policy.UpdatesPerStep = 0.04
    warmup_steps: off_policy.WarmupSteps = 10_000
    n_step: off_policy.NStep = 1
    gamma: hp.Gamma = 0.95
    hidden: hp.Hidden = (64, 64)
    layer_norm: off_policy.LayerNorm = False  # with it, agents more often fail to agree on signals
    learning_rate: hp.LearningRate = 3e-3
    learning_rate_floor: hp.LearningRateFloor = 0.1
    critics: off_policy.CriticCount = 1
    policy_delay: off_policy.PolicyDelay = 1
    max_grad_norm: hp.MaxGradNorm = 0.5
    share_weights: teams.ShareWeights = False
    exploration_noise: off_policy.ExplorationNoise = 0.25
    gumbel_temperature: Annotated[
        Positive, Field(description="of the softmax whose gradient stands in for a choice's")
    ] = 1.0
    logit_penalty: Annotated[
        NonNegative,
        Field(description="weight of the actor's squared outputs in its loss"),
        Mark.TRACED,
    ] = 1e-3
    diversity_bonus: Annotated[
        NonNegative,
        Field(description="weight of the entropy of an actor's choices over a batch"),
        Mark.TRACED,
    ] = 0.1

    def fitted(self, spec: Spec) -> Self:
        for group in teams.checked_team(spec, self.share_weights).groups:
            name, action = f"For {group.names[0]}, MADDPG", group.spec.action
            if action.choices and action.continuous:
                raise UsageError(f"{name} needs discrete or continuous actions, and not both.")
            off_policy.require_bounded(name, group.spec)
        return off_policy.resolve_defaults(self, spec)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert spec.team is not None
        normalize, shared = self.normalize_observations, self.share_weights
        encoder, torso = perception(spec, normalize, rng, self.memory_size, shared)
        layout, actions = torso.layout, tuple(group.spec.action for group in spec.team.groups)
        joint = sum(n * _width(a) for n, a in zip(layout.counts, actions, strict=True))
        actors, critics = [], []
        for group, action in enumerate(actions):
            outputs = sum(action.choices.counts) if action.choices else action.size
            actor = functools.partial(self.make_actor, layout.inputs(group), outputs, rng)
            critic = functools.partial(
                Critics.create,
                self.critics,
                torso.critic_size + layout.tags(group).shape[1],
                Continuous(joint, bounded=True),
                functools.partial(self.make_critic, rng=rng),
            )
            actors.append(PerAgent.create(actor, torso.groups[group].owners))
            critics.append(PerAgent.create(critic, torso.groups[group].owners))
        networks = (tuple(actors), tuple(critics))
        scale, running = first_scale(spec, self.envs, "reward", self.normalize_rewards)
        model = Model(encoder, torso, scale, *networks, *networks, actions)
        trained = model.actors, (*model.critics, *torso.groups, teams.of_critics(torso))
        actor_adam, critic_adam = map(self._optimizer.init, trained)
        return State(model, actor_adam, critic_adam, running, Roles.create(spec))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        def heads(actors: PerAgent, action: ActionSpec) -> PerAgent:
            full = functools.partial(np.full, actors.count)
            warming_up, std = full(progress.warming_up), full(np.float32(self.exploration_noise))
            if choices := action.choices:
                return actors.map(lambda actor: ChoosingHead(actor, choices.counts, warming_up))
            return actors.map(lambda actor: DeterministicHead(actor, std, warming_up, action.size))

        model = state.model
        groups = map(heads, model.actors, model.actions)
        return TeamPolicy.create(model.encoder, model.torso, groups, records_hidden_state=True)

    def prepare(self, state: State, data: Any, progress: Progress) -> Any:
        """Unless the torso has weights, all minibatches pass it at once."""
        model, data = state.model, super().prepare(state, data, progress)
        return data if model.torso.has_weights else self.rows(state, model.torso, data)

    def rows(self, state: State, torso: TeamTorso, data: Any) -> Rows:
        """A fixed opponent counts as part of the environment, so critics do not see its actions."""
        assert state.roles is not None
        model, batch = state.model, batch_of(data, torso)
        now, later, counted = teams.agents_in(batch, state)
        acting = now.acting & now.own
        blocks, by_group = [], (agents_first(batch.action, 1), torso.layout.split(acting))
        for action, block, there in zip(model.actions, *by_group, strict=True):
            if action.choices:
                block = jax.nn.one_hot(block, max(action.choices.counts))
            blocks.append(jnp.where(there[..., None], block.reshape(*there.shape, -1), 0))
        return Rows(
            features=batch.now._replace(
                actor=teams.held(batch.features, torso, state.roles)
            ).critic,
            action=joined(blocks),
            reward=jnp.where(counted, batch.reward, 0),
            discount=batch.discount[:, None] * later.present,
            next_features=batch.later.critic,
            next_acting=later.present & later.own,
            weight=batch.weight[:, None] * counted,
            masks=batch.mask,
            next_masks=batch.next_mask,
        )

    def relaxed(
        self, output: jax.Array, action: ActionSpec, mask: Array, key: jax.Array
    ) -> jax.Array:
        """An actor's output as the action that critics take, [..., width].

        A choice is a sampled one-hot with the gradient of a Gumbel-softmax (Jang et al. 2017).
        """
        if action.choices is None:
            return jnp.tanh(output)
        logits = distributions.by_choice(distributions.masked(output, mask), action.choices.counts)
        noisy = logits + jax.random.gumbel(key, logits.shape)
        noisy = noisy.reshape(-1, noisy.shape[-1]).T  # on a CPU, reducing a short last axis is slow
        soft = jax.nn.softmax(noisy / self.gumbel_temperature, axis=0)
        chosen = (noisy == noisy.max(0)[None]) + (soft - jax.lax.stop_gradient(soft))
        return chosen.T.reshape(*output.shape[:-1], -1)

    def target(self, model: Model, rows: Rows, key: jax.Array) -> list[jax.Array]:
        """Equation 6's y, [agents, N] for each group."""
        layout = model.torso.layout
        _, actions = self._act(model, model.target_actors, rows.next_features, rows.next_masks, key)
        pairs = zip(actions, layout.split(rows.next_acting), strict=True)
        joint = joined(jnp.where(acting[..., None], action, 0) for action, acting in pairs)
        q_next = _values(model, model.targets, rows.next_features, joint)
        parts = zip(layout.split(rows.reward), layout.split(rows.discount), q_next, strict=True)
        return [reward + discount * q.min(1) for reward, discount, q in parts]

    def critic_loss(
        self, critics: Groups, model: Model, rows: Rows, target: list[jax.Array]
    ) -> tuple[jax.Array, Metrics]:
        """Equation 6, summed over the agents."""
        q = jnp.concatenate(_values(model, critics, rows.features, rows.action))  # [agents, C, N]
        error, weight = q - jnp.concatenate(target)[:, None], rows.weight.T
        loss, counted = 0.5 * (weight * (error**2).sum(1)).mean(1), weight > 0
        each = {"q_loss": loss, "q_mean": q.mean(1).mean(1, where=counted)}
        td_error = (jnp.abs(error).mean(1) * counted).sum(0) / jnp.maximum(counted.sum(0), 1)
        return loss.sum(), teams.of_each_agent([each], counted.any(1)) | {TD_ERROR: td_error}

    def actor_loss(
        self, actors: Groups, model: Model, rows: Rows, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Equation 5, summed over the agents: each acts anew, and the others as they did."""
        layout, losses, start = model.torso.layout, [], 0
        outputs, actions = self._act(model, actors, rows.features, rows.masks, key)
        for group, (output, action) in enumerate(zip(outputs, actions, strict=True)):
            count, _, width = action.shape
            after = rows.action.shape[1] - start - count * width
            own = np.pad(np.eye(count, dtype=bool).repeat(width, 1), [(0, 0), (start, after)])
            anew = jnp.pad(jnp.tile(action, (1, 1, count)), [(0, 0), (0, 0), (start, after)])
            q = model.critics[group].each(
                lambda critics, tag, joint: critics(tagged(rows.features, tag), joint)[0],
                layout.tags(group),
                jnp.where(own[:, None], anew, rows.action[None]),
            )
            losses.append(self.logit_penalty * (output**2).mean(-1) - q)
            if (choices := model.actions[group].choices) and not is_zero(self.diversity_bonus):
                mask = agents_first(rows.masks[group], 1)
                there = layout.split(rows.weight > 0)[group]
                policy = distributions.categorical(output, choices.counts, mask)
                losses[-1] -= self.diversity_bonus * _diversity(policy.probabilities(), there)
            start += count * width
        counted = rows.weight.T > 0
        loss = jnp.where(counted, jnp.concatenate(losses), 0).mean(1)
        return loss.sum(), teams.of_each_agent([{"policy_loss": loss}], counted.any(1))

    def step(
        self, state: State, data: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        assert self.critic_learning_rate is not None
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)
        next_key, key = jax.random.split(key)
        count = len(model.critics)

        def loss(trained: Groups) -> tuple[jax.Array, tuple[Metrics, Rows]]:
            torso = teams.with_trained(model.torso, trained[count:-1], trained[-1])
            rows = data if isinstance(data, Rows) else self.rows(state, torso, data)
            target = self.target(model, fixed := jax.lax.stop_gradient(rows), next_key)
            value, metrics = self.critic_loss(trained[:count], model, rows, target)
            return value, (metrics, fixed)

        trained = (*model.critics, *model.torso.groups, teams.of_critics(model.torso))
        gradient, (metrics, rows) = jax.grad(loss, has_aux=True)(trained)
        metrics["critic_gradient_norm"] = norm(gradient)
        optimizer, rate = self._optimizer, decay * self.critic_learning_rate
        trained, adam = teams.apply_gradients_per_agent(
            optimizer, trained, gradient, state.critic_adam, rate, self.max_grad_norm
        )
        torso = teams.with_trained(model.torso, trained[count:-1], trained[-1])
        state, more = every(
            self.policy_delay,
            optimizer.steps_taken(adam),
            lambda state: self._actor_step(state, rows, key, decay),
            replace(
                state, model=replace(model, critics=trained[:count], torso=torso), critic_adam=adam
            ),
        )
        return state, metrics | more

    def _act(
        self, model: Model, actors: Groups, features: jax.Array, masks: list[Array], key: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Each group's outputs and actions, [agents, N, ...]."""
        pairs = zip(actors, model.torso.layout.own(features[:, -model.torso.size :]), strict=True)
        outputs = [group.each(lambda actor, x: actor(x), own) for group, own in pairs]
        keys = jax.random.split(key, len(outputs))
        return outputs, list(
            map(self.relaxed, outputs, model.actions, agents_first(masks, 1), keys)
        )

    def _actor_step(
        self, state: State, rows: Rows, key: jax.Array, decay: jax.Array
    ) -> tuple[State, Metrics]:
        """The delayed part: the actors, then both kinds of target."""
        model = state.model
        gradient, metrics = jax.grad(self.actor_loss, has_aux=True)(model.actors, model, rows, key)
        metrics["gradient_norm"] = norm(gradient)
        actors, adam = teams.apply_gradients_per_agent(
            self._optimizer,
            model.actors,
            gradient,
            state.actor_adam,
            decay * self.learning_rate,
            self.max_grad_norm,
        )
        model = replace(
            model,
            actors=actors,
            target_actors=polyak_update(model.target_actors, actors, self.tau),
            targets=polyak_update(model.targets, model.critics, self.tau),
        )
        return replace(state, model=model, actor_adam=adam), metrics


def _diversity(probabilities: jax.Array, there: jax.Array) -> jax.Array:
    """The entropy of each agent's mean policy, from [agents, N, C, options] to [agents, 1].

    A word that a speaker never says is never answered, and so would never come to be worth saying.
    """
    share = there / jnp.maximum(there.sum(1, keepdims=True), 1)
    mean = (probabilities * share[..., None, None]).sum(1)
    return -(mean * jnp.log(mean + 1e-6)).sum((1, 2))[:, None]


def _width(action: ActionSpec) -> int:
    return action.size * (max(action.choices.counts) if action.choices else 1)


def _values(
    model: Model, critics: Groups, features: jax.Array, joint: jax.Array
) -> list[jax.Array]:
    """Each group's Q, [agents, C, N]."""
    return [
        each.each(lambda own, tag: own(tagged(features, tag), joint), model.torso.layout.tags(i))
        for i, each in enumerate(critics)
    ]
