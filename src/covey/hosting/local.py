"""A crew of processes on this machine."""

import pickle
import queue
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from covey.errors import CoveyError
from covey.hosting.crew import Lost, Worker
from covey.hosting.packing import pack
from covey.hosting.process import Process
from covey.hosting.starting import ONE_CPU_THREAD


class _Local(Process):
    node = ""

    def __init__(
        self, program: str, environ: Mapping[str, str], put: Callable[[Any], None]
    ) -> None:
        super().__init__(
            program, sys.path, environ, argv=sys.argv, deliver=lambda reply: put((self, reply))
        )

    def send(self, request: Any) -> None:
        self.write(pack(request))


class Processes:
    """So many workers, each sent `setup` first. One that dies is replaced at once."""

    def __init__(
        self, program: str, setup: object, count: int, environ: Mapping[str, str] = ONE_CPU_THREAD
    ) -> None:
        self._program, self._setup, self._environ = program, pack(setup), environ
        self._inbox = queue.SimpleQueue[tuple[_Local, bytes | None]]()
        self._processes = [self._start() for _ in range(count)]

    @property
    def workers(self) -> list[Worker]:
        return list(self._processes)

    def receive(self) -> tuple[Worker, Any]:
        process, message = None, None
        while process not in self._processes:  # one that was released may still report
            with suppress(queue.Empty):  # on Windows, Ctrl-C cannot end a wait
                process, message = self._inbox.get(timeout=0.2)
        assert process is not None
        if message is None:
            self._processes[self._processes.index(process)] = self._start()
            return process, Lost(process.end())
        reply = pickle.loads(message)
        if isinstance(reply, CoveyError):
            raise reply
        return process, reply

    def release(self, worker: Worker) -> None:
        """End an idle worker for good."""
        assert isinstance(worker, _Local)
        self._processes.remove(worker)
        worker.end()

    def close(self) -> None:
        for process in self._processes:
            process.hang_up()
        for process in self._processes:
            process.end()

    def _start(self) -> _Local:
        process = _Local(self._program, self._environ, self._inbox.put)
        process.write(self._setup)
        return process
