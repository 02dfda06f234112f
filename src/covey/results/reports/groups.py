"""Runs as a report sees them: read without importing any of their code, and grouped by settings."""

import functools
import itertools
import json
import operator
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covey.errors import CoveyError, UsageError
from covey.options import Mark, marked
from covey.results.diagnosis import records as recorded
from covey.results.reports.statistics import Series
from covey.runs import checkpoints, metrics, migrations, yaml_text
from covey.runs.folder import RunFolder
from covey.runs.multi_seed import means_by_key
from covey.runs.search_folder import Journal
from covey.runs.settings import Config
from covey.training.criteria import Criteria

_NEUTRAL = marked(Config, Mark.NEUTRAL)
SCORE = "score"  # the column that ranks policies
_IN_A_LABEL = 3  # settings
_TASK = ("env_arg", "eval_env_arg")


@dataclass(frozen=True)
class Member:
    name: str
    settings: dict[str, Any]
    columns: dict[str, np.ndarray]  # a value for each record, NaN where it has none
    label: str | None = None  # the user's own
    rescored: float | None = None  # in episodes that all runs share
    criteria: Criteria = Criteria()  # noqa: RUF009 - that all runs in its environment share
    against: dict[str, Any] | None = None  # a controller's `name`, and the means of its `measures`
    delivered: float | None = None  # with limits, the best policy's score in its verdict
    unmet: tuple[str, ...] = ()  # the limits that this policy is not known to keep
    findings: Sequence[dict[str, Any]] = ()  # as `diagnose` gives them

    @property
    def env(self) -> str:
        return text(self.settings.get("env"))

    @property
    def limits(self) -> dict[str, list[tuple[int, float]]]:
        """For each key, its values and the steps from which they hold."""
        changes: list[Any] = [self.settings | {"step": 0}, *(self.settings.get("changes") or ())]
        return {
            key: [(x["step"], x["limit"][key]) for x in changes if key in x.get("limit", ())]
            for key in self.settings.get("limit") or ()
        }

    @property
    def score(self) -> float | None:
        known = (self.rescored, self.delivered, self.last(SCORE))
        return next((each for each in known if each is not None), None)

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

    @property
    def env(self) -> str:
        return text(self.settings.get("env"))

    @property
    def criteria(self) -> Criteria:
        return self.members[0].criteria

    @property
    def against(self) -> dict[str, Any] | None:
        """A controller's `name` and `measures`, over the episodes of all the runs that met it."""
        every = [each.against for each in self.members if each.against]
        if not every:
            return None
        known = [each["measures"] for each in every if each["name"] == every[0]["name"]]
        return {"name": every[0]["name"], "measures": means_by_key(known)}

    @property
    def scores(self) -> np.ndarray:
        return np.array([each.score for each in self.members if each.score is not None])


class Findings(NamedTuple):
    """All that a report shows."""

    groups: list[Group]
    summaries: list[dict[str, Any]]  # of each
    aggregate: dict[str, Any] | None
    searches: dict[str, Journal]  # by path
    episodes: int | None  # if the runs were scored afresh

    @property
    def by_env(self) -> dict[str, list[Group]]:
        envs = dict.fromkeys(group.env for group in self.groups)
        return {env: [group for group in self.groups if group.env == env] for env in envs}


def runs_in(path: Path, depth: int = 2) -> list[Path]:
    """It is a run itself, or has them up to so many levels down."""
    if (path / "run.json").exists():
        return [path]
    found = (file for level in range(depth + 1) for file in path.glob("*/" * level + "run.json"))
    return sorted((file.parent for file in found), key=_naturally)


def members(paths: Sequence[str | os.PathLike[str]], labels: Sequence[str]) -> list[Member]:
    """Each path is a run or a folder of them. A search stands for its leaders' repeats."""
    found: dict[Path, Member] = {}
    for given, label in itertools.zip_longest(paths, labels):
        path, is_search = Path(given).expanduser(), RunFolder(given).search.is_file()
        inside = (is_search and runs_in(path / "repeats")) or runs_in(path) or [path]
        for folder in map(RunFolder.existing, inside):
            own = _trial_label(folder.path, label) if is_search else label
            found.setdefault(folder.root.resolve(), _member(folder, own))
    return _by_task(list(found.values()))


def _trial_label(run: Path, given: str | None) -> str:
    """Of a trial's own run, or of a repeat."""
    number = run.name if run.name.isdecimal() else run.parent.name[len("trial-") :]
    return " ".join(filter(None, [given, "defaults" if number == "0" else f"trial {number}"]))


def _by_task(members: list[Member]) -> list[Member]:
    """Values of `env_arg` are environments of their own, unless evaluation replaces them."""

    def arguments(member: Member) -> dict[str, Any]:
        own = member.settings
        varied = {key: f"varied {text(x)}" for key, x in (own.get("vary") or {}).items()}
        later = (x.get(name) for name in _TASK for x in [own, *(own.get("changes") or ())])
        return functools.reduce(operator.or_, filter(None, later), varied)

    def renamed(member: Member) -> Member:
        like = [each for each in members if each.settings.get("env") == member.settings.get("env")]
        if not (keys := differing(list(map(arguments, like)))):
            return member
        task = ", ".join(f"{key} {text(arguments(member).get(key, 'as usual'))}" for key in keys)
        return replace(member, settings=member.settings | {"env": f"{member.env} ({task})"})

    return list(map(renamed, members))


def scored(members: Sequence[Member], asked: Criteria, is_afresh: bool) -> list[Member]:
    """By the measure that is asked for, or that an environment's runs share; else by the return."""
    found = []
    for member in members:
        own = [Criteria.of(x.settings)._replace(limits={}) for x in members if x.env == member.env]
        usual = own[0] if own.count(own[0]) == len(own) else Criteria()
        criteria, columns = asked if asked.measure else usual, member.columns
        key = f"eval/{criteria.metric}"
        if Criteria.of(member.settings).measure == criteria.measure:
            key = metrics.score_key(columns)
        else:
            member = replace(member, delivered=None)
        if key not in columns and "eval/return" in columns and not is_afresh:
            raise UsageError(
                f"{member.name} did not record {criteria.measure}. Add --episodes N, to score every"
                " run afresh."
            )
        columns = columns | ({SCORE: columns[key]} if key in columns else {})
        found.append(replace(member, columns=columns, criteria=criteria))
    return found


def grouped(members: Iterable[Member]) -> list[Group]:
    """Those with one label have one number, and so one colour, in every environment."""
    alike: dict[str, list[Member]] = {}
    for member in members:
        alike.setdefault(repr((member.label, sorted(_shared(member).items()))), []).append(member)
    everyone = [(own[0].label, _shared(own[0])) for own in alike.values()]
    groups, numbers = list[Group](), dict[str, int]()
    for (given, settings), own in zip(everyone, alike.values(), strict=True):
        label = _label(given, settings, [each for name, each in everyone if name == given])
        twins = sum(
            group.label == label and group.env == text(settings.get("env")) for group in groups
        )
        label += f" ({twins + 1})" * bool(twins)
        groups.append(Group(numbers.setdefault(label, len(numbers) + 1), label, settings, own))
    return groups


def telling_apart(own: dict[str, Any], everyone: Sequence[dict[str, Any]]) -> list[str]:
    """The settings in which it differs from others with its algorithm and environment."""
    like = [e for e in everyone if all(e.get(key) == own.get(key) for key in ("algorithm", "env"))]
    keys = differing(like)
    # A critic's option and the schedules' span mostly follow another setting that differs too.
    return [k for k in keys if k == (led := k.split("_", 1)[-1]) or led not in keys]


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def brief(key: str, value: Any) -> str:
    if key == "changes":
        steps = [f"{change.get('step'):,}" for change in value or ()]
        return f"changed at {' and '.join(steps[:2])}" if steps else "unchanged"
    return f"{key} {shown if len(shown := text(value)) <= 30 else shown[:29] + '…'}"


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _naturally(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _member(folder: RunFolder, label: str | None) -> Member:
    records = metrics.read(folder)
    keys = dict.fromkeys(key for layout in dict.fromkeys(map(tuple, records)) for key in layout)
    wanted = [key for key in keys if not key.startswith(("data/", "speed/"))]
    columns = {key: np.array([r.get(key, np.nan) for r in records], float) for key in wanted}
    settings = migrations.completed(yaml_text.read_settings(folder.config))
    ledger: dict[str, Any] = {}
    with suppress(*() if settings.get("against") or settings.get("limit") else [CoveyError]):
        ledger = checkpoints.ledger(folder)
    verdict = ledger.get("verdict") or {}
    member = Member(str(folder.path), settings, columns, label, against=verdict.get("against"))
    if settings.get("limit") and verdict:  # its last policy may be far over them
        member = replace(member, delivered=verdict["mean"])
    found = recorded.findings(member.name, settings, records, ledger)
    return replace(
        member, unmet=tuple(ledger.get("unmet", ())), findings=[x._asdict() for x in found]
    )


def _shared(member: Member) -> dict[str, Any]:
    return {key: value for key, value in member.settings.items() if key not in _NEUTRAL}


def _label(given: str | None, own: dict[str, Any], everyone: Sequence[dict[str, Any]]) -> str:
    keys = telling_apart(own, everyone)
    parts = [brief(key, own.get(key)) for key in keys[:_IN_A_LABEL]]
    return ", ".join(
        [given or text(own.get("algorithm")), *parts, *["…"] * (len(keys) > _IN_A_LABEL)]
    )
