"""The places where a station can run: inline, or in local processes."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import cloudpickle

from covey.acting import pipe
from covey.acting.actor import Plan
from covey.acting.station import Reply, Request, Station
from covey.errors import CoveyError, UsageError

_ONE_CPU_THREAD = {
    "JAX_PLATFORMS": "cpu",
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); import covey.acting.worker_main as w; w.main()"
)
_SECONDS_TO_CLOSE = 5


class Lost(NamedTuple):
    """A worker is gone, with whatever it had not yet sent."""

    cause: str


class Worker(Protocol):
    def send(self, request: Request) -> None:
        """Queue a request without waiting for it."""


class Crew(Protocol):
    @property
    def workers(self) -> list[Worker]:
        """Those that are alive now."""

    def receive(self) -> tuple[Worker, Reply | Lost]:
        """Wait for any worker's reply to its oldest request that has had none."""

    def close(self) -> None: ...


class Inline:
    """A crew whose one worker is this thread. It works only while it is waited for."""

    def __init__(self, plan: Plan) -> None:
        self._station, self._requests = Station(plan), deque[Request]()
        self.workers: list[Worker] = [self]

    def send(self, request: Request) -> None:
        self._requests.append(request)

    def receive(self) -> tuple[Worker, Reply | Lost]:
        return self, self._station.answer(self._requests.popleft())

    def close(self) -> None:
        self._station.close()


_Inbox = queue.SimpleQueue[tuple["_Process", bytes | None]]


class Processes:
    """So many local workers. One that dies is replaced at once."""

    def __init__(self, plan: Plan, count: int) -> None:
        self._plan, self._inbox = pack(plan), _Inbox()
        self._processes = [_Process(self._plan, self._inbox) for _ in range(count)]

    @property
    def workers(self) -> list[Worker]:
        return list(self._processes)

    def receive(self) -> tuple[Worker, Reply | Lost]:
        process, message = self._inbox.get()
        if message is None:
            process.hang_up()
            status = process.end(time.monotonic() + _SECONDS_TO_CLOSE)
            self._processes[self._processes.index(process)] = _Process(self._plan, self._inbox)
            return process, Lost(f"signal {-status}" if status < 0 else f"exit status {status}")
        reply = pickle.loads(message)
        if isinstance(reply, CoveyError):
            raise reply
        return process, reply

    def close(self) -> None:
        for process in self._processes:
            process.hang_up()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process in self._processes:
            process.end(deadline)


class _Process:
    """A fresh interpreter. Unlike one from `multiprocessing`, it never reruns the user's script."""

    def __init__(self, plan: bytes, inbox: _Inbox) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_CPU_THREAD,
            process_group=0,  # Ctrl-C is the learner's to handle
        )
        assert self._process.stdin is not None
        self._requests = self._process.stdin
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()
        self._write(pickle.dumps(sys.path))
        self._write(plan)

    def send(self, request: Request) -> None:
        self._write(cloudpickle.dumps(request))

    def hang_up(self) -> None:
        with suppress(OSError):
            self._requests.close()

    def end(self, deadline: float) -> int:
        try:
            return self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _listen(self, inbox: _Inbox) -> None:
        """Keep the pipe drained, so that the worker can go on while the learner is busy."""
        assert self._process.stdout is not None
        with self._process.stdout as replies:
            while (message := pipe.read(replies)) is not None:
                inbox.put((self, message))
        inbox.put((self, None))

    def _write(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # `_listen` reports a dead worker
            pipe.write(self._requests, message)


def pack(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            "The environment, a wrapper or the reward function cannot be sent to a worker:"
            f" {error}. Make that object inside the function, or use one process with workers=0."
        ) from None
