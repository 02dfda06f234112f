"""PPO, mapped over a team's agents. IPPO's critic (de Witt et al. 2020) sees what its actor sees,
and MAPPO's (Yu et al. 2022) also the whole team.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms import hyperparameters as hp
from covey.algorithms import ppo, returns, teams
from covey.algorithms.agents import State
from covey.algorithms.on_policy import Model
from covey.algorithms.ppo import PPO
from covey.algorithms.protocol import Metrics, Progress
from covey.experience import Rollout
from covey.networks.perception import Features, perception
from covey.networks.policies import PolicyNetwork, SamplingHead
from covey.networks.team import PerAgent, Roles, agents_first
from covey.networks.team_policy import TeamPolicy
from covey.spec import Spec


class IPPO(PPO):
    """Independent PPO: on-policy, for teams and games with any action spaces."""

    default_rules: ClassVar[str] = "ippo"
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
        for group in teams.checked_team(spec, self.share_weights).groups:
            self._family(group.spec.action)
        return super().fitted(spec)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        return replace(super().init(spec, rng), roles=Roles.create(spec))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        heads = (group.map(SamplingHead) for group in model.actor)
        return TeamPolicy.create(model.encoder, model.torso, heads)

    def advantages(self, rollout: Rollout, value: jax.Array, progress: Progress) -> returns.Pair:
        """An agent's transition runs from one of its turns to the next."""
        # One that has left sees nothing to be valued by, so what it is paid later counts in full.
        assert not isinstance(self.gae_lambda, str)
        lambda_ = jnp.where(rollout.extras["has_left"], 1, self.gae_lambda)
        waiting, gamma = rollout.extras["waiting"], self.discount(progress)
        return returns.gae_by_turns(rollout, waiting, value, gamma, lambda_)

    @property
    def _sees_team(self) -> bool:
        """Whether each critic takes the features of all agents."""
        return False

    def _networks(self, spec: Spec, rng: np.random.Generator) -> tuple[Any, Any, Any, Any]:
        assert spec.team is not None
        normalize, shared = self.normalize_observations, self.share_weights
        encoder, torso = perception(spec, normalize, rng, self.memory_size, shared)
        world, networks = torso.critic_size - (0 if self._sees_team else torso.size), []
        for index, group in enumerate(spec.team.groups):
            inputs, owners = torso.layout.inputs(index), torso.groups[index].owners
            actor = functools.partial(self._actor, inputs, group.spec.action, rng)
            critic = functools.partial(self.make_critic, world + inputs, 1, rng)
            networks.append([PerAgent.create(make, owners) for make in (actor, critic)])
        actors, critics = zip(*networks, strict=True)
        return encoder, torso, actors, critics

    def _each_agent(
        self, function: Callable[..., Any], model: Model, features: Features, data: Any
    ) -> list[Any]:
        """`function(model, features, data)` with each agent's own, as [agents, ...] by group."""
        world = features.privileged
        if self._sees_team:  # an agent's torso is trained by its own losses alone
            world = features._replace(actor=jax.lax.stop_gradient(features.actor)).critic

        def of_agent(networks: Any, x: jax.Array, mask: Any, own: Any) -> Any:
            seen = Features(x, world, mask, features.observation)
            return function(replace(model, actor=networks[0], critic=networks[1]), seen, own)

        masks = agents_first(features.mask, features.actor.ndim - 1)
        given = model.actor, model.critic, model.torso.layout.own(features.actor), masks, data
        return [
            PerAgent((actor.members, critic.members), actor.owners).each(of_agent, *own)
            for actor, critic, *own in zip(*given, strict=True)
        ]

    def _all_targets(
        self, state: State, features: Features, rollout: Rollout, progress: Progress
    ) -> Any:
        """In an agent's rollout, only its turns are valid, and only if it learns."""
        assert state.roles is not None
        encoder, layout, seen = state.model.encoder, state.model.torso.layout, rollout.observation
        agents, each = state.roles.agents(encoder, seen), encoder.by_agent(rollout, state.roles)
        has_left = (agents.status != encoder.status(seen))[1:]
        columns = {
            "reward": rollout.reward,
            "signals": rollout.signals,
            "last": each.last | ~agents.learns,
            "terminal": each.terminal,
            "extras": {"waiting": agents.waiting & agents.learns, "has_left": has_left},
        }
        data = [
            layout.of_group(columns, group) | {"action": action}
            for group, action in enumerate(agents_first(rollout.action, 2))
        ]

        def targets(model: Model, features: Features, own: dict[str, Any]) -> ppo.Targets:
            return self.make_targets(model, features, rollout._replace(**own), progress)

        found = self._each_agent(targets, state.model, features, data)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), found)

    def _total_loss(
        self, model: Model, features: Features, targets: Any, progress: Progress
    ) -> tuple[jax.Array, Metrics]:
        """Each agent's advantages are standardised by themselves."""
        targets = agents_first(targets, features.actor.ndim - 1)
        found = self._each_agent(
            functools.partial(self.loss, progress=progress), model, features, targets
        )
        counted = jnp.concatenate([jax.vmap(jnp.any)(each.valid) for each in targets])
        total = jnp.concatenate([losses for losses, _ in found]).sum()
        return total, teams.of_each_agent([metrics for _, metrics in found], counted)

    def _trained(self, model: Model) -> tuple[Any, Any]:
        return (*model.actor, *model.torso.groups), (*model.critic, teams.of_critics(model.torso))

    def _with_trained(self, model: Model, acting: Any, judging: Any) -> Model:
        count = len(model.actor)
        torso = teams.with_trained(model.torso, acting[count:], judging[-1])
        return replace(model, actor=acting[:count], critic=judging[:count], torso=torso)

    def _stepped(self, *arguments: Any) -> Any:
        return teams.apply_gradients_per_agent(self._optimizer, *arguments)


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

    @property
    def _sees_team(self) -> bool:
        return self.critic_input == "observations"
