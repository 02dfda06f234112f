"""Several machines on one: network namespaces on a bridge, with no route to anywhere else.

The cluster's tests use this too. It needs Linux, root and iproute2.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

COVEY = [sys.executable, "-m", "covey"]
SUBNET = "10.77.0."


def ip(line: str) -> str:
    return subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True).stdout


def obstacle() -> str | None:
    """Why no lab can be made here."""
    try:
        ip(f"netns add covey-{os.getpid()}")
        ip(f"netns delete covey-{os.getpid()}")
    except (OSError, subprocess.CalledProcessError) as error:
        return f"network namespaces cannot be made: {getattr(error, 'stderr', error)}".strip()
    return None


class Machine:
    """With a home and a temporary directory of its own."""

    def __init__(self, lab: "Lab", number: int, hidden: Path | None) -> None:
        self.name, self.ip = f"{lab.name}-{number}", f"{SUBNET}{number}"
        self.home, self._hidden = lab.directory / str(number), hidden
        self.token = self.home / ".ray/auth_token"
        self.token.parent.mkdir(parents=True)
        kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environ = kept | {"HOME": str(self.home), "TMPDIR": str(self.home)}
        ip(f"netns add {self.name}")
        ip(f"-n {lab.name} link add port{number} type veth peer eth0 netns {self.name}")
        ip(f"-n {lab.name} link set port{number} master bridge0 up")
        ip(f"-n {self.name} address add {self.ip}/24 dev eth0")
        ip(f"-n {self.name} link set lo up")
        ip(f"-n {self.name} link set eth0 up")
        self._unplug = f"-n {lab.name} link set port{number} down"

    def start(self, command: Sequence[Any], cwd: Path | None = None) -> subprocess.Popen[str]:
        hide = f"mount -t tmpfs none {shlex.quote(str(self._hidden))} && " if self._hidden else ""
        inside = ["ip", "netns", "exec", self.name, "sh", "-c", f'{hide}exec "$@"', "-"]
        return subprocess.Popen(
            [*inside, *map(str, command)],
            cwd=cwd or self.home,
            env=self.environ,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def begin(self, line: str, cwd: Path | None = None) -> subprocess.Popen[str]:
        return self.start([*COVEY, *shlex.split(line), "--json"], cwd)

    def covey(self, line: str, cwd: Path | None = None) -> dict[str, Any]:
        return finished(self.begin(line, cwd))

    def pids(self) -> list[int]:
        return [int(pid) for pid in ip(f"netns pids {self.name}").split()]

    def signal(self, number: int = signal.SIGKILL) -> None:
        """To every process on it. A stop comes first, so that none sees another go."""
        pids = self.pids()
        for pid, each in [(pid, each) for each in (signal.SIGSTOP, number) for pid in pids]:
            with suppress(ProcessLookupError):
                os.kill(pid, each)

    def unplug(self) -> None:
        ip(self._unplug)


class Lab:
    def __init__(self, directory: Path) -> None:
        self.directory, self.name = directory, directory.name
        self.machines: list[Machine] = []
        ip(f"netns add {self.name}")
        ip(f"-n {self.name} link add bridge0 up type bridge")

    def machine(self, hidden: Path | None = None) -> Machine:
        """A new one that cannot see the folder `hidden`. It gets the first machine's token."""
        self.machines.append(new := Machine(self, len(self.machines) + 1, hidden))
        if self.machines[0].token.exists():
            shutil.copy(self.machines[0].token, new.token)
        return new

    def close(self) -> None:
        for machine in self.machines:
            while machine.pids():
                machine.signal()
            ip(f"netns delete {machine.name}")
        ip(f"netns delete {self.name}")


@contextmanager
def opened() -> Iterator[Lab]:
    # Not under TMPDIR, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="lab", dir="/tmp") as directory:
        lab = Lab(Path(directory))
        try:
            yield lab
        finally:
            lab.close()


def finished(process: subprocess.Popen[str]) -> dict[str, Any]:
    """A command's JSON, with what it said on standard error."""
    out, err = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args!r} ended with {process.returncode}:\n{err}")
    return json.loads(out) | {"stderr": err}
