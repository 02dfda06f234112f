"""Methods compared across environments, as in Agarwal et al. 2021."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.errors import UsageError, suggestion
from covey.results.reports import statistics
from covey.results.reports.groups import Group

_THRESHOLDS = 101


def aggregated(groups: Sequence[Group], baselines: Mapping[str, str]) -> dict[str, Any] | None:
    """Over the labels that have scores in every environment; None unless there are several."""
    envs = list(dict.fromkeys(group.env for group in groups))
    by_label: dict[str, dict[str, np.ndarray]] = {}
    for group in groups:
        if len(group.scores):
            by_label.setdefault(group.label, {})[group.env] = group.scores
    whole = {label: found for label, found in by_label.items() if len(found) == len(envs)}
    signs = {group.env: group.criteria.sign for group in groups}
    given = parsed(baselines, signs)
    if len(envs) < 2 or not whole:
        return None
    pooled = {env: np.concatenate([found[env] for found in whole.values()]) for env in envs}
    spans = {
        env: given.get(env) or (float(x.min()), float(x.max()))[:: signs[env]]
        for env, x in pooled.items()
    }
    scores = {
        label: [(found[env] - low) / (high - low or 1) for env, (low, high) in spans.items()]
        for label, found in whole.items()
    }
    every = np.concatenate([x for each in scores.values() for x in each])
    thresholds = np.linspace(min(every.min(), 0), max(every.max(), 1), _THRESHOLDS)
    profile = functools.partial(statistics.profile, thresholds=thresholds)
    return {
        "baselines": {env: list(span) for env, span in spans.items()},
        "left_out": [label for label in by_label if label not in whole],
        "thresholds": thresholds.tolist(),
        "methods": [
            {
                "label": label,
                "iqm": float(statistics.pooled_iqm(each)),
                "interval": statistics.bootstrap(statistics.pooled_iqm, each).tolist(),
                "profile": profile(each).tolist(),
                "profile_interval": statistics.bootstrap(profile, each, 2000).tolist(),
            }
            for label, each in scores.items()
        ],
        "improvements": [
            {
                "label": one,
                "over": other,
                "probability": float(statistics.improvement(both)),
                "interval": statistics.bootstrap(statistics.improvement, both, 2000).tolist(),
            }
            for one, other in itertools.combinations(scores, 2)
            for both in [[*scores[one], *scores[other]]]
        ],
    }


def parsed(baselines: Mapping[str, str], envs: Mapping[str, int]) -> dict[str, tuple[float, float]]:
    """For each environment that has them, the scores that count as 0 and as 1.

    `envs` has -1 for one in which less is better.
    """
    found = {}
    for env, given in baselines.items():
        if env not in envs:
            raise UsageError(f"--baseline {env}: no run is on that.{suggestion(env, envs)}")
        try:
            low, high = map(float, given.split(":"))
        except ValueError:
            raise UsageError(f"--baseline {env} takes LOW:HIGH, not {given}.") from None
        if not 0 < envs[env] * (high - low) < np.inf:
            way = "rise" if envs[env] > 0 else "fall, as less is better there,"
            raise UsageError(f"--baseline {env}={given} should {way} from one score to another.")
        found[env] = low, high
    return found
