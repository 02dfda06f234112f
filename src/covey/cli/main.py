"""The entry point. It imports little, so that `covey --help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from covey import __version__
from covey.errors import CoveyError, UsageError, suggestion

COMMANDS = {
    "train": "train a policy in a new run folder",
    "resume": "continue a run from its latest checkpoint",
    "eval": "play episodes with a run's policy, and report their returns",
    "play": "watch a run's policy in a window, or film it",
    "export": "write a run's policy as an ONNX file",
    "report": "compare runs on one HTML page",
    "inspect": "show an environment's spaces, speed and random return",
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
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except CoveyError as error:
        print(f"covey: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["cluster"]:  # it needs no JAX
        from covey.cli import cluster, output

        summary = COMMANDS["cluster"].capitalize() + "."
        output.report(cluster.execute, cluster.parse(summary, arguments[1:]))
        return
    if arguments and arguments[0] in COMMANDS:
        from covey.hosting.starting import head_start

        trains = arguments[0] in ("train", "resume") and "jax" not in sys.modules
        with head_start("covey.acting.station") if trains else nullcontext():
            from covey.cli import commands

            commands.run(arguments[0], COMMANDS[arguments[0]], arguments[1:])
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
