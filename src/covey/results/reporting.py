"""`report`: compare runs on a page or in a picture."""

import os
from typing import Any

import numpy as np

from covey.errors import UsageError
from covey.results import groups as grouping
from covey.results.groups import Group
from covey.results.output import whole
from covey.results.statistics import bootstrap_interval, interquartile_mean
from covey.system import storage
from covey.system.imports import require


def report(
    *runs: str | os.PathLike[str], out: str | os.PathLike[str] = "report.html"
) -> list[dict[str, Any]]:
    """Write a page about these runs, or with a `.png` only their learning curves.

    A folder stands for the runs in it. Gives each group's `label`, `env`, `runs`, final `scores`,
    and their `mean`, interquartile mean `iqm` and its `interval`.
    """
    if not runs:
        raise UsageError("Name at least one run to report on.")
    require("A report", "report", "matplotlib")
    from covey.results import charts, page

    groups, by_env = grouping.read(runs), dict[str, list[Group]]()
    for group in groups:
        by_env.setdefault(grouping.text(group.settings.get("env")), []).append(group)
    finals = {group.number: _summary(group) for group in groups}
    with whole(out, [".html", ".htm", ".png"]) as path, storage.writing(out):
        if path.suffix != ".png":
            path.write_bytes(page.render(by_env, finals).encode(errors="replace"))
            return list(finals.values())
        rows = []
        for env, own in by_env.items():
            evaluated = any(finals[group.number]["scores"] for group in own)
            title, key = ("evaluation", "eval") if evaluated else ("training", "train")
            by_steps = charts.Chart(f"{env}: {title} return", f"{key}/return")
            rows.append(([by_steps, by_steps._replace(title="", by="time")], own))
        charts.png(path, rows)
    return list(finals.values())


def _summary(group: Group) -> dict[str, Any]:
    lasts = (member.last("eval/return") for member in group.members)
    scores = np.array([last for last in lasts if last is not None])
    return {
        "label": group.label,
        "env": group.settings.get("env"),
        "runs": [member.name for member in group.members],
        "scores": scores.tolist(),
        "mean": float(scores.mean()) if len(scores) else None,
        "iqm": float(interquartile_mean(scores)) if len(scores) else None,
        "interval": bootstrap_interval(scores) if len(scores) > 1 else None,
    }
