"""What a command prints."""

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from covey.system.streams import lenient


class Result(NamedTuple):
    data: dict[str, Any]  # printed with --json
    text: str = ""  # printed without


def report(execute: Callable[[dict[str, Any]], Result], values: dict[str, Any]) -> None:
    if values.pop("json", False):
        # Whatever else prints goes to standard error. For good, since C libraries flush at exit.
        with os.fdopen(os.dup(1), "w") as stdout:
            os.dup2(2, 1)
            print(json.dumps(_valid(execute(values).data)), file=lenient(stdout), flush=True)
    elif text := execute(values).text:
        print(text, flush=True)


def _valid(data: Any) -> Any:
    """JSON has no NaN and no infinity, so each becomes null."""
    if isinstance(data, dict):
        return {key: _valid(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_valid, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data


def table(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {' '.join(value.split())}" for name, value in rows)


def columns(rows: Sequence[Sequence[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
