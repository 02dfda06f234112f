"""`covey runs`: the runs in a folder, read without importing any of their code."""

import os
from pathlib import Path
from typing import Any

from covey.errors import CoveyError, UsageError
from covey.results.reports import groups
from covey.runs import metrics, yaml_text
from covey.runs.folder import RunFolder, step_files
from covey.runs.run import unmet_limits


def list_runs(directory: str | os.PathLike[str] = "runs") -> list[dict[str, Any]]:
    """Each run's path, `state`, `steps` of a `total`, last `score`, and the `settings` that differ.

    A state is "training", "finished", "stopped" or "damaged". A score is of the return, unless a
    `measure` is named. `unmet` are the limits that the best policy is not known to keep.
    """
    if not (path := Path(directory).expanduser()).is_dir():
        raise UsageError(f"There is no folder {path}. Name the one that holds your runs.")
    found = [_read(RunFolder(each)) for each in groups.runs_in(path, depth=4)]
    whole = [run for run in found if run["state"] != "damaged"]
    everyone = [run["settings"] for run in whole]
    for run in whole:
        keys = groups.telling_apart(run["settings"], everyone)
        run["settings"] = {key: run["settings"].get(key) for key in keys}
    return found


def _read(folder: RunFolder) -> dict[str, Any]:
    run: dict[str, Any] = dict.fromkeys(["algorithm", "env", "steps", "total", "score", "measure"])
    run = {"run": str(folder.path), "state": "damaged"} | run | {"unmet": [], "settings": {}}
    try:
        settings, records = yaml_text.read_settings(folder.config), metrics.read(folder)
        total = int(settings["steps"])
        unmet = unmet_limits(folder.path) if settings.get("limit") and folder.best.exists() else []
    except (CoveyError, KeyError, TypeError, ValueError):
        return run
    saved = max(step_files(folder.checkpoints), default=0)
    scores = [record[key] for record in records if (key := metrics.score_key(record)) in record]
    return run | {
        "state": "training" if folder.is_in_use else "finished" if saved >= total else "stopped",
        "algorithm": settings.get("algorithm"),
        "env": settings.get("env"),
        "steps": max([saved, *(record["step"] for record in records[-1:])]),
        "total": total,
        "score": scores[-1] if scores else None,
        "measure": settings.get("maximize") or settings.get("minimize"),
        "unmet": unmet,
        "settings": settings,
    }
