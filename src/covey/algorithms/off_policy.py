"""What the off-policy algorithms share: hyperparameters, their defaults, and factories."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from covey.algorithms import batches, defaults, rewards
from covey.algorithms import hyperparameters as hp
from covey.algorithms.agents import AgentOptions, Hooks, State
from covey.algorithms.batches import Batch
from covey.algorithms.protocol import HUGE, AlgorithmOptions, Metrics, Progress
from covey.errors import UsageError
from covey.experience import TD_ERROR, Action, Array, Observation, OffPolicy
from covey.networks.critics import Network
from covey.networks.mlp import MLP
from covey.networks.optimizer import norm
from covey.networks.perception import features_of
from covey.networks.statistics import explained_variance
from covey.options import Fraction, Mark, NonNegative, Positive, Steps, Whole, flag
from covey.spec import Spec

Options = TypeVar("Options", bound="OffPolicyOptions")

_DEFAULT_ROWS, _DEFAULT_BYTES = 1_000_000, 4_000_000_000
_SEQUENCE_LENGTH = 32
_EPISODIC_N_STEP = 5
# The steps of one sequence are much alike, so a batch needs several times as many.
_RECURRENT_BATCHES = 4

UpdatesPerStep = Annotated[
    Positive, Field(le=1000, description="gradient steps for each environment step"), Mark.COMMON
]
WarmupSteps = Annotated[
    Whole, Field(ge=0, description="steps of random actions before learning begins"), Mark.FIXED
]
NStep = Annotated[
    Annotated[Whole, Field(ge=1, le=100)] | Literal["auto"],
    Field(description="rewards summed before bootstrapping; auto is 1, or 5 in an episodic task"),
    Mark.TRACED,
]
Tau = Annotated[
    Positive, Field(le=1, description="how far a target network moves each time"), Mark.TRACED
]
TargetEvery = Annotated[
    Steps, Field(description="environment steps between target moves; at most one per update")
]
LayerNorm = Annotated[
    bool, Field(description="normalise the Q-networks' hidden layers"), Mark.SHAPING
]
NormalizeRewards = Annotated[
    bool, Field(description="scale rewards by their running size"), Mark.SHAPING
]
CriticCount = Annotated[
    Whole, Field(ge=1, le=32, description="how many critics"), Mark.FIXED | Mark.SHAPING
]
ExplorationNoise = Annotated[
    NonNegative,
    Field(description="standard deviation when acting, where bounds are ±1"),
    Mark.TRACED,
]
Prioritized = Annotated[bool, Field(description="draw transitions by their TD errors")]
PolicyDelay = Annotated[
    Whole, Field(ge=1, le=1000, description="critic updates for each update of the actor")
]
Preset = Annotated[
    Literal["sample-efficient"] | None,
    Field(description="defaults that spend computation to save steps; other flags override it"),
    Mark.COMMON | Mark.SHAPING,
]
NoiseColor = Annotated[
    NonNegative,
    Field(le=4, description="exploration's correlation in time: 0 is white noise, 1 pink, 2 red"),
    Mark.TRACED,
]


class OffPolicyOptions(AgentOptions):
    """The hyperparameters and factories of an algorithm that learns from a replay buffer."""

    envs: hp.Envs = 4
    rollout_length: hp.RolloutLength = 32
    lag: hp.Lag = 1
    batch_size: hp.BatchSize = 256
    updates_per_step: UpdatesPerStep = 0.25
    warmup_steps: WarmupSteps = 4000
    replay_capacity: Annotated[
        Steps | None,
        Field(description="rows in the replay buffer; by default 1e6, at most 4 GB"),
        Mark.FIXED,
    ] = None
    n_step: NStep = 3
    prioritized: Prioritized = False
    priority_exponent: Annotated[
        Fraction | None, Field(description="α of prioritized replay; by default 0.6")
    ] = None
    importance_exponent: Annotated[
        Fraction | None,
        Field(description="β of prioritized replay; by default 1, or 0.4 with pixels"),
    ] = None
    gamma: hp.Gamma = 0.99
    reward_scale: Annotated[Positive, Field(description="multiplies the rewards"), Mark.TRACED] = (
        1.0
    )
    hidden: hp.Hidden = (128, 128)
    activation: hp.Activation = "relu"
    layer_norm: LayerNorm = True
    learning_rate: hp.LearningRate = 1e-3
    learning_rate_floor: hp.LearningRateFloor = 0.3
    normalize_observations: hp.NormalizeObservations = True
    normalize_rewards: NormalizeRewards = True
    recurrent: hp.Recurrent = False
    memory_size: hp.HiddenStateSize = None
    sequence_length: Annotated[
        Annotated[Whole, Field(ge=2, le=10_000)] | None,
        Field(description="steps that a recurrent policy's gradient reaches back; by default 32"),
        Mark.FIXED,
    ] = None

    def data(self) -> OffPolicy:
        assert self.replay_capacity is not None
        return OffPolicy(
            capacity=self.replay_capacity,
            batch_size=self.batch_size,
            updates_per_step=self.updates_per_step,
            warmup_steps=self.warmup_steps,
            n_step=1 if isinstance(self.n_step, str) else self.n_step,
            gamma=self.gamma,
            lag=self.lag,
            priority_exponent=self.priority_exponent,
            importance_exponent=self.importance_exponent or 0.0,
            sequence=self.sequence_length or 1,
            hidden_size=self.memory_size or 0,
        )

    def data_at(self, state: Any) -> OffPolicy:
        if (
            self.n_step == "auto"
            and jax.tree.map(np.asarray, state.model.reward_moments).is_episodic
        ):
            return self.data()._replace(n_step=_EPISODIC_N_STEP)
        return self.data()

    def make_actor(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        return MLP.create([inputs, *self.hidden, outputs], self.activation, rng, output_gain=0.01)

    def make_critic(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        sizes = [inputs, *self.hidden, outputs]
        return MLP.create(sizes, self.activation, rng, output_gain=0.1, layer_norm=self.layer_norm)

    def value_limits(self) -> tuple[float, float]:
        """A huge value would stay in the replay buffer, and overflow some later update."""
        return HUGE, HUGE

    def prepare(self, state: Any, data: Any, progress: Progress) -> Any:
        model = state.model
        data = data._replace(reward=model.reward_moments.of_replay(data.reward, data.span))
        return batches.encoded(data, model.encoder, self.reward_scale)

    def in_updates(self, steps: int) -> int:
        """A period in environment steps as a number of updates, at least one."""
        return max(round(steps * self.updates_per_step), 1)


class SingleAgentOptions(OffPolicyOptions):
    """With the ways to draw from replay that need one agent's rewards and goals."""

    normalize_returns: Annotated[
        bool,
        Field(description="scale rewards by the discounted return, and not by their own size"),
        Mark.SHAPING,
    ] = False
    recency: Annotated[
        NonNegative,
        Field(
            le=100, description="draw a row by its place in the buffer to this power; 0 is uniform"
        ),
        Mark.TRACED,
    ] = 0.0
    hindsight: Annotated[
        bool, Field(description="replay steps with goals that were reached later in their episodes")
    ] = False
    hindsight_share: Annotated[
        Annotated[Positive, Field(le=1)] | None,
        Field(description="of each batch that gets such a goal; by default 0.8"),
    ] = None
    demonstration_share: Annotated[
        Annotated[NonNegative, Field(lt=1)] | None,
        Field(
            description="of each batch that comes from --replay-from, which is then never evicted;"
            " by default 0.5 for a dataset, and otherwise 0"
        ),
        Mark.FIXED,
    ] = None

    def data(self) -> OffPolicy:
        return (
            super()
            .data()
            ._replace(
                recency=self.recency,
                hindsight_share=self.hindsight_share or 0.0,
                demonstration_share=self.demonstration_share or 0.0,
            )
        )

    @property
    def reads_goals(self) -> bool:
        return self.hindsight

    def state_values(self, state: Any, observation: Observation) -> jax.Array:
        policy = self.policy(state, Progress(np.float32(1)))  # type: ignore[attr-defined]
        return self.q_values(state.model, observation, policy.act(observation, None, None)[0])

    def first_scale(self, spec: Spec) -> tuple[rewards.Scale, Array]:
        """The first `reward_moments` and `running_return`."""
        horizon = 1 / max(1 - self.gamma, 1e-3) if self.hindsight else 0.0
        if self.normalize_returns:
            return rewards.first_scale(spec, self.envs, "support", True, 1.0, horizon)
        applies, size = self.normalize_rewards, rewards.REWARD_SIZE
        return rewards.first_scale(spec, self.envs, "reward", applies, size, horizon)

    def in_own_units(self, model: Any, value: jax.Array) -> jax.Array:
        return super().in_own_units(model, value / self.reward_scale)


class EpsilonSchedule(AlgorithmOptions):
    """Those of ε-greedy exploration."""

    initial_epsilon: Annotated[
        Fraction, Field(description="first share of random actions"), Mark.TRACED
    ] = 1.0
    final_epsilon: Annotated[
        Fraction, Field(description="last share of random actions"), Mark.TRACED
    ] = 0.04
    exploration_fraction: Annotated[
        Positive,
        Field(le=1, description="the share of --decay-steps over which ε falls"),
        Mark.TRACED,
    ] = 0.1

    def epsilon_at(self, progress: Progress) -> np.float32:
        done = min(progress.fraction / self.exploration_fraction, 1)
        scheduled = self.initial_epsilon + (self.final_epsilon - self.initial_epsilon) * done
        return np.float32(1 if progress.warming_up else scheduled)


class CriticOptions(OffPolicyOptions):
    """Those of an actor and its critics."""

    critics: CriticCount = 2
    critic_hidden: hp.CriticHidden = None
    critic_learning_rate: hp.CriticLearningRate = None
    policy_delay: PolicyDelay = 2
    tau: Tau = 0.02

    def make_critic(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        assert self.critic_hidden is not None
        sizes = [inputs, *self.critic_hidden, outputs]
        return MLP.create(sizes, self.activation, rng, layer_norm=self.layer_norm)


class ActorCriticOptions(Hooks, SingleAgentOptions, CriticOptions):
    """SAC and TD3, whose torso the critics alone train (Yarats et al. 2021)."""

    noise_color: NoiseColor = 0.0

    def data(self) -> OffPolicy:
        return super().data()._replace(noise_color=self.noise_color)

    def critic_loss(self, q: jax.Array, target: jax.Array, batch: Batch) -> jax.Array:
        """Half the squared Bellman residual, summed over the estimates `q`, [K, N]."""
        return 0.5 * (batch.weight * ((q - target[None]) ** 2).sum(0)).mean()

    def q_values(self, model: Any, observation: Observation, action: Action) -> jax.Array:
        features = features_of(model.torso, model.encoder(observation))
        return self.in_own_units(model, model.critics(features.critic, action).min(0))

    def _auxiliary_of(self, actor: Network, model: Any, batch: Batch) -> Array:
        """For the actor's step: the auxiliary loss may call it."""
        if not self._has_auxiliary_loss:
            return 0.0
        value, _ = self._auxiliary_loss(replace(model, actor=actor), batch)
        return value - jax.lax.stop_gradient(value)  # it is reported with the critics' step

    def _critic_step(
        self, state: State, rows: Any, loss: Callable[[Any, Batch], Any], progress: Progress
    ) -> tuple[State, Batch, Metrics, Any]:
        """`loss(critics, batch)` gives its value, the estimates, their target, and one more."""
        assert self.critic_learning_rate is not None
        model = state.model

        def total(trained: Any, auxiliary: Any) -> tuple[jax.Array, Any]:
            critics, torso = trained
            value, q, target, kept = loss(critics, batch := batches.batch_of(rows, torso))
            error = jnp.abs(q - target[None]).mean(0)
            metrics = {"q_loss": value, "q_mean": batch.mean(q.mean(0)), TD_ERROR: error}
            metrics["explained_variance"] = explained_variance(q.mean(0), target, batch.weight > 0)
            if self._has_auxiliary_loss:
                whole = replace(model, critics=critics, torso=torso, auxiliary=auxiliary)
                more, found = self._auxiliary_loss(whole, batch)
                value, metrics = value + more, metrics | found
            return value, (batch, metrics, kept)

        trained = model.critics, model.torso
        gradients, (batch, metrics, kept) = jax.grad(total, (0, 1), has_aux=True)(
            trained, model.auxiliary
        )
        metrics["critic_gradient_norm"] = norm(gradients[0])
        rate = progress.decayed(1.0, self.learning_rate_floor) * self.critic_learning_rate
        (critics, torso), adam = self._optimizer.apply_gradients(
            trained, gradients[0], state.critic_adam, rate
        )
        state = replace(state, model=replace(model, critics=critics, torso=torso), critic_adam=adam)
        return self._auxiliary_step(state, gradients[1], rate), batch, metrics, kept


def _recurrent_defaults(options: OffPolicyOptions, given: Collection[str]) -> dict[str, Any]:
    size = hp.hidden_state_size(options.recurrent, options.memory_size)
    if not options.recurrent:
        if options.sequence_length:
            raise UsageError("--sequence-length applies only with --recurrent.")
        return {}
    length = options.sequence_length or _SEQUENCE_LENGTH
    chosen: dict[str, Any] = {"memory_size": size, "sequence_length": length}
    if "batch_size" not in given:
        chosen["batch_size"] = max(_RECURRENT_BATCHES * options.batch_size, 4 * length)
    if "updates_per_step" not in given:
        chosen["updates_per_step"] = options.updates_per_step / _RECURRENT_BATCHES
    if chosen.get("batch_size", options.batch_size) < length:
        raise UsageError(f"--batch-size counts steps, and must hold a sequence of {length}.")
    return chosen


def _replay_defaults(options: SingleAgentOptions, given: Collection[str]) -> dict[str, Any]:
    if options.recency and options.prioritized:
        raise UsageError("--recency and --prioritized both say how rows are drawn. Drop one.")
    if not options.hindsight:
        if options.hindsight_share:
            raise UsageError("--hindsight-share applies only with --hindsight.")
        return {}
    if options.recurrent or ("n_step" in given and options.n_step not in (1, "auto")):
        raise UsageError(
            "--hindsight relabels single steps, so it needs --n-step 1, and no --recurrent."
        )
    return {"n_step": 1, "hindsight_share": options.hindsight_share or 0.8}


def resolve_defaults(options: Options, spec: Spec) -> Options:
    """With values for the hyperparameters that were left out."""
    given = options.model_fields_set
    options = options.preferring(**defaults.preferred(spec, options))
    least = 2 * (options.rollout_length + spec.frames) * options.envs
    usual = max(min(_DEFAULT_ROWS, _DEFAULT_BYTES // spec.row_bytes), least)
    if (options.replay_capacity or usual) < least:
        raise UsageError(f"--replay-capacity should hold two rounds, so at least {least} rows.")
    chosen = hp.critic_defaults(options.model_dump())
    chosen["replay_capacity"] = options.replay_capacity or usual
    for name, value in {"priority_exponent": 0.6, "importance_exponent": 0.4}.items():
        asked = getattr(options, name)
        if asked is not None and not options.prioritized:
            raise UsageError(f"{flag(name)} applies only with --prioritized.")
        chosen[name] = value if asked is None and options.prioritized else asked
    if isinstance(options, SingleAgentOptions):
        chosen |= _replay_defaults(options, given)
    return options.model_copy(update=chosen | _recurrent_defaults(options, given))


def require_bounded(name: str, spec: Spec) -> None:
    if spec.action.continuous and not spec.action.continuous.bounded:
        raise UsageError(
            f"{name} squashes its actions between finite bounds, and this action space has none."
            " Give its Box a low and a high."
        )
