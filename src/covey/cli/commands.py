"""The commands. Each calls the library with its values, and gives a result to print."""

import dataclasses
import importlib
import json
import shlex
import sys
from collections.abc import Callable
from typing import Any

import covey
from covey.cli import judging, parsing
from covey.cli.output import Result, columns, table
from covey.processes.starting import importing_much
from covey.results.settings import InspectSettings, ReportSettings

_Execute = Callable[[dict[str, Any]], Result]


def parsed(command: str, summary: str, arguments: list[str]) -> tuple[_Execute, dict[str, Any]]:
    """What carries a command out, with its imports done, and the values to call that with."""
    trains = command in ("train", "resume", "tune")
    with importing_much():  # finding the algorithm brings JAX
        is_new = "jax" not in sys.modules
        values = parsing.parse(command, f"{summary[0].upper()}{summary[1:]}.", arguments)
        importlib.import_module("covey.experiments.launch" if trains else "covey.runs.run")
    # Merely starting a GPU takes some of its memory, and fails if it is busy.
    if is_new and not trains:
        importlib.import_module("covey.system.compilation").keep_off_gpu()
    return _COMMANDS[command], values


def _trained(run: "covey.Run | covey.Runs | covey.Search") -> Result:
    data: dict[str, Any] = {"run": str(run.path)}
    if isinstance(run, covey.Search):
        return Result(data | {"best": run.best, "trials": run.trials})
    if isinstance(run, covey.Runs):
        data["runs"] = [_trained(each).data for each in run]
        return Result(data | {"mean": run.mean, "interval": run.interval})
    data |= {"steps": run.steps, "seconds": run.seconds, "return": run.eval_return}
    data |= {"held_out": run.held_out} if run.held_out else {}
    if verdict := run.verdict:
        data |= {key: verdict[key] for key in ("limits", "against") if verdict[key]}
    return Result(data | ({"verdict": verdict} if verdict else {}))


def _import(values: dict[str, Any]) -> Result:
    found = covey.import_logs(*values.pop("logs"), **values)
    rows = [("wrote", f"{found.out}: {found.steps:,} steps in {found.episodes:,} episodes")]
    unused = (f"{count:,} that {why}" for why, count in found.unused.items() if count)
    rows.append(("read", f"{found.rows:,} rows: the steps, and {', '.join(unused) or 'no more'}"))
    for each in found.columns:
        facts = [", ".join(f"{i} is {x}" for i, x in enumerate(each.get("categories", ())))]
        facts[0] = facts[0] or "{low:.6g} to {high:.6g}, spread {std:.3g}".format(**each)
        if (share := each.get("variation")) is not None:
            form = (
                "a choice, which differs in {:.0%} of like states"
                if each["is_choice"]
                else "in like states {:.0%} of that"
            )
            facts.append(form.format(share))
        facts += [f"{each['empty']:,} empty"] * bool(each["empty"])
        rows.append((each["role"], f"{each['name']}: {'; '.join(facts)}"))
    command = f"To train:\n  covey train iql --dataset {shlex.quote(found.out)}"
    return Result(dataclasses.asdict(found), "\n\n".join([table(rows), *found.notes, command]))


def _export(values: dict[str, Any]) -> Result:
    sides = covey.export(**values)
    rows = [
        (side[:-1], f"{port['name']}: {port['dtype']} [{shape}]")
        for side, ports in sides.items()
        for port in ports
        for shape in [", ".join(map(str, ["batch"] * ("onnx" in values) + list(port["shape"])))]
    ]
    written = {key: values[key] for key in ("onnx", "c") if key in values}
    return Result(written | sides, table([*(("wrote", path) for path in written.values()), *rows]))


def _report(values: dict[str, Any]) -> Result:
    from covey.training.criteria import Criteria  # which brings JAX

    runs, out = values.pop("runs"), values.get("out", ReportSettings().out)
    groups = covey.report(*runs, **values)
    lines = []
    for group in groups:
        count, (low, high) = len(group["runs"]), group["interval"] or (None, None)
        line = f"{group['label']} on {group['env']}, {count} run{'s' * (count > 1)}"
        line += f", by {Criteria(group['measure'], group['sign']).label}"
        line += "" if group["iqm"] is None else f": interquartile mean {group['iqm']:.5g}"
        line += "" if low is None else f", 95% bootstrap interval {low:.5g} to {high:.5g}"
        line += f"; {len(group['unmet'])} not known to keep the limits" * bool(group["unmet"])
        theirs = group["against"]
        lines.append(line + (f"; {theirs['name']} has {theirs['mean']:.5g}" if theirs else ""))
    for method in (groups.aggregate or {}).get("methods", ()):
        form = "{} across environments: interquartile mean {:.3g}, 95% interval {:.3g} to {:.3g}"
        lines.append(form.format(method["label"], method["iqm"], *method["interval"]))
    if left_out := (groups.aggregate or {}).get("left_out"):
        lines.append(f"Not compared across environments, as some lack them: {'; '.join(left_out)}")
    if any(len(group["runs"]) < 10 for group in groups if group["interval"] or groups.aggregate):
        lines.append("With fewer than about ten runs, such an interval is too narrow.")
    data = {"out": out, "groups": groups, "aggregate": groups.aggregate}
    return Result(data, "\n".join([*lines, f"Wrote {out}"]))


def _runs(values: dict[str, Any]) -> Result:
    from covey.results.reports.groups import brief, text

    runs = covey.list_runs(**values)
    rows = [["run", "state", "steps", "score", "algorithm", "environment", ""]]
    for run in runs:
        steps = "" if run["steps"] is None else "{steps:,} of {total:,}".format(**run)
        score = "" if run["score"] is None else f"{run['score']:.5g}"
        score += f" {run['measure']}" * bool(score and run["measure"])
        is_over = bool(run["unmet"]) and run["state"] == "finished"
        state = run["state"] + ", limits not met" * is_over
        names = [run["algorithm"] or "", run["env"] or ""]
        differing = ", ".join(brief(key, value) for key, value in run["settings"].items())
        rows.append([run["run"], state, steps, score, *names, differing])
    shown = columns(rows) if runs else "There is no run in that folder."
    return Result({"runs": json.loads(text(runs))}, shown)


def _field_rows(field: dict[str, Any]) -> list[tuple[str, str]]:
    seen = "{low:.5g} to {high:.5g}, mean {mean:.4g}, spread {std:.3g}"
    entries = [(f"    {each['name']}", seen.format(**each)) for each in field.get("entries", ())]
    whole = f"; seen from {seen.format(**field)}" if "low" in field and not entries else ""
    return [(f"  {field['name']}", field["reading"] + whole), *entries]


def _inspect(values: dict[str, Any]) -> Result:
    from covey.results.judging.inspection import inspect

    found = inspect(values.pop("env"), InspectSettings(**values))
    at_random = (
        "{random_return:.6g} ± {random_return_std:.4g}"
        " (episodes: {random_episodes}, mean length: {random_length:.0f})"
    )
    if not found["random_episodes"]:
        at_random = "unknown: no episode ended in time"
    rate = found["steps_per_second"]
    units = ", ".join(f"{name} in {unit}" for name, unit in found.get("units", {}).items())
    rows = {
        "environment": found["env"],
        **({"agents": ", ".join(found["agents"])} if "agents" in found else {}),
        **({"sides": " against ".join(map(", ".join, found["sides"]))} if "sides" in found else {}),
        "observations": found["observation_space"],
        **dict(row for each in found["fields"] for row in _field_rows(each)),
        "actions": found["action_space"],
        **({"units": units} if units else {}),
        "action mask": found["action_mask"],
        "episode limit": str(found["max_episode_steps"] or "none declared"),
        "steps per second": f"{rate:,.{0 if rate >= 10 else 2}f} on one core",
        "random return": at_random.format(**found),
        "repeatable": {True: "yes", False: "no", None: "not tried"}[found["repeatable"]],
        "restored by": found["restore"],
        "algorithms": ", ".join(found["algorithms"]),
    }
    verdict = [f"Warning: {each}" for each in found["warnings"]] or ["No fault was found."]
    advice = "{reason}. To train:\n  {recommended}".format(**found)
    return Result(found, "\n\n".join([table(rows.items()), *verdict, advice]))


_COMMANDS: dict[str, _Execute] = {
    "train": lambda values: _trained(covey.train(**values)),
    "resume": lambda values: _trained(covey.resume(**values)),
    "tune": lambda values: _trained(covey.tune(**values)),
    "runs": _runs,
    "eval": lambda values: judging.evaluated(covey.evaluate(**values), out=values.get("out")),
    "diagnose": lambda values: judging.diagnosed(covey.diagnose(**values)),
    "match": lambda values: judging.matched(covey.match(*values.pop("players"), **values)),
    "play": lambda values: judging.evaluated(covey.play(**values), video=values.get("video")),
    "record": lambda values: judging.evaluated(covey.record(**values), out=values["out"]),
    "import": _import,
    "export": _export,
    "report": _report,
    "inspect": _inspect,
}
