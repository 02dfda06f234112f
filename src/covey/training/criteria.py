"""What a policy is judged by: a measure, some limits, and the controller that it should beat."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.envs.stepping.episodes import Episode
from covey.envs.stepping.measures import Measure, cure
from covey.errors import UsageError
from covey.runs.multi_seed import half_width

_LEAST_ALIKE = 6  # equal differences, which a fair coin gives less than once in twenty


class Criteria(NamedTuple):
    measure: str | None = None  # None is the usual score
    sign: int = 1  # -1 if less of it is better
    limits: Mapping[str, float] = {}  # on the mean of each key's sum over an episode

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Criteria":
        most, least = settings.get("maximize"), settings.get("minimize")
        if most and least:
            raise UsageError(
                "--maximize and --minimize each name the one measure that counts. Keep one, and"
                " hold the other value with --limit KEY=N."
            )
        return cls(most or least, -1 if least else 1, settings.get("limit") or {})

    @property
    def is_usual(self) -> bool:
        return not (self.measure or self.limits)

    @property
    def label(self) -> str:
        return (self.measure or "return") + " (less is better)" * (self.sign < 0)

    @property
    def info_measure(self) -> Measure | None:
        name = self.measure
        return Measure.named(name) if name and name not in ("return", "length") else None

    @property
    def metric(self) -> str:
        """The measure's name in a run's records, after `eval/` or `train/`."""
        return f"info/{self.measure}" if self.info_measure else self.measure or "return"

    def logged(self, others: Iterable[str]) -> tuple[str, ...]:
        """Those measures of `info`, and the ones that this needs."""
        own = [self.info_measure.name] if self.info_measure else []
        return tuple(dict.fromkeys([*others, *own, *(f"{key}:sum" for key in self.limits)]))

    def values(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Of the measure, in its own units."""
        if (measure := self.info_measure) is None:
            is_length = self.measure == "length"
            return np.array([x.length if is_length else x.total_reward for x in episodes], float)
        if measure.how != "sum" and not all(measure.name in each.info for each in episodes):
            raise UsageError(
                f"An episode had no info[{measure.key!r}] at any step, so it has no {measure.name}"
                " to be judged by. Have the environment give that in every episode."
            )
        return np.array([each.info.get(measure.name, 0.0) for each in episodes])

    def costs(self, episodes: Sequence[Episode]) -> np.ndarray:
        """[episodes, limits]. A step without the key counts as 0."""
        rows = [[each.info.get(f"{key}:sum", 0.0) for key in self.limits] for each in episodes]
        return np.reshape(rows, (len(episodes), len(self.limits)))

    def standing(self, episodes: Sequence[Episode]) -> dict[str, dict[str, Any]]:
        """For each limit."""
        columns = zip(self.limits.items(), self.costs(episodes).T, strict=True)
        return {
            key: {
                "mean": float(sums.mean()),
                "limit": limit,
                "share_over": float((excess(sums, limit) > 0).mean()),
                "met": bool(excess(sums.mean(), limit) <= 0),
            }
            for (key, limit), sums in columns
        }

    def refuse_unseen(self, episodes: Sequence[Episode]) -> None:
        """A misspelt key would otherwise sum to 0."""
        for name in self.logged(()):
            if not any(name in each.info for each in episodes):
                key = Measure.named(name).key
                raise UsageError(
                    f"No step of these episodes had info[{key!r}], which {name} needs. {cure(key)}"
                )

    def compared(self, ours: np.ndarray, theirs: np.ndarray, is_exact: bool) -> dict[str, Any]:
        """Values on the same seeds, by Student's paired test. One episode repeated `is_exact`."""
        differences, count = ours - theirs, len(ours)
        mean, half = float(differences.mean()), 0.0 if is_exact else float(margin(differences))
        if not half and not is_exact and count < _LEAST_ALIKE:
            half = math.inf if mean else 0.0
        is_clear = abs(mean) > half + 1e-12 * float(np.abs(theirs).max())
        verdict = ("better" if self.sign * mean > 0 else "worse") if is_clear else "unclear"
        found = {"mean": float(theirs.mean()), "difference": mean}
        interval = [mean - half, mean + half] if math.isfinite(half) else None
        return found | {"interval": interval, "verdict": verdict}


def margin(values: np.ndarray) -> Any:
    """Half of the 95% interval of the mean over the first axis."""
    if len(values) < 2:
        return np.full(values.shape[1:], math.inf)[()]
    return half_width(np.where(np.ptp(values, 0) > 0, values.std(0, ddof=1), 0), len(values))[()]


def excess(cost: Any, limit: Any) -> Any:
    """Beyond what rounding adds to a sum."""
    return cost - limit - 1e-9 * np.abs(limit)
