"""The findings that a run's own records give. They need no environment, and none of its code."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covey.envs.probing.signs import Finding
from covey.runs.metrics import Record
from covey.training.criteria import Criteria
from covey.training.verdict import NO_BETTER, margin_over, score

_LEAST_RECORDS, _PARTS = 4, 8
_CLEAR = 4  # standard errors
_LONGER = 4  # times the steps so far


def findings(
    run: str, settings: Mapping[str, Any], records: Sequence[Record], ledger: Mapping[str, Any]
) -> list[Finding]:
    """Of the steps since its settings last changed."""
    applied = (settings.get("changes") or [])[: ledger.get("changes", 0)]
    since = max((change["step"] for change in applied), default=0)
    every, records = records, [each for each in records if each["step"] > since]
    learned = "train/learned_return" if settings.get("reward") else "train/return"
    found = list(_no_better(run, (ledger.get("verdict") or {}).get("baselines") or ()))
    has_rivals = settings.get("opponent") or any((ledger.get("rivals") or {}).values())
    if settings.get("dataset") or has_rivals:
        return found  # its training return is not the learner's own
    if not settings.get("init_from"):
        found += _flat(every, learned)
    if not settings.get("limit"):  # which may rightly cost some of either
        found += _opposed(records, learned, Criteria.of(settings))
    found += _rising(run, records, learned, ledger.get("steps", 0), settings.get("steps", 0))
    return found


def unbeaten(baselines: Sequence[Mapping[str, Any]]) -> str:
    """Those that a policy was no better than, in words. Empty if there are none."""
    return "; or ".join(margin_over(each) for each in baselines if each["verdict"] == NO_BETTER)


def _no_better(run: str, baselines: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    if rivals := unbeaten(baselines):
        command = shlex.join(["covey", "diagnose", run])
        evidence = f"At the run's end, its best policy was no better than {rivals}."
        yield Finding("not-learning", evidence, f"To look for the cause: {command}", command)


def _flat(records: Sequence[Record], key: str) -> Iterator[Finding]:
    (returns,) = _columns(records, key)
    if len(returns) >= _LEAST_RECORDS and np.ptp(returns) <= 1e-9 * abs(returns[0]):
        yield Finding(
            "no-reward",
            f"The return was {score(returns[0])} in each of training's {len(returns)} records.",
            "Check how step() computes the reward, or pay for progress with --reward.",
        )


def _opposed(records: Sequence[Record], key: str, criteria: Criteria) -> Iterator[Finding]:
    """The score has fallen from its peak, and what is learned from has risen since."""
    learned, judged = _columns(records, key, f"train/{criteria.metric}")
    if len(learned) < _PARTS or (key == f"train/{criteria.metric}" and criteria.sign > 0):
        return
    (rising, up), (falling, down) = _smoothed(learned), _smoothed(criteria.sign * judged)
    peak = int(falling.argmax())
    is_fallen = falling[peak] - falling[-1] > max(_CLEAR * down, 0.25 * np.ptp(falling))
    if is_fallen and rising[-1] - rising[peak] > max(_CLEAR * up, 0.1 * np.ptp(rising)):
        then, now = (score(criteria.sign * x) for x in (falling[peak], falling[-1]))
        yield Finding(
            "reward-opposes-score",
            f"While the return that is learned from rose from {score(rising[peak])} to"
            f" {score(rising[-1])} in training, the {criteria.label} went from {then} to {now}.",
            "Check the sign and the weight of each term of the reward.",
        )


def _rising(
    run: str, records: Sequence[Record], key: str, steps: int, total: int
) -> Iterator[Finding]:
    at, returns = _columns(records, "step", key)
    if len(returns) < _LEAST_RECORDS:
        return
    count = max(len(returns) // 2, _LEAST_RECORDS)
    x, y = at[-count:] - at[-count:].mean(), returns[-count:]
    slope = (x * y).sum() / (x**2).sum()
    error = np.sqrt(((y - y.mean() - slope * x) ** 2).sum() / (count - 2) / (x**2).sum())
    if slope > 2.5 * error and slope * np.ptp(x) > 0.1 * np.ptp(_smoothed(returns)[0]):
        more = ["--steps", str(_LONGER * steps), "--decay-steps", str(_LONGER * steps)]
        command = shlex.join(["covey", "resume", run, *more * (steps >= total)])
        then, now = (score(y.mean() + slope * each) for each in (x[0], x[-1]))
        evidence = (
            f"The training return rose from about {then} to {now} since step {at[-count]:,.0f}."
        )
        yield Finding("still-improving", evidence, f"Train on: {command}", command)


def _columns(records: Sequence[Record], *keys: str) -> np.ndarray:
    """[keys, records], of those that have them all."""
    rows = [[each[key] for key in keys] for each in records if all(key in each for key in keys)]
    return np.reshape(rows, (-1, len(keys))).T.astype(float)


def _smoothed(values: np.ndarray) -> tuple[np.ndarray, float]:
    """The means of some equal parts, and the standard error of a difference between two."""
    parts = np.array_split(values, min(_PARTS, len(values)))
    noise = np.median(np.abs(np.diff(values))) * 1.5 / np.sqrt(len(parts[-1]))
    return np.array([each.mean() for each in parts]), float(noise)
