"""What the benchmarks share: running the `covey` command, and storing results."""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
COVEY = [sys.executable, "-m", "covey"]
# Start-up is timed as in a user's first run: with bytecode cached, and nothing compiled by XLA.
WARM = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
ENVIRON = WARM | {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def covey(line: str, prefix: Sequence[str] = (), cwd: Path | None = None) -> dict[str, Any]:
    """Run a command, and give its JSON with the whole process's `wall_seconds` added."""
    began = time.monotonic()
    command = [*prefix, *COVEY, *shlex.split(line), "--json"]
    output = subprocess.check_output(command, env=ENVIRON, cwd=cwd)
    return json.loads(output) | {"wall_seconds": time.monotonic() - began}


@contextmanager
def scratch_run() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def records(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def curve(run: Path) -> list[dict[str, float]]:
    return [
        {"step": record["step"], "time": record["time"], "return": round(record["eval/return"], 3)}
        for record in records(run)
        if "eval/return" in record
    ]


@contextmanager
def timed_run(
    line: str, warm_steps: int, timed_steps: int, prefix: Sequence[str] = ()
) -> Iterator[tuple[Path, float]]:
    """A run, and its steps a second by the clock, after compilation and without evaluation."""
    with scratch_run() as run:
        quiet = f"--eval-episodes 0 --quiet --out {shlex.quote(str(run))}"
        covey(f"train {line} --steps {warm_steps + timed_steps} {quiet}", prefix)
        first, *_, last = (record for record in records(run) if record["step"] >= warm_steps)
        yield run, (last["step"] - first["step"]) / (last["time"] - first["time"])


def throughput(line: str, warm_steps: int, timed_steps: int, prefix: Sequence[str] = ()) -> float:
    with timed_run(line, warm_steps, timed_steps, prefix) as (_, rate):
        return rate


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def machine() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if ":" in line]
    facts = {key.strip(): value.strip() for key, value in (line.split(":", 1) for line in names)}
    processor = f"{facts.get('model name')} (family {facts.get('cpu family')})"
    return f"{len(cores())} cores of {processor}, Python {platform.python_version()}"


def store(name: str, result: dict[str, Any]) -> None:
    RESULTS.mkdir(exist_ok=True)
    entries = ({"machine": machine()} | result).items()
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    (RESULTS / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def stored(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def parser_for(description: str | None, names: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(names), default=list(names))
    return parser


def run_chosen(
    description: str | None, measures: Mapping[str, Callable[[], dict[str, Any]]], prefix: str = ""
) -> None:
    for name in parser_for(description, measures).parse_args().only:
        result = measures[name]()
        store(prefix + name, result)
        print(f"{name}: {result}", flush=True)
