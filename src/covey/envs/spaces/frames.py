"""Frame stacks. Frames travel and are stored one by one, and are stacked where they are seen."""

import numpy as np

from covey.experience import Leaves, Observation, Rollout


def filled(frame: Leaves, count: int) -> Leaves:
    """The stacks at an episode's start, which repeat its first frame: [B, ...] to [B, N, ...]."""
    return tuple(np.repeat(part[:, None], count, axis=1) for part in frame)


def pushed(stack: Leaves, frame: Leaves, first: np.ndarray) -> Leaves:
    """The stacks one row later. `first` marks the environments that began an episode there."""
    pairs = zip(stack, frame, strict=True)
    stack = tuple(np.concatenate([old[:, 1:], new[:, None]], axis=1) for old, new in pairs)
    if first.any():
        for part, new in zip(stack, frame, strict=True):
            part[first] = new[first, None]
    return stack


def stacked(rollout: Rollout, stack: Leaves) -> Rollout:
    """A rollout of single frames as its policy saw it, given the stacks of row 0."""
    rows, paused = [stack], rollout.paused
    for t in range(1, len(rollout.first)):
        frame = tuple(part[t] for part in rollout.observation)
        rows.append(pushed(rows[-1], frame, rollout.first[t]))
        for now, before in zip(*rows[-1:-3:-1], strict=True) if paused[t - 1].any() else ():
            now[paused[t - 1]] = before[paused[t - 1]]
    leaves = map(np.stack, zip(*rows, strict=True))
    return rollout._replace(observation=Observation(rollout.observation.names, leaves))
