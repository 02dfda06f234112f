"""What the training loop asks of a buffer."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.rollout import Rollout


class Batches(NamedTuple):
    """The work of one compiled call: K gradient steps."""

    data: Any  # what the algorithm's `prepare` turns into rows
    order: np.ndarray  # [K, batch_size], the rows of each step


class Buffer(Protocol):
    def example(self) -> Batches:
        """Batches of the right shapes, to compile with while the actors start."""

    def add(self, rollout: Rollout) -> None: ...

    def batches(self, rng: np.random.Generator) -> Iterator[Batches]:
        """All the work that is due."""
