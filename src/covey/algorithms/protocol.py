"""What the training loop asks of an algorithm."""

import math
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np

from covey.errors import UsageError
from covey.experience import Action, Array, Observation, OffPolicy, OnPolicy, Rollout, Signals
from covey.networks.policies import PolicyNetwork
from covey.options import Options
from covey.spec import Spec

Metrics = dict[str, jax.Array]  # averaged over the steps of a call, leaving out NaN

EACH_AGENT = "each_agent/"  # begins the name of a metric with a value for each agent


HUGE = 1e19  # the square of anything much larger overflows a float32


class Progress(NamedTuple):
    """How far the run has come, for schedules."""

    fraction: Array  # of `decay_steps`; it stays at 1 after them
    steps: Array = np.float32(0)
    warming_up: Array = np.False_  # the buffer wants random actions

    def decayed(self, start: float, end: float) -> Array:
        """On a straight line from one to the other."""
        return start + (end - start) * self.fraction

    def after(self, steps: int) -> Array:
        """A factor that is 0 for so many steps, and then 1."""
        return (self.steps > float(steps)).astype(np.float32) if steps else 1.0


def is_zero(weight: Array) -> bool:
    """For a hyperparameter that is traced unless it is zero, so that its term can be left out."""
    return isinstance(weight, int | float) and not weight


class AlgorithmOptions(Options):
    """What an algorithm derives from: a frozen pydantic model, whose fields are its flags.

    It also needs the members of `Algorithm`. Those below are optional.
    """

    multi_agent: ClassVar[bool] = False  # it trains the agents of a PettingZoo environment
    uses_masks: ClassVar[bool] = False  # its head and its losses respect `Inputs.mask`
    default_rules: ClassVar[str] = ""  # the names under which `defaults.py` has rules for it
    uses_critic_inputs: ClassVar[bool] = False  # it respects `--critic-only`
    acts_on_entities: ClassVar[bool] = False  # it builds its networks through `Torso.of_options`
    takes_limits: ClassVar[bool] = False  # it learns well from a reward that `--limit` keeps moving
    offline: ClassVar[bool] = False  # its rollouts come from `--dataset`, and not from actors
    counts_updates: ClassVar[bool] = False  # as its steps; each column is one random transition
    is_clone: ClassVar[bool] = False  # its model is what others' `with_clone` takes

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The keys of `info` whose values it gets as signals. A step without one counts as 0."""
        return ()

    @property
    def reads_state(self) -> bool:
        """Whether rollouts should hold a multi-agent environment's global state."""
        return False

    @property
    def reads_goals(self) -> bool:
        """Whether its replay relabels goals, by the environment's `compute_reward`."""
        return False

    def data_at(self, state: Any) -> OnPolicy | OffPolicy:
        """`data`, with any values that follow from what it has seen of the task."""
        return self.data()  # type: ignore[attr-defined]

    def signals_of(self, state: Any, rollout: Rollout) -> Signals:
        """More signals, [T, B], which join a rollout's own before it is stored or learned from."""
        return {}

    def q_values(self, model: Any, observation: Observation, action: Action) -> jax.Array:
        """For `covey.load_q`: [N], in the units of the environment's rewards."""
        raise UsageError("Q-values come from SAC, TD3, DDPG, DQN or Ape-X.")

    def state_values(self, state: Any, observation: Observation) -> jax.Array:
        """For `Run.values`: [N], likewise."""
        raise UsageError("Values come from PPO, IMPALA, SAC, TD3, DDPG, DQN or Ape-X.")

    def errors(self, state: Any, rollout: Rollout) -> Metrics:
        """Of an offline algorithm, on steps that it has not learned from."""
        return {}

    def with_clone(self, model: Any, clone: Any) -> Any:
        """For `init_from` a controller or a run of bc: a model that acts as that clone does."""
        raise UsageError(
            "Only PPO, IMPALA and SAC start from a clone, such as a run of bc or a controller's."
        )

    def warm_started(self, state: Any) -> Any:
        """Once `init_from` has given it its model."""
        return state

    def following(self, algorithm: Any, spec: Spec) -> Any:
        """That algorithm, with the defaults for a start from this one's policy."""
        return algorithm

    def value_limits(self) -> tuple[float, float]:
        """The sizes from which an observation and a reward are refused as they arrive."""
        return math.inf, math.inf

    def config_warnings(self) -> list[str]:
        """Of hyperparameters that are allowed, but are likely to learn badly."""
        return []


class Algorithm(Protocol):
    """What an algorithm writes itself. `Options` has the other members that the loop asks for.

    The state is a pytree of arrays with a field `model`, which holds the networks and statistics
    that `init_from` carries over to a new run.
    """

    @property
    def envs(self) -> int:
        """How many environments there are."""

    @property
    def rollout_length(self) -> int:
        """The rows that each makes in a round."""

    def fitted(self, spec: Spec) -> Self:
        """Fill in the defaults that depend on the spaces, or raise `UsageError` if they misfit."""

    def data(self) -> OnPolicy | OffPolicy:
        """The experience that it learns from."""

    def init(self, spec: Spec, rng: np.random.Generator) -> Any:
        """The first state."""

    def policy(self, state: Any, progress: Progress) -> PolicyNetwork:
        """The part of the state that acts. This is not compiled, so it should compute nothing."""

    def prepare(self, state: Any, data: Any, progress: Progress) -> Any:
        """Turn the buffer's data into rows, [N, ...], from which minibatches are taken."""

    def step(
        self, state: Any, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[Any, Metrics]:
        """One gradient step on a minibatch."""

    def observe(self, state: Any, rollout: Rollout) -> Any:
        """Move the running statistics. Called once for each rollout, after its updates."""


if TYPE_CHECKING:

    class AnAlgorithm(AlgorithmOptions, Algorithm):
        """All that the loop asks of one."""

else:
    AnAlgorithm = Any
