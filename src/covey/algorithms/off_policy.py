"""What the algorithms that learn from replay share: their options, and a few functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms.protocol import Metrics
from covey.errors import UsageError
from covey.networks.critics import Critics
from covey.networks.encoder import Encoder, Inputs
from covey.networks.mlp import MLP
from covey.networks.optimizer import AdamState, descend
from covey.networks.statistics import Moments
from covey.networks.torso import Torso
from covey.options import Fraction, NonNegative, Options, Positive, Steps, Whole, flag
from covey.rollout import TD_ERROR, Observation, Replayed, Rollout, Transitions
from covey.spec import Continuous, Spec

Tree = TypeVar("Tree")
Critic = TypeVar("Critic", bound="CriticOptions")

_DEFAULT_ROWS, _DEFAULT_BYTES = 1_000_000, 4_000_000_000
_FEW_ACTIONS = 4
_REWARD_SIZE = 0.2  # keeps Q within about ±20, which a network reaches in few updates

UpdatesPerStep = Annotated[
    Positive, Field(le=1000, description="gradient steps for each environment step")
]
WarmupSteps = Annotated[
    Whole, Field(ge=0, description="steps of random actions before learning begins")
]
NStep = Annotated[Whole, Field(ge=1, le=100, description="rewards summed before bootstrapping")]
Tau = Annotated[Positive, Field(le=1, description="how far a target network moves each time")]
TargetEvery = Annotated[
    Steps, Field(description="environment steps between target moves; at most one per update")
]
LayerNorm = Annotated[bool, Field(description="normalise the Q-networks' hidden layers")]
NormalizeRewards = Annotated[bool, Field(description="scale rewards by their running size")]
CriticCount = Annotated[Whole, Field(ge=1, le=32, description="how many critics")]
ExplorationNoise = Annotated[
    NonNegative, Field(description="standard deviation when acting, where bounds are ±1")
]
Prioritized = Annotated[bool, Field(description="draw transitions by their TD errors")]
PolicyDelay = Annotated[
    Whole, Field(ge=1, le=1000, description="critic updates for each update of the actor")
]


class ReplayOptions(Options):
    """Options only. Each algorithm that takes them writes out its own equations."""

    envs: hp.Envs = 4
    rollout_length: hp.RolloutLength = 32
    lag: hp.Lag = 1
    batch_size: hp.BatchSize = 256
    updates_per_step: UpdatesPerStep = 0.25
    warmup_steps: WarmupSteps = 4000
    replay_capacity: Annotated[
        Steps | None, Field(description="rows of replay; by default 1e6, or what fits in 4 GB")
    ] = None
    n_step: NStep = 3
    prioritized: Prioritized = False
    priority_exponent: Annotated[
        Fraction | None, Field(description="α of prioritized replay; by default 0.6")
    ] = None
    importance_exponent: Annotated[
        Fraction | None, Field(description="β of prioritized replay; by default 0.4")
    ] = None
    gamma: hp.Gamma = 0.99
    reward_scale: Annotated[Positive, Field(description="multiplies the rewards")] = 1.0
    hidden: hp.Hidden = (128, 128)
    activation: hp.Activation = "relu"
    layer_norm: LayerNorm = True
    learning_rate: hp.LearningRate = 1e-3
    learning_rate_floor: hp.LearningRateFloor = 0.3
    normalize_observations: hp.NormalizeObservations = False
    normalize_rewards: NormalizeRewards = True

    def data(self) -> Replayed:
        assert self.replay_capacity is not None
        return Replayed(
            capacity=self.replay_capacity,
            batch_size=self.batch_size,
            updates_per_step=self.updates_per_step,
            warmup_steps=self.warmup_steps,
            n_step=self.n_step,
            gamma=self.gamma,
            lag=self.lag,
            priority_exponent=self.priority_exponent,
            importance_exponent=self.importance_exponent or 0.0,
        )

    def in_updates(self, steps: int) -> int:
        """A period in environment steps as a number of updates, at least one."""
        return max(round(steps * self.updates_per_step), 1)


class CriticOptions(ReplayOptions):
    """Those of an actor for bounded continuous actions, and its critics."""

    critics: CriticCount = 2
    critic_hidden: hp.CriticHidden = None
    critic_learning_rate: hp.CriticLearningRate = None
    policy_delay: PolicyDelay = 2
    tau: Tau = 0.02


def suited(options: Critic, spec: Spec) -> Critic:
    """With the defaults for these spaces, which must have bounded continuous actions."""
    require_bounded(type(options).__name__, spec)
    preferred: dict[str, Any] = {}
    # More to choose needs a wider network, and leaves an old policy's later actions less like
    # today's, which is what n-step returns take on trust.
    if spec.action.size > _FEW_ACTIONS:
        preferred |= {"hidden": (256, 256), "batch_size": 128, "n_step": 1}
    if spec.has_screens:
        preferred |= {"batch_size": 64, "learning_rate": 3e-4}
    return options.preferring(**preferred)


def defaults(options: ReplayOptions, spec: Spec) -> dict[str, Any]:
    """Values for the shared options that were left out."""
    least = 2 * (options.rollout_length + spec.frames) * options.envs
    usual = max(min(_DEFAULT_ROWS, _DEFAULT_BYTES // spec.row_bytes), least)
    if (options.replay_capacity or usual) < least:
        raise UsageError(f"--replay-capacity should hold two rounds, so at least {least} rows.")
    chosen = hp.critic_defaults(options.model_dump())
    chosen["replay_capacity"] = options.replay_capacity or usual
    for name, value in {"priority_exponent": 0.6, "importance_exponent": 0.4}.items():
        given = getattr(options, name)
        if given is not None and not options.prioritized:
            raise UsageError(f"{flag(name)} applies only with --prioritized.")
        chosen[name] = value if given is None and options.prioritized else given
    return chosen


def require_bounded(name: str, spec: Spec) -> None:
    if not isinstance(spec.action, Continuous):
        raise UsageError(f"{name} needs continuous actions, and these are discrete.")
    if not spec.action.bounded:
        raise UsageError(
            f"{name} squashes its actions between finite bounds, and this action space has none."
            " Give its Box a low and a high."
        )


class Rows(NamedTuple):
    inputs: Inputs  # [N, ...]
    action: jax.Array  # [N, A]
    reward: jax.Array  # [N], summed over k steps and scaled
    discount: jax.Array  # [N], γ^k or zero
    next_inputs: Inputs  # [N, ...]
    weight: jax.Array  # [N]


def networks(
    options: CriticOptions, spec: Spec, outputs: int, rng: np.random.Generator
) -> tuple[Encoder, Torso, MLP, Critics]:
    """The first networks, with an actor of so many outputs."""
    assert options.critic_hidden is not None
    encoder = Encoder.create(spec, options.normalize_observations)
    torso = Torso.create(encoder, rng)
    sizes = [torso.size, *options.hidden, outputs]
    actor = MLP.create(sizes, options.activation, rng, output_gain=0.01)
    sizes = [torso.size + spec.action.size, *options.critic_hidden]
    critics = Critics.create(options.critics, sizes, options.activation, options.layer_norm, rng)
    return encoder, torso, actor, critics


def reward_moments(options: ReplayOptions) -> Moments | None:
    return Moments.create(1) if options.normalize_rewards else None


def reward_factor(
    moments: Moments | None, reward_scale: float, wanted_size: float = _REWARD_SIZE
) -> float | jax.Array:
    if moments is None:
        return reward_scale
    size = jnp.sqrt(moments.variance + moments.mean**2)[0]
    return reward_scale * wanted_size / jnp.where(size > 0, size, 1)


def encoded(model: Any, batch: Transitions, reward_scale: float) -> Rows:
    """Rows as a model with an `encoder` and `reward_moments` sees them."""
    inputs, next_inputs = model.encoder(batch.observation), model.encoder(batch.next_observation)
    reward = batch.reward * reward_factor(model.reward_moments, reward_scale)
    return Rows(inputs, batch.action, reward, batch.discount, next_inputs, batch.weight)


def observed(state: Any, rollout: Rollout) -> Any:
    """The state, with that model's statistics moved."""
    model = replace(state.model, encoder=state.model.encoder.including(rollout))
    if model.reward_moments is not None:
        moments = model.reward_moments.including(rollout.reward[..., None], rollout.valid)
        model = replace(model, reward_moments=moments)
    return replace(state, model=model)


def least_q(model: Any, observation: Observation, action: jax.Array, scale: float) -> jax.Array:
    """In the units of the environment's rewards, [N]."""
    q = model.critics(model.torso(model.encoder(observation)), action).min(0)
    return q / reward_factor(model.reward_moments, scale)


def critics_loss(
    networks: tuple[Critics, Torso], rows: Rows, target: jax.Array
) -> tuple[jax.Array, Metrics]:
    """Half the squared Bellman residual, summed over the critics."""
    if target.shape != rows.weight.shape:
        raise ValueError(f"targets have shape {target.shape}, but rows {rows.weight.shape}")
    critics, torso = networks
    q = critics(torso(rows.inputs), rows.action)
    error = q - target[None]
    loss = 0.5 * (rows.weight * (error**2).sum(0)).mean()
    return loss, {"q_loss": loss, "q_mean": q.mean(), TD_ERROR: jnp.abs(error).mean(0)}


def critics_step(
    model: Any, adam: AdamState, rows: Rows, target: jax.Array, rate: jax.Array
) -> tuple[Any, AdamState, Metrics]:
    """Move a model's `critics`. They alone train its `torso` (Yarats et al. 2021)."""
    trained = (model.critics, model.torso)
    gradient, metrics = jax.grad(critics_loss, has_aux=True)(trained, rows, target)
    (critics, torso), adam = descend(trained, gradient, adam, rate)
    return replace(model, critics=critics, torso=torso), adam, metrics


def toward(target: Tree, online: Tree, tau: float) -> Tree:
    return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, online)


def every(
    period: int, count: jax.Array, update: Callable[[Tree], tuple[Tree, Metrics]], state: Tree
) -> tuple[Tree, Metrics]:
    """Apply `update` when `count` is a multiple of the period. Otherwise its metrics are NaN."""
    if period == 1:
        return update(state)

    def skip(state: Tree) -> tuple[Tree, Metrics]:
        _, shapes = jax.eval_shape(update, state)
        return state, {
            name: jnp.full(like.shape, jnp.nan, like.dtype) for name, like in shapes.items()
        }

    return jax.lax.cond(count % period == 0, update, skip, state)
