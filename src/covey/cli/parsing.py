"""What each command takes, from its words to their values."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from covey.algorithms import registry
from covey.cli.defaults import by_spaces
from covey.cli.flags import Parser
from covey.options import Mark, Options, Replaceable, marked, noted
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
from covey.runs.settings import Call, Config, SearchOptions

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


class _Argument(NamedTuple):
    name: str
    metavar: str
    help: str
    nargs: Any = None  # as argparse has it


class _Plain(NamedTuple):
    """A command with one argument, and at most one group of options."""

    usage: str
    argument: _Argument
    title: str = ""
    options: type[Options] | None = None
    epilog: str = ""


_RUN = _Argument("run", "RUN", "a run folder")
_POLICY = _Argument("policy", "RUN", "a run folder")
_JUDGED = _Argument("policy", "RUN", "a run, a folder of seeds, or a controller")
_PLAYERS = _Argument("players", "RUN", "a run, random, or module:name", "+")
_RUNS = _Argument("runs", "RUN", "a run, a folder of runs or a search", "+")
_LOGS = _Argument("logs", "FILE", "with a row for each step", "+")
_ENV = _Argument("env", "ENV", "see below")
_COLUMNS = "--observation COLUMN... --action COLUMN... --reward COLUMN"
_PLAIN = {
    "runs": _Plain("[DIR]", _Argument("directory", "DIR", "by default runs", "?")),
    "eval": _Plain("RUN", _JUDGED, "evaluation", EvalSettings, _ENV_FORMS),
    "diagnose": _Plain("RUN", _RUN, "the experiments", DiagnoseSettings),
    "match": _Plain("RUN RUN...", _PLAYERS, "the games", MatchSettings, _ENV_FORMS),
    "play": _Plain("RUN [--video FILE]", _POLICY, "playing", PlaySettings, _ENV_FORMS),
    "record": _Plain("RUN --out DIR", _POLICY, "recording", RecordSettings, _ENV_FORMS),
    "import": _Plain(f"FILE... {_COLUMNS} --out DIR", _LOGS, "the columns", ImportSettings),
    "export": _Plain("RUN [--onnx FILE] [--c FILE]", _POLICY, "the export", ExportSettings),
    "report": _Plain("RUN...", _RUNS, "the report", ReportSettings),
    "inspect": _Plain("ENV", _ENV, "the environment", InspectSettings, _ENV_FORMS),
}


def parse(command: str, summary: str, arguments: list[str]) -> dict[str, Any]:
    if command in ("train", "tune"):
        return _parse_train(summary, arguments, command)
    if command == "resume":
        return _parse_resume(summary, arguments)
    form = _PLAIN[command]
    usage = f"covey {command} {form.usage}" + (" [options]" if form.options else "")
    parser, own = Parser(command, usage, summary, form.epilog), form.argument
    parser.add_argument(own.name, nargs=own.nargs, metavar=own.metavar, help=own.help)
    if form.options:
        parser.add_options(form.title, form.options)
    return parser.values(arguments)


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
