"""Where an environment is, as a small value from which it can be played back to that point."""

from dataclasses import dataclass

import numpy as np

from covey.rollout import Rollout

MAX_REPLAYED = 100_000  # steps; a longer episode is given up at a resume


@dataclass(frozen=True)
class Position:
    episode: int  # how many episodes came before this one
    actions: np.ndarray | None  # [steps, A] since its reset; None if there were too many
    observation: tuple[np.ndarray, ...]  # where they led
    last: bool
    terminal: bool


def advanced(position: Position | None, rollout: Rollout, env: int) -> Position:
    """The position of one environment after a rollout. None stands before the very first reset."""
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
    )
