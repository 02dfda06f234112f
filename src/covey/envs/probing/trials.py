"""Short trials of random play, which the checks before a run are made of."""

import copy
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from covey.envs.spaces import masks
from covey.envs.stepping.checked_env import CheckedEnv

SEED = 1  # not 0, which `if seed:` ignores
FEW_STEPS = 4  # that are taken however slow they are

Taken = list[tuple[Any, tuple[Any, ...]]]  # each action, and what it gave


class LegalPlay:
    """Random actions that obey the mask."""

    def __init__(self, env: CheckedEnv, seed: int = 0) -> None:
        self._spaces, self._rng = env.spaces, np.random.default_rng(seed)

    def action(self, arrays: Sequence[Any]) -> Any:
        """For the observation that the environment gave last."""
        spaces = self._spaces
        mask = spaces.masks(spaces.copied(arrays)) if spaces.is_masked else None
        action = masks.random_action(spaces.spec.action, mask, self._rng)
        return spaces.to_env(jax.tree.map(lambda leaf: leaf[None], action))[0]


def steps(
    play: LegalPlay, env: CheckedEnv, arrays: Sequence[Any], count: int, seconds: float = np.inf
) -> Taken:
    """Until the episode ends, or the steps or the seconds are up."""
    taken: Taken = []
    deadline = time.monotonic() + seconds
    while len(taken) < count and (len(taken) < FEW_STEPS or time.monotonic() < deadline):
        action = play.action(arrays)
        arrays, *outcome = env.step(copy.deepcopy(action))
        taken.append((action, (arrays := env.spaces.copied(arrays), *outcome)))
        if outcome[-1]:
            break
    return taken


def episode(
    env: CheckedEnv, count: int, seconds: float = np.inf, seed: int | None = None
) -> tuple[Any, Taken]:
    """The first observation, and the `steps` after it. A seed is for the reset and the actions."""
    first = env.spaces.copied(env.reset(SEED if seed is None else seed))
    return first, steps(LegalPlay(env, seed or 0), env, first, count, seconds)


def outcome(env: CheckedEnv, action: Any) -> Any:
    """The `fingerprint` of a step."""
    arrays, *rest = env.step(copy.deepcopy(action))
    return fingerprint([env.spaces.copied(arrays), *rest])


def offered_mask(env: CheckedEnv, may_step: bool) -> masks.Source:
    """Where an environment that is read without a mask has one beside its observation."""
    arrays = env.reset(SEED)
    for source in masks.PASSED_IN:
        with suppress(NotImplementedError):
            if env.offered_mask(source) is not None:
                return source
    if may_step:  # some give it only with a step, and are then told to give it with a reset too
        env.step(LegalPlay(env).action(arrays))
    return "none" if env.offered_mask("info") is None else "info"


def fingerprint(values: Any) -> Any:
    """What a reset or a step gave, in a form that can be kept and compared."""
    if isinstance(values, list | tuple):
        return tuple(map(fingerprint, values))
    return np.asarray(values).tobytes()
