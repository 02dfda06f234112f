"""What the training loop asks of an algorithm."""

from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from covey.networks.policies import PolicyNetwork
from covey.rollout import Array, Fresh, Replayed, Rollout
from covey.spec import Spec

Metrics = dict[str, jax.Array]  # averaged over the steps of a call, leaving out NaN

EACH_AGENT = "each_agent/"  # begins the name of a metric with a value for each agent


class Progress(NamedTuple):
    """How far the run has come, for schedules."""

    fraction: Array  # of `decay_steps`; it stays at 1 after them
    steps: Array = np.float32(0)
    warming_up: Array = np.False_  # the buffer wants random actions

    def decayed(self, start: float, end: float) -> Array:
        return start + (end - start) * self.fraction


class Algorithm(Protocol):
    """A frozen `Options` with these members.

    Its state is a pytree of arrays with a field `model`, which holds the networks and statistics
    that `init_from` carries over to a new run. One for a team also has `multi_agent = True`, and
    `reads_state = True` if its rollouts should hold the environment's own state.

    `apart(state, metrics)`, if it has that, picks those results of `step` that share no work with
    the others. They may then be computed on another thread.
    """

    @property
    def envs(self) -> int: ...

    @property
    def rollout_length(self) -> int: ...

    def __hash__(self) -> int: ...

    def model_dump(self) -> dict[str, Any]: ...

    def fitted(self, spec: Spec) -> Self:
        """Fill in the defaults that depend on the spaces, or raise `UsageError` if they misfit."""

    def data(self) -> Fresh | Replayed:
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
