"""Runs that differ only in their seeds, and the folder that holds them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.errors import UsageError
from covey.runs import checkpoints
from covey.runs.folder import RunFolder, reading_json, write_json
from covey.runs.run import Run
from covey.system import storage


@dataclass(frozen=True)
class Runs:
    """What `train` and `resume` return for several seeds. It can be iterated and indexed."""

    path: Path
    runs: tuple[Run, ...]  # in the order of their seeds

    @property
    def mean(self) -> float | None:
        """Of the runs' last evaluations."""
        return float(np.mean(self._returns)) if self._returns else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The mean's 95% confidence interval, by Student's t. It needs two evaluated runs."""
        return interval_of(self._returns)

    @property
    def _returns(self) -> list[float]:
        return [run.eval_return for run in self.runs if run.eval_return is not None]

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    def __fspath__(self) -> str:
        return str(self.path)


def half_width(std: Any, count: Any) -> Any:
    """Of the 95% interval of a mean, by Student's t."""
    from scipy.special import stdtrit  # not at the top, as it would slow every run's start

    return stdtrit(count - 1, 0.975) * std / np.sqrt(count)


def interval_of(values: Sequence[float]) -> tuple[float, float] | None:
    if len(values) < 2:
        return None
    mean, half = float(np.mean(values)), float(half_width(np.std(values, ddof=1), len(values)))
    return mean - half, mean + half


def means_by_key(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """For each key of the first, over the runs that have it."""
    return {key: float(np.mean([each[key] for each in runs if key in each])) for key in runs[0]}


def member(parent: RunFolder, seed: int) -> RunFolder:
    return RunFolder(parent.path / f"seed-{seed}")


def write_seeds(parent: RunFolder, seeds: Sequence[int]) -> None:
    write_json(parent.seeds, {"format": storage.FORMAT, "seeds": list(seeds)})


def read_members(parent: RunFolder) -> dict[int, RunFolder]:
    with reading_json(parent.seeds) as found:
        storage.check_format(parent.seeds, found["format"])
        seeds = [int(seed) for seed in found["seeds"]]
    if not seeds:
        raise UsageError(f"{parent.seeds} names no seed.")
    return {seed: RunFolder.existing(member(parent, seed).path) for seed in seeds}


def is_finished(folder: RunFolder) -> bool:
    """Whether it has taken its steps, and awaits no evaluation."""
    counters = checkpoints.ledger(folder) or {"steps": 0}
    return counters["steps"] >= folder.read_config().steps and not counters.get("held")


def standing(folder: RunFolder) -> Run:
    """A run as of its latest checkpoint."""
    if not (counters := checkpoints.ledger(folder)):
        return Run(folder.path, 0, 0.0, None)
    steps, seconds = counters["steps"], counters["seconds"]
    return Run(folder.path, steps, seconds, counters.get("eval_return"), counters.get("verdict"))
