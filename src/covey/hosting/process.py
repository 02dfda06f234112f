"""A fresh interpreter that runs one of Covey's programs, and ends when it is hung up on."""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from covey import shutdown
from covey.hosting import children, pipe
from covey.hosting.channel import SECONDS_TO_STOP
from covey.hosting.starting import interpreter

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
            pipe.write(self._requests, message)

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
            while (message := pipe.read(self._replies)) is not None:
                if message.startswith(pipe.MORE_TIME):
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
