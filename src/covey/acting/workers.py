"""The places where a station can run: inline, or in a local process."""

import os
import pickle
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import cloudpickle

from covey.acting import pipe
from covey.acting.station import Assignment, Reply, Request, Station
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


class WorkerLost(Exception):
    """The worker is gone, with whatever it had not yet sent."""


class Worker(Protocol):
    def send(self, request: Request) -> None:
        """Queue a request without waiting for it."""

    def receive(self) -> Reply:
        """Wait for the reply to the oldest request that has had none."""

    def close(self) -> None: ...


class InlineWorker:
    def __init__(self, assignment: Assignment) -> None:
        self._station = Station(assignment)
        self._requests: deque[Request] = deque()

    def send(self, request: Request) -> None:
        self._requests.append(request)

    def receive(self) -> Reply:
        return self._station.answer(self._requests.popleft())

    def close(self) -> None:
        self._station.close()


class ProcessWorker:
    """A fresh interpreter. Unlike one from `multiprocessing`, it never reruns the user's script."""

    def __init__(self, assignment: Assignment) -> None:
        packed = pack(assignment)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_CPU_THREAD,
            process_group=0,  # Ctrl-C is the learner's to handle
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._write(pickle.dumps(sys.path))
        self._write(packed)

    def send(self, request: Request) -> None:
        self._write(cloudpickle.dumps(request))

    def receive(self) -> Reply:
        message = pipe.read(self._replies)
        if message is None:
            status = self._process.wait()
            raise WorkerLost(f"signal {-status}" if status < 0 else f"exit status {status}")
        reply = pickle.loads(message)
        if isinstance(reply, CoveyError):
            raise reply
        return reply

    def close(self) -> None:
        for stream in (self._requests, self._replies):
            with suppress(OSError):
                stream.close()
        try:
            self._process.wait(_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _write(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # `receive` reports a dead worker
            pipe.write(self._requests, message)


def pack(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            "The environment, a wrapper or the reward function cannot be sent to a worker:"
            f" {error}. Make that object inside the function, or use one process with workers=0."
        ) from None
