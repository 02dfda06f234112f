"""A report as one HTML page, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from covey.results import charts
from covey.results.charts import Chart
from covey.results.groups import Group, differing, text
from covey.training.display import score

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
<p>Runs that differ only in their seeds form a group. A line is a group's mean, and its band the
mean's 95% interval by Student's t. A run's final score is its last evaluation. The interquartile
mean leaves out the best and the worst quarter of the runs, and its interval is a bootstrap, which
is too narrow with fewer than about ten.</p>
"""


class _Markup(str):
    """Any other text is escaped."""


def render(by_env: Mapping[str, Sequence[Group]], finals: Mapping[int, dict[str, Any]]) -> str:
    """`finals` has each group's summary, by its number."""
    parts = [_HEAD]
    for env, groups in by_env.items():
        parts += [_tag("h2", env), _scores(groups, finals), *_curves(groups)]
    groups = sorted((g for each in by_env.values() for g in each), key=lambda group: group.number)
    if keys := differing([group.settings for group in groups]):
        rows = [[k, *(text(g.settings.get(k, "–")) for g in groups)] for k in keys]
        parts += [_tag("h2", "Settings that differ"), _table(["", *map(_key, groups)], rows)]
    return "\n".join([*parts, _tag("h2", "Runs"), _runs(groups), "</html>\n"])


def _scores(groups: Sequence[Group], finals: Mapping[int, dict[str, Any]]) -> str:
    rows = []
    for group in groups:
        final = finals[group.number]
        interval = final["interval"] and "{} to {}".format(*map(score, final["interval"]))
        scores = ", ".join(map(score, sorted(final["scores"]))) or "no evaluation yet"
        numbers = [_number(final["iqm"]), interval or "–", _number(final["mean"])]
        rows.append([_key(group), str(len(group.members)), *numbers, scores])
    header = ["Group", "Runs", "Interquartile mean", "95% interval", "Mean", "Final scores"]
    return _table(header, rows)


def _curves(groups: Sequence[Group]) -> Iterator[str]:
    keys = [*dict.fromkeys(key for g in groups for each in g.members for key in each.columns)]
    returns = [
        Chart(f"{title} return by {axis}", key, by)
        for title, key in [("Evaluation", "eval/return"), ("Training", "train/return")]
        for axis, by in [("steps", "step"), ("time", "time")]
        if key in keys
    ]
    yield _figures(returns, groups, wide=True)
    infos = [key for key in keys if key.startswith(("eval/info/", "train/info/"))]
    each = [k for k in keys if k.count("/") > 1 and k.endswith("/return") and k not in infos]
    each = [key for key in each if key.startswith("eval/")] or each
    losses = [key for key in keys if key.startswith("learn/") and key.count("/") == 1]
    more = f" (the first {_MOST_AGENTS} of {len(each)})" * (len(each) > _MOST_AGENTS)
    for title, chosen in [
        (f"Each agent{more}", each[:_MOST_AGENTS]),
        ("Logged values", infos),
        ("Losses and other values of the updates", losses),
    ]:
        if chosen:
            yield _tag("h3", title)
            yield _figures([Chart(k.removeprefix("learn/"), k) for k in chosen], groups, wide=False)


def _runs(groups: Sequence[Group]) -> str:
    rows = []
    for group in groups:
        for run in group.members:
            steps, total = run.last("step") or 0, float(run.settings.get("steps", 0))
            done = f"{steps:,.0f}" + f" of {total:,.0f}" * (steps < total)
            facts = [text(run.settings.get("seed")), done, f"{run.last('time') or 0:,.0f}"]
            rows.append([run.name, _key(group), *facts, _number(run.last("eval/return"))])
    return _table(["Run", "Group", "Seed", "Steps", "Seconds", "Final score"], rows)


def _figures(chosen: Iterable[Chart], groups: Sequence[Group], wide: bool) -> str:
    figures = (
        f"<figure>{_tag('figcaption', chart.title)}{charts.svg(chart, groups, wide)}</figure>"
        for chart in chosen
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
