"""`covey cluster`: start, join, show and stop the nodes of a cluster."""

import argparse
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from covey.cli.flags import Parser
from covey.cli.output import Result, table
from covey.cluster import nodes, switches
from covey.cluster.head import PORT, Head
from covey.errors import UsageError, suggestion
from covey.options import Metavar, Options, Whole
from covey.processes.starting import cpus


class _Join(Options):
    cpus: Annotated[
        Annotated[Whole, Field(ge=0, le=16_384)] | None,
        Field(description="how many workers this machine offers; by default one per CPU"),
    ] = None

    @property
    def offered(self) -> int:
        return cpus() if self.cpus is None else self.cpus


class _Start(_Join):
    port: Annotated[Whole, Field(ge=1024, le=65_535, description="where the head listens")] = PORT
    host: Annotated[
        str | None,
        Field(description="this machine's IP address for the others; by default its first"),
        Metavar("IP"),
    ] = None


def parse(summary: str, arguments: list[str]) -> dict[str, Any]:
    action, *rest = arguments or ["--help"]
    if action not in _ACTIONS:
        if not action.startswith("-"):
            hint = suggestion(action, _ACTIONS)
            raise UsageError(f"There is no command cluster {action}.{hint}")
        listing = "\n".join(f"  {name:7} {each.__doc__}" for name, each in _ACTIONS.items())
        usage = "covey cluster start | join ADDRESS | status [ADDRESS] | stop"
        Parser("cluster", usage, f"{summary}\n\n{listing}").values(arguments or ["--help"])
        raise UsageError(f"Name a command first: {usage}")
    address = {"join": " ADDRESS", "status": " [ADDRESS]"}.get(action, "")
    usage = f"covey cluster {action}{address} [options]"
    parser = Parser(f"cluster {action}", usage, _ACTIONS[action].__doc__ or "")
    if address:
        nargs = argparse.OPTIONAL if action == "status" else None
        parser.add_argument("address", nargs=nargs, metavar="ADDRESS", help="the head's HOST:PORT")
    if kind := {"start": _Start, "join": _Join}.get(action):
        parser.add_options("this machine", kind)
    return parser.values(rest) | {"action": action}


def execute(values: dict[str, Any]) -> Result:
    return _ACTIONS[values.pop("action")](**values)


def _start(**values: Any) -> Result:
    """Make this machine the head of a new cluster."""
    options = _Start(**values)
    node = nodes.start(options.host, options.port, options.offered)
    join, token = f"covey cluster join {node.address}", switches.token_file()
    access = f"Every machine needs its token: copy {token} to ~/.ray/auth_token there."
    if not switches.uses_token():
        access = (
            "It has no token, as RAY_AUTH_MODE is disabled: whoever reaches it can run any code."
        )
    elif token is None:
        access = "Every machine needs its token: set the same RAY_AUTH_TOKEN there."
    lines = [
        f"Started a cluster at {node.address} with {options.offered} CPUs.",
        f"Its logs are in {node.logs}",
        access,
        f"To add a machine, run this on it:\n  {join}",
        f"To train, from any machine:\n  covey train ALGORITHM ENV --cluster {node.address}",
    ]
    data = {"address": node.address, "cpus": options.offered, "logs": node.logs, "join": join}
    return Result(data, "\n".join(lines))


def _join(address: str, **values: Any) -> Result:
    """Offer this machine's CPUs to a cluster."""
    offered = _Join(**values).offered
    node = nodes.join(address, offered)
    text = f"Joined the cluster at {node.address} with {offered} CPUs.\nIts logs are in {node.logs}"
    return Result({"address": node.address, "cpus": offered, "logs": node.logs}, text)


def _status(address: str | None = None) -> Result:
    """Show the nodes, their CPUs, and what runs on them."""
    here = nodes.running()
    if address is None and not here:
        raise UsageError(
            "Covey runs no node on this machine. Name a cluster: covey cluster status ADDRESS"
        )
    found = Head(address or here[-1].address).status()
    found["logs"] = [node.logs for node in here if node.address == found["address"]]

    def workers(labels: dict[str, int]) -> str:
        return ", ".join(f"{count} × {label}" for label, count in labels.items())

    rows = [("cluster", f"{found['address']}, {found['free_cpus']} of {found['cpus']} CPUs free")]
    for node in found["nodes"]:
        facts = "{address} ({host}), {free_cpus} of {cpus} CPUs free".format(**node)
        rows.append((node["role"], "; ".join(filter(None, [facts, workers(node["running"])]))))
    rows += [("waiting", workers(found["waiting"]))] * bool(found["waiting"])
    return Result(found, table([*rows, *(("logs here", logs) for logs in found["logs"])]))


def _stop() -> Result:
    """End the nodes that Covey started on this machine."""
    stopped = nodes.running()[::-1]
    for node in stopped:
        node.stop()
    lines = [f"Left the cluster at {node.address}. The logs are in {node.logs}" for node in stopped]
    data = {"stopped": [{"address": node.address, "logs": node.logs} for node in stopped]}
    return Result(data, "\n".join(lines) or "Covey runs no node on this machine.")


_ACTIONS: dict[str, Callable[..., Result]] = {
    "start": _start,
    "join": _join,
    "status": _status,
    "stop": _stop,
}
