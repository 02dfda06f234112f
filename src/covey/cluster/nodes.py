"""Starting and stopping Ray's nodes on this machine. `ray stop` would end other people's too."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from covey.cluster import switches
from covey.cluster.head import Head
from covey.errors import RunError, UsageError

_PREFIX, _RECORD = "covey-", "node.json"
_LONGEST_HOME = 20  # characters; Ray's sockets lie deep within, and their paths may have only 103
_SECONDS_TO_START, _SECONDS_TO_STOP = 60, 5


class Node(NamedTuple):
    address: str  # of its cluster's head
    logs: str  # a directory of its own
    pid: int
    born: float  # orders the nodes
    network: str

    @property
    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # A later process may have the id. Its time of birth would move with the clock.
            is_ours = f"--temp-dir={self.logs}" in process.cmdline()
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def stop(self, seconds: float = _SECONDS_TO_STOP) -> None:
        if process := self.process:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            deadline = time.monotonic() + seconds
            while self.process and time.monotonic() < deadline:
                time.sleep(0.05)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        Path(self.logs, _RECORD).unlink(missing_ok=True)


def start(host: str | None, port: int, cpus: int) -> Node:
    """A new cluster's head."""
    host = host or _own_address()
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        ours = any(node.address == f"{host}:{port}" for node in running())
        raise UsageError(
            f"A cluster already runs at {host}:{port}. `covey cluster stop` ends it."
            if ours
            else f"Cannot listen at {host}:{port}: {os.strerror(error.errno or 0)}."
            " Choose another --port or --host."
        ) from None
    switches.make_token()
    flags = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    if importlib.util.find_spec("grpc"):  # only then does Ray serve clients, or accept the flag
        with socket.create_server((host, 0)) as spare:  # or two heads would both want 10001
            flags.append(f"--ray-client-server-port={spare.getsockname()[1]}")
    return _recorded(ready(launch(f"{host}:{port}", host, cpus, flags)))


def join(address: str, cpus: int) -> Node:
    head = Head(address)
    return _recorded(ready(launch(head.address, head.own_ip, cpus, [f"--address={head.address}"])))


def running() -> list[Node]:
    """Those that this user's `start` and `join` began here, oldest first."""
    return sorted(_records(), key=lambda node: node.born)


def launch(address: str, own_ip: str, cpus: int, flags: Sequence[str]) -> Node:
    environ = os.environ | switches.for_ray()
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_homes()[0]))
    if "--head" in flags:
        environ |= switches.for_head(directory)
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
    command += [f"--node-ip-address={own_ip}", f"--num-cpus={cpus}", f"--temp-dir={directory}"]
    with (directory / "node.log").open("wb") as log:
        process = psutil.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=directory,
            env=environ,
            start_new_session=True,
        )
    node = Node(address, str(directory), process.pid, time.time(), _network())
    while process.poll() is None and node.process is None:  # its command line shows a moment late
        time.sleep(0.01)
    return node


def ready(node: Node, abandoned: Callable[[], bool] = bool) -> Node:
    """Wait until it has joined its cluster, or else stop it."""
    deadline = time.monotonic() + _SECONDS_TO_START
    try:
        while not Path(node.logs, "ray_current_cluster").exists():
            if abandoned():
                node.stop(seconds=0)
            if node.process is None or time.monotonic() > deadline:
                ending = Path(node.logs, "node.log").read_text(errors="replace").splitlines()[-5:]
                lines = [f"Ray did not start. Its logs are in {node.logs}, and end with:", *ending]
                raise RunError("\n  ".join(lines))
            time.sleep(0.05)
    except BaseException:
        node.stop()
        raise
    return node


def _recorded(node: Node) -> Node:
    Path(node.logs, _RECORD).write_text(json.dumps(node._asdict()))
    return node


def _records() -> Iterator[Node]:
    for directory in {path for home in _homes() for path in Path(home).glob(f"{_PREFIX}*")}:
        with suppress(OSError):
            if sys.platform == "win32" or directory.lstat().st_uid == os.getuid():
                node = Node(**json.loads((directory / _RECORD).read_text()))
                if node.network == _network() and node.process:
                    yield node


def _homes() -> list[str]:
    """Where a new node's directory goes, and then where else an older one's may be."""
    usual = tempfile.gettempdir()
    if chosen := os.environ.get("RAY_TMPDIR"):
        return [chosen, usual]
    return ["/tmp", usual] if len(usual) > _LONGEST_HOME and sys.platform != "win32" else [usual]


def _network() -> str:
    """Containers may share a machine's files, yet each is a machine of its own to a cluster."""
    return str(Path("/proc/self/ns/net").readlink()) if sys.platform == "linux" else ""


def _own_address() -> str:
    """The first interface's that is up. Ray would look up the route to a public address."""
    up = {name for name, facts in psutil.net_if_stats().items() if facts.isup}
    addresses = (
        each.address
        for name, listed in psutil.net_if_addrs().items()
        for each in listed
        if name in up and each.family == socket.AF_INET and not each.address.startswith("127.")
    )
    return next(addresses, "127.0.0.1")
