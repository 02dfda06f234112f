"""Where an environment is, as a value from which it can be brought back to that point."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from covey.envs.spaces import frames
from covey.envs.stepping import state
from covey.experience import Action, Leaves, Rollout

MAX_REPLAYED = 100_000  # steps; a longer episode is given up at a resume

Restore = Literal["auto", "state", "replay", "reset"]


# Where each environment stands; or for JAX environments, the arrays of them all by name.
Positions = list["Position | None"] | dict[str, Any]


class Trace(NamedTuple):
    """An episode since its reset, to be replayed."""

    actions: Action  # [steps, A]
    checksum: int | None  # of its rewards; format 1 has none

    @property
    def steps(self) -> int:
        return len(jax.tree.leaves(self.actions)[0])


@dataclass(frozen=True)
class Position:
    episode: int  # how many episodes came before this one
    observation: tuple[np.ndarray, ...]  # as the policy saw it
    first: bool
    last: bool
    terminal: bool
    hidden_state: np.ndarray | None = None  # [M], a recurrent policy's
    state: np.ndarray | None = None  # the environment's own, packed
    trace: Trace | None = None  # None if it is too long, or is not to be replayed
    # A whole episode shows what a part may not, such as a final reward that a curriculum scales.
    # So an actor's first environment keeps the one before this.
    earlier: Trace | None = None


def advanced(
    position: Position | None,
    rollout: Rollout,
    column: int,
    restore: Restore,
    hidden_state: np.ndarray | None = None,
    state: np.ndarray | None = None,
) -> Position:
    """The position of a rollout's column after it. None stands before the very first reset."""
    resets = rollout.first[1:, column].nonzero()[0].tolist()
    trace = earlier = None
    if restore == "replay":
        empty = Trace(jax.tree.map(lambda x: x[:0, column], rollout.action), 0)
        trace, earlier = (position.trace, position.earlier) if position else (empty, None)
        if resets and column == 0:
            before, start = (empty, resets[-2] + 1) if len(resets) > 1 else (trace, 0)
            earlier = _extended(before, rollout, np.s_[start : resets[-1], column])
        trace, start = (empty, resets[-1] + 1) if resets else (trace, 0)
        trace = _extended(trace, rollout, np.s_[start:, column])
    return Position(
        episode=(position.episode if position else 0) + len(resets),
        observation=tuple(np.array(part[-1, column]) for part in rollout.observation),
        first=bool(rollout.first[-1, column]),
        last=bool(rollout.last[-1, column]),
        terminal=bool(rollout.terminal[-1, column]),
        hidden_state=None if hidden_state is None else hidden_state[column],
        state=state,
        trace=trace,
        earlier=earlier,
    )


def cut_short(position: Position, old: np.ndarray | None, new: np.ndarray | None) -> Position:
    """With its episode truncated there, for an environment with other arguments.

    Given a first state of the `old` and the `new`, what lasts between episodes is kept.
    """
    kept = None
    if position.state is not None and old is not None and new is not None:
        kept = state.packed(state.rebased(*map(state.unpacked, (position.state, old, new))))
    return replace(position, first=False, last=True, state=kept, trace=None, earlier=None)


def checksum(rewards: object, before: int) -> int:
    return zlib.crc32(np.asarray(rewards, np.float32).tobytes(), before)


def _extended(trace: Trace | None, rollout: Rollout, rows: tuple[slice, int]) -> Trace | None:
    if trace is None or trace.steps > MAX_REPLAYED:
        return None
    total = None if trace.checksum is None else checksum(rollout.reward[rows], trace.checksum)
    actions = jax.tree.map(lambda a, b: np.concatenate([a, b[rows]]), trace.actions, rollout.action)
    return Trace(actions, total)


def stack_of(positions: Sequence[Position | None], frame: Leaves, count: int) -> Leaves:
    """The frame stacks of an actor's environments, whose newest frames are given."""
    stacks = [position.observation for position in positions if position]
    return tuple(map(np.stack, zip(*stacks, strict=True))) or frames.filled(frame, count)


def hidden_states_of(positions: Sequence[Position | None]) -> np.ndarray | None:
    rows = [p.hidden_state for p in positions if p is not None and p.hidden_state is not None]
    return np.stack(rows) if rows else None
