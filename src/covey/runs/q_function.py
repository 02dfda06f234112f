"""A run's estimate of action values, for a look at what it has learned."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from covey import storage
from covey.errors import UsageError
from covey.runs.blueprint import Blueprint
from covey.runs.folder import RunFolder
from covey.runs.run import latest_checkpoint


class QFunction:
    """Get one from `covey.load_q`."""

    def __init__(self, stored: storage.Stored) -> None:
        blueprint = Blueprint.from_header(stored.header)
        algorithm, self._spaces = blueprint.algorithm, blueprint.spaces
        if not hasattr(algorithm, "q") or self._spaces.view.frames > 1:
            raise UsageError(
                "Q-values come from SAC, TD3, DDPG, DQN or Ape-X, with no frame stack."
            )
        self.step: int = stored.header["step"]
        self._algorithm = algorithm
        self._model = storage.filled("state/model", blueprint.templates()[0].model, stored.arrays)

    def __call__(self, observations: Sequence[Any], actions: Sequence[Any]) -> np.ndarray:
        """A value for each pair of the environment's own, in the units of its rewards."""
        if len(observations) != len(actions):
            raise UsageError(f"There are {len(observations)} observations, {len(actions)} actions.")
        seen = tuple(map(np.stack, zip(*map(self._spaces.checked, observations), strict=True)))
        chosen = np.stack([self._spaces.from_env(action) for action in actions])
        return np.asarray(_q(self._algorithm, self._model, seen, chosen))


def load_q(run: str | os.PathLike[str]) -> QFunction:
    """The Q-function of a run's latest checkpoint. With several critics, it is the least."""
    return QFunction(latest_checkpoint(RunFolder.existing(run)))


_q = jax.jit(lambda algorithm, *arguments: algorithm.q(*arguments), static_argnums=0)
