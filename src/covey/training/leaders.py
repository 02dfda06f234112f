"""Which policy a run delivers: the latest, unless an earlier one is clearly better.

The highest of many noisy scores is mostly luck, and training tends to improve a policy. So an
earlier one must lead by more than chance would give, on episodes that both have played.
Where there are limits, it must first keep those by more than chance would give.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from covey.networks.policies import PolicyNetwork
from covey.training.criteria import margin

KEPT = 2  # of the highest scores so far
_CLEAR, _DECISIVE = 2.0, 4.0  # standard errors: of a lead that counts, and of one that ends play
_ENOUGH = 20  # episodes, before which play does not end for what they show


class Entry(NamedTuple):
    """An evaluated policy."""

    step: int
    network: PolicyNetwork
    scores: Sequence[float]  # of each episode. Without limits, all take their seeds from one list.
    excess: Sequence[Sequence[float]] = ()  # of each episode, its costs less their limits
    # For each limit, the size of a cost that may be too rare to have shown. After n episodes
    # without one, its chance may still be 3 / n.
    unseen: Sequence[float] | float = 0.0

    def joined(self, later: "Entry") -> "Entry":
        scores, excess = [*self.scores, *later.scores], [*self.excess, *later.excess]
        return self._replace(scores=scores, excess=excess, unseen=later.unseen)

    def bound(self, side: int) -> np.ndarray:
        """Of each limit's mean excess: the low end of its interval, the mean, or the high end."""
        if not (excess := np.array(self.excess)).size:
            return np.zeros(0)
        least = 3 * np.array(self.unseen) / len(excess) * (side > 0)
        return excess.mean(0) + (side and side * np.maximum(margin(excess), least))


Play = Callable[[PolicyNetwork, range], Entry | None]  # None if the time is up


def unmet(entry: Entry) -> list[int]:
    """The limits that it is not known to keep."""
    return np.flatnonzero(entry.bound(1) > 0).tolist()


def lead(one: Sequence[float], other: Sequence[float]) -> float:
    """Of the first, in standard errors, over the episodes that both have played."""
    differences = np.array([a - b for a, b in zip(one, other, strict=False)])
    mean, count = float(differences.mean()), len(differences)
    error = float(differences.std(ddof=1)) / math.sqrt(count) if count > 1 else 0.0
    return mean / error if error else math.copysign(math.inf, mean) if mean else 0.0


def with_entry(leaders: Sequence[Entry], entry: Entry) -> list[Entry]:
    """Best first. They are compared on the episodes that all have played; the later wins a tie."""
    every = [*leaders, entry]
    if entry.excess:
        return _candidates(every)
    count = min(len(each.scores) for each in every)
    return sorted(every, key=lambda each: (-np.mean(each.scores[:count]), -each.step))[:KEPT]


def chosen(leaders: Sequence[Entry], latest: Entry) -> Entry:
    if not latest.excess:
        return _preferred(leaders, latest)
    within = [each for each in [*leaders, latest] if not unmet(each)]
    return _preferred(within[:-1], within[-1]) if within else _safest([*leaders, latest])


def _preferred(leaders: Sequence[Entry], latest: Entry) -> Entry:
    ahead = (each for each in leaders if lead(each.scores, latest.scores) > _CLEAR)
    return max(ahead, key=lambda each: float(np.mean(each.scores)), default=latest)


def played_off(
    leaders: Sequence[Entry], latest: Entry, play: Play, least: int, most: int
) -> Entry | None:
    """As `chosen`, on new episodes: so many for each, doubled while the outcome is open.

    `most` counts those of all the policies. None if `play` gave none at all.
    """
    close = (each for each in leaders if lead(each.scores, latest.scores) > -_CLEAR)
    field = [each._replace(scores=[]) for each in close if each.step != latest.step]
    field, count = [*field, latest._replace(scores=[])], least
    while len(field) > 1 and count > 0:
        numbers, further = range(done := len(field[0].scores), done + count), []
        for each in field:
            if (more := play(each.network, numbers)) is None:
                return chosen(field[:-1], field[-1]) if done else None
            further.append(each.joined(more))
        *earlier, last = further
        most -= count * len(field)
        field = [*(each for each in earlier if lead(each.scores, last.scores) > -_CLEAR), last]
        if numbers.stop >= _ENOUGH and all(_is_settled(each, last) for each in field[:-1]):
            break
        count = min(numbers.stop, most // len(field))
    return chosen(field[:-1], field[-1])


def certified(
    leaders: Sequence[Entry], latest: Entry, play: Play, least: int, most: int
) -> Entry | None:
    """In order of preference, the first that new episodes show to keep the limits.

    If none does, it is the one that comes nearest.
    """
    every = [*(each for each in leaders if each.step != latest.step), latest]
    left = [each for each in every if (each.bound(-1) <= 0).all()] or [_safest(every)]
    tried = list[Entry]()
    while left:
        first = _preferred(left[:-1], left[-1])
        left = [each for each in left if each is not first]
        trial, count = first._replace(scores=[], excess=[]), least
        share = most // 2 if left else most
        while count > 0:
            done = len(trial.scores)
            if (more := play(first.network, range(done, done + count))) is None:
                return None
            trial = trial.joined(more)
            is_enough = (done := len(trial.scores)) >= _ENOUGH
            if (trial.bound(0 if is_enough else -1) > 0).any() or (is_enough and not unmet(trial)):
                break
            count = min(done, share - done)
        if not unmet(trial):
            return trial
        tried, most = [*tried, trial], most - len(trial.scores)
    return _safest(tried)


def _candidates(every: Sequence[Entry]) -> list[Entry]:
    """Oldest first: the best and the latest that surely keep the limits, and that seem to."""
    likely = [each for each in every if (each.bound(0) <= 0).all()]
    sure, kept = [each for each in likely if not unmet(each)], [_safest(every)]
    for field in filter(None, [sure, likely]):
        kept += [max(reversed(field), key=lambda each: float(np.mean(each.scores))), *field[-KEPT:]]
    return [each for each in every if any(each is other for other in kept)]


def _safest(field: Sequence[Entry]) -> Entry:
    """By its worst limit, where each counts as a share of the field's largest excess."""
    excess = np.array([each.bound(len(each.excess) > 1) for each in reversed(field)])
    size = np.abs(excess).max(0)
    return field[-1 - int((excess / np.where(size > 0, size, 1)).max(1).argmin())]


def _is_settled(earlier: Entry, latest: Entry) -> bool:
    is_same = list(earlier.scores) == list(latest.scores)
    return is_same or lead(earlier.scores, latest.scores) > _DECISIVE
