"""The Ray actor that holds one CPU of a node, and runs an ordinary worker process on it.

This module travels by value and imports Covey late, so that it can report a node that lacks it.
"""

import importlib.metadata
import socket
from collections.abc import Sequence
from pathlib import Path


class Host:
    """A method that gives text instead of bytes says how the worker ended."""

    def describe(self, packages: Sequence[str]) -> tuple[str, dict[str, str | None]]:
        """The node's name, and its version of each package."""
        import ray

        found = {name: [*importlib.metadata.distributions(name=name)] for name in packages}
        versions = {name: each[0].version if each else None for name, each in found.items()}
        return f"{ray.util.get_node_ip_address()} ({socket.gethostname()})", versions

    def start(
        self, program: str, paths: Sequence[str], argv: Sequence[str], check: bytes, setup: bytes
    ) -> bytes | str:
        import ray

        from covey.processes.pool import Process
        from covey.processes.starting import ONE_CPU_THREAD, SHARING_A_GPU

        whole = [str(Path(path).absolute()) for path in paths]
        environ = SHARING_A_GPU if ray.get_gpu_ids() else ONE_CPU_THREAD  # Ray hides the others
        self._process = Process(program, whole, environ, check, argv)
        return self.exchange(setup)

    def exchange(self, request: bytes, parcel: bytes | None = None) -> bytes | str:
        if parcel is not None:
            self._process.write(parcel)
        self._process.write(request)
        return self._process.read() or self._process.end()
