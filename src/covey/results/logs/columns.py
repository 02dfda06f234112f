"""The columns of all tables end to end, each checked and read as numbers, categories or times."""

import bisect
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.envs.sources.datasets import plain
from covey.envs.spaces import checks
from covey.errors import RaisedError, UsageError, user_code
from covey.results.logs.tables import Cells, Table
from covey.results.settings import ImportSettings

MOST_CATEGORIES = 256
_NUMBER = re.compile(r"[-+]?\d+[.,][\d.,]+([eE][-+]?\d+)?")  # in some country
_FLAGS = dict.fromkeys(["true", "yes"], 1.0) | dict.fromkeys(["false", "no"], 0.0)


class Column(NamedTuple):
    name: str  # as the first table spells it
    values: np.ndarray  # NaN for an empty cell; of categories, their numbers
    categories: list[str] | None = None


class Log:
    """`kinds` has each column's: "number", which may turn out to be text, "text" or "time"."""

    def __init__(
        self,
        tables: Sequence[Table],
        kinds: Mapping[str, str],
        settings: ImportSettings,
        reward: Callable[..., Any] | None,
    ) -> None:
        self.tables, self.starts, self._settings = tables, [0], settings
        self._categories = {name for name, kind in kinds.items() if kind == "text"}
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._codes: dict[str, list[np.ndarray]] = defaultdict(list)
        self._texts: dict[str, dict[str, int]] = defaultdict(dict)
        self._month_first, self._rewards = list[np.ndarray](), list[np.ndarray]()
        for table in tables:
            self.starts.append(self.starts[-1])
            asked = _asked(reward, table) if reward else {}
            wanted = [*kinds.items(), *((name, "number") for name in asked.values())]
            for batch in table.batches(wanted, settings):
                for name, cells in zip(kinds, batch, strict=False):
                    self._add(name, cells)
                if reward:
                    given = dict(zip(asked, batch[len(kinds) :], strict=True))
                    self._rewards.append(_paid(reward, given, table))
                self.starts[-1] += len(batch[0].numbers)
        if not self.starts[-1]:
            raise UsageError(f"{tables[0].name} has no rows below its header.")

    def where(self, row: Any) -> str:
        number = bisect.bisect(self.starts, row) - 1
        start, end = self.starts[number : number + 2]
        table = self.tables[number]
        return f"{table.name}, row {table.row_number(row - start, end - start)}"

    @property
    def has_rewards(self) -> bool:
        """From a function."""
        return bool(self._rewards)

    @property
    def rewards(self) -> np.ndarray:
        return np.concatenate(self._rewards)

    def column(self, name: str, order: Sequence[str] = (), most: float = MOST_CATEGORIES) -> Column:
        """Of numbers, or if it has only text, of categories that are sorted or in that `order`."""
        values, codes, texts = self._taken(name)
        shown = self.tables[0].header[self.tables[0].place_of(name) or 0]
        is_numbers = name not in self._categories and any(map(_NUMBER.fullmatch, texts))
        if not texts or not most or is_numbers or not np.isnan(values).all():
            self._refuse_text(name, values, codes, texts)
            return Column(shown, values)
        if len(texts) > most:
            raise UsageError(
                f"The column {name} has {len(texts):,} different texts, such as {texts[0]!r}. The"
                f" limit for categories is {most}."
            )
        for text in texts if order else ():
            if text not in order:
                place = self.where((codes == texts.index(text)).argmax())
                raise UsageError(f"{place}, column {name}: --category does not list {text!r}.")
        labels = list(order) or sorted(texts, key=_in_natural_order)
        numbers = {label: number for number, label in enumerate(labels)}
        return Column(shown, np.array([*map(numbers.get, texts), np.nan], "f")[codes], labels)

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false."""
        values, codes, texts = self._taken(name)
        known = np.array([*(_FLAGS.get(x.lower(), np.nan) for x in texts), 0])[codes]
        if (wrong := np.isnan(known) | ~np.isin(np.nan_to_num(values), [0, 1])).any():
            place = self.where(wrong.argmax())
            raise UsageError(f"{place}, column {name}: it should be 0, 1, true or false.")
        return (values == 1) | (known == 1)

    def times(self, name: str) -> np.ndarray:
        values, codes, texts = self._taken(name)
        if texts:
            raise UsageError(
                f"{self.where((codes >= 0).argmax())}, column {name}: {texts[0]!r} is no number and"
                " no date. Write it as 2026-12-31 23:59:00."
            )
        other = np.concatenate(self._month_first)
        if not (is_open := ~np.isnan(other)).any():
            return values
        readings = {True: values, False: np.where(is_open, other, values)}
        flaws = {first: is_open & ~np.isfinite(each) for first, each in readings.items()}
        if (is_day_first := self._settings.day_first) is None:
            if not any(map(np.any, flaws.values())) and (values != other)[is_open].any():
                raise UsageError(
                    f"{self.where((is_open & (values != other)).argmax())}, column {name}: the"
                    " dates can be read with the day or the month first. Say which, with"
                    " --day-first or --no-day-first."
                )
            is_day_first = bool(flaws[True].sum() <= flaws[False].sum())
        if flaws[is_day_first].any():
            raise UsageError(
                f"{self.where(flaws[is_day_first].argmax())}, column {name}: that is no date with"
                f" the {'day' if is_day_first else 'month'} first."
            )
        return readings[is_day_first]

    def _add(self, name: str, cells: Cells) -> None:
        known, numbers = self._texts[name], cells.numbers
        codes = np.array([*(known.setdefault(x, len(known)) for x in cells.texts), -1], np.int32)
        self._parts[name].append(_narrowed(numbers))
        self._codes[name].append(codes[cells.codes] if cells.texts else _all(-1, len(numbers)))
        if name == self._settings.time:
            dates = cells.month_first
            is_open = dates is not None and not np.isnan(dates).all()
            self._month_first.append(dates if is_open else _all(np.nan, len(numbers)))  # type: ignore[arg-type]

    def _taken(self, name: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
        parts = self._parts[name] = [np.concatenate(self._parts[name])]
        texts = list(self._texts[name])
        codes = np.concatenate(self._codes[name]) if texts else _all(-1, len(parts[0]))
        return parts[0], codes, texts

    def _refuse_text(self, name: str, values: Any, codes: np.ndarray, texts: list[str]) -> None:
        if (is_huge := np.abs(values) > np.finfo(np.float32).max).any():
            raise UsageError(f"{self.where(is_huge.argmax())}, column {name}: it is infinite.")
        if not texts:
            return
        cure = f"If that stands for an empty cell, add --missing {texts[0]!r}."
        if _NUMBER.fullmatch(texts[0]) and not self._settings.decimal_comma:
            cure = "If its comma is a decimal one, add --decimal-comma. Otherwise remove it."
        elif not np.isnan(values).all():
            cure += f" If the column holds categories, add --category {name!r}."
        raise UsageError(
            f"{self.where((codes == 0).argmax())}, column {name}: {texts[0]!r} is no number. {cure}"
        )


def _all(value: float, count: int) -> np.ndarray:
    """It takes no memory."""
    return np.broadcast_to(np.float32(value) if np.isnan(value) else np.int32(value), count)


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    """In 32 bits, if those hold them exactly."""
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32)
    if np.isnan(numbers).all():
        return _all(np.nan, len(numbers))
    return narrow if np.array_equal(narrow, numbers, equal_nan=True) else numbers.copy()


def _in_natural_order(text: str) -> list[Any]:
    parts = re.split(r"(\d+)", text)
    return [int(x) if i % 2 else x for i, x in enumerate(parts)]


def _asked(function: Callable[..., Any], table: Table) -> dict[str, str]:
    """The columns of a reward function, by its parameters; or all, for one that takes a row."""
    parameters = inspect.signature(function).parameters.values()
    named = {x.name: x.default is x.empty for x in parameters if x.kind is not x.VAR_KEYWORD}
    found = {name: name for name in named if table.place_of(name) is not None}
    if len(named) == 1 and not found:
        return {f".{name}": name for name in table.header if name and table.header.count(name) == 1}
    for name in (name for name in named if named[name] and name not in found):
        raise UsageError(f"For the reward function: {table.lack(name)}")
    return found


class _Row(dict[str, Any]):
    """Any spelling of a name will do, also as an attribute."""

    has_gap = False  # an empty cell has been read

    def __getitem__(self, name: str) -> Any:
        key = name if name in self else next((x for x in self if plain(x) == plain(name)), name)
        value = super().__getitem__(key)
        self.has_gap |= value != value
        return value

    __getattr__ = __getitem__


def _paid(function: Callable[..., Any], batch: Mapping[str, Cells], table: Table) -> np.ndarray:
    def cells(own: Cells) -> list[Any]:
        pairs = zip(own.numbers.tolist(), own.codes.tolist(), strict=True)
        texts = [{"true": True, "false": False}.get(x.lower(), x) for x in own.texts]
        return [number if code < 0 else texts[code] for number, code in pairs]

    names, takes_row = [x.removeprefix(".") for x in batch], any(x[0] == "." for x in batch)
    found, row = [], _Row()
    try:
        with user_code("The reward function"):
            for values in zip(*map(cells, batch.values()), strict=True):
                row = _Row(zip(names, values, strict=True))
                if not takes_row and any(x != x for x in values):
                    found.append(np.nan)
                else:
                    paid = float(function(row) if takes_row else function(**row))
                    found.append(np.nan if row.has_gap else paid)
    except RaisedError as error:
        raise UsageError(
            f"{error}\nThe row, of {table.name}, was {checks.shown(dict(row))}"
        ) from None
    return np.array(found)
