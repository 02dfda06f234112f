"""The buffer of on-policy algorithms: each rollout is learned from at once, then dropped."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from covey.buffers.protocol import Batches, Upgrade
from covey.experience import Array, Goals, OnPolicy, Rollout
from covey.system.storage import Stored


class Queue:
    warming_up = False

    def __init__(self, wanted: OnPolicy) -> None:
        self._wanted, self.row_steps = wanted, wanted.sequence
        self._waiting: list[Rollout] = []

    def change(self, wanted: OnPolicy, goals: Goals | None) -> None:
        self._wanted, self.row_steps = wanted, wanted.sequence

    def forget(self) -> None:
        """It is empty between rounds."""

    def example(self, rollout: Rollout) -> Batches:
        return self._shuffled(rollout, np.random.default_rng(0))

    def add(self, rollout: Rollout) -> None:
        self._waiting.append(rollout)

    def batches(self, rng: np.random.Generator) -> Iterator[Batches]:
        while self._waiting:
            yield self._shuffled(self._waiting.pop(0), rng)

    def feedback(self, td_errors: Array) -> None:
        """Its rows are gone by now."""

    def save(self, directory: Path) -> Stored:
        return Stored({}, {})

    def restore(self, directory: Path, stored: Stored, upgrade: Upgrade) -> None:
        """It is empty between rounds."""

    def _shuffled(self, rollout: Rollout, rng: np.random.Generator) -> Batches:
        rows = math.prod(rollout.reward.shape[:2]) // self.row_steps
        size = min(max(self._wanted.batch_size // self.row_steps, 1), rows)
        # A short last minibatch would take a full step on little evidence, so it wraps around.
        shape = (-(-rows // size), size)
        epochs = [np.resize(rng.permutation(rows), shape) for _ in range(self._wanted.epochs)]
        return Batches(rollout, np.concatenate(epochs, dtype=np.int32))
