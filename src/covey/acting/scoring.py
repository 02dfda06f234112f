"""Whole episodes played for their returns, during a run or after it."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from covey.acting.policy import Policy
from covey.envs.episodes import EVALUATION_CAP, Episode
from covey.envs.tracking import Tracked, episode_limit


def played(
    policy: Policy | Callable[[Any], Any],
    env: Tracked,
    seeds: Iterable[int],
    deterministic: bool = True,
    seconds: float = math.inf,
) -> list[Episode]:
    """An episode for each seed, or those that end in time. One that seems endless is cut."""
    episodes, deadline = list[Episode](), time.monotonic() + seconds
    most = max(episode_limit(env.env) or 0, EVALUATION_CAP)
    for seed in seeds:
        if isinstance(policy, Policy):
            policy.reset(seed)
        arrays, last = env.reset(seed), False
        while not last and env.length < most:
            if time.monotonic() > deadline:
                return episodes
            if isinstance(policy, Policy):
                env.refuse_non_finite(frame := env.spaces.copied(arrays))
                action = policy._action(frame, deterministic)
            else:
                env.refuse_non_finite()
                action = env.ask(policy)
            arrays, _, _, last = env.step(action)
        env.refuse_non_finite()
        episodes.append(env.episode._replace(capped=not last))
    return episodes
