"""Whole episodes played for their returns, during a run or after it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from covey.acting.policy import Policy
from covey.envs.episodes import Episode
from covey.envs.tracking import Tracked
from covey.errors import RunError


def played(
    policy: Policy | Callable[[Any], Any],
    env: Tracked,
    name: str,
    seeds: Iterable[int],
    deterministic: bool = True,
) -> list[Episode]:
    """An episode for each seed. A NaN or infinity is refused, with its place in `name`."""

    def refuse(fault: str | None) -> None:
        if fault:
            raise RunError(
                f"{name} gave {fault}, at step {env.length} of the evaluation episode with seed"
                f" {seed}."
            )

    def check_rewards() -> None:
        total = env.episode.total_reward
        refuse(None if math.isfinite(total) else f"{total} as its reward")

    def act(observation: Any) -> Any:
        check_rewards()
        if not isinstance(policy, Policy):
            return policy(observation)
        frame = policy._frame(observation)
        refuse(policy._spaces.non_finite(frame))
        return policy._action(observation, frame, deterministic)

    episodes = []
    for seed in seeds:
        if isinstance(policy, Policy):
            policy.reset(seed)
        episodes.append(env.play(act, seed))
        check_rewards()
    return episodes
