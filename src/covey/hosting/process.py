"""A fresh interpreter that runs one of Covey's programs, and ends when its pipe closes."""

import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from covey.hosting import pipe
from covey.hosting.starting import interpreter

SECONDS_TO_CLOSE = 5


class Process:
    """Unlike one from `multiprocessing`, it never reruns the user's script."""

    def __init__(
        self,
        program: str,
        paths: Sequence[str] = (),
        environ: Mapping[str, str] = {},
        check: bytes | None = None,
    ) -> None:
        """`program` is a module with `serve(channel)`, and `paths` go before its `sys.path`.

        `check` is a pickled function to call first. What it returns is the first reply.
        """
        self._process = interpreter(program, environ)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.write(pickle.dumps((list(paths), check)))

    def write(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # `read` reports a dead process
            pipe.write(self._requests, message)

    def read(self) -> bytes | None:
        """The next reply, or None once the process has gone."""
        if (message := pipe.read(self._replies)) is None:
            self._replies.close()
        return message

    def listen(self, deliver: Callable[[bytes | None], None]) -> None:
        """Read in a thread, so that the process can go on while this one is busy."""

        def drain() -> None:
            for message in iter(self.read, None):
                deliver(message)
            deliver(None)

        threading.Thread(target=drain, daemon=True).start()

    def hang_up(self) -> None:
        with suppress(OSError):
            self._requests.close()

    def end(self, deadline: float | None = None) -> str:
        """Hang up, wait for it or kill it, and say how it ended."""
        self.hang_up()
        patience = SECONDS_TO_CLOSE if deadline is None else deadline - time.monotonic()
        try:
            status = self._process.wait(max(patience, 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            status = self._process.wait()
        return f"signal {-status}" if status < 0 else f"exit status {status}"
