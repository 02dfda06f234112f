"""What a command prints."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Result(NamedTuple):
    data: dict[str, Any]  # printed with --json
    text: str = ""  # printed without


def report(execute: Callable[[dict[str, Any]], Result], values: dict[str, Any]) -> None:
    if values.pop("json", False):
        # Whatever else prints goes to standard error. For good, since C libraries flush at exit.
        with os.fdopen(os.dup(1), "w") as stdout:
            os.dup2(2, 1)
            print(json.dumps(execute(values).data), file=stdout)
    elif text := execute(values).text:
        print(text)


def table(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {' '.join(value.split())}" for name, value in rows)
