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
    learned_steps: int = 0  # in batches, counting each use
    lag: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    evaluation_due: int = 0  # the step of the next one, once it is scheduled
    eval_return: float | None = None
    eval_score: float | None = None  # what policies are ranked by; for one agent, that return
    rivals: dict[str, list[str]] = field(default_factory=dict)  # as when the best was chosen
    best_score: float | None = None
    best_step: int = 0


@dataclass
class Snapshot:
    state: Any  # the algorithm's
    policies: list[PolicyNetwork]  # those of the next round and of each that may run ahead of it
    positions: list[Position | None]
    buffer: Buffer
    best: PolicyNetwork | None = None
    reward_products: np.ndarray | None = None  # a team's, which tell who competes
    ledger: Ledger = field(default_factory=Ledger)

    def stored(self, blueprint: Blueprint, replay: Path) -> storage.Stored:
        """A checkpoint's content. The buffer's bulk is written to the `replay` directory."""
        buffer = self.buffer.save(replay)
        positions = {env: p for env, p in enumerate(self.positions) if p is not None}
        arrays = (
            storage.named("state", self.state)
            | blueprint.policy_arrays(self.policies[-1])
            | storage.named("rewards", {"products": self.reward_products})
            | storage.named("lagging", self.policies[:-1])
            | storage.named("best", self.best)
            | storage.named("buffer", buffer.arrays)
            | storage.named("actions", {env: p.actions for env, p in positions.items()})
            | storage.named("observation", {env: p.observation for env, p in positions.items()})
            | storage.named("memory", {env: p.memory for env, p in positions.items()})
        )
        header = blueprint.header(self.ledger.steps) | {
            "ledger": asdict(self.ledger),
            "buffer": buffer.header,
            "positions": [[env, p.episode, p.last, p.terminal] for env, p in positions.items()],
        }
        return storage.Stored(arrays, header)

    @classmethod
    def from_stored(
        cls, stored: storage.Stored, blueprint: Blueprint, buffer: Buffer, replay: Path
    ) -> "Snapshot":
        arrays, ledger = stored.arrays, Ledger(**stored.header["ledger"])
        state, policy = blueprint.templates()
        lagging = storage.filled("lagging", [policy] * blueprint.algorithm.data().lag, arrays)
        row = tuple(np.empty(part.shape) for part in blueprint.spaces.spec.seen)
        positions: list[Position | None] = [None] * blueprint.algorithm.envs
        for env, episode, last, terminal in stored.header["positions"]:
            observation = storage.filled(f"observation/{env}", row, arrays)
            actions, memory = arrays.get(f"actions/{env}"), arrays.get(f"memory/{env}")
            positions[env] = Position(episode, actions, observation, last, terminal, memory)
        own = {k.removeprefix("buffer/"): v for k, v in arrays.items() if k.startswith("buffer/")}
        buffer.restore(replay, storage.Stored(own, stored.header["buffer"]))
        return cls(
            state=storage.filled("state", state, arrays),
            policies=[*lagging, storage.filled("policy", policy, arrays)],
            positions=positions,
            buffer=buffer,
            best=None if ledger.best_score is None else storage.filled("best", policy, arrays),
            reward_products=arrays.get("rewards/products"),
            ledger=ledger,
        )
