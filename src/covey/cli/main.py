"""The entry point. It imports little, so that `covey --help` answers at once."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from covey import __version__, shutdown
from covey.errors import CoveyError, RunError, UsageError, suggestion
from covey.system import streams

COMMANDS = {
    "train": "train a policy in a new run folder",
    "resume": "continue a run, a folder of seeds or a search",
    "tune": "search for hyperparameters, and test the best against the defaults",
    "runs": "list the runs in a folder",
    "eval": "play episodes with a run's policy, and judge it against limits or a controller",
    "diagnose": "find out by experiments why a run does not learn",
    "match": "play games between runs, in both seats",
    "play": "watch a run's policy in a window, or film it",
    "record": "write episodes of a run's policy as a Minari dataset",
    "import": "write a plant's logs, from CSV, Parquet or spreadsheets, as a dataset",
    "export": "write a run's policy as an ONNX file, or as C",
    "report": "compare runs on a page, in a figure or in a table",
    "inspect": "check an environment, and show its spaces, speed and random return",
    "cluster": "start, join, show or stop a cluster of machines",
}
_EXAMPLES = """\
examples:
  covey inspect CartPole-v1
  covey train ppo CartPole-v1 --steps 1e5 --out runs/cartpole
  covey train ppo my_envs.py:MyEnv
  covey eval runs/cartpole

`covey COMMAND --help` lists a command's options."""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None:
        return _status(list(arguments))
    # This process is the command's own. An environment may parse sys.argv, and expects no flags.
    arguments, sys.argv[1:] = sys.argv[1:], []
    shutdown.is_command = True
    streams.make_lenient()
    # Python drops or garbles an interruption in parts of an import, and nothing needs saving yet.
    signal.signal(signal.SIGINT, _exit_at_once)
    try:
        return _status(arguments)
    finally:
        if children := sys.modules.get("covey.processes.children"):
            children.end_own()


def _exit_at_once(*_: object) -> None:
    os._exit(130)


def begin_work() -> None:
    """From here on, Ctrl-C lets the command tidy up."""
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _status(arguments: list[str]) -> int:
    try:
        _dispatch(arguments)
    except CoveyError as error:
        print(f"covey: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) or not isinstance(error, UsageError) else 2
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["cluster"]:  # it needs no JAX
        from covey.cli import cluster, output

        summary = COMMANDS["cluster"].capitalize() + "."
        begin_work()
        output.report(cluster.execute, cluster.parse(summary, arguments[1:]))
        return
    if arguments and arguments[0] in COMMANDS:
        from covey.processes.starting import head_start

        trains = arguments[0] in ("train", "resume") and "jax" not in sys.modules
        with head_start("covey.acting.worker") if trains else nullcontext():
            from covey.cli import commands, output

            execute, values = commands.parsed(arguments[0], COMMANDS[arguments[0]], arguments[1:])
            begin_work()
            output.report(execute, values)
        return
    if arguments and not arguments[0].startswith("-"):
        hint = suggestion(arguments[0], COMMANDS)
        raise UsageError(f"There is no command {arguments[0]}.{hint} See `covey --help`.")
    listing = "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="covey",
        usage="covey COMMAND [options]",
        description=f"Turn an environment into a trained policy.\n\ncommands:\n{listing}",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"covey {__version__}")
    parser.parse_args(arguments or ["--help"])
