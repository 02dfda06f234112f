"""Whole episodes played for their returns, during a run or after it."""

import inspect
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym

from covey.acting.policy import Policy
from covey.envs.sources.copies import keeping_directory
from covey.envs.stepping.checked_env import CheckedEnv, episode_limit
from covey.envs.stepping.episodes import EVALUATION_CAP, Episode


def covering(seeds: range, tasks: int) -> range:
    """Lengthened, so that each of a vector environment's tasks gets as many."""
    return range(seeds.start, seeds.stop + -len(seeds) % tasks)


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
        _reset(policy, seed)
        arrays, last, digest = env.reset(seed), False, 0
        while not last and env.length < most:
            if time.monotonic() > deadline:
                return
            frame = env.spaces.copied(arrays)
            for part in frame:
                digest = zlib.crc32(part.tobytes(), digest)
            if isinstance(policy, Policy):
                env.refuse_non_finite(frame)
                action = policy._actions(tuple(part[None] for part in frame), deterministic)[0]
            else:
                env.refuse_non_finite()
                action = env.ask(policy)
            arrays, _, _, last = env.step(action)
        env.refuse_non_finite()
        yield env.episode._replace(capped=not last, digest=digest)


def _reset(policy: Any, seed: int) -> None:
    """A controller with a state has a `reset`, or is the method of an object that has."""
    owner = getattr(policy, "__self__", policy)
    if callable(reset := getattr(owner, "reset", None)) and not isinstance(owner, gym.Env):
        reset(**{"seed": seed} if "seed" in inspect.signature(reset).parameters else {})
