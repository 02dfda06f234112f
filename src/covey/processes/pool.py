"""Pools of worker processes, as the learner sees them."""

import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from covey import shutdown
from covey.errors import CoveyError
from covey.processes import channel, children
from covey.processes.channel import SECONDS_TO_STOP
from covey.processes.packing import Parcel, pack
from covey.processes.starting import ONE_CPU_THREAD, interpreter

MAX_LOSSES = 3  # of workers, on one piece of work


class Lost(NamedTuple):
    """A worker is gone, with whatever it had not yet sent."""

    cause: str
    crashed: bool = True  # its work may be the cause; otherwise its machine went away


class Joined:
    """The pool has more workers than before."""


class Worker(Protocol):
    node: str  # its machine; empty for this one

    def send(self, request: Any, parcel: Parcel | None = None) -> None:
        """Queue a request without waiting for it, after any parcel."""


class WorkerPool(Protocol):
    @property
    def workers(self) -> list[Worker]:
        """Those that are alive now. One that is lost is replaced as soon as may be."""

    def receive(self) -> tuple[Worker, Any]:
        """Wait for `Lost`, `Joined`, or a worker's reply to its oldest request that has none."""

    def close(self) -> None: ...


_PATIENCE = SECONDS_TO_STOP + 2  # it ends itself by then, unless it is stuck in compiled code


class Process:
    """Unlike one from `multiprocessing`, it never reruns the user's script."""

    def __init__(
        self,
        program: str,
        paths: Sequence[str] = (),
        environ: Mapping[str, str] = {},
        check: bytes | None = None,
        argv: Sequence[str] = ("covey",),
        deliver: Callable[[bytes | None], None] | None = None,
    ) -> None:
        """`program` is a module with `serve(channel)`, and `paths` go before its `sys.path`.

        `check` is a pickled function to call first. What it returns is the first reply. Replies
        wait for `read`, unless another thread is to `deliver` them. None follows the last.
        """
        self._process, self._mark = interpreter(program, environ)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._inbox, self._gone = queue.SimpleQueue[bytes | None](), threading.Event()
        self._deliver, self._busy_until = deliver or self._inbox.put, 0.0
        children.tell_guardian("worker", self._process.pid)
        for job in (self._drain, self._bury):
            threading.Thread(target=job, daemon=True).start()
        self.write(pickle.dumps((list(paths), list(argv), check)))

    def write(self, message: bytes) -> None:
        with suppress(OSError):  # the last reply reports a dead process
            channel.write(self._requests, message)

    def read(self) -> bytes | None:
        """The next reply, or None once the process has gone."""
        if (message := self._inbox.get()) is None:
            self._inbox.put(None)
        return message

    def hang_up(self) -> None:
        """By a message, since a forked child of this process may hold the pipe open."""
        if not self._requests.closed:
            self._busy_until = time.monotonic()
            self.write(b"")
            with suppress(OSError):
                self._requests.close()

    def end(self) -> str:
        """Hang up, wait for it or kill it, and say how it ended. Its children end with it."""
        self.hang_up()
        while not self._gone.wait(0.1):
            if time.monotonic() > self._busy_until + _PATIENCE:
                self._process.kill()
        status = self._process.returncode
        return f"signal {-status}" if status < 0 else f"exit status {status}"

    def _drain(self) -> None:
        """Read in a thread, so that the process can go on while this one is busy."""
        with self._replies:
            while (message := channel.read(self._replies)) is not None:
                if message.startswith(channel.MORE_TIME):
                    self._busy_until = time.monotonic() + float(message)
                    shutdown.needs(float(message) + _PATIENCE)
                else:
                    self._deliver(message)
        self._gone.wait()  # a successor may need the ports that its children hold
        self._deliver(None)

    def _bury(self) -> None:
        """Its forked children hold its pipes open, so its death shows there only after this."""
        self._process.wait()
        try:
            children.end(self._mark, [self._process.pid])
            children.tell_guardian("gone", self._process.pid)
        finally:
            self._gone.set()


class _Local(Process):
    node = ""

    def __init__(
        self, program: str, environ: Mapping[str, str], put: Callable[[Any], None]
    ) -> None:
        super().__init__(
            program, sys.path, environ, argv=sys.argv, deliver=lambda reply: put((self, reply))
        )

    def send(self, request: Any, parcel: Parcel | None = None) -> None:
        if parcel is not None:
            self.write(parcel.content)
        self.write(pack(request))


class LocalPool:
    """So many workers, each sent `setup` first. One that dies is replaced at once."""

    def __init__(
        self,
        program: str,
        setup: object,
        count: int,
        environs: Sequence[Mapping[str, str]] = (ONE_CPU_THREAD,),
    ) -> None:
        """They take those sets of variables in turn."""
        self._program, self._setup = program, pack(setup)
        self._inbox = queue.SimpleQueue[tuple[_Local, bytes | None]]()
        self._processes = dict[_Local, Mapping[str, str]]()
        for number in range(count):
            self._start(environs[number % len(environs)])

    @property
    def workers(self) -> list[Worker]:
        return list(self._processes)

    @property
    def has_news(self) -> bool:
        """Whether `receive` would answer at once."""
        return not self._inbox.empty()

    def receive(self) -> tuple[Worker, Any]:
        process, message = None, None
        while process not in self._processes:  # one that was released may still report
            with suppress(queue.Empty):  # on Windows, Ctrl-C cannot end a wait
                process, message = self._inbox.get(timeout=0.2)
        assert process is not None
        if message is None:
            self._start(self._processes.pop(process))
            return process, Lost(process.end())
        reply = pickle.loads(message)
        if isinstance(reply, CoveyError):
            raise reply
        return process, reply

    def release(self, worker: Worker) -> None:
        """End an idle worker for good."""
        assert isinstance(worker, _Local)
        del self._processes[worker]
        worker.end()

    def close(self) -> None:
        for process in self._processes:
            process.hang_up()
        for process in self._processes:
            process.end()

    def _start(self, environ: Mapping[str, str]) -> None:
        process = _Local(self._program, environ, self._inbox.put)
        self._processes[process] = environ
        process.write(self._setup)
