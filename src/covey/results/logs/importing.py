"""`import`: rows are put in order and cut into episodes, which are written as a Minari dataset."""

import dataclasses
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from scipy.spatial import KDTree

from covey.envs.sources import datasets
from covey.errors import RunError, UsageError, suggestion
from covey.results.output import whole_folder
from covey.results.settings import ImportSettings
from covey.system import imports

if TYPE_CHECKING:
    from covey.results.logs.columns import Column, Log
    from covey.results.logs.tables import Table

_GAP = 1.5  # times the usual interval, so that one lost row makes a gap
_DATES = 1e8  # seconds since 1970, beyond which a time is taken for a date
_MOST_LEVELS = 32  # of an action in whole numbers that is read as a choice
_SAMPLE, _NARROW, _RARE = 20_000, 0.05, 0.01
_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_OFFSET = 4096  # times its range, from which a column needs 64 bits


@dataclasses.dataclass(frozen=True)
class Imported:
    """What `import_logs` read. Each of the `rows` is among the `steps` or the `unused`."""

    out: str
    episodes: int
    steps: int
    rows: int
    unused: dict[str, int]
    gaps: int
    columns: list[dict[str, Any]]
    notes: list[str]

    def __fspath__(self) -> str:
        return self.out


def import_logs(*logs: Any, **options: Any) -> Imported:
    """Write CSV, Parquet or spreadsheet files, or DataFrames, as a dataset in the folder `out`.

    A row holds an `observation`, the `action` taken on seeing it, and the `reward` that followed.
    Those options name columns, and the last may be a function of them. The others are those of
    `covey import`.
    """
    settings = ImportSettings(**options)
    imports.require("Importing logs", "logs", "duckdb", "pyarrow", "python_calamine", "minari")
    sources = [x for each in logs for x in (each if isinstance(each, list | tuple) else [each])]
    with whole_folder(settings.out) as folder:
        notes = list[str]()
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            log, orders = _read(sources, settings, notes, Path(scratch))
        seen, taken = (
            [log.column(name, orders.get(name, ())) for name in names]
            for names in (settings.observation, settings.action)
        )
        reward = log.rewards if log.has_rewards else log.column(str(settings.reward), most=0).values
        order, follows, gaps = _ordered(log, settings, notes)
        is_terminal = np.zeros(len(order), bool)
        if settings.terminated:
            flags, is_idle = log.flags(settings.terminated)[order], np.isnan(taken[0].values[order])
            is_terminal = _terminations(flags, follows, is_idle, notes)
        is_seen = _are_whole([x.values for x in seen])[order]
        is_whole = is_seen & _are_whole([reward, *(x.values for x in taken)])[order]
        is_step = is_whole & (is_terminal | np.append(follows & is_seen[1:], False))
        goes_on = np.append(False, (is_step & ~is_terminal)[:-1])
        starts = np.flatnonzero(is_step & ~goes_on)
        ends = np.flatnonzero(is_step & (is_terminal | ~np.append(is_step[1:], False))) + 1
        is_last = goes_on & ~is_step
        unused = {
            "give only an episode's last observation": int(is_last.sum()),
            "have an empty cell": int((~is_whole & ~is_last).sum()) + len(reward) - len(order),
            "stand alone": int((is_whole & ~is_step & ~is_last).sum()),
        }
        if not len(starts):
            counts = ", ".join(f"{n:,} {why}" for why, n in unused.items() if n)
            raise UsageError(
                " ".join([f"No row is followed by another of its episode: {counts}.", *notes])
            )
        sides = _Side(seen, settings, False), _Side(taken, settings, True)
        described = [x for side in sides for x in side.described]
        notes += _doubts(seen, taken, settings)
        notes += _variation(*sides, order[is_step])

        def episodes() -> Iterator[dict[str, Any]]:
            for start, end in zip(starts, ends, strict=True):
                rows, is_end = order[start:end], np.arange(start, end) == end - 1
                last = order[end - is_terminal[end - 1]]
                yield {
                    "observations": sides[0].at(np.append(rows, last)),
                    "actions": sides[1].at(rows),
                    "rewards": reward[rows].astype(np.float64),
                    "terminations": is_end & is_terminal[end - 1],
                    "truncations": is_end & ~is_terminal[end - 1],
                }

        try:
            spaces = sides[0].space, sides[1].space
            datasets.write(folder, Path(settings.out).name, *spaces, described, episodes())
        except OSError as error:
            raise RunError(f"Cannot write the dataset: {error}") from None
    steps = int(is_step.sum())
    return Imported(settings.out, len(starts), steps, len(reward), unused, gaps, described, notes)


def _read(
    sources: Sequence[Any], settings: ImportSettings, notes: list[str], scratch: Path
) -> tuple["Log", dict[str, list[str]]]:
    """Also each column's categories, as far as they were listed."""
    from covey.results.logs.columns import Log
    from covey.results.logs.tables import tables

    paths = [Path(x).resolve() for x in sources if isinstance(x, str | os.PathLike)]
    if not sources or len(set(paths)) < len(paths):
        raise UsageError("Name each file with logs once, or pass DataFrames.")
    used, reward = [*settings.observation, *settings.action], settings.reward
    if twice := [x for x in used if list(map(datasets.plain, used)).count(datasets.plain(x)) > 1]:
        raise UsageError(f"The column {twice[0]} is named twice among the observation and action.")
    listed = (x.partition("=") for x in settings.category)
    orders = {name: labels.split(",") * bool(labels) for name, _, labels in listed}
    strays = [x for x in orders if x not in used]
    for name in strays + [x for x in settings.bounds if x not in settings.action]:
        raise UsageError(
            f"--category is for the observation's and the action's columns, and --bounds for the"
            f" action's. {name} is none of those.{suggestion(name, used)}"
        )
    kinds = {name: "text" if name in orders else "number" for name in used}
    others = {settings.terminated: "number", settings.episode: "text", settings.time: "time"}
    kinds = {name: kind for name, kind in others.items() if name} | kinds
    found = list["Table"]()
    for number, source in enumerate(sources):
        sheets = tables(source, number, list(kinds), settings, scratch)
        fitting = [x for x in sheets if any(x.place_of(name) is not None for name in used)]
        if not sheets:
            raise UsageError(f"{source} is empty.")
        notes += [f"{x.name} has none of the columns." for x in sheets if x not in fitting]
        found += fitting or sheets
    is_column = isinstance(reward, str) and (
        ":" not in reward or found[0].place_of(reward) is not None
    )
    kinds = ({str(reward): "number"} if is_column else {}) | kinds
    return Log(found, kinds, settings, None if is_column else imports.resolve(reward)), orders


def _terminations(flags: Any, follows: np.ndarray, is_idle: np.ndarray, notes: list[str]) -> Any:
    """A flagged row with no action shows the final state, so the step before it is the last."""
    flags[:-1] |= follows & (flags & is_idle)[1:]
    flags &= ~is_idle
    again = (follows & flags[:-1] & flags[1:]).sum()
    notes.append(
        f"{flags.sum():,} rows terminate an episode."
        + f" {again:,} follow another, and are episodes of one step. Should the flag stay on?"
        * bool(again)
    )
    return flags


def _are_whole(columns: Sequence[np.ndarray]) -> np.ndarray:
    found = np.ones(len(columns[0]), bool)
    for each in columns:
        found &= np.isfinite(each)
    return found


def _ordered(
    log: "Log", settings: ImportSettings, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows that have a place, in order; whether the next follows each; and the gaps."""
    times = log.times(settings.time) if settings.time else None
    keys = [log.column(settings.episode, most=np.inf).values] if settings.episode else []
    if len(log.tables) > 1 and (times is None or _overlap(np.split(times, log.starts[1:-1]))):
        if times is not None and np.nanmin(times) > _DATES:  # and not each table's own count
            _sorted(log, settings, times, keys)
        keys.append(np.repeat(np.arange(len(log.tables), dtype=np.int32), np.diff(log.starts)))
        notes.append("The tables do not follow each other in time, so no episode spans two.")
    order, follows, intervals = _sorted(log, settings, times, keys)
    if times is None or not follows.any():
        return order, follows, 0
    usual = float(np.median(intervals[follows], overwrite_input=True))
    is_gap = follows & (intervals > (most := settings.max_gap or _GAP * usual))
    if is_gap.any():
        notes.append(
            f"Rows are usually {usual:g} apart, in seconds or the time's own unit. Episodes were"
            f" cut at {is_gap.sum():,} gaps of over {most:g}; --max-gap sets that."
        )
    return order, follows & ~is_gap, int(is_gap.sum())


def _overlap(times: Sequence[np.ndarray]) -> bool:
    spans = sorted((np.nanmin(x), np.nanmax(x)) for x in times if not np.isnan(x).all())
    return any(later[0] <= earlier[1] for earlier, later in itertools.pairwise(spans))


def _sorted(log: "Log", settings: ImportSettings, times: Any, ids: list[np.ndarray]) -> Any:
    """As `_ordered`, but with the intervals in place of the gaps."""
    keys = ids if times is None else [times, *ids]
    order = np.lexsort(keys) if keys else np.arange(log.starts[-1])
    has_place = _are_whole(keys or [order])
    order = order[has_place[order]]
    follows = np.ones(max(len(order) - 1, 0), bool)
    # With no times, a row that has no id may have belonged between any two around it.
    for key in [*ids, np.cumsum(~has_place)] if times is None else ids:
        follows &= np.diff(key[order]) == 0
    if times is None:
        return order, follows, None
    intervals = np.diff(times[order])
    if (doubled := follows & (intervals == 0)).any():
        first, second = order[doubled.argmax() :][:2]
        raise UsageError(
            f"{log.where(second)}, column {settings.time}: that time is also in {log.where(first)}."
            f" {doubled.sum():,} in all are doubled. If several units or batches were logged, name"
            " their column with --episode. If the clock was put back, give times their zone."
        )
    return order, follows, intervals


class _Side:
    """The observation or the action: an array if its columns are of one kind, or else a Dict."""

    def __init__(self, columns: list["Column"], settings: ImportSettings, is_action: bool) -> None:
        self.columns, self.described, self._spaces = columns, list[Any](), list[Any]()
        role = "action" if is_action else "observation"
        given = settings.action if is_action else settings.observation
        for name, own in zip(given, columns, strict=True):
            facts: Any = {"name": own.name, "role": role} | _facts(name, own, settings, is_action)
            self.described.append(facts)
            low, high = facts["low"], facts["high"]
            is_far = max(-low, high) > _OFFSET * (high - low) > 0
            box = Box(low, high, (1,), np.dtype("d" if is_far else "f").type)
            self._spaces.append(
                Discrete(int(high - low) + 1, start=int(low)) if facts["is_choice"] else box
            )
        self.space = self._joined()

    def at(self, rows: np.ndarray) -> Any:
        parts = [each.values[rows] for each in self.columns]
        if isinstance(self.space, Dict):
            pairs = zip(self.space.items(), parts, strict=True)
            return {
                key: x.astype(own.dtype).reshape(-1, *own.shape or ()) for (key, own), x in pairs
            }
        return np.stack(parts, 1).astype(self.space.dtype).reshape(-1, *self.space.shape or ())

    def _joined(self) -> Space:
        parts = self._spaces
        if all(isinstance(x, Box) for x in parts):
            ends = np.hstack([x.low for x in parts]), np.hstack([x.high for x in parts])
            return Box(*ends, dtype=ends[0].dtype.type)
        if all(isinstance(x, Discrete) for x in parts):
            several = MultiDiscrete([x.n for x in parts], start=[x.start for x in parts])
            return several if len(parts) > 1 else parts[0]
        return Dict(
            [(datasets.key_for(x.name), own) for x, own in zip(self.columns, parts, strict=True)]
        )


def _facts(name: str, own: "Column", settings: ImportSettings, is_action: bool) -> dict[str, Any]:
    values = own.values[np.isfinite(own.values)]
    if not len(values):
        raise UsageError(f"The column {name} is empty.")
    found: dict[str, Any] = {"empty": len(own.values) - len(values)}
    if own.categories:
        is_listed = any(x.startswith(f"{name}=") for x in settings.category)
        found |= {"categories": own.categories, "is_listed": is_listed}
        return found | {"low": 0, "high": len(own.categories) - 1, "is_choice": True}
    low, high = float(values.min()), float(values.max())
    is_choice = is_action and high - low < _MOST_LEVELS and not (values % 1).any()
    if is_action and name in settings.bounds:
        if not (ends := re.fullmatch(f"{_NUMBER}:{_NUMBER}", settings.bounds[name])):
            raise UsageError(f"--bounds takes COLUMN=LOW:HIGH, as in --bounds {name}=0:100.")
        least, most = map(float, ends.groups())
        if not np.float32(least) <= np.float32(low) <= np.float32(high) <= np.float32(most):
            raise UsageError(
                f"The column {name} goes from {low:g} to {high:g}, beyond its --bounds."
            )
        low, high, is_choice = least, most, False
    if is_action and low == high:
        raise UsageError(f"The action {name} is always {low:g}, so nothing can be learned of it.")
    std = float(values.std(dtype="d"))
    return found | {"low": low, "high": high, "std": std, "is_choice": is_choice}


def _doubts(seen: list["Column"], taken: list["Column"], settings: ImportSettings) -> Iterator[str]:
    if settings.reward in settings.observation:
        yield f"{settings.reward} is both observed and the reward. Is it known before the action?"
    for own in (*seen, *taken):
        for number, text in enumerate(own.categories or ()):
            if 0 < (count := (own.values == number).sum()) < _RARE * len(own.values):
                yield (
                    f"{own.name} is {text!r} in only {count:,} rows. If that is a fault or another"
                    f" spelling, leave those out with --missing {text!r}."
                )


def _variation(seen: _Side, taken: _Side, rows: np.ndarray) -> list[str]:
    """How far each action varies in like states: about a line, or between nearest neighbours."""
    rows = rows[:: -(-len(rows) // _SAMPLE)]
    x = np.stack([each.values[rows] for each in seen.columns], 1).astype(float)
    x = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)
    if len(x) <= x.shape[1] + 2:
        return []
    pairs = KDTree(x).query(x, 2, eps=1)[1]
    others = np.where(pairs[:, 0] == np.arange(len(x)), pairs[:, 1], pairs[:, 0])
    for own, facts in zip(taken.columns, taken.described, strict=True):
        a = own.values[rows].astype(float)
        off_line = a - a.mean() - x @ np.linalg.lstsq(x, a - a.mean())[0]
        spread = min(off_line.std(), (a - a[others]).std() / np.sqrt(2)) / (a.std() or 1)
        facts["variation"] = float((a != a[others]).mean() if facts["is_choice"] else spread)
    is_narrow = all(each["variation"] < _NARROW for each in taken.described)
    return [
        "The actions hardly vary in like states, as with one fixed controller. Such logs show"
        " little of what other actions would do, so expect a policy close to that controller."
    ] * is_narrow
