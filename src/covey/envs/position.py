"""Where an environment is, as a small value from which it can be played back to that point."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey import frames
from covey.rollout import Observation, Rollout

MAX_REPLAYED = 100_000  # steps; a longer episode is given up at a resume


@dataclass(frozen=True)
class Position:
    episode: int  # how many episodes came before this one
    actions: np.ndarray | None  # [steps, A] since its reset; None if there were too many
    observation: tuple[np.ndarray, ...]  # where they led, as the policy saw it
    last: bool
    terminal: bool
    memory: np.ndarray | None = None  # [M], a recurrent policy's


def advanced(
    position: Position | None, rollout: Rollout, env: int, memory: np.ndarray | None = None
) -> Position:
    """The position of a rollout's column after it. None stands before the very first reset."""
    (resets,) = rollout.first[1:, env].nonzero()
    actions: np.ndarray | None
    if len(resets):
        actions = rollout.action[resets[-1] + 1 :, env].copy()
    elif position is None:
        actions = rollout.action[:, env].copy()
    elif position.actions is None or len(position.actions) > MAX_REPLAYED:
        actions = None
    else:
        actions = np.concatenate([position.actions, rollout.action[:, env]])
    return Position(
        episode=(position.episode if position else 0) + len(resets),
        actions=actions,
        observation=tuple(np.array(part[-1, env]) for part in rollout.observation),
        last=bool(rollout.last[-1, env]),
        terminal=bool(rollout.terminal[-1, env]),
        memory=None if memory is None else memory[env],
    )


def stack_of(positions: Sequence[Position | None], frame: Observation, count: int) -> Observation:
    """The frame stacks of an actor's environments, whose newest frames are given."""
    stacks = [position.observation for position in positions if position]
    return tuple(map(np.stack, zip(*stacks, strict=True))) or frames.filled(frame, count)


def memory_of(positions: Sequence[Position | None]) -> np.ndarray | None:
    rows = [p.memory for p in positions if p is not None and p.memory is not None]
    return np.stack(rows) if rows else None
