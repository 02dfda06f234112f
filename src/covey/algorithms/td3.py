"""TD3 (Fujimoto et al. 2018, algorithm 1), and DDPG (Lillicrap et al. 2016) as a preset of it."""

import functools
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import off_policy
from covey.algorithms.agents import State
from covey.algorithms.batches import Batch, every
from covey.algorithms.off_policy import ActorCriticOptions
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.rewards import Scale
from covey.errors import UsageError
from covey.networks.critics import Critics, Network
from covey.networks.encoder import Encoder
from covey.networks.optimizer import norm, polyak_update
from covey.networks.perception import perception
from covey.networks.policies import DeterministicHead, PolicyNetwork
from covey.networks.torso import Torso
from covey.options import Mark, NonNegative, Positive
from covey.spec import Spec

TargetNoise = Annotated[
    NonNegative, Field(description="standard deviation of the noise on the target's action")
]


class Model(eqx.Module):
    """What the hooks of TD3 and DDPG get."""

    encoder: Encoder
    reward_moments: Scale
    torso: Torso
    actor: Network  # from `features.actor` to an action before tanh
    critics: Critics  # from `features.critic` and an action to values, [K, N]
    target_actor: Network
    targets: Critics
    auxiliary: Any = None
    variables: Any = None


class TD3(ActorCriticOptions):
    """Twin delayed DDPG: off-policy, for bounded continuous actions."""

    default_rules: ClassVar[str] = "td3"

    exploration_noise: off_policy.ExplorationNoise = 0.25
    target_noise: TargetNoise = 0.2
    target_noise_clip: Annotated[Positive, Field(description="the bound of that noise")] = 0.5
    saturation_penalty: Annotated[
        NonNegative,
        Field(description="keeps the actor's tanh from sticking at a bound"),
        Mark.TRACED,
    ] = 0.01

    def fitted(self, spec: Spec) -> Self:
        name = type(self).__name__
        if spec.action.choices:
            which = "some of these" if spec.action.continuous else "these"
            raise UsageError(f"{name} needs continuous actions, and {which} are discrete.")
        off_policy.require_bounded(name, spec)
        return off_policy.resolve_defaults(self, spec)

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder, torso = perception(spec, self.normalize_observations, rng, self.memory_size)
        actor = self.make_actor(torso.size, spec.action.size, rng)
        make = functools.partial(self.make_critic, rng=rng)
        critics = Critics.create(self.critics, torso.critic_size, spec.action, make)
        moments, running = self.first_scale(spec)
        model = Model(encoder, moments, torso, actor, critics, actor, critics)
        acting, judging = map(self._optimizer.init, (actor, (critics, torso)))
        return self._extended(State(model, acting, judging, running), spec, rng)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model, std = state.model, np.float32(self.exploration_noise)
        head = DeterministicHead(model.actor, std, progress.warming_up, model.critics.action.size)
        return PolicyNetwork(model.encoder, model.torso, head, records_hidden_state=True)

    def target(self, model: Model, batch: Batch, noise: jax.Array) -> jax.Array:
        """The least of the critics, at an action smoothed by standard normal noise, [N, A]."""
        action = jnp.tanh(model.target_actor(batch.next_features))
        if self.target_noise:
            bound = self.target_noise_clip
            action = jnp.clip(action + jnp.clip(self.target_noise * noise, -bound, bound), -1, 1)
        return batch.reward + batch.discount * model.targets(batch.later.critic, action).min(0)

    def actor_loss(self, model: Model, batch: Batch, output: jax.Array) -> jax.Array:
        """The deterministic policy gradient, through the first critic, for the actor's output."""
        first = replace(model.critics, members=model.critics.members[:1])
        q = first(batch.now.critic, jnp.tanh(output))[0]
        # Beyond ±2 tanh is nearly flat, and an actor that strays there gets no gradient back.
        excess = jnp.maximum(jnp.abs(output) - 2, 0)
        return batch.mean(self.saturation_penalty * (excess**2).mean(-1) - q)

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        model, decay = state.model, progress.decayed(1.0, self.learning_rate_floor)

        def loss(critics: Critics, batch: Batch) -> Any:
            noise = jax.random.normal(key, batch.action.shape, jnp.float32)
            target = self.target(model, jax.lax.stop_gradient(batch), noise)
            q = critics(batch.now.critic, batch.action)
            return self.critic_loss(q, target, batch), q, target, None

        state, batch, metrics, _ = self._critic_step(state, rows, loss, progress)
        count = self._optimizer.steps_taken(state.critic_adam)
        delayed = functools.partial(self._actor_step, batch=batch, decay=decay)
        state, more = every(self.policy_delay, count, delayed, state)
        return state, metrics | more

    def _actor_step(self, state: State, batch: Batch, decay: jax.Array) -> tuple[State, Metrics]:
        """The delayed part: the actor, then both kinds of target."""
        model = state.model

        def total(actor: Network) -> jax.Array:
            loss = self.actor_loss(model, batch, actor(batch.features))
            return loss + self._auxiliary_of(actor, model, batch)

        loss, gradient = jax.value_and_grad(total)(model.actor)
        actor, adam = self._optimizer.apply_gradients(
            model.actor, gradient, state.actor_adam, decay * self.learning_rate
        )
        model = replace(
            model,
            actor=actor,
            target_actor=polyak_update(model.target_actor, actor, self.tau),
            targets=polyak_update(model.targets, model.critics, self.tau),
        )
        metrics = {"policy_loss": loss, "gradient_norm": norm(gradient)}
        return replace(state, model=model, actor_adam=adam), metrics


class DDPG(TD3):
    """Deep deterministic policy gradient: TD3 with one critic, no delay and no target noise."""

    critics: off_policy.CriticCount = 1
    policy_delay: off_policy.PolicyDelay = 1
    tau: off_policy.Tau = 0.01
    exploration_noise: off_policy.ExplorationNoise = 0.15
    target_noise: TargetNoise = 0.0
