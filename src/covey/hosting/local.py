"""A crew of processes on this machine."""

import pickle
import queue
import sys
import time
from collections.abc import Mapping
from typing import Any

from covey.errors import CoveyError
from covey.hosting.crew import Lost, Worker
from covey.hosting.packing import pack
from covey.hosting.process import SECONDS_TO_CLOSE, Process
from covey.hosting.starting import ONE_CPU_THREAD


class _Local(Process):
    node = ""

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
        process, message = self._inbox.get()
        while process not in self._processes:  # it was released
            process, message = self._inbox.get()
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
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        for process in self._processes:
            process.end(deadline)

    def _start(self) -> _Local:
        process = _Local(self._program, sys.path, self._environ)
        process.listen(lambda message: self._inbox.put((process, message)))
        process.write(self._setup)
        return process
