"""The commands. Each reads its flags, calls the library, and gives a result to print."""

import argparse
import dataclasses
import functools
import importlib
import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import covey
from covey.algorithms import registry
from covey.cli import judging
from covey.cli.defaults import by_spaces
from covey.cli.flags import Parser
from covey.cli.output import Result, columns, table
from covey.options import Mark, Replaceable, marked, noted
from covey.processes.starting import importing_much
from covey.results.settings import (
    DiagnoseSettings,
    EvalSettings,
    ExportSettings,
    ImportSettings,
    InspectSettings,
    MatchSettings,
    PlaySettings,
    RecordSettings,
    ReportSettings,
)
from covey.runs import yaml_text
from covey.runs.settings import (
    Call,
    Config,
    SearchOptions,
)

_ENV_FORMS = """\
ENV is one of:
  Hopper-v5                 a Gymnasium id
  my_package:MyEnv-v0       a module to import, and an id that it registers
  my_package.envs:make      a function or class that builds the environment
  envs.py:MyEnv             the same, in a file
  classic/tictactoe-v3      a PettingZoo id
  gymnax:CartPole-v1        one of gymnax's; likewise brax:, jumanji:, pgx: and jaxmarl:
  exec:./simulator          a program that speaks JSON lines
  listen:5555               such programs, which connect over TCP
  fmu:plant.fmu             a model for co-simulation"""


_Execute = Callable[[dict[str, Any]], Result]


def parsed(command: str, summary: str, arguments: list[str]) -> tuple[_Execute, dict[str, Any]]:
    """What carries a command out, with its imports done, and the values to call that with."""
    parse, execute = _COMMANDS[command]
    trains = command in ("train", "resume", "tune")
    with importing_much():  # finding the algorithm brings JAX
        is_new = "jax" not in sys.modules
        values = parse(f"{summary[0].upper()}{summary[1:]}.", arguments)
        importlib.import_module("covey.experiments.launch" if trains else "covey.runs.run")
    # Merely starting a GPU takes some of its memory, and fails if it is busy.
    if is_new and not trains:
        importlib.import_module("covey.system.compilation").keep_off_gpu()
    return execute, values


def _parse_train(summary: str, arguments: list[str], command: str = "train") -> dict[str, Any]:
    usage = f"covey {command} ALGORITHM ENV [options]"
    usage += "\n       covey train ALGORITHM --dataset DIR [options]" * (command == "train")
    usage += f"\n       covey {command} --config FILE.yaml [options]"
    epilog = (
        f"ALGORITHM is one of: {', '.join(registry.BUILT_IN)}."
        f" `covey {command} ALGORITHM --help` adds its hyperparameters.\n\n{_ENV_FORMS}"
    )
    parser = Parser(command, usage, summary, epilog)
    parser.add_argument("algorithm", nargs="?", metavar="ALGORITHM", help="see below")
    parser.add_argument("env", nargs="?", metavar="ENV", help="see below")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="YAML with any options, and any changes by step; flags override it",
    )
    parser.put_common_first()
    parser.add_options("the run", Config)
    if command == "tune":
        parser.add_options("the search", SearchOptions)
    parser.add_options(
        "this call only", Call, ["seeds", "target_return"] if command == "tune" else ()
    )
    # Which other flags exist depends on the algorithm, so it is looked for first.
    early, _ = parser.parse_known_intermixed_args(
        [a for a in arguments if a not in ("-h", "--help")]
    )
    in_file, is_stored = {}, False
    if "config" in early:
        from covey.runs import migrations  # it brings JAX, which a plain --help does without

        in_file = migrations.settings(yaml_text.read_settings(Path(early.config)))
        if not (is_stored := migrations.is_stored(in_file)):
            yaml_text.refuse_ambiguous(Path(early.config).read_bytes(), early.config)
    named = vars(early).get("algorithm") if arguments and arguments[0][:1] != "-" else None
    named = named or next((a for a in arguments if a.lower() in registry.BUILT_IN), None)
    if name := named or in_file.get("algorithm"):
        kind = registry.find(name)
        defaults = by_spaces(kind) if {"-h", "--help"} & set(arguments) else {}
        parser.add_options(f"hyperparameters of {name}", kind, defaults=defaults)
    typed = parser.values(arguments)
    typed.pop("config", None)
    for key, value in typed.items():
        if isinstance(value, dict) and isinstance(in_file.get(key), dict):
            typed[key] = in_file[key] | value
    if is_stored and typed.get("preset") not in (None, in_file.get("preset")):
        parser.error("A run's config.yaml sets every hyperparameter, so --preset would change none")
    values = in_file | typed
    if values.get("algorithm") is None or not (values.get("env") or values.get("dataset")):
        parser.error("Name an algorithm and an environment, as in `covey train ppo CartPole-v1`")
    if "callback" in values:
        parser.error("A callback can be given only in Python")
    return values


def _parse_resume(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("resume", "covey resume RUN [options]", summary)
    parser.add_argument("run", metavar="RUN", help="a run folder")
    replaceable = {name: each.help for name, each in noted(Config, Replaceable).items()}
    parser.add_changes("the run", Config, replaceable)
    parser.add_options(
        "this call only; none is inherited from earlier calls", Call, marked(Call, Mark.NEW_RUN)
    )
    parser.add_changes("a search", SearchOptions, {"trials": "the new total"})
    changing = dict.fromkeys(marked(Config, Mark.CHANGES), "from the present step on")
    parser.add_changes(
        "changes; a hyperparameter that is a number can change too", Config, changing
    )
    # The rest are taken in order to say why they cannot change.
    others = Config.model_fields.keys() - {*replaceable, *changing, "network"}
    others -= {*marked(Config, Mark.INTERNAL)}
    parser.add_changes("", Config, dict.fromkeys(others, argparse.SUPPRESS))
    words = {word.partition("=")[0] for word in arguments if word.startswith("--")}
    if words - {*parser.flags, "--help"}:  # the algorithm brings JAX, and perhaps the user's code
        for folder in filter(Path.is_dir, map(Path, arguments)):
            files = [
                *folder.glob("config.yaml"),
                *folder.glob("settings.yaml"),
                *folder.glob("seed-*/config.yaml"),
            ]
            if files:
                kind = registry.find(yaml_text.read_settings(files[0]).get("algorithm"))
                parser.add_options("hyperparameters", kind)
                break
    return parser.values(arguments)


def _parse_runs(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("runs", "covey runs [DIR]", summary)
    parser.add_argument("directory", nargs="?", metavar="DIR", help="by default runs")
    return parser.values(arguments)


def _parse_eval(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("eval", "covey eval RUN [options]", summary, _ENV_FORMS)
    parser.add_argument("policy", metavar="RUN", help="a run, a folder of seeds, or a controller")
    parser.add_options("evaluation", EvalSettings)
    return parser.values(arguments)


def _parse_diagnose(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("diagnose", "covey diagnose RUN [options]", summary)
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_options("the experiments", DiagnoseSettings)
    return parser.values(arguments)


def _parse_match(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("match", "covey match RUN RUN... [options]", summary, _ENV_FORMS)
    parser.add_argument("players", nargs="+", metavar="RUN", help="a run, random, or module:name")
    parser.add_options("the games", MatchSettings)
    return parser.values(arguments)


def _parse_play(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("play", "covey play RUN [--video FILE] [options]", summary, _ENV_FORMS)
    parser.add_argument("policy", metavar="RUN", help="a run folder")
    parser.add_options("playing", PlaySettings)
    return parser.values(arguments)


def _parse_record(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("record", "covey record RUN --out DIR [options]", summary, _ENV_FORMS)
    parser.add_argument("policy", metavar="RUN", help="a run folder")
    parser.add_options("recording", RecordSettings)
    return parser.values(arguments)


def _parse_import(summary: str, arguments: list[str]) -> dict[str, Any]:
    usage = "covey import FILE... --observation COLUMN... --action COLUMN... --reward COLUMN"
    parser = Parser("import", f"{usage} --out DIR [options]", summary)
    parser.add_argument("logs", nargs="+", metavar="FILE", help="with a row for each step")
    parser.add_options("the columns", ImportSettings)
    return parser.values(arguments)


def _parse_export(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("export", "covey export RUN [--onnx FILE] [--c FILE] [options]", summary)
    parser.add_argument("policy", metavar="RUN", help="a run folder")
    parser.add_options("the export", ExportSettings)
    return parser.values(arguments)


def _parse_report(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("report", "covey report RUN... [options]", summary)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run, a folder of runs or a search"
    )
    parser.add_options("the report", ReportSettings)
    return parser.values(arguments)


def _parse_inspect(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("inspect", "covey inspect ENV [options]", summary, _ENV_FORMS)
    parser.add_argument("env", metavar="ENV", help="see below")
    parser.add_options("the environment", InspectSettings)
    return parser.values(arguments)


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
    rows.append(
        (
            "read",
            f"{found.rows:,} rows: the steps, and {', '.join(unused) or 'no more'}",
        )
    )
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
        state = run["state"] + ", limits not met" * bool(
            run["unmet"] and run["state"] == "finished"
        )
        differing = ", ".join(brief(key, value) for key, value in run["settings"].items())
        rows.append(
            [
                run["run"],
                state,
                steps,
                score,
                run["algorithm"] or "",
                run["env"] or "",
                differing,
            ]
        )
    return Result(
        {"runs": json.loads(text(runs))},
        columns(rows) if runs else "There is no run in that folder.",
    )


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
    rows = {
        "environment": found["env"],
        **({"agents": ", ".join(found["agents"])} if "agents" in found else {}),
        **({"sides": " against ".join(map(", ".join, found["sides"]))} if "sides" in found else {}),
        "observations": found["observation_space"],
        **dict(row for each in found["fields"] for row in _field_rows(each)),
        "actions": found["action_space"],
        **(
            {"units": ", ".join(map("{0[0]} in {0[1]}".format, found["units"].items()))}
            if "units" in found
            else {}
        ),
        "action mask": found["action_mask"],
        "episode limit": str(found["max_episode_steps"] or "none declared"),
        "steps per second": f"{rate:,.{0 if rate >= 10 else 2}f} on one core",
        "random return": at_random.format(**found),
        "repeatable": {True: "yes", False: "no", None: "not tried"}[found["repeatable"]],
        "restored by": found["restore"],
        "algorithms": ", ".join(found["algorithms"]),
    }
    verdict = [f"Warning: {each}" for each in found["warnings"]] or ["No fault was found."]
    return Result(
        found,
        "\n\n".join(
            [table(rows.items()), *verdict, "{reason}. To train:\n  {recommended}".format(**found)]
        ),
    )


_Parse = Callable[[str, list[str]], dict[str, Any]]
_COMMANDS: dict[str, tuple[_Parse, _Execute]] = {
    "train": (_parse_train, lambda values: _trained(covey.train(**values))),
    "resume": (_parse_resume, lambda values: _trained(covey.resume(**values))),
    "tune": (
        functools.partial(_parse_train, command="tune"),
        lambda values: _trained(covey.tune(**values)),
    ),
    "runs": (_parse_runs, _runs),
    "eval": (
        _parse_eval,
        lambda values: judging.evaluated(covey.evaluate(**values), out=values.get("out")),
    ),
    "diagnose": (_parse_diagnose, lambda values: judging.diagnosed(covey.diagnose(**values))),
    "match": (
        _parse_match,
        lambda values: judging.matched(covey.match(*values.pop("players"), **values)),
    ),
    "play": (
        _parse_play,
        lambda values: judging.evaluated(covey.play(**values), video=values.get("video")),
    ),
    "record": (
        _parse_record,
        lambda values: judging.evaluated(covey.record(**values), out=values["out"]),
    ),
    "import": (_parse_import, _import),
    "export": (_parse_export, _export),
    "report": (_parse_report, _report),
    "inspect": (_parse_inspect, _inspect),
}
