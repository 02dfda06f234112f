"""Which policy a run delivers: the latest, unless an earlier one is clearly better.

The highest of many noisy scores is mostly luck, and training tends to improve a policy. So an
earlier one must lead by more than chance would give, on episodes that both have played.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from covey.networks.policies import PolicyNetwork

KEPT = 2  # of the highest scores so far
_CLEAR, _DECISIVE = 2.0, 4.0  # standard errors: of a lead that counts, and of one that ends play


class Entry(NamedTuple):
    """An evaluated policy."""

    step: int
    network: PolicyNetwork
    scores: Sequence[float]  # of each episode. Every evaluation takes its seeds from one list.


def lead(one: Sequence[float], other: Sequence[float]) -> float:
    """Of the first, in standard errors, over the episodes that both have played."""
    differences = np.array([a - b for a, b in zip(one, other, strict=False)])
    mean, count = float(differences.mean()), len(differences)
    error = float(differences.std(ddof=1)) / math.sqrt(count) if count > 1 else 0.0
    return mean / error if error else math.copysign(math.inf, mean) if mean else 0.0


def with_entry(leaders: Sequence[Entry], entry: Entry) -> list[Entry]:
    """Best first. They are compared on the episodes that all have played; the later wins a tie."""
    every = [*leaders, entry]
    count = min(len(each.scores) for each in every)
    return sorted(every, key=lambda each: (-np.mean(each.scores[:count]), -each.step))[:KEPT]


def chosen(leaders: Sequence[Entry], latest: Entry) -> Entry:
    ahead = (each for each in leaders if lead(each.scores, latest.scores) > _CLEAR)
    return max(ahead, key=lambda each: float(np.mean(each.scores)), default=latest)


def played_off(
    leaders: Sequence[Entry],
    latest: Entry,
    play: Callable[[PolicyNetwork, range], Sequence[float] | None],
    least: int,
    most: int,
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
            if (scores := play(each.network, numbers)) is None:
                return chosen(field[:-1], field[-1]) if done else None
            further.append(each._replace(scores=[*each.scores, *scores]))
        *earlier, last = further
        most -= count * len(field)
        field = [*(each for each in earlier if lead(each.scores, last.scores) > -_CLEAR), last]
        if numbers.stop >= 20 and all(_is_settled(each, last) for each in field[:-1]):
            break
        count = min(numbers.stop, most // len(field))
    return chosen(field[:-1], field[-1])


def _is_settled(earlier: Entry, latest: Entry) -> bool:
    is_same = list(earlier.scores) == list(latest.scores)
    return is_same or lead(earlier.scores, latest.scores) > _DECISIVE
