"""A run's estimates of values, for a look at what it has learned."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from covey.algorithms.agents import AgentOptions
from covey.algorithms.rewards import RewardScale
from covey.envs.spaces.checks import MisfitError
from covey.errors import UsageError
from covey.experience import Observation, blank, from_origins
from covey.runs.folder import RunFolder
from covey.runs.metadata import Metadata
from covey.runs.run import latest_checkpoint
from covey.system import storage


class _Critic:
    def __init__(self, stored: storage.Stored) -> None:
        metadata = Metadata.from_header(stored.header)
        self._algorithm, self._spaces = metadata.algorithm, metadata.spaces
        state, policy = metadata.templates()
        if policy.torso.memory_size or self._spaces.view.frames > 1:
            raise UsageError("A value needs one observation, so no --recurrent or --frame-stack.")
        self.step: int = stored.header["step"]
        self._state = storage.filled("state", state, metadata.arrays(stored))

    def _seen(self, observations: Sequence[Any]) -> Observation:
        spec = self._spaces.spec
        try:
            rows = [self._spaces.checked(seen, live=False) for seen in observations]
        except MisfitError as misfit:
            whole = ", each with its --critic-only parts" * bool(spec.places("critic"))
            raise UsageError(f"Values need a list of observations{whole}. {misfit}") from None
        leaves = (
            np.reshape([row[index] for row in rows], (-1, *field.shape)).astype(field.dtype)
            for index, field in enumerate(spec.observation)
        )
        return from_origins(spec.origins, Observation(spec.names, leaves))

    def _left(self, values: jax.Array, steps_taken: Sequence[int] | None) -> np.ndarray:
        if isinstance(self._algorithm, AgentOptions):
            scale = self._state.model.reward_moments
            if isinstance(scale, RewardScale):
                taken = None if steps_taken is None else np.asarray(steps_taken)
                values -= scale.value_before(taken, self._algorithm.gamma)
        return np.asarray(values)


class QFunction(_Critic):
    """Get one from `covey.load_q`."""

    def __init__(self, stored: storage.Stored) -> None:
        super().__init__(stored)
        algorithm, spec = self._algorithm, self._spaces.spec
        self._q = jax.jit(lambda *arguments: algorithm.q_values(*arguments))
        row = jax.tree.map(lambda x: x[0], blank(spec.observation, spec, 1, [0]))
        self._q.eval_shape(self._state.model, row.observation, row.action)  # it may have none

    def __call__(
        self,
        observations: Sequence[Any],
        actions: Sequence[Any],
        steps_taken: Sequence[int] | None = None,
    ) -> np.ndarray:
        """A value for each pair of the environment's own, in the units of its rewards.

        Where all episodes terminate after one number of steps, it needs each pair's `steps_taken`.
        """
        if len(observations) != len(actions):
            raise UsageError(f"There are {len(observations)} observations, {len(actions)} actions.")
        chosen = jax.tree.map(lambda *x: np.stack(x), *map(self._spaces.from_env, actions))
        return self._left(self._q(self._state.model, self._seen(observations), chosen), steps_taken)


class ValueFunction(_Critic):
    """Get one from `covey.load_values`."""

    def __call__(
        self, observations: Sequence[Any], steps_taken: Sequence[int] | None = None
    ) -> np.ndarray:
        """The discounted return that the critic expects from each, as `QFunction` gives it."""
        if self._spaces.spec.agents:
            raise UsageError("Values are those of a single agent, and this run has several.")
        values = self._algorithm.state_values(self._state, self._seen(observations))
        return self._left(values, steps_taken)


def load_q(run: str | os.PathLike[str]) -> QFunction:
    """The Q-function of a run's latest checkpoint. With several critics, it is the least."""
    return QFunction(latest_checkpoint(RunFolder.existing(run)))


def load_values(run: str | os.PathLike[str]) -> ValueFunction:
    """The state values of a run's latest checkpoint. Off-policy, those of the greedy action."""
    return ValueFunction(latest_checkpoint(RunFolder.existing(run)))
