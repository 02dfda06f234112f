"""What the training loop asks of a buffer."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.experience import Array, Goals, Rollout
from covey.system.storage import Arrays, Stored

Upgrade = Callable[[Stored], Arrays]  # gives stored rows as today's format has them


class Batches(NamedTuple):
    """The work of one compiled call: K gradient steps."""

    data: Any  # what the algorithm's `prepare` turns into rows
    order: np.ndarray  # [K, batch_size], the rows of each step


class Buffer(Protocol):
    @property
    def warming_up(self) -> bool:
        """Whether it wants random actions, before any learning."""

    @property
    def row_steps(self) -> int:
        """The environment steps in one row of its batches."""

    def change(self, wanted: Any, goals: Goals | None) -> None:
        """Go on with other hyperparameters, which keep the shape of what it holds."""

    def forget(self) -> None:
        """Drop what it holds, whose rewards and ends the environment may no longer give."""

    def example(self, rollout: Rollout) -> Batches:
        """Batches as from rollouts like this one, to compile with while the actors start."""

    def add(self, rollout: Rollout) -> None: ...

    def batches(self, rng: np.random.Generator) -> Iterator[Batches]:
        """All the work that is due."""

    def feedback(self, td_errors: Array) -> None:
        """The errors, [K, batch_size], on the batches that it yielded last."""

    def save(self, directory: Path) -> Stored:
        """Write its bulk there, and give the rest, which goes into the checkpoint."""

    def restore(self, directory: Path, stored: Stored, upgrade: Upgrade) -> None: ...
