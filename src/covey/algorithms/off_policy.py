"""What the off-policy algorithms share: hyperparameters, their defaults, and factories."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import optax
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms.protocol import HUGE, AlgorithmOptions
from covey.errors import UsageError
from covey.experience import OffPolicy
from covey.networks.critics import Network
from covey.networks.mlp import MLP
from covey.networks.optimizer import ADAM
from covey.options import Fraction, NonNegative, Positive, Steps, Whole, flag
from covey.spec import Spec

Options = TypeVar("Options", bound="OffPolicyOptions")

_DEFAULT_ROWS, _DEFAULT_BYTES = 1_000_000, 4_000_000_000
_FEW_ACTIONS = 4
_SEQUENCE_LENGTH = 32
# The steps of one sequence are much alike, so a batch needs several times as many.
_RECURRENT_BATCHES = 4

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


class OffPolicyOptions(AlgorithmOptions):
    """The hyperparameters and factories of an algorithm that learns from a replay buffer."""

    uses_masks: ClassVar[bool] = True

    envs: hp.Envs = 4
    rollout_length: hp.RolloutLength = 32
    lag: hp.Lag = 1
    batch_size: hp.BatchSize = 256
    updates_per_step: UpdatesPerStep = 0.25
    warmup_steps: WarmupSteps = 4000
    replay_capacity: Annotated[
        Steps | None, Field(description="rows in the replay buffer; by default 1e6, at most 4 GB")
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

    def data(self) -> OffPolicy:
        assert self.replay_capacity is not None
        return OffPolicy(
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

    def make_actor(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        return MLP.create([inputs, *self.hidden, outputs], self.activation, rng, output_gain=0.01)

    def make_critic(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        sizes = [inputs, *self.hidden, outputs]
        return MLP.create(sizes, self.activation, rng, output_gain=0.1, layer_norm=self.layer_norm)

    def make_optimizer(self) -> optax.GradientTransformation:
        return ADAM

    def value_limits(self) -> tuple[float, float]:
        """A huge value would stay in the replay buffer, and overflow some later update."""
        return HUGE, HUGE

    def in_updates(self, steps: int) -> int:
        """A period in environment steps as a number of updates, at least one."""
        return max(round(steps * self.updates_per_step), 1)


class RecurrentOptions(OffPolicyOptions):
    """With `recurrent` it learns from `Sequences`, which start at a stored hidden state."""

    recurrent: hp.Recurrent = False
    memory_size: hp.HiddenStateSize = None
    sequence_length: Annotated[
        Annotated[Whole, Field(ge=2, le=10_000)] | None,
        Field(description="steps that a recurrent policy's gradient reaches back; by default 32"),
    ] = None

    def data(self) -> OffPolicy:
        sequence, size = self.sequence_length or 1, self.memory_size or 0
        return super().data()._replace(sequence=sequence, hidden_size=size)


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


def actor_critic_defaults(spec: Spec) -> dict[str, Any]:
    preferred: dict[str, Any] = {}
    # More to choose needs a wider network, and leaves an old policy's later actions less like
    # today's, which is what n-step returns take on trust.
    if spec.action.size > _FEW_ACTIONS:
        preferred |= {"hidden": (256, 256), "batch_size": 128, "n_step": 1}
    if spec.has_pixels:
        preferred |= {"batch_size": 64, "learning_rate": 3e-4}
    return preferred


def _recurrent_defaults(options: RecurrentOptions, given: Collection[str]) -> dict[str, Any]:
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


def resolve_defaults(options: Options, spec: Spec, **preferred: Any) -> Options:
    """With values for the hyperparameters that were left out: the `preferred`, or the usual."""
    given, options = options.model_fields_set, options.preferring(**preferred)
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
    if isinstance(options, RecurrentOptions):
        chosen |= _recurrent_defaults(options, given)
    return options.model_copy(update=chosen)


def require_bounded(name: str, spec: Spec) -> None:
    if spec.action.continuous and not spec.action.continuous.bounded:
        raise UsageError(
            f"{name} squashes its actions between finite bounds, and this action space has none."
            " Give its Box a low and a high."
        )
