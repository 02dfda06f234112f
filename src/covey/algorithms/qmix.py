"""QMIX (Rashid et al. 2018), with VDN (Sunehag et al. 2018) and independent Q-learning."""

import functools
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy, teams
from covey.algorithms.batches import Batch, batch_of, every
from covey.algorithms.dqn import State, at
from covey.algorithms.off_policy import EpsilonSchedule, OffPolicyOptions
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.rewards import Scale, first_scale
from covey.algorithms.teams import Groups
from covey.errors import UsageError
from covey.experience import TD_ERROR
from covey.networks.critics import QNetwork
from covey.networks.mlp import MLP
from covey.networks.optimizer import norm, polyak_update
from covey.networks.perception import Features, perception
from covey.networks.policies import EpsilonGreedyHead, PolicyNetwork, best_action
from covey.networks.team import Agents, PerAgent, Roles, TeamEncoder, TeamTorso, agents_first
from covey.networks.team_policy import TeamPolicy
from covey.options import Mark, Whole
from covey.spec import Spec

_HYPERNETWORK = 64  # units in its hidden layer
# The paper has 0. But in a state where an agent ranks its actions wrongly its weights then fall to
# that, and leave no gradient that could put it right.
_LEAST_WEIGHT = 0.03


class Mixer(eqx.Module):
    """The team's value from the agents'. Its weights come from the state, and are never negative,
    so that each agent's best action is also the team's (equation 5).
    """

    hypernetwork: MLP  # gives both layers' weights, and then their biases

    @classmethod
    def create(cls, state: int, agents: int, size: int, rng: np.random.Generator) -> Self:
        sizes = [state, _HYPERNETWORK, (agents + 2) * size + 1]
        return cls(MLP.create(sizes, "relu", rng, output_gain=0.3))

    def __call__(self, q: jax.Array, state: jax.Array) -> jax.Array:
        """[N, agents] and [N, S] to [N]."""
        given, agents = self.hypernetwork(state), q.shape[1]
        rows = given[:, :-1].reshape(len(q), agents + 2, -1)
        weights, bias = jnp.abs(rows[:, :-1]) + _LEAST_WEIGHT, rows[:, -1]
        hidden = jax.nn.elu((q[..., None] * weights[:, :-1]).sum(1) + bias)
        return (hidden * weights[:, -1]).sum(-1) + given[:, -1]


class Networks(eqx.Module):
    torso: TeamTorso
    q: Groups
    mixer: Mixer | None


class Model(eqx.Module):
    encoder: TeamEncoder
    reward_moments: Scale
    online: Networks
    target: Networks


class QMIX(EpsilonSchedule, OffPolicyOptions):
    """Q-learning for a team with one discrete action each, which is valued as a whole."""

    default_rules: ClassVar[str] = "qmix"
    multi_agent: ClassVar[bool] = True

    envs: hp.Envs = 8
    batch_size: hp.BatchSize = 128
    updates_per_step: off_policy.UpdatesPerStep = 0.0625
    warmup_steps: off_policy.WarmupSteps = 2000
    gamma: hp.Gamma = 0.95
    hidden: hp.Hidden = (64, 64)
    learning_rate_floor: hp.LearningRateFloor = 0.1
    mixer: Annotated[
        Literal["qmix", "vdn", "none"],
        Field(description="the team's value is a monotonic network's, a sum, or not learned"),
        Mark.SHAPING,
    ] = "qmix"
    mixer_size: Annotated[
        Whole, Field(ge=1, le=1024, description="its hidden units"), Mark.SHAPING | Mark.FIXED
    ] = 32
    critic_input: teams.CriticInput = "auto"
    share_weights: teams.ShareWeights = True
    max_grad_norm: hp.MaxGradNorm = 10.0
    tau: off_policy.Tau = 1.0
    target_every: off_policy.TargetEvery = 2000

    @property
    def reads_state(self) -> bool:
        return self.mixer == "qmix" and self.critic_input != "observations"

    def fitted(self, spec: Spec) -> Self:
        team = teams.checked_team(spec, self.share_weights)
        for group in team.groups:
            name, action = group.names[0], group.spec.action
            if action.continuous:
                raise UsageError(f"QMIX needs discrete actions, and {name}'s are continuous.")
            if action.size > 1:
                raise UsageError(f"QMIX makes one choice a step, and {name} has {action.size}.")
        sides = {team.side_of(name) for name in team.names if name not in team.fixed}
        if self.mixer != "none" and len(sides) > 1:
            raise UsageError(
                f"--mixer {self.mixer} values one side as a whole, and {len(sides)} would learn"
                " here. Use --mixer none, or fix the others with --opponent."
            )
        chosen = teams.critic_input(team, self.critic_input if self.reads_state else "observations")
        return off_policy.resolve_defaults(self, spec).model_copy(update={"critic_input": chosen})

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        assert spec.team is not None
        normalize, shared = self.normalize_observations, self.share_weights
        encoder, torso = perception(spec, normalize, rng, self.memory_size, shared)
        q = []
        for index, group in enumerate(spec.team.groups):
            assert group.spec.action.choices is not None
            sizes = torso.layout.inputs(index), group.spec.action.choices.counts[0]
            make = functools.partial(self.make_critic, *sizes, rng)
            members = PerAgent.create(make, torso.groups[index].owners)
            q.append(members.map(lambda mlp: QNetwork(mlp, dueling=False)))
        mixer = None
        if self.mixer == "qmix":
            world = (torso.critic or torso).size
            mixer = Mixer.create(world, len(spec.agents), self.mixer_size, rng)
        networks = Networks(torso, tuple(q), mixer)
        # With rewards of a smaller size than 1 the mixer is all but linear.
        scale, running = first_scale(spec, self.envs, "reward", self.normalize_rewards)
        model = Model(encoder, scale, networks, networks)
        return State(model, self._optimizer.init(networks), running, Roles.create(spec))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        def heads(group: PerAgent) -> PerAgent:
            epsilon = np.full(group.count, self.epsilon_at(progress))
            return group.map(lambda q: EpsilonGreedyHead(q, epsilon))

        encoder, online = state.model.encoder, state.model.online
        return TeamPolicy.create(encoder, online.torso, map(heads, online.q), True)

    def mixed(
        self, networks: Networks, q: jax.Array, seen: Features, there: jax.Array
    ) -> jax.Array:
        """From each agent's value, [N, agents], to the team's, [N, 1], unless there is no mixer."""
        q = jnp.where(there, q, 0)
        if networks.mixer is None:
            return q if self.mixer == "none" else q.sum(1, keepdims=True)
        world = jax.lax.stop_gradient(seen.actor) if seen.privileged is None else seen.privileged
        return networks.mixer(q, world)[:, None]

    def target(
        self, model: Model, batch: Batch, behind: Features, now: Agents, later: Agents
    ) -> jax.Array:
        """The y of equation 6, by double Q-learning. `behind` is by the target's torso."""
        online, values = _values(model.online, batch.later), _values(model.target, behind)
        best = map(best_action, online, agents_first(batch.later.mask, 1))
        q_next = jnp.concatenate(list(map(at, values, best))).T
        total = self.mixed(model.target, q_next, behind, later.present & later.learns)
        if self.mixer == "none":
            return batch.reward + batch.discount[:, None] * total
        playing = later.learns & (later.present | later.waiting)
        reward = batch.reward.mean(1, keepdims=True, where=now.learns)
        return reward + batch.discount[:, None] * jnp.where(playing.any(1, keepdims=True), total, 0)

    def loss(self, online: Networks, state: State, rows: Any) -> tuple[jax.Array, Metrics]:
        """Equation 6."""
        model = state.model
        batch, behind = (batch_of(rows, each.torso) for each in (online, model.target))
        now, later, counted = teams.agents_in(batch, state)
        target = self.target(model, jax.lax.stop_gradient(batch), behind.later, now, later)
        chosen = (action[..., 0] for action in agents_first(batch.action, 1))
        each = jnp.concatenate(list(map(at, _values(online, batch.now), chosen))).T
        q = self.mixed(online, each, batch.now, now.acting & now.learns)
        if self.mixer != "none":  # the team's step counts if the turn of each who acted does
            unfinished = now.acting & now.learns & ~counted
            counted = (batch.weight[:, None] > 0) & ~unfinished.any(1, keepdims=True)
        error = jnp.where(counted, q - target, 0)
        loss = (batch.weight[:, None] * optax.l2_loss(error)).sum(1).mean()
        td_error = jnp.abs(error).sum(1) / jnp.maximum(counted.sum(1), 1)
        return loss, {"q_loss": loss, "q_mean": q.mean(where=counted), TD_ERROR: td_error}

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model, optimizer = state.model, self._optimizer
        rate = progress.decayed(1.0, self.learning_rate_floor) * self.learning_rate
        gradient, metrics = jax.grad(self.loss, has_aux=True)(model.online, state, rows)
        metrics["gradient_norm"] = norm(gradient)
        online, adam = optimizer.apply_gradients(
            model.online, gradient, state.adam, rate, self.max_grad_norm
        )
        target, _ = every(
            self.in_updates(self.target_every),
            optimizer.steps_taken(adam),
            lambda target: (polyak_update(target, online, self.tau), {}),
            model.target,
        )
        return replace(
            state, model=replace(model, online=online, target=target), adam=adam
        ), metrics


def _values(networks: Networks, seen: Features) -> list[jax.Array]:
    """Each group's Q, [agents, N, actions]."""
    pairs = zip(networks.q, networks.torso.layout.own(seen.actor), strict=True)
    return [group.each(QNetwork.__call__, x) for group, x in pairs]
