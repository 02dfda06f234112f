"""Files and DataFrames as columns of numbers and texts. DuckDB reads and converts every cell."""

import gzip
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from covey.envs.sources.datasets import plain
from covey.errors import NotFoundError, UsageError, listed, suggestion
from covey.results.settings import ImportSettings

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TITLE_ROWS, _BATCH = 50, 250_000
_RAGGED = "All rows from the header on need the same cells. Remove any footer, or split the file."
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_PLAIN_DATES = ["%d.%m.%y", "%d.%m.%Y", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y"]
_PLAIN_DATES += ["%b %d %Y", "%B %d %Y", "%b %d, %Y", "%B %d, %Y"]
_DAY_FIRST = ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y")
_MONTH_FIRST = tuple(f"%m{x[2]}%d{x[5:]}" for x in _DAY_FIRST)


class Cells(NamedTuple):
    """A batch of one column. A cell with neither a number nor a text is empty."""

    numbers: np.ndarray  # or NaN. A date is its seconds, with the day first where that is open.
    codes: np.ndarray  # of the other cells among the `texts`, or -1
    texts: list[str]
    month_first: np.ndarray | None  # of dates


class Table:
    """A file, a sheet or a DataFrame, from its header on."""

    def __init__(self, name: str, rows: Any, has_header: bool, wanted: Sequence[str]) -> None:
        """Without `has_header`, that is the first row with the most of the `wanted` names."""
        self.name, self._rows, self._skipped = name, rows, 0
        self.header = [str(each).strip() for each in rows.columns]
        if not has_header:
            top, names = rows.limit(_TITLE_ROWS).fetchall() or [()], set(map(plain, wanted))
            found = max(
                top, key=lambda row: (len(names & set(map(plain, row))), sum(map(bool, row)))
            )
            self._skipped = top.index(found) + 1
            self.header = [(each or "").strip() for each in found]
        self.lines: Any = None  # gives the numbers of a file's lines that are not blank

    def place_of(self, name: str) -> int | None:
        for form in (str.strip, plain, lambda x: re.sub(r"\W", "", plain(x)) or x):
            places = [i for i, each in enumerate(self.header) if form(each) == form(name)]
            if len(places) > 1:
                raise UsageError(f"{self.name} has {len(places)} columns named {name}.")
            if places:
                return places[0]
        return None

    def lack(self, name: str) -> str:
        known = list(filter(None, self.header))
        there = f" Its columns are {listed(known, 20)}." if known else " It is empty."
        there += f" {_RAGGED}" * (len(known) == 1)
        return f"{self.name} has no column {name}.{suggestion(name, known)}{there}"

    def row_number(self, index: int, count: int) -> int:
        """As an editor or a spreadsheet numbers that one of its `count` rows."""
        if self.lines is None:
            return self._skipped + index + 1
        return int(np.fromiter(self.lines(), int)[index - count])

    def batches(
        self, kinds: Sequence[tuple[str, str]], settings: ImportSettings
    ) -> Iterator[list[Cells]]:
        """Of the columns by those names, each of the kind "number", "text" or "time"."""
        parts = []
        for number, (name, kind) in enumerate(kinds):
            if (place := self.place_of(name)) is None:
                raise UsageError(self.lack(name))
            own = _expressions(f"#{place + 1}", str(self._rows.types[place]), kind, settings)
            parts += [f"{each} AS c{number}_{i}" for i, each in enumerate(own)]
        with _reading(self.name):
            rows = self._rows.select(", ".join(parts)).limit(2**61, self._skipped)
            for batch in rows.to_arrow_reader(_BATCH):
                yield [_cells(batch, f"c{i}_") for i in range(len(kinds))]


def tables(
    source: Any, number: int, wanted: Sequence[str], settings: ImportSettings, scratch: Path
) -> list[Table]:
    """A spreadsheet has one for each sheet."""
    # Nothing is downloaded.
    offline = dict.fromkeys(["autoinstall_known_extensions", "autoload_known_extensions"], False)
    database = duckdb.connect(config={**offline, "temp_directory": ""})
    database.sql("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if not isinstance(source, str | os.PathLike):
        with _reading(name := f"table {number + 1}"):
            is_indexed = any(getattr(getattr(source, "index", None), "names", ()))
            own = pa.table(source.reset_index() if is_indexed else source)
            return [Table(name, database.from_arrow(own), True, wanted)]
    name, path = os.fspath(source), Path(source).expanduser().absolute()
    if not path.is_file():
        raise NotFoundError(f"There is no file {name}.")
    with _reading(name):
        if path.suffix.lower() in (".parquet", ".pq"):
            return [Table(name, database.read_parquet(_literal(path)), True, wanted)]
        if path.suffix.lower() in _SPREADSHEETS:
            book = CalamineWorkbook.from_path(str(path))
            sheets = {
                x: book.get_sheet_by_name(x, load_merged_cells=False).to_python(False)
                for x in book.sheet_names
            }
            point = "," if settings.decimal_comma else "."
            return [
                Table(f"{name} (sheet {x})", database.from_arrow(_texts(own, point)), False, wanted)
                for x, own in sheets.items()
                if own
            ]
        return [_csv(name, path, scratch / f"{number}.csv", database, wanted, settings.encoding)]


def _csv(
    name: str, path: Path, copy: Path, database: Any, wanted: Sequence[str], encoding: str
) -> Table:
    """DuckDB reads a copy, as it takes few encodings, and no mixed line ends or lines of spaces."""

    def lines() -> Iterator[tuple[int, str]]:
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding=encoding) as file:
            yield from ((row, line) for row, line in enumerate(file, 1) if not line.isspace())

    with copy.open("w", encoding="utf-8") as file:
        file.writelines(line for _, line in lines())
    call = f"({duckdb.ConstantExpression(_literal(copy))}, header = false, all_varchar = true,"
    call += " comment = '')"
    found = Table(name, database.sql(f"FROM read_csv{call}"), False, wanted)
    asked = f"SELECT SkipRows FROM sniff_csv{call}"
    skipped = database.sql(asked).fetchall()[0][0] if any(found.header) else 0
    # DuckDB takes all that comes before the last change in the number of cells for a title.
    title = list(itertools.islice(lines(), skipped))
    for row, line in title:
        cells = set(map(plain, re.split('[,;\t|"]', line)))
        if row > _TITLE_ROWS or cells.issuperset(map(plain, wanted)):
            raise UsageError(
                f"In {name}, the number of cells changes at about row {title[-1][0] + 1}. {_RAGGED}"
            )
    found.lines = lambda: (row for row, _ in lines())
    return found


def _literal(path: Path) -> str:
    """DuckDB would take it for a pattern."""
    return re.sub(r"[*?[]", r"[\g<0>]", str(path))


def _texts(rows: Sequence[Sequence[Any]], point: str) -> Any:
    """A sheet's cells as a CSV file would have them."""

    def text(x: Any) -> str:
        return str(x).removesuffix(".0").replace(".", point) if type(x) is float else str(x)

    columns = zip(*rows, strict=True)
    return pa.table({f"c{i}": list(map(text, column)) for i, column in enumerate(columns)})


def _expressions(cell: str, own_type: str, kind: str, settings: ImportSettings) -> list[str]:
    """For a cell's number, its text if it has no number, and its date with the month first."""
    is_text = own_type.startswith(("VARCHAR", "ENUM"))
    text = f"NULLIF(trim(CAST({cell} AS VARCHAR)), '')"
    if settings.missing:
        quoted = ", ".join(str(duckdb.ConstantExpression(x)) for x in settings.missing)
        text = f"CASE WHEN {text} NOT IN ({quoted}) THEN {text} END"
    if kind == "text":
        return ["NULL::DOUBLE", text if is_text else rf"regexp_replace({text}, '\.0$', '')"]
    number = f"TRY_CAST({cell} AS DOUBLE)"
    if own_type.startswith(("TIMESTAMP", "DATE")):
        number = f"epoch({cell})"
    elif is_text and settings.decimal_comma:
        grouped = rf"regexp_full_match({text}, '[-+]?\d{{1,3}}(\.\d{{3}})+(,\d*)?')"
        number = f"TRY_CAST(replace(replace({text}, '.', ''), ',', '.') AS DOUBLE)"
        number = f"CASE WHEN NOT contains({text}, '.') OR {grouped} THEN {number} END"
    elif is_text:
        number = f"TRY_CAST({cell}::VARCHAR AS DOUBLE)"
    if codes := [x for x in settings.missing if re.fullmatch(r"-?\d+\.?\d*", x)]:
        number = f"CASE WHEN {number} IN ({', '.join(codes)}) THEN 'NaN' ELSE {number} END"
    if kind == "number" or not is_text:
        return [number, f"CASE WHEN {number} IS NULL THEN {text} END"]

    def parsed(dates: Sequence[str]) -> str:
        return (
            f"epoch(try_strptime({text}, {[date + clock for date in dates for clock in _CLOCKS]}))"
        )

    has_zone = rf"regexp_matches({text}, ':\d\d(\.\d*)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$')"
    iso = f"CASE WHEN {has_zone} THEN epoch(TRY_CAST({text} AS TIMESTAMPTZ))"
    # A cast would ignore a word at the end, such as PM.
    iso += f" WHEN regexp_matches({text}, '[A-Za-z]$') THEN {parsed(['%Y-%m-%d', '%Y/%m/%d'])}"
    iso += f" ELSE epoch(TRY_CAST({text} AS TIMESTAMP)) END"
    is_iso = rf"regexp_matches({text}, '^\d{{4}}[-/]')"
    clock = f"epoch(TRY_CAST({text} AS TIME))"
    other = f"coalesce({number}, {parsed(_PLAIN_DATES)}, {parsed(_DAY_FIRST)})"
    other = f"CASE WHEN regexp_matches({text}, '^\\d+:') THEN {clock} ELSE {other} END"
    is_open = rf"regexp_matches({text}, '^\d\d?[-/]\d')"
    found = f"CASE WHEN {is_iso} THEN {iso} ELSE {other} END"
    return [
        found,
        f"CASE WHEN NOT {is_open} AND {found} IS NULL THEN {text} END",
        f"CASE WHEN {is_open} THEN coalesce({parsed(_MONTH_FIRST)}, 'Infinity') END",
    ]


def _cells(batch: Any, prefix: str) -> Cells:
    texts = batch[f"{prefix}1"].dictionary_encode()
    is_dated = f"{prefix}2" in batch.schema.names
    return Cells(
        batch[f"{prefix}0"].to_numpy(zero_copy_only=False),
        texts.indices.fill_null(-1).to_numpy(),
        texts.dictionary.to_pylist(),
        batch[f"{prefix}2"].to_numpy(zero_copy_only=False) if is_dated else None,
    )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        duckdb.Error,
        pa.ArrowException,
        CalamineError,
        OSError,
        TypeError,
        ValueError,
        LookupError,
    ) as error:
        cause = str(error).partition("\nPossible")[0].partition("The search space")[0]
        cure = " Name its --encoding, as cp1252 or utf-16." * isinstance(error, UnicodeError)
        raise UsageError(f"{name} cannot be read: {' '.join(cause.split())[:500]}{cure}") from None
