"""`report`: compare runs on a page, in a figure or in a table."""

import csv
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.errors import UsageError
from covey.results.judging.evaluation import evaluate
from covey.results.output import whole
from covey.results.reports import aggregate, statistics
from covey.results.reports import groups as grouping
from covey.results.reports.groups import Findings, Group, text
from covey.results.settings import ReportSettings
from covey.runs.folder import RunFolder
from covey.runs.search_folder import Journal
from covey.system import storage
from covey.system.imports import require

_PAGES, _FIGURES = [".html", ".htm"], [".pdf", ".svg", ".png"]


class Report(list[dict[str, Any]]):
    """Each group's summary."""

    aggregate: dict[str, Any] | None = None  # if there are several environments


def report(*runs: str | os.PathLike[str], **options: Any) -> Report:
    """Write the file `out` about these runs. A folder stands for the runs in it.

    Other `options` are `episodes`, `checkpoint`, `label` and `baseline`. Gives each group's
    `label`, `env`, `runs`, final `scores`, their `mean`, interquartile mean `iqm` and `interval`.
    """
    settings = ReportSettings(**options)
    if not runs:
        raise UsageError("Name at least one run to report on.")
    if settings.label and len(settings.label) != len(runs):
        raise UsageError(
            f"There are {len(runs)} paths and {len(settings.label)} labels. Give one each."
        )
    if settings.checkpoint is not None and not settings.episodes:
        raise UsageError("--checkpoint applies only with --episodes.")
    if Path(settings.out).suffix.lower() != ".csv":
        require("A report", "report", "matplotlib")
    members = grouping.members(runs, settings.label)
    aggregate.parsed(settings.baseline, [text(each.settings.get("env")) for each in members])
    with whole(settings.out, [*_PAGES, *_FIGURES, ".csv"]) as path:
        if settings.episodes:
            known = {os.fspath(run): run for run in runs}  # a `Run` carries a notebook's code
            how = {"episodes": settings.episodes, "checkpoint": settings.checkpoint}
            members = [
                replace(m, rescored=evaluate(known.get(m.name, m.name), **how).score)
                for m in members
            ]
        groups, folders = grouping.grouped(members), map(RunFolder, runs)
        found = Report(map(_summary, groups))
        found.aggregate = aggregate.aggregated(groups, settings.baseline)
        searches = {str(each.path): Journal.read(each) for each in folders if each.search.is_file()}
        with storage.writing(settings.out):
            _write(path, Findings(groups, found, found.aggregate, searches, settings.episodes))
    return found


def _write(path: Path, findings: Findings) -> None:
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
            csv.writer(file).writerows(map(_as_text, row) for row in _rows(findings))
        return
    from covey.results.reports import charts, page

    if path.suffix in _FIGURES:
        charts.sheet(path, findings)
    else:
        path.write_bytes(page.render(findings).encode(errors="replace"))


def _rows(findings: Findings) -> list[list[Any]]:
    """One for each run, and for each trial of a search."""
    rows: list[dict[str, Any]] = [
        {"label": group.label, "env": group.env, "run": run.name, "seed": run.settings.get("seed")}
        | {"steps": int(run.last("step") or 0), "seconds": run.last("time"), "score": run.score}
        for group in findings.groups
        for run in group.members
    ]
    rows += [
        {"label": f"trial {trial.number}", "run": name, "score": trial.score, "state": trial.state}
        | trial.params
        for name, journal in findings.searches.items()
        for trial in journal.trials
    ]
    header = list(dict.fromkeys(key for row in rows for key in row))
    return [header, *([row.get(key) for key in header] for row in rows)]


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def _summary(group: Group) -> dict[str, Any]:
    scores = group.scores
    interval = statistics.bootstrap(statistics.pooled_iqm, [scores]) if len(scores) > 1 else None
    return {
        "label": group.label,
        "env": group.settings.get("env"),
        "runs": [member.name for member in group.members],
        "scores": scores.tolist(),
        "mean": float(scores.mean()) if len(scores) else None,
        "iqm": float(statistics.interquartile_mean(scores)) if len(scores) else None,
        "interval": None if interval is None else tuple(interval.tolist()),
    }
