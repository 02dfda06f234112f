"""What the training loop asks of an algorithm."""

import math
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np

from covey.errors import UsageError
from covey.experience import Action, Array, Observation, OffPolicy, OnPolicy, Rollout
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
        return start + (end - start) * self.fraction

    def after(self, steps: int) -> Array:
        """A factor that is 0 for so many steps, and then 1."""
        return (self.steps > float(steps)).astype(np.float32) if steps else 1.0


def is_zero(weight: Array) -> bool:
    """For a hyperparameter that is traced unless it is zero, so that its term can be left out."""
    return isinstance(weight, int | float) and not weight


class AlgorithmOptions(Options):
    """What an algorithm derives from: a frozen pydantic model, whose fields are its flags.

    It holds the members of `Algorithm` that have defaults.
    """

    multi_agent: ClassVar[bool] = False  # it trains the agents of a PettingZoo environment
    uses_masks: ClassVar[bool] = False  # its head and its losses respect `Inputs.mask`
    offline: ClassVar[bool] = False  # its rollouts come from `--dataset`, and not from actors

    @property
    def reads_state(self) -> bool:
        """Whether rollouts should hold a multi-agent environment's global state."""
        return False

    def q_values(self, model: Any, observation: Observation, action: Action) -> jax.Array:
        """For `covey.load_q`: [N], in the units of the environment's rewards."""
        raise UsageError("Q-values come from SAC, TD3, DDPG, DQN or Ape-X.")

    def with_clone(self, model: Any, clone: Any) -> Any:
        """For `init_from` a run of behaviour cloning: a model that acts as that one does."""
        raise UsageError("A run of bc starts the policy of PPO, IMPALA or SAC.")

    def value_limits(self) -> tuple[float, float]:
        """The sizes from which an observation and a reward are refused as they arrive."""
        return math.inf, math.inf

    def config_warnings(self) -> list[str]:
        """Of hyperparameters that are allowed, but are likely to learn badly."""
        return []


class Algorithm(Protocol):
    """All that the loop asks of an algorithm. It looks for no other member.

    The state is a pytree of arrays with a field `model`, which holds the networks and statistics
    that `init_from` carries over to a new run.
    """

    multi_agent: ClassVar[bool]
    uses_masks: ClassVar[bool]
    offline: ClassVar[bool]

    @property
    def reads_state(self) -> bool: ...

    def q_values(self, model: Any, observation: Observation, action: Action) -> jax.Array: ...

    def with_clone(self, model: Any, clone: Any) -> Any: ...

    def value_limits(self) -> tuple[float, float]: ...

    def config_warnings(self) -> list[str]: ...

    @property
    def envs(self) -> int: ...

    @property
    def rollout_length(self) -> int: ...

    def __hash__(self) -> int: ...

    def model_dump(self) -> dict[str, Any]: ...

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
