"""Whole episodes played for their returns, during a run or after it."""

import math
import time
import zlib
from collections.abc import Iterable

from covey.acting.controllers import Controller, Seated
from covey.acting.demonstration import Tape
from covey.envs.sources.copies import keeping_directory
from covey.envs.stepping.checked_env import CheckedEnv, episode_limit
from covey.envs.stepping.episodes import EVALUATION_CAP, Episode


def covering(seeds: range, tasks: int) -> range:
    """Lengthened, so that each task gets as many."""
    return range(seeds.start, seeds.stop + -len(seeds) % tasks)


def played(
    player: Controller | Seated,
    env: CheckedEnv,
    seeds: Iterable[int],
    seconds: float = math.inf,
    most_steps: int | None = None,
    records: bool = False,
) -> list[Episode]:
    """An episode for each seed, or those that end in time. One that seems endless is cut."""
    most = most_steps or max(episode_limit(env.env) or 0, EVALUATION_CAP)
    found, deadline = [], time.monotonic() + seconds
    with keeping_directory([env.copy]):
        for seed in seeds:
            tape = Tape(env, seed) if records else None
            if (episode := _episode(player, env, seed, most, deadline, tape)) is None:
                break
            found.append(episode)
    return found


def _episode(
    player: Controller | Seated,
    env: CheckedEnv,
    seed: int,
    most: int,
    deadline: float,
    tape: Tape | None,
) -> Episode | None:
    arrays, terminal, last, digest = env.reset(seed), False, False, 0
    act, step = player.begin(env, seed), tape.step if tape else lambda _, action: env.step(action)
    is_plain = isinstance(player, Controller) and not player.is_checked  # it may take any value
    while not last and env.length < most:
        if time.monotonic() > deadline:
            return None
        seen = env.spaces.copied(arrays)
        for part in seen:
            digest = zlib.crc32(part.tobytes(), digest)
        env.refuse_non_finite(() if is_plain else seen)
        arrays, _, terminal, last = step(seen, act(seen))
    env.refuse_non_finite()
    shown = tape.rollout(env.spaces.copied(arrays), terminal) if tape else None
    return env.episode._replace(capped=not last, digest=digest, rollout=shown)
