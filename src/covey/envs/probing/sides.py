"""Who plays against whom, as far as some random play shows."""

from typing import NamedTuple

import numpy as np

from covey.envs.probing.trials import LegalPlay
from covey.envs.stepping.checked_env import CheckedEnv

_STEPS, _PAID_STEPS = 200, 20  # at most, and enough; seconds would make the answer vary


class Guess(NamedTuple):
    sides: list[list[str]]  # none, unless there seem to be several
    reason: str = ""
    are_allies: bool = False  # so far: a game's rewards may be equal until someone wins


def guessed(env: CheckedEnv) -> Guess:
    """In a zero-sum game, agents that are always paid alike are a side."""
    names, (paid, has_ended) = env.spaces.spec.agents, _rewards(env)
    alike: dict[bytes, list[str]] = {}
    for name, column in zip(names, paid.T + 0.0, strict=True):
        alike.setdefault(column.tobytes(), []).append(name)
    if len(paid) and len(alike) == 1:
        return Guess([], are_allies=has_ended)
    if len(paid) and (np.abs(paid.sum(1)) < 1e-5 * np.abs(paid).sum(1)).all():
        return Guess(list(alike.values()), "their rewards sum to zero")
    return Guess([])


def _rewards(env: CheckedEnv) -> tuple[np.ndarray, bool]:
    """Of the steps that paid any, [steps, agents]; and whether an episode ended."""
    play, paid, last = LegalPlay(env), list[np.ndarray](), True
    has_ended = False
    for step in range(_STEPS):
        if last:
            arrays = env.reset(step)
        arrays, rewards, _, last = env.step(play.action(arrays))
        paid += [rewards] if rewards.any() else []
        if (has_ended := has_ended or last) and len(paid) >= _PAID_STEPS:
            break
    return np.reshape(paid, (-1, len(env.spaces.spec.agents))), has_ended
