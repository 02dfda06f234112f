"""A search's folder: its settings, a run for each trial, and the record of how each went."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from covey.runs.folder import RunFolder, reading_json, write_json
from covey.system import storage

NAMES = ("settings.yaml", "best.yaml", "trials", "repeats")  # that it writes, beside search.json


@dataclass
class Trial:
    number: int
    params: dict[str, Any]  # empty for the defaults
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None  # its last evaluation
    curve: list[list[float]] = field(default_factory=list)  # each evaluation's step and score
    seconds: float = 0.0
    failure: str | None = None
    repeats: dict[str, float | None] = field(default_factory=dict)  # by new seed; None if it failed


@dataclass
class Journal:
    """`search.json`. It is written whole, before anything is done that follows from a change."""

    options: dict[str, Any]  # of the search itself
    trials: list[Trial] = field(default_factory=list)
    best: dict[str, Any] | None = None
    importances: dict[str, float] = field(default_factory=dict)
    sign: int = 1  # -1 if a lower score is better

    @classmethod
    def read(cls, folder: RunFolder) -> "Journal":
        with reading_json(folder.search) as found:
            storage.check_format(folder.search, found.pop("format"))
            return cls(**found | {"trials": [Trial(**each) for each in found["trials"]]})

    def write(self, folder: RunFolder) -> None:
        write_json(folder.search, {"format": storage.FORMAT} | asdict(self), indent=1)


def settings_file(folder: RunFolder) -> Path:
    """What all trials share, as the user gave it."""
    return folder.root / "settings.yaml"


def best_file(folder: RunFolder) -> Path:
    return folder.path / "best.yaml"


def trial_folder(folder: RunFolder, number: int, seed: int | None = None) -> RunFolder:
    """With a seed, that of a leader's repeat."""
    inner = f"trials/{number}" if seed is None else f"repeats/trial-{number}/seed-{seed}"
    return RunFolder(folder.path / inner)
