"""A report as one HTML page, with no script and nothing to fetch."""

import functools
import html
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from covey.results.output import MARK
from covey.results.reports import charts
from covey.results.reports.charts import Chart, Drawing
from covey.results.reports.groups import SCORE, Findings, Group, differing, text
from covey.runs.search_folder import Journal, Trial
from covey.training.verdict import score

_MOST_AGENTS = 12  # with a chart each

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>Covey report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 1120px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ccc; margin-top: 1.6em }
p { color: #555; max-width: 52em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { text-align: left; vertical-align: top; padding: .3em 1.4em .3em 0; max-width: 28em;
  border-bottom: 1px solid #e4e4e4 }
i { display: inline-block; width: 1.6em; margin: 0 .5em .25em 0; border-top-width: 3px }
.wide, .small { display: grid; gap: .5em 1em; margin-top: 1em }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
.small { grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
figure { margin: 0 }
figcaption { font-weight: 600 }
svg { width: 100%; height: auto }
</style>
<h1>Covey report</h1>
"""


_INTRODUCTION = """Runs that differ only in their seeds form a group, and a thick line is its mean.
Up to {few} runs are each drawn thinly; with more, a band shows the mean's 95% interval by Student's
t. A run's final score is {scored}. The interquartile mean leaves out the best and the worst quarter
of the runs, and its interval is a bootstrap, which is too narrow with fewer than about ten."""


class _Markup(str):
    """Any other text is escaped."""


def render(findings: Findings) -> str:
    scored = "its last evaluation, or with limits its verdict"
    if findings.episodes:
        scored = f"its policy's mean over {findings.episodes:,} episodes, the same for every run"
    parts = [
        _HEAD,
        f"<!-- {MARK} -->",
        _tag("p", _INTRODUCTION.format(few=charts.FEW, scored=scored)),
    ]
    groups = findings.groups
    if found := [each for summary in findings.summaries for each in summary["findings"]]:
        rows = [[each[key] for key in ("run", "kind", "evidence", "cure")] for each in found]
        parts += [_tag("h2", "Findings"), _table(["Run", "Kind", "Evidence", "To try"], rows)]
    if findings.aggregate:
        parts += _across(findings, findings.aggregate)
    for name, journal in findings.searches.items():
        parts += [_tag("h2", f"The search {name}"), *_search(journal)]
    summarised = list(zip(groups, findings.summaries, strict=True))
    for env, own in findings.by_env.items():
        pairs = [(x, final) for x, final in summarised if x.env == env]
        parts += [_tag("h2", env), _scores(pairs), *_curves(own)]
    if keys := differing([group.settings for group in groups]):
        rows = [[k, *(text(g.settings.get(k, "–")) for g in groups)] for k in keys]
        parts += [_tag("h2", "Settings that differ"), _table(["", *map(_key, groups)], rows)]
    return "\n".join([*parts, _tag("h2", "Runs"), _runs(groups), "</html>\n"])


def _across(findings: Findings, found: dict[str, Any]) -> list[str]:
    spans = "; ".join(f"{env}, {_range(ends)}" for env, ends in found["baselines"].items())
    note = f"Scores are normalised so that these become 0 to 1: {spans}. Intervals are at 95%."
    if found["left_out"]:
        note += (
            f" Left out, for lack of a score in some environment: {'; '.join(found['left_out'])}."
        )
    keys = {group.label: _key(group) for group in findings.groups}
    rows = [[keys[x["label"]], score(x["iqm"]), _range(x["interval"])] for x in found["methods"]]
    table = _table(["Group", "Interquartile mean", "95% interval"], rows)
    figures = _figures(charts.comparisons(findings), wide=True)
    return [_tag("h2", "Across environments"), _tag("p", note), table, figures]


def _search(journal: Journal) -> list[str]:
    def rank(trial: Trial) -> tuple[bool, float]:
        return trial.state != "complete", -journal.sign * (trial.score or 0)

    names, best = list(dict.fromkeys(k for t in journal.trials for k in t.params)), journal.best
    rows = []
    for trial in sorted(journal.trials, key=rank):
        params = (text(trial.params.get(name, "default")) for name in names)
        rows.append([str(trial.number), trial.state, _number(trial.score), *params])
    note = "Its leaders have not yet been repeated on new seeds."
    if best:
        ruling = (
            "beats the defaults" if best["beats_defaults"] else "may be no better than the defaults"
        )
        note = f"On new seeds, the best is trial {best['trial']}, which {ruling}."
        note = note if best["trial"] else "On new seeds, no trial did better than the defaults."
    table = _table(["Trial", "State", "Score", *names], rows)
    return [_tag("p", note), _figures(charts.of_search(journal), wide=True), table]


def _scores(groups: Sequence[tuple[Group, dict[str, Any]]]) -> str:
    rows = []
    for group, final in groups:
        interval = final["interval"] and _range(final["interval"])
        scores = ", ".join(map(score, sorted(final["scores"]))) or "no evaluation yet"
        numbers = [_number(final["iqm"]), interval or "–", _number(final["mean"])]
        rows.append([_key(group), str(len(group.members)), *numbers, scores])
    header = ["Group", "Runs", "Interquartile mean", "95% interval", "Mean", "Final scores"]
    criteria, notes = groups[0][0].criteria, []
    if criteria.measure:
        better = "less" if criteria.sign < 0 else "more"
        notes.append(f"A score is an episode's mean {criteria.measure}, and {better} is better.")
    theirs = {x["name"]: x["mean"] for _, final in groups if (x := final["against"])}
    notes += [f"The controller {name} scores {score(mean)}." for name, mean in theirs.items()]
    notes += [
        f"{run} is not known to keep its limits." for _, final in groups for run in final["unmet"]
    ]
    return _table(header, rows) + (_tag("p", " ".join(notes)) if notes else "")


def _curves(groups: Sequence[Group]) -> Iterator[str]:
    keys = [*dict.fromkeys(key for g in groups for each in g.members for key in each.columns)]
    returns = [
        Chart(f"{title} by {axis}", key, by)
        for title, key in [("Evaluation", SCORE), ("Training return", "train/return")]
        for axis, by in [("steps", "step"), ("time", "time")]
        if key in keys
    ]
    yield _figures(_drawings(returns, groups), wide=True)
    infos = [key for key in keys if key.startswith(("eval/info/", "train/info/"))]
    each = [k for k in keys if k.count("/") > 1 and k.endswith("/return") and k not in infos]
    each = [key for key in each if key.startswith("eval/")] or each
    losses = [key for key in keys if key.startswith("learn/") and key.count("/") == 1]
    habits = [key for key in keys if key.endswith(("/learned_return", "/actions_at_bound"))]
    more = f" (the first {_MOST_AGENTS} of {len(each)})" * (len(each) > _MOST_AGENTS)
    for title, chosen in [
        (f"Each agent{more}", each[:_MOST_AGENTS]),
        ("Measures", infos + habits),
        ("Losses and other values of the updates", losses),
    ]:
        if chosen:
            yield _tag("h3", title)
            yield _figures(
                _drawings([Chart(k.removeprefix("learn/"), k) for k in chosen], groups), wide=False
            )


def _runs(groups: Sequence[Group]) -> str:
    rows = []
    for group in groups:
        for run in group.members:
            steps, total = run.last("step") or 0, float(run.settings.get("steps", 0))
            done = f"{steps:,.0f}" + f" of {total:,.0f}" * (steps < total)
            facts = [text(run.settings.get("seed")), done, f"{run.last('time') or 0:,.0f}"]
            rows.append([run.name, _key(group), *facts, _number(run.score)])
    return _table(["Run", "Group", "Seed", "Steps", "Seconds", "Final score"], rows)


def _drawings(chosen: Iterable[Chart], groups: Sequence[Group]) -> list[tuple[str, Drawing]]:
    return [(chart.title, functools.partial(charts.curves, chart, groups)) for chart in chosen]


def _range(ends: Iterable[float]) -> str:
    return "{} to {}".format(*map(score, ends))


def _figures(panels: Iterable[tuple[str, Drawing]], wide: bool) -> str:
    figures = (
        f"<figure>{_tag('figcaption', title)}{charts.svg(draw, wide)}</figure>"
        for title, draw in panels
    )
    return f'<div class="{"wide" if wide else "small"}">{"".join(figures)}</div>'


def _key(group: Group) -> str:
    line = '<i style="border-top-color: {}; border-top-style: {}"></i>'.format(*charts.pen(group))
    return _Markup(f"{line}{group.number}. {html.escape(group.label)}")


def _number(value: float | None) -> str:
    return "–" if value is None else score(value)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[_tag("th", cell) for cell in header], *([_tag("td", c) for c in r] for r in rows)]
    body = "\n".join(f"<tr>{''.join(line)}</tr>" for line in lines)
    return f'<div class="table"><table>\n{body}\n</table></div>'


def _tag(name: str, content: str) -> str:
    return f"<{name}>{content if isinstance(content, _Markup) else html.escape(content)}</{name}>"
