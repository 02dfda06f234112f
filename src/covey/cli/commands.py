"""The commands. Each reads its flags, calls the library, and gives a result to print."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import covey
from covey.algorithms import registry
from covey.cli.defaults import by_spaces
from covey.cli.flags import Parser
from covey.cli.output import Result, table
from covey.processes.starting import importing_much
from covey.results.settings import (
    EvalSettings,
    ExportSettings,
    InspectSettings,
    PlaySettings,
    RecordSettings,
)
from covey.runs import yaml_text
from covey.runs.settings import CHANGEABLE, NEW_RUNS_ONLY, Call, Config

_ENV_FORMS = """\
ENV is one of:
  Hopper-v5                 a Gymnasium id
  my_package:MyEnv-v0       a module to import, and an id that it registers
  my_package.envs:make      a function or class that builds the environment
  envs.py:MyEnv             the same, in a file
  mpe2.simple_push_v3       a PettingZoo module"""


_Execute = Callable[[dict[str, Any]], Result]


def parsed(command: str, summary: str, arguments: list[str]) -> tuple[_Execute, dict[str, Any]]:
    """What carries a command out, with its imports done, and the values to call that with."""
    parse, execute = _COMMANDS[command]
    trains = command in ("train", "resume")
    with importing_much():  # finding the algorithm brings JAX
        is_new = "jax" not in sys.modules
        values = parse(f"{summary[0].upper()}{summary[1:]}.", arguments)
        importlib.import_module("covey.experiments.launch" if trains else "covey.runs.run")
    # Merely starting a GPU takes some of its memory, and fails if it is busy.
    if (
        is_new
        and (not trains or values.get("device") == "cpu")
        and "JAX_PLATFORMS" not in os.environ
    ):
        sys.modules["jax"].config.update("jax_platforms", "cpu")
    return execute, values


def _parse_train(summary: str, arguments: list[str]) -> dict[str, Any]:
    usage = "covey train ALGORITHM ENV [options]\n       covey train --config FILE.yaml [options]"
    epilog = (
        f"ALGORITHM is one of: {', '.join(registry.BUILT_IN)}."
        f" `covey train ALGORITHM --help` adds its hyperparameters.\n\n{_ENV_FORMS}"
    )
    parser = Parser("train", usage, summary, epilog)
    parser.add_argument("algorithm", nargs="?", metavar="ALGORITHM", help="see below")
    parser.add_argument("env", nargs="?", metavar="ENV", help="see below")
    parser.add_argument("--config", metavar="FILE", help="YAML with any options; flags override it")
    parser.add_options("the run", Config, skip=["algorithm", "env"])
    parser.add_options("this call only", Call)
    # Which other flags exist depends on the algorithm, so it is looked for first.
    early, _ = parser.parse_known_intermixed_args(
        [a for a in arguments if a not in ("-h", "--help")]
    )
    in_file, is_stored = {}, False
    if "config" in early:
        from covey.runs import migrations  # it brings JAX, which a plain --help does without

        in_file = migrations.settings(yaml_text.read_settings(Path(early.config)))
        is_stored = migrations.is_stored(in_file)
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
    if values.get("algorithm") is None or values.get("env") is None:
        parser.error("Name an algorithm and an environment, as in `covey train ppo CartPole-v1`")
    if "callback" in values:
        parser.error("A callback can be given only in Python")
    return values


def _parse_resume(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("resume", "covey resume RUN [options]", summary)
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_changes("the run", Config, CHANGEABLE)
    parser.add_options("this call only; none is inherited from earlier calls", Call, NEW_RUNS_ONLY)
    return parser.values(arguments)


def _parse_eval(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("eval", "covey eval RUN [options]", summary, _ENV_FORMS)
    parser.add_argument("policy", metavar="RUN", help="a run folder")
    parser.add_options("evaluation", EvalSettings)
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


def _parse_export(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("export", "covey export RUN --onnx FILE [options]", summary)
    parser.add_argument("policy", metavar="RUN", help="a run folder")
    parser.add_options("the export", ExportSettings)
    return parser.values(arguments)


def _parse_report(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("report", "covey report RUN... [--out FILE]", summary)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    advice = "a .html page, or a .png with only the curves (default: %(default)s)"
    parser.add_argument("--out", metavar="FILE", default="report.html", help=advice)
    return parser.values(arguments)


def _parse_inspect(summary: str, arguments: list[str]) -> dict[str, Any]:
    parser = Parser("inspect", "covey inspect ENV [options]", summary, _ENV_FORMS)
    parser.add_argument("env", metavar="ENV", help="see below")
    parser.add_options("the environment", InspectSettings)
    return parser.values(arguments)


def _trained(run: "covey.Run | covey.Runs") -> Result:
    data: dict[str, Any] = {"run": str(run.path)}
    if isinstance(run, covey.Runs):
        data["runs"] = [_trained(each).data for each in run]
        return Result(data | {"mean": run.mean, "interval": run.interval})
    return Result(data | {"steps": run.steps, "seconds": run.seconds, "return": run.eval_return})


def _evaluated(result: "covey.Evaluation", **paths: str | None) -> Result:
    returns = result.returns
    rows = {
        "episodes": str(len(returns)),
        "return": f"{result.mean:.6g} ± {result.std:.4g}",
        "range": f"{min(returns):.6g} to {max(returns):.6g}",
        "length": f"{sum(result.lengths) / len(returns):.6g}",
    } | {f"info/{key}": f"{value:.6g}" for key, value in result.info.items()}
    rows |= {f"return of {name}": f"{value:.6g}" for name, value in result.agents.items()}
    data = {key: value for key, value in vars(result).items() if key != "agents" or value}
    written = {name: path for name, path in paths.items() if path}
    return Result(data | written, table((rows | written).items()))


def _export(values: dict[str, Any]) -> Result:
    sides = covey.export(**values)
    rows = [
        (side[:-1], f"{port['name']}: {port['dtype']} [{shape}]")
        for side, ports in sides.items()
        for port in ports
        for shape in [", ".join(map(str, ["batch", *port["shape"]]))]
    ]
    return Result({"onnx": values["onnx"]} | sides, table([("wrote", values["onnx"]), *rows]))


def _report(values: dict[str, Any]) -> Result:
    groups = covey.report(*values["runs"], out=values["out"])
    lines = []
    for group in groups:
        count, (low, high) = len(group["runs"]), group["interval"] or (None, None)
        line = f"{group['label']} on {group['env']}, {count} run{'s' * (count > 1)}"
        line += "" if group["iqm"] is None else f": interquartile mean {group['iqm']:.5g}"
        lines.append(line + ("" if low is None else f", 95% interval {low:.5g} to {high:.5g}"))
    text = "\n".join([*lines, f"Wrote {values['out']}"])
    return Result({"out": values["out"], "groups": groups}, text)


def _inspect(values: dict[str, Any]) -> Result:
    from covey.results.inspection import inspect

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
        "observations": found["observation_space"],
        **{f"  {each['name']}": each["reading"] for each in found["fields"]},
        "actions": found["action_space"],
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
    "eval": (_parse_eval, lambda values: _evaluated(covey.evaluate(**values))),
    "play": (
        _parse_play,
        lambda values: _evaluated(covey.play(**values), video=values.get("video")),
    ),
    "record": (_parse_record, lambda values: _evaluated(covey.record(**values), out=values["out"])),
    "export": (_parse_export, _export),
    "report": (_parse_report, _report),
    "inspect": (_parse_inspect, _inspect),
}
