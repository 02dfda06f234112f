"""The full state of a run between two rounds, and its form in a checkpoint."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from covey import storage
from covey.buffers.protocol import Buffer
from covey.envs.episodes import Totals
from covey.envs.position import Position
from covey.networks.policies import PolicyNetwork
from covey.runs.blueprint import Blueprint


@dataclass
class Ledger:
    """The run's counters, and its accounts since the last metrics record."""

    rounds: int = 0
    steps: int = 0
    seconds: float = 0.0
    exact: bool = True  # no episode has been given up at a resume or at a worker's death
    logged_step: int = 0
    episodes: Totals = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    evaluation_due: int = 0  # the step of the next one, once it is scheduled
    eval_return: float | None = None
    best_return: float | None = None
    best_step: int = 0


@dataclass
class Snapshot:
    state: Any  # the algorithm's
    policies: list[PolicyNetwork]  # those of the next round and of each that may run ahead of it
    positions: list[Position | None]
    buffer: Buffer
    best: PolicyNetwork | None = None
    ledger: Ledger = field(default_factory=Ledger)

    def stored(self, blueprint: Blueprint, replay: Path) -> storage.Stored:
        """A checkpoint's content. The buffer's bulk is written to the `replay` directory."""
        buffer = self.buffer.save(replay)
        positions = [position for position in self.positions if position is not None]
        arrays = (
            storage.named("state", self.state)
            | storage.named("policy", self.policies[-1])
            | storage.named("lagging", self.policies[:-1])
            | storage.named("best", self.best)
            | storage.named("buffer", buffer.arrays)
            | storage.named("actions", [position.actions for position in positions])
            | storage.named("observation", [position.observation for position in positions])
        )
        header = blueprint.header(self.ledger.steps) | {
            "ledger": asdict(self.ledger),
            "buffer": buffer.header,
            "positions": [[p.episode, p.last, p.terminal] for p in positions],
        }
        return storage.Stored(arrays, header)

    @classmethod
    def from_stored(
        cls, stored: storage.Stored, blueprint: Blueprint, buffer: Buffer, replay: Path
    ) -> "Snapshot":
        arrays, ledger = stored.arrays, Ledger(**stored.header["ledger"])
        state, policy = blueprint.templates()
        lagging = storage.filled("lagging", [policy] * blueprint.algorithm.data().lag, arrays)
        row = tuple(np.empty(part.shape) for part in blueprint.spaces.spec.observation)
        positions: list[Position | None] = [None] * blueprint.algorithm.envs
        for env, (episode, last, terminal) in enumerate(stored.header["positions"]):
            observation = storage.filled(f"observation/{env}", row, arrays)
            actions = arrays.get(f"actions/{env}")
            positions[env] = Position(episode, actions, observation, last, terminal)
        own = {k.removeprefix("buffer/"): v for k, v in arrays.items() if k.startswith("buffer/")}
        buffer.restore(replay, storage.Stored(own, stored.header["buffer"]))
        return cls(
            state=storage.filled("state", state, arrays),
            policies=[*lagging, storage.filled("policy", policy, arrays)],
            positions=positions,
            buffer=buffer,
            best=None if ledger.best_return is None else storage.filled("best", policy, arrays),
            ledger=ledger,
        )
