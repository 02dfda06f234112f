"""`report`: compare runs on a page, in a figure or in a table."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.errors import UsageError
from covey.results.judging.evaluation import evaluate
from covey.results.output import whole, write_table
from covey.results.reports import aggregate, statistics
from covey.results.reports import groups as grouping
from covey.results.reports.groups import Findings, Group, Member
from covey.results.settings import ReportSettings
from covey.runs.folder import RunFolder
from covey.runs.search_folder import Journal
from covey.system import storage
from covey.system.imports import require
from covey.training.criteria import Criteria

_CONTROLLER_EPISODES = 100  # unless --episodes says
_PAGES, _FIGURES = [".html", ".htm"], [".pdf", ".svg", ".png"]


class Report(list[dict[str, Any]]):
    """Each group's summary."""

    aggregate: dict[str, Any] | None = None  # if there are several environments


def report(*runs: str | os.PathLike[str], **options: Any) -> Report:
    """Write the file `out` about these runs. A folder stands for the runs in it.

    Other `options` are those of `covey report`. Gives each group's `label`, `env`, `runs`, final
    `scores`, their `measure`, `mean`, interquartile mean `iqm` and `interval`, a `sign` of -1 if
    less is better, any `against`, the runs with `unmet` limits, and their `findings`.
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
    asked = Criteria.of(dict(settings))
    members = grouping.scored(
        grouping.members(runs, settings.label), asked, bool(settings.episodes)
    )
    aggregate.parsed(settings.baseline, {each.env: each.criteria.sign for each in members})
    with whole(settings.out, [*_PAGES, *_FIGURES, ".csv"]) as path:
        members = _played(members, {os.fspath(run): run for run in runs}, settings)
        groups, folders = grouping.grouped(members), map(RunFolder, runs)
        found = Report(map(_summary, groups))
        found.aggregate = aggregate.aggregated(groups, settings.baseline)
        searches = {str(each.path): Journal.read(each) for each in folders if each.search.is_file()}
        with storage.writing(settings.out):
            _write(path, Findings(groups, found, found.aggregate, searches, settings.episodes))
    return found


def _played(members: list[Member], known: dict[str, Any], settings: ReportSettings) -> list[Member]:
    """With the scores, the controller and the diagnosis asked for. A `Run` carries its code."""
    found, controllers = [], dict[str, Any]()
    for member in members:
        run = known.get(member.name, member.name)
        meets = settings.against is not None and member.env not in controllers
        if settings.episodes or meets:
            criteria = member.criteria
            measure = criteria.measure or (
                "return" if Criteria.of(member.settings).measure else None
            )
            how = {"maximize" if criteria.sign > 0 else "minimize": measure}
            result = evaluate(
                run,
                episodes=settings.episodes or _CONTROLLER_EPISODES,
                checkpoint=settings.checkpoint,
                against=settings.against,
                **how,
            )
            controllers[member.env] = result.against
            member = replace(member, rescored=result.score) if settings.episodes else member
        if settings.diagnose:
            from covey.results.diagnosis.diagnosing import diagnose

            member = replace(member, findings=diagnose(run).findings)
        is_met = settings.episodes or settings.against is not None
        found.append(replace(member, against=controllers[member.env]) if is_met else member)
    return found


def _write(path: Path, findings: Findings) -> None:
    if path.suffix == ".csv":
        write_table(path, _rows(findings))
        return
    from covey.results.reports import charts, page

    if path.suffix in _FIGURES:
        charts.sheet(path, findings)
    else:
        path.write_bytes(page.render(findings).encode(errors="replace"))


def _rows(findings: Findings) -> list[dict[str, Any]]:
    """One for each run, and for each trial of a search."""
    is_measured = any(
        x.criteria.measure or Criteria.of(x.settings).measure for x in findings.groups
    )
    rows: list[dict[str, Any]] = [
        {"label": group.label, "env": group.env, "run": run.name, "seed": run.settings.get("seed")}
        | {"steps": int(run.last("step") or 0), "seconds": run.last("time"), "score": run.score}
        | ({"measure": group.criteria.label} if is_measured else {})
        | ({"unmet": " ".join(run.unmet)} if run.limits else {})
        for group in findings.groups
        for run in group.members
    ]
    rows += [
        {"label": f"trial {trial.number}", "run": name, "score": trial.score, "state": trial.state}
        | trial.params
        for name, journal in findings.searches.items()
        for trial in journal.trials
    ]
    return rows


def _summary(group: Group) -> dict[str, Any]:
    scores, theirs = group.scores, group.against or {"measures": {}}
    mean = theirs["measures"].get(group.criteria.metric)
    interval = statistics.bootstrap(statistics.pooled_iqm, [scores]) if len(scores) > 1 else None
    return {
        "label": group.label,
        "env": group.settings.get("env"),
        "runs": [member.name for member in group.members],
        "measure": group.criteria.measure or "return",
        "sign": group.criteria.sign,
        "against": None if mean is None else {"name": theirs["name"], "mean": mean},
        "unmet": [member.name for member in group.members if member.unmet],
        "findings": [{"run": x.name} | each for x in group.members for each in x.findings],
        "scores": scores.tolist(),
        "mean": float(scores.mean()) if len(scores) else None,
        "iqm": float(statistics.interquartile_mean(scores)) if len(scores) else None,
        "interval": None if interval is None else tuple(interval.tolist()),
    }
