"""Runs as a report sees them: read without importing any of their code, and grouped by settings."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.results.statistics import Series
from covey.runs import metrics, yaml_text
from covey.runs.folder import RunFolder

# Beside the seed, those that change neither the weights nor the evaluations.
_IGNORED = {"seed", "log_every", "checkpoint_every", "keep_every", "ship", "env_timeout"}
_IGNORED |= {"env_index", "env_copies", "restore"}
_IN_A_LABEL = 3  # settings


@dataclass(frozen=True)
class Member:
    name: str
    settings: dict[str, Any]
    columns: dict[str, np.ndarray]  # a value for each record, NaN where it has none

    def series(self, key: str, by: str = "step") -> Series | None:
        if key not in self.columns:
            return None
        known = ~np.isnan(self.columns[key])
        return self.columns[by][known], self.columns[key][known]

    def last(self, key: str) -> float | None:
        found = self.series(key)
        return float(found[1][-1]) if found else None


@dataclass(frozen=True)
class Group:
    number: int
    label: str
    settings: dict[str, Any]
    members: list[Member]


def read(paths: Iterable[str | os.PathLike[str]]) -> list[Group]:
    """Each path is a run, or a folder with runs one or two levels down."""
    folders: dict[Path, RunFolder] = {}
    for path in (Path(each).expanduser() for each in paths):
        inside = sorted([*path.glob("*/run.json"), *path.glob("*/*/run.json")])
        alone = (path / "run.json").exists() or not inside
        for folder in map(RunFolder.existing, [path] if alone else [p.parent for p in inside]):
            folders.setdefault(folder.root.resolve(), folder)
    alike: dict[str, list[Member]] = {}
    for member in map(_member, folders.values()):
        alike.setdefault(repr(sorted(_shared(member).items())), []).append(member)
    settings = [_shared(members[0]) for members in alike.values()]
    return [
        Group(index + 1, _label(settings[index], settings), settings[index], members)
        for index, members in enumerate(alike.values())
    ]


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _member(folder: RunFolder) -> Member:
    records = metrics.read(folder)
    keys = dict.fromkeys(key for layout in dict.fromkeys(map(tuple, records)) for key in layout)
    wanted = [key for key in keys if not key.startswith(("data/", "speed/"))]
    columns = {key: np.array([r.get(key, np.nan) for r in records], float) for key in wanted}
    return Member(str(folder.path), yaml_text.read_settings(folder.config), columns)


def _shared(member: Member) -> dict[str, Any]:
    return {key: value for key, value in member.settings.items() if key not in _IGNORED}


def _label(own: dict[str, Any], everyone: Sequence[dict[str, Any]]) -> str:
    """The algorithm, and what tells it from others with that algorithm and environment."""
    like = [e for e in everyone if all(e.get(key) == own.get(key) for key in ("algorithm", "env"))]
    keys = differing(like)
    # A critic's option and the schedules' span mostly follow another setting that differs too.
    keys = [k for k in keys if k == (led := k.split("_", 1)[-1]) or led not in keys]
    parts = [f"{key} {text(own.get(key))[:30]}" for key in keys[:_IN_A_LABEL]]
    return ", ".join([text(own.get("algorithm")), *parts, *["…"] * (len(keys) > _IN_A_LABEL)])
