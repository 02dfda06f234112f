"""Finished episodes, and what they add up to."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from covey.envs.stepping.measures import Measure
from covey.experience import Rollout

EVALUATION_CAP = 10_000  # steps, for an environment that declares no limit of its own


class Episode(NamedTuple):
    total_reward: float  # as the environment gave it; for a team, the mean over its agents
    length: int
    info: dict[str, float]  # each measure that was asked for, if some step had its key
    capped: bool = False
    agents: dict[str, float] | None = None  # each one's return
    learned: "Episode | None" = None  # with the returns of the user's reward function
    digest: float = 0  # of an evaluation episode's observations
    rollout: Rollout | None = None  # of a demonstration


Totals = dict[str, tuple[float, int]]  # a sum and a count, under the name that metrics use


def tally(episodes: Sequence[Episode]) -> Totals:
    totals: Totals = {}
    for episode in episodes:
        values = {"return": episode.total_reward, "length": episode.length}
        if episode.learned:
            values["learned_return"] = episode.learned.total_reward
        if episode.agents:
            values["total_return"] = sum(episode.agents.values())
            values |= {f"{name}/return": value for name, value in episode.agents.items()}
        for name, value in (values | {f"info/{k}": v for k, v in episode.info.items()}).items():
            if math.isfinite(value):  # an infinite reward may have been clipped for learning
                total, count = totals.get(name, (0.0, 0))
                totals[name] = (total + value, count + 1)
    return totals


def added(earlier: Totals, later: Totals) -> Totals:
    totals = dict(earlier)
    for name, (total, count) in later.items():
        before = totals.get(name, (0.0, 0))
        totals[name] = (before[0] + total, before[1] + count)
    return totals


def means(totals: Totals, prefix: str = "") -> dict[str, float]:
    """An episode in which no step had a key has a sum of 0, and no other measure of it."""
    return {
        prefix + name: total / (totals["length"][1] if name.endswith(":sum") else count)
        for name, (total, count) in totals.items()
    }


def is_one_repeated(episodes: Sequence[Episode]) -> bool:
    """Whether several seeds all gave the very same episode."""
    return len(episodes) > 1 and all(each == episodes[0] for each in episodes)


def notices(episodes: Sequence[Episode], log_info: Sequence[str]) -> Iterator[str]:
    """What the user should know before trusting an evaluation."""
    if any(episode.capped for episode in episodes):
        yield (
            f"An evaluation episode was cut at {EVALUATION_CAP:,} steps, as the environment"
            " declares no limit. Set one with --max-episode-steps."
        )
    for name, key, _ in map(Measure.named, log_info):
        if not any(name in episode.info for episode in episodes):
            yield f"No step of this evaluation had {key} in its info, so it is not reported."
