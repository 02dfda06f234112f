"""The full state of a run between two rounds, and its form in a checkpoint."""

import functools
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from covey.acting.demonstration import ASKED
from covey.buffers.protocol import Buffer
from covey.envs.stepping.episodes import Totals
from covey.envs.stepping.position import Position, Positions, Trace
from covey.errors import RunError
from covey.experience import Rollout, blank
from covey.networks.policies import PolicyNetwork
from covey.runs import migrations
from covey.runs.metadata import Metadata
from covey.system import storage

DIVERGENCE_CURE = "Try a lower --learning-rate, or check the scale of observations and rewards."


@dataclass(frozen=True)
class Counters:
    """The run's counters, and its accounts since the last metrics record."""

    rounds: int = 0
    steps: int = 0
    seconds: float = 0.0
    exact: bool = True  # no episode has been given up at a resume or at a worker's death
    logged_step: int = 0
    kept_until: int | None = None  # the step up to which --keep-every has been served
    episodes: Totals = field(default_factory=dict)
    learned_steps: int = 0  # in batches, counting each use
    lag: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    held_out: dict[str, float] = field(default_factory=dict)  # errors, if it has no environment
    at_bound: float | None = None  # of the latest round's continuous actions
    usual_action: list[list[Any]] | None = None  # of that round, by its leaves
    evaluation_due: int = 0  # the step of the next one, once it is scheduled
    eval_return: float | None = None
    eval_score: float | None = None  # what policies are ranked by; for one agent, that return
    rivals: dict[str, list[str]] = field(default_factory=dict)  # as when the best was chosen
    best_score: float | None = None
    best_step: int = 0
    unmet: list[str] = field(default_factory=list)  # limits that the best is not known to keep
    verdict: dict[str, Any] | None = None  # on the best, unless the run was quiet and none was due
    multipliers: dict[str, dict[str, float]] = field(default_factory=dict)  # of each limit
    to_record: int = 0  # steps of the controller that is to be cloned
    # The step, the scores and any costs of each of `TrainState.leaders`. The last is the latest.
    entries: list[tuple[Any, ...]] = field(default_factory=list)
    is_settled: bool = False  # those have played each other on new episodes
    eval_episodes: int = 0  # of the next evaluation, where their number is left open
    eval_steps: float = 0.0  # that one episode of the latest took, against all its opponents
    changes: int = 0  # how many of the config's have been applied
    # Records that wait for the scores of the first of them, with the rivals that it was played by.
    held: list[dict[str, Any]] = field(default_factory=list)
    held_rivals: dict[str, list[str]] = field(default_factory=dict)
    pool: list[int] = field(default_factory=list)  # in self-play, the steps of the earlier policies
    matches: list[list[float]] = field(default_factory=list)  # that rate them, as `elo.Match`

    @property
    def written_step(self) -> int:
        """Up to which `metrics.jsonl` has its records."""
        return self.held[0]["step"] - 1 if self.held else self.logged_step


@dataclass(frozen=True)
class TrainState:
    """A value. While a run trains, its `Loop` holds the current one, and alone replaces it."""

    algorithm: Any  # its own state: networks, optimisers and statistics
    policies: list[PolicyNetwork]  # those of the next round and of each that may run ahead of it
    positions: Positions
    buffer: Buffer
    best: PolicyNetwork | None = None
    evaluating: PolicyNetwork | None = None  # whose scores are awaited
    leaders: list[PolicyNetwork] = field(default_factory=list)  # as `Counters.entries` lists them
    pool: list[PolicyNetwork] = field(default_factory=list)  # self-play's earlier policies
    past: list[PolicyNetwork] = field(default_factory=list)  # the one that meets each of `policies`
    reward_products: np.ndarray | None = None  # which tell the agents that compete
    shown: Rollout | None = None  # a controller's episodes, until it has been cloned
    counters: Counters = field(default_factory=Counters)
    settings: dict[str, str] = field(default_factory=dict)  # as `edits` records them
    stored_rows: int = 0  # the end of replay in the checkpoint that it came from

    def with_counters(self, **changes: Any) -> "TrainState":
        return replace(self, counters=replace(self.counters, **changes))

    def stored(self, metadata: Metadata, replay: Path) -> storage.Stored:
        """A checkpoint's content. The buffer's bulk is written to the `replay` directory."""
        state = storage.named("state", self.algorithm)
        if name := _not_finite(state, metadata):
            raise RunError(f"Training diverged: {name} is NaN or infinite. {DIVERGENCE_CURE}")
        buffer = self.buffer.save(replay)
        each, together = (
            ([], self.positions) if isinstance(self.positions, dict) else (self.positions, {})
        )
        positions = {env: p for env, p in enumerate(each) if p is not None}
        arrays = (
            state
            | metadata.policy_arrays(self.policies[-1])
            | storage.named("rewards", {"products": self.reward_products})
            | storage.named("lagging", self.policies[:-1])
            | storage.named("best", self.best)
            | storage.named("evaluating", self.evaluating)
            | storage.named("leaders", self.leaders)
            | storage.named("pool", self.pool)
            | storage.named("past", self.past)
            | storage.named("shown", self.shown)
            | storage.named("carry", together)
            | storage.named("buffer", buffer.arrays)
        )
        for env, position in positions.items():
            arrays |= _arrays_of(position, env)
        header = metadata.header(self.counters.steps, self.policies[-1]) | {
            "ledger": asdict(self.counters),
            "settings": self.settings,
            "buffer": buffer.header,
            "positions": [_header_of(position, env) for env, position in positions.items()],
        }
        return storage.Stored(arrays, header)

    @classmethod
    def from_stored(
        cls, stored: storage.Stored, metadata: Metadata, buffer: Buffer, replay: Path
    ) -> "TrainState":
        upgrade = functools.partial(migrations.arrays, spec=metadata.spaces.spec)
        arrays, counters = metadata.arrays(stored), Counters(**stored.header["ledger"])
        state, policy = metadata.templates()
        state = storage.filled("state", state, arrays)
        if name := _not_finite(storage.named("state", state), metadata):  # format 1 allowed it
            raise storage.DamagedError(
                f"The checkpoint of step {counters.steps:,} is damaged: {name} is NaN or infinite."
            )
        lagging = storage.filled("lagging", [policy] * metadata.algorithm.data().lag, arrays)
        positions: list[Position | None] = [None] * metadata.algorithm.envs
        for header in stored.header["positions"]:
            positions[header[0]] = _position(arrays, metadata, *header)
        own = storage.Stored(_under("buffer/", arrays), stored.header["buffer"])
        buffer.restore(replay, own, upgrade)
        awaits = bool(_under("evaluating/", arrays))
        return cls(
            algorithm=state,
            policies=[*lagging, storage.filled("policy", policy, arrays)],
            positions=_under("carry/", arrays) or positions,
            buffer=buffer,
            best=None if counters.best_score is None else storage.filled("best", policy, arrays),
            evaluating=storage.filled("evaluating", policy, arrays) if awaits else None,
            leaders=storage.filled("leaders", [policy] * len(counters.entries), arrays),
            pool=storage.filled("pool", [policy] * len(counters.pool), arrays),
            past=storage.filled("past", [*lagging, policy] if counters.pool else [], arrays),
            reward_products=arrays.get("rewards/products"),
            shown=_shown(arrays, metadata),
            counters=counters,
            settings=migrations.recorded(stored.header),
            stored_rows=stored.header["buffer"].get("end", 0),
        )


def _under(prefix: str, arrays: storage.Arrays) -> storage.Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _not_finite(state: storage.Arrays, metadata: Metadata) -> str | None:
    """The first such array. An algorithm of the user's may begin with one, as for a best so far."""
    names = [name for name, array in state.items() if not np.isfinite(array).all()]
    first = storage.named("state", metadata.templates()[0]) if names else {}
    return next((name for name in names if np.isfinite(first[name]).all()), None)


def _shown(arrays: storage.Arrays, metadata: Metadata) -> Rollout | None:
    spec = metadata.spaces.spec
    like = blank(spec.observation, spec, 1, [0])
    return storage.gathered("shown", like._replace(env=None, extras={ASKED: like.action}), arrays)


def _arrays_of(position: Position, env: int) -> storage.Arrays:
    parts = {
        "observation": position.observation,
        "memory": position.hidden_state,
        "environment": position.state,
        "actions": position.trace and position.trace.actions,
        "earlier": position.earlier and position.earlier.actions,
    }
    return {
        k: v for name, part in parts.items() for k, v in storage.named(name, {env: part}).items()
    }


def _header_of(position: Position, env: int) -> list[Any]:
    checksums = [trace and trace.checksum for trace in (position.trace, position.earlier)]
    return [env, position.episode, position.last, position.terminal, position.first, *checksums]


def _position(
    arrays: storage.Arrays,
    metadata: Metadata,
    env: int,
    episode: int,
    last: bool,
    terminal: bool,
    first: bool | None = None,  # format 1 has neither this nor the checksums
    checksum: int | None = None,
    earlier_checksum: int | None = None,
) -> Position:
    spec = metadata.spaces.spec
    row = tuple(np.empty(part.shape) for part in spec.seen)
    trace, earlier = (
        None if actions is None else Trace(actions, total)
        for name, total in {"actions": checksum, "earlier": earlier_checksum}.items()
        for actions in [storage.gathered(f"{name}/{env}", spec.action.zeros(), arrays)]
    )
    return Position(
        episode=episode,
        observation=storage.filled(f"observation/{env}", row, arrays),
        first=trace is not None and not trace.steps if first is None else first,
        last=last,
        terminal=terminal,
        hidden_state=arrays.get(f"memory/{env}"),
        state=arrays.get(f"environment/{env}"),
        trace=trace,
        earlier=earlier,
    )
