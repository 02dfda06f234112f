"""Summaries of a few runs' scores and curves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from covey.runs.multi_seed import half_width

POINTS = 200  # of a drawn curve
_RESAMPLES = 10_000

Series = tuple[np.ndarray, np.ndarray]  # rising x, and y


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    half_width: np.ndarray  # NaN where there is one run


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter, rounded down."""
    cut = (count := scores.shape[-1]) // 4
    return np.sort(scores)[..., cut : count - cut].mean(-1)


Scores = Sequence[np.ndarray]  # for each environment, its runs' scores: [..., runs]


def pooled_iqm(scores: Scores) -> np.ndarray:
    return interquartile_mean(np.concatenate(scores, axis=-1))


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, as a mean over the environments."""
    return np.mean([(each[..., None] > thresholds).mean(-2) for each in scores], axis=0)


def improvement(both: Scores) -> np.ndarray:
    """The chance that a run of one beats a run of another, whose scores are the second half."""
    ones, others = both[: len(both) // 2], both[len(both) // 2 :]
    leads = (x[..., None] - y[..., None, :] for x, y in zip(ones, others, strict=True))
    return np.mean([(1 + np.sign(lead)).mean((-2, -1)) / 2 for lead in leads], axis=0)


def bootstrap(
    statistic: Callable[[Scores], np.ndarray], scores: Scores, resamples: int = _RESAMPLES
) -> np.ndarray:
    """Its 95% percentile interval, with runs drawn anew within each environment: [2, ...].

    This and the three statistics are those of Agarwal et al. 2021.
    """
    rng = np.random.default_rng(0)
    drawn = [rng.choice(np.sort(each), (resamples, len(each))) for each in scores]
    return np.percentile(statistic(drawn), [2.5, 97.5], axis=0)


def band(runs: Sequence[Series], holding: bool = False) -> Band:
    """At each x, the mean of the runs that span it, and its 95% interval by Student's t.

    With `holding`, as by time, each run keeps its last value, and the band begins once all have
    one. The mean would otherwise fall whenever a quick run ends, or a slow one begins.
    """
    thinned = [thinned_out(*run) for run in runs]
    end = max(x[-1] for x, _ in thinned)  # runs of one length end within a round of each other
    thinned = [(np.append(x[:-1], end if x[-1] > 0.98 * end else x[-1]), y) for x, y in thinned]
    x = np.unique(np.concatenate([x for x, _ in thinned]))
    # Runs begin within a record of each other, and a mean of the earliest alone would mislead.
    start = max(x[0] for x, _ in thinned)
    x = x[x >= (start if holding else min(start, *(x[-1] for x, _ in thinned)))]
    x = x if len(x) <= POINTS else np.linspace(x[0], x[-1], POINTS)
    after = None if holding else np.nan
    y = np.ma.masked_invalid([np.interp(x, *run, left=np.nan, right=after) for run in thinned])
    spread = y.std(0, ddof=1).filled(np.nan)
    return Band(x, y.mean(0).filled(np.nan), half_width(spread, y.count(0)))


def thinned_out(x: np.ndarray, y: np.ndarray) -> Series:
    """The means of consecutive records, if there are too many to draw."""
    if len(x) <= POINTS:
        return x, y
    starts = np.arange(POINTS) * len(x) // POINTS
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
