"""A run's estimate of action values, for a look at what it has learned."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from covey.algorithms.rewards import RewardScale
from covey.errors import UsageError
from covey.experience import Observation, blank, from_origins
from covey.runs.folder import RunFolder
from covey.runs.metadata import Metadata
from covey.runs.run import latest_checkpoint
from covey.system import storage


class QFunction:
    """Get one from `covey.load_q`."""

    def __init__(self, stored: storage.Stored) -> None:
        metadata = Metadata.from_header(stored.header)
        algorithm, self._spaces = metadata.algorithm, metadata.spaces
        state, policy = metadata.templates()
        if policy.torso.memory_size or self._spaces.view.frames > 1:
            raise UsageError("A Q-value needs one observation, so no --recurrent or --frame-stack.")
        self.step: int = stored.header["step"]
        self._gamma = algorithm.model_dump().get("gamma", 1.0)
        self._q = jax.jit(lambda *arguments: algorithm.q_values(*arguments))
        self._model = storage.filled("state/model", state.model, stored.arrays)
        spec = self._spaces.spec
        row = jax.tree.map(lambda x: x[0], blank(spec.observation, spec, 1, [0]))
        self._q.eval_shape(self._model, row.observation, row.action)  # it may have none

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
        spaces = self._spaces
        pairs = zip(observations, actions, strict=True)
        rows = [
            (spaces.checked(seen, live=False), spaces.from_env(action)) for seen, action in pairs
        ]
        seen, chosen = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
        seen = from_origins(spaces.spec.origins, Observation(spaces.spec.names, seen))
        values = self._q(self._model, seen, chosen)
        if isinstance(scale := getattr(self._model, "reward_moments", None), RewardScale):
            taken = None if steps_taken is None else np.asarray(steps_taken)
            values -= scale.value_before(taken, self._gamma)
        return np.asarray(values)


def load_q(run: str | os.PathLike[str]) -> QFunction:
    """The Q-function of a run's latest checkpoint. With several critics, it is the least."""
    return QFunction(latest_checkpoint(RunFolder.existing(run)))
