"""A report's charts."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from covey.results.groups import Group
from covey.results.statistics import band

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"]
_DASHES = {"solid": "-", "dashed": "--", "dotted": ":"}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_STYLE: Any = {
    "svg.fonttype": "none",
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


def pen(group: Group) -> tuple[str, str]:
    """Its colour, and its kind of line by the name that CSS has for it."""
    kind, colour = divmod(group.number - 1, len(_COLOURS))
    return _COLOURS[colour], list(_DASHES)[kind % len(_DASHES)]


def svg(chart: Chart, groups: Sequence[Group], wide: bool) -> str:
    width, height = (5.6, 3.3) if wide else (3.7, 2.4)
    with _figure(width, height) as figure:
        # Fixed margins, since a computed layout would draw each chart twice.
        box = (0.75 / width, 0.5 / height, 1 - 0.95 / width, 1 - 0.6 / height)
        _draw(figure.add_axes(box), chart, groups)
        figure.savefig(stream := io.StringIO(), format="svg", metadata=_NO_METADATA)
    return stream.getvalue()[stream.getvalue().index("<svg") :]


def png(path: Path, rows: Sequence[tuple[Sequence[Chart], Sequence[Group]]]) -> None:
    with _figure(10, 3.4 * len(rows), layout="constrained") as figure:
        for line, (charts, groups) in zip(
            figure.subplots(len(rows), 2, squeeze=False, sharey="row"), rows, strict=True
        ):
            for axes, chart in zip(line, charts, strict=True):
                lines = _draw(axes, chart, groups)
                axes.set_title(chart.title, loc="left")
            line[0].legend(lines.values(), lines, frameon=False, fontsize=9)
        figure.savefig(path, dpi=100)


@contextmanager
def _figure(width: float, height: float, **options: Any) -> Iterator[Figure]:
    with mpl.rc_context(_STYLE):
        yield Figure((width, height), **options)


def _draw(axes: Any, chart: Chart, groups: Sequence[Group]) -> dict[str, Any]:
    """Gives each group's line, under its name for a legend."""
    lines = {}
    for group in groups:
        runs = [found for each in group.members if (found := each.series(chart.key, chart.by))]
        if runs:
            (x, mean, half), (colour, kind) = band(runs, holding=chart.by == "time"), pen(group)
            style = {"color": colour, "linestyle": _DASHES[kind], "marker": "." * (len(x) < 20)}
            name = f"{group.number}. {group.label} ({len(runs)} run{'s' * (len(runs) > 1)})"
            (lines[name],) = axes.plot(x, mean, linewidth=1.5, **style)
            axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.16, linewidth=0)
    _fit(axes, chart, groups)
    axes.set_xlabel("environment steps" if chart.by == "step" else "seconds")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if chart.by == "step" else "{x:,g}")
    axes.yaxis.set_major_formatter("{x:.5g}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return lines


def _fit(axes: Any, chart: Chart, groups: Sequence[Group]) -> None:
    """Show no more than the runs' own range: the interval of two runs can be many times that."""
    values = [s[1] for g in groups for each in g.members if (s := each.series(chart.key))]
    if values:
        low, high = min(y.min() for y in values), max(y.max() for y in values)
        bottom, top = axes.get_ylim()
        margin = 0.06 * (high - low) or 1
        axes.set_ylim(max(bottom, low - margin), min(top, high + margin))
