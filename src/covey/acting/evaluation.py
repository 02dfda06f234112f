"""Whole episodes played for their returns, during a run or after it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from covey.acting.policy import Policy
from covey.envs.checked import CheckedEnv, episode_limit
from covey.envs.copies import keeping_directory
from covey.envs.episodes import EVALUATION_CAP, Episode


def played(
    policy: Policy | Callable[[Any], Any],
    env: CheckedEnv,
    seeds: Iterable[int],
    deterministic: bool = True,
    seconds: float = math.inf,
) -> list[Episode]:
    """An episode for each seed, or those that end in time. One that seems endless is cut."""
    with keeping_directory([env.copy]):
        return list(_episodes(policy, env, seeds, deterministic, time.monotonic() + seconds))


def _episodes(
    policy: Policy | Callable[[Any], Any],
    env: CheckedEnv,
    seeds: Iterable[int],
    deterministic: bool,
    deadline: float,
) -> Iterator[Episode]:
    most = max(episode_limit(env.env) or 0, EVALUATION_CAP)
    for seed in seeds:
        if isinstance(policy, Policy):
            policy.reset(seed)
        arrays, last = env.reset(seed), False
        while not last and env.length < most:
            if time.monotonic() > deadline:
                return
            if isinstance(policy, Policy):
                env.refuse_non_finite(frame := env.spaces.copied(arrays))
                action = policy._actions(tuple(part[None] for part in frame), deterministic)[0]
            else:
                env.refuse_non_finite()
                action = env.ask(policy)
            arrays, _, _, last = env.step(action)
        env.refuse_non_finite()
        yield env.episode._replace(capped=not last)
