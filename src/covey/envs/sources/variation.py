"""`--vary`: from lists and ranges of an environment's arguments to the values that copies get."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Vary = Mapping[str, list[Any] | str]  # for each argument, its values or "LOW:HIGH"

POINTS = 5  # of a range, in an evaluation


def combinations(vary: Vary) -> int:
    """Of the listed values."""
    return math.prod(len(each) for each in vary.values() if isinstance(each, list))


def copies_for(vary: Vary, points: int) -> int:
    """That give each combination so many points of the ranges."""
    return combinations(vary) * (points if any(isinstance(x, str) for x in vary.values()) else 1)


def variants(
    vary: Vary, default_of: Callable[[str], Any], count: int | None = None
) -> tuple[dict[str, Any], ...]:
    """Each combination, at even points of the ranges. Several ranges form a Latin hypercube."""
    lists = {key: each for key, each in vary.items() if isinstance(each, list)}
    ranges = {key: each for key, each in vary.items() if isinstance(each, str)}
    levels = -(-(count or copies_for(vary, POINTS)) // combinations(vary)) if ranges else 1
    points = {}
    for number, (key, text) in enumerate(ranges.items()):
        order = np.random.default_rng(number).permutation(levels) if number else range(levels)
        values = _points(text, levels, default_of(key))
        points[key] = [values[i] for i in order]
    found = [
        dict(zip(lists, listed, strict=True)) | {key: each[level] for key, each in points.items()}
        for level in range(levels)
        for listed in itertools.product(*lists.values())
    ]
    ordered = [{key: each[key] for key in vary} for each in found]
    return tuple(x for i, x in enumerate(ordered) if count or x not in ordered[:i]) if vary else ()


def _points(text: str, count: int, default: Any) -> list[Any]:
    """Whole numbers if both ends are written so, unless the argument's default is a float."""
    ends = text.split(":")
    found = np.linspace(float(ends[0]), float(ends[1]), count)
    if all(end.lstrip("+-").isdecimal() for end in ends) and not isinstance(default, float):
        return [round(x) for x in found]
    return [float(f"{x:.12g}") for x in found]
