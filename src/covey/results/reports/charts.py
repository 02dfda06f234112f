"""A report's charts."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from covey.results.output import MARK
from covey.results.reports.groups import SCORE, Findings, Group
from covey.results.reports.statistics import band, thinned_out
from covey.runs.search_folder import Journal

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"]
_DASHES = {"solid": "-", "dashed": "--", "dotted": ":"}
FEW = 5  # up to so many runs are each drawn, as their mean's interval would tell nothing
_LEGEND_ROW = 0.25  # inches
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse the usual type 3
    "text.parse_math": False,  # a name may have a $
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}


class Chart(NamedTuple):
    title: str
    key: str
    by: str = "step"


Drawing = Callable[[Any], Any]  # on a pair of axes


def pen(group: Group) -> tuple[str, str]:
    """Its colour, and its kind of line by the name that CSS has for it."""
    kind, colour = divmod(group.number - 1, len(_COLOURS))
    return _COLOURS[colour], list(_DASHES)[kind % len(_DASHES)]


def svg(draw: Drawing, wide: bool) -> str:
    width, height = (5.6, 3.3) if wide else (3.7, 2.4)
    with _figure(width, height) as figure:
        draw(axes := figure.add_axes((0, 0, 1, 1)))
        # Fixed margins, since a computed layout would draw each chart twice.
        below = _LEGEND_ROW * _legend(axes, height - 0.6, 3 if wide else 2)
        figure.set_figheight(whole := height + below)
        axes.set_position(
            (0.75 / width, (0.5 + below) / whole, 1 - 0.95 / width, (height - 0.6) / whole)
        )
        figure.savefig(stream := io.StringIO(), format="svg", metadata=_NO_METADATA)
    return stream.getvalue()[stream.getvalue().index("<svg") :]


def sheet(path: Path, findings: Findings) -> None:
    """Each environment's learning curves, and then the comparisons, two charts to a row."""
    panels: list[tuple[str, Drawing]] = []
    for env, groups in findings.by_env.items():
        evaluated = any(SCORE in run.columns for group in groups for run in group.members)
        title, key = ("evaluation", SCORE) if evaluated else ("training return", "train/return")
        panels.append(
            (f"{env}: {title}", functools.partial(curves, Chart("", key), groups, legend=True))
        )
        if not findings.aggregate:
            panels.append(("", functools.partial(curves, Chart("", key, "time"), groups)))
        for limited in dict.fromkeys(k for g in groups for each in g.members for k in each.limits):
            chart = Chart("", f"eval/info/{limited}:sum")
            panels.append((f"{limited}:sum", functools.partial(curves, chart, groups)))
    panels += comparisons(findings)
    panels += [panel for journal in findings.searches.values() for panel in of_search(journal)]
    rows = -(-len(panels) // 2)
    extra = _LEGEND_ROW * (len(findings.groups) + 2 * rows)
    with _figure(10, 3.4 * rows + extra, layout="constrained") as figure:
        for number, (title, draw) in enumerate(panels, 1):
            draw(axes := figure.add_subplot(rows, 2, number))
            axes.set_title(_short(title), loc="left")
            _legend(axes, 2.6, 1)
        figure.get_layout_engine().set(h_pad=0.12, w_pad=0.12)  # type: ignore[union-attr, call-arg]
        figure.savefig(path, dpi=200, metadata={"Creator": MARK})


def comparisons(findings: Findings) -> list[tuple[str, Drawing]]:
    if (found := findings.aggregate) is None:
        return []
    methods, pens = found["methods"], {group.label: pen(group) for group in findings.groups}

    def profiles(axes: Any) -> None:
        for method in methods:
            (colour, kind), x = pens[method["label"]], found["thresholds"]
            axes.plot(x, method["profile"], color=colour, linestyle=_DASHES[kind])
            axes.fill_between(x, *method["profile_interval"], color=colour, alpha=0.16, linewidth=0)
        axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))

    def chances(axes: Any) -> None:
        rows = [
            (f"{x['label']} over {x['over']}", x["probability"], x["interval"], pens[x["label"]][0])
            for x in found["improvements"]
        ]
        _intervals(rows, "probability", axes)
        axes.axvline(0.5, color="#999999", linewidth=1)
        axes.set_xlim(-0.02, 1.02)

    means = [(x["label"], x["iqm"], x["interval"], pens[x["label"]][0]) for x in methods]
    panels: list[tuple[str, Drawing]] = [
        ("Interquartile mean", functools.partial(_intervals, means, "normalised score")),
        ("Performance profiles", profiles),
    ]
    return [*panels, ("Probability of improvement", chances)] if len(methods) > 1 else panels


def of_search(journal: Journal) -> list[tuple[str, Drawing]]:
    def trials(axes: Any) -> None:
        for state, colour, marker in [("complete", _COLOURS[0], "o"), ("pruned", "#999999", "x")]:
            if points := [(t.number, t.score) for t in journal.trials if t.state == state]:
                (dots,) = axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=5)
                _named(dots, state)
        if journal.trials and (usual := journal.trials[0].score) is not None:
            _named(axes.axhline(usual, color=_COLOURS[1], linewidth=1), "the defaults")
        axes.set(xlabel="trial", ylabel="last evaluation")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    def importances(axes: Any) -> None:
        rows = [(name, x, (0, x), _COLOURS[0]) for name, x in journal.importances.items()]
        _intervals(rows, "importance", axes)

    panels: list[tuple[str, Drawing]] = [("Trials", trials)]
    return [*panels, ("Which settings mattered", importances)] if journal.importances else panels


def curves(chart: Chart, groups: Sequence[Group], axes: Any, legend: bool = False) -> None:
    for group in groups:
        runs = [found for each in group.members if (found := each.series(chart.key, chart.by))]
        if not runs:
            continue
        (x, mean, half), (colour, kind) = band(runs, holding=chart.by == "time"), pen(group)
        style = {"color": colour, "linestyle": _DASHES[kind], "marker": "." * (len(x) < 20)}
        name = f"{_short(group.label)} ({len(runs)} run{'s' * (len(runs) > 1)})"
        (line,) = axes.plot(x, mean, linewidth=1.7, zorder=3, **style)
        if legend:
            _named(line, name)
        if len(runs) > FEW:
            axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.16, linewidth=0)
        elif len(runs) > 1:
            for run in runs:
                axes.plot(*thinned_out(*run), color=colour, alpha=0.35, linewidth=0.7)
    _fit(axes, chart, groups, _references(chart, groups, axes))
    axes.set_xlabel("environment steps" if chart.by == "step" else "seconds")
    scored = groups[0].criteria.measure or "score"
    axes.set_ylabel(_short(scored) if legend and chart.key == SCORE else "return" if legend else "")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if chart.by == "step" else "{x:,g}")
    axes.yaxis.set_major_formatter("{x:.5g}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))


def _references(chart: Chart, groups: Sequence[Group], axes: Any) -> list[float]:
    """Draw the controller, any limit and the changes. Gives the heights of those lines."""
    metric = groups[0].criteria.metric if chart.key == SCORE else chart.key.partition("/")[2]
    heights = []
    for theirs in filter(None, (group.against for group in groups)):
        value = theirs["measures"].get(metric)
        if value is not None and not chart.key.startswith("learn/"):
            _named(
                axes.axhline(value, color="#333333", linestyle="--", linewidth=1.2), theirs["name"]
            )
            heights.append(value)
    for run in (each for group in groups for each in group.members):
        if not (clock := run.series(chart.by)):
            continue
        held = run.limits.get(metric.removeprefix("info/").removesuffix(":sum"), [])
        if held and metric.endswith(":sum"):
            steps, values = map(list, zip(*held, strict=True))
            x = np.interp([*steps, np.inf], [0, *clock[0]], [0, *clock[1]])
            (line,) = axes.step(
                x, [*values, values[-1]], where="post", color="#cc0000", linewidth=1.2
            )
            _named(line, "the limit")
            heights += values
        for change in run.settings.get("changes") or ():
            if 0 < change["step"] <= clock[0][-1]:
                x = np.interp(change["step"], *clock)
                _named(axes.axvline(x, color="#999999", linestyle=":", linewidth=1.2), "a change")
    return heights


def _named(line: Any, name: str) -> None:
    """For the legend. Matplotlib would drop a label that begins with _, so each gets a space."""
    line.set_label(f" {_short(name)}")


def _legend(axes: Any, height: float, columns: int) -> int:
    """Below a pair of axes of so many inches, where it hides nothing. Gives its rows."""
    lines, names = axes.get_legend_handles_labels()
    if not (named := dict(zip(names, lines, strict=True))):
        return 0
    corner = {"loc": "upper left", "bbox_to_anchor": (0, -0.5 / height), "borderaxespad": 0}
    legend = axes.legend(named.values(), named, frameon=False, fontsize=9, ncols=columns, **corner)
    for entry in legend.get_texts():
        entry.set_text(entry.get_text()[1:])
    return -(-len(named) // columns)


def _intervals(
    rows: Sequence[tuple[str, float, Sequence[float], str]], label: str, axes: Any
) -> None:
    """A named line for each, with a dot at its estimate."""
    for place, (name, value, ends, colour) in enumerate(rows):
        axes.plot(ends, [place] * 2, color=colour, linewidth=6, alpha=0.35, solid_capstyle="butt")
        axes.plot(value, place, "o", color=colour)
        where = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
        axes.annotate(_short(name), (0, place), (3, 7), fontsize=9, **where)
    axes.set(xlabel=label, yticks=[], ylim=(len(rows) - 0.5, -0.7))
    axes.spines.left.set_visible(False)


def _short(name: str) -> str:
    return name if len(name) <= 60 else f"{name[:59]}…"


@contextmanager
def _figure(width: float, height: float, **options: Any) -> Iterator[Figure]:
    with mpl.rc_context(_STYLE):
        yield Figure((width, height), **options)


def _fit(axes: Any, chart: Chart, groups: Sequence[Group], heights: Sequence[float]) -> None:
    """Show the runs' own range and those heights, and no more: an interval can be wider."""
    values = [s[1] for g in groups for each in g.members if (s := each.series(chart.key))]
    if values:
        every = np.concatenate([*values, heights])
        low, high = every.min(), every.max()
        bottom, top = axes.get_ylim()
        margin = 0.06 * (high - low) or 1
        axes.set_ylim(max(bottom, low - margin), min(top, high + margin))
