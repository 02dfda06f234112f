"""A worker process's entry point, and its end of the pipes: standard input and output."""

import importlib
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from covey import shutdown
from covey.errors import CoveyError, user_code
from covey.processes.starting import importing_much
from covey.system.streams import lenient

MORE_TIME = b"+"  # begins a worker's request for so many seconds to close; no pickle does


def write(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8))
    stream.write(message)
    stream.flush()


def read(stream: IO[bytes]) -> bytes | None:
    """The next message, or None once the other end has hung up or gone."""
    size = int.from_bytes(stream.read(8))
    message = stream.read(size)
    return message if size and len(message) == size else None


SECONDS_TO_STOP = 4  # after a hang-up, beyond any that the worker asks for


class Channel:
    """Iterating gives the requests. Once the other end hangs up, the process has a few seconds."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._inbox, self._replies = queue.SimpleQueue[bytes | None](), replies
        self._sending, self.hung_up = threading.Lock(), threading.Event()
        self._busy_until = 0.0
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        while not self.hung_up.is_set() and (message := self._inbox.get()) is not None:
            yield pickle.loads(message)

    def receive(self) -> Any:
        for request in self:
            return request
        raise BrokenPipeError

    def send(self, reply: Any) -> None:
        self._write(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))

    def ask_for_time(self, seconds: float) -> None:
        """Keep both ends from giving up on this process for so long."""
        if self.hung_up.is_set():
            self._busy_until = time.monotonic() + seconds
            with suppress(BrokenPipeError):
                self._write(MORE_TIME + str(seconds).encode())

    def _write(self, message: bytes) -> None:
        try:
            with self._sending:
                write(self._replies, message)
        except OSError:  # Windows calls a dead pipe an invalid argument
            raise BrokenPipeError from None

    def _listen(self, requests: IO[bytes]) -> None:
        """Keep the pipe drained, so that the other end never blocks on it."""
        while (message := read(requests)) is not None:
            self._inbox.put(message)
        self.hung_up.set()
        self._inbox.put(None)
        self._busy_until = max(self._busy_until, time.monotonic())
        while time.monotonic() < self._busy_until + SECONDS_TO_STOP:
            time.sleep(0.1)
        os._exit(0)


def signal_main_thread(number: int) -> None:
    """Run its handler, and on POSIX wake it from a wait."""
    if sys.platform == "win32":
        interrupt_main(signal.Signals(number))
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def main() -> None:
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    # What an environment reads or prints must not touch the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = lenient(sys.stderr)
    shutdown.needs = channel.ask_for_time
    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            with user_code("A worker"):
                _serve(sys.argv[2], channel)
        except CoveyError as error:
            channel.send(error)
        finally:
            for child in multiprocessing.active_children():  # Python would wait for them
                child.kill()


def _serve(name: str, channel: Channel) -> None:
    # Imported once the channel listens, so that the learner need not wait, and before the user's
    # directories join the path, where a file of theirs could hide one of Python's.
    with importing_much():
        program = importlib.import_module(name)
    paths, sys.argv, check = channel.receive()
    sys.path[:0] = paths
    if check is not None:
        channel.send(pickle.loads(check)())
    program.serve(channel)
