"""Ctrl-C, SIGTERM and SIGHUP, held back until the run's state is whole."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from covey import shutdown
from covey.shutdown import Terminated

_SECONDS_TO_INSIST = 1  # a Ctrl-C sooner after the first is a bounce, or a launcher's copy of it

_active: list["Interruptions"] = []


class Interruptions:
    """Within this context a signal takes effect only inside `allowed`, or at a second Ctrl-C."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._received_at = 0.0
        self._allowed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform == "win32":
                numbers.append(signal.SIGBREAK)
            elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
            _active.append(self)
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        if self in _active:
            _active.remove(self)
            if kind is Terminated and self._received and shutdown.is_command:
                self._previous[self._received] = signal.SIG_IGN  # a launcher's copy may follow
            for number, handler in self._previous.items():
                signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """For waits that change nothing, so that a slow simulator does not delay the stop."""
        self._allowed = True
        try:
            self._raise_if_received()
            yield
        except Exception:
            self._raise_if_received()  # an import or a simulator made its own error of the signal
            raise
        finally:
            self._allowed = False

    def _handle(self, number: int, _frame: object) -> None:
        # Launchers often pass on a signal that their whole group got, so only Ctrl-C can insist.
        now, is_first = time.monotonic(), self._received is None
        insists = self._received == number == signal.SIGINT
        if is_first:
            self._received, self._received_at = number, now
        is_late = now - self._received_at > _SECONDS_TO_INSIST
        if (self._allowed and (is_first or is_late)) or (insists and is_late):
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._received is not None:
            raise Terminated(128 + self._received)


def _after_fork() -> None:
    """An environment's child must not hold back the SIGTERM with which its `close` ends it."""
    for interruptions in _active[::-1]:
        interruptions.__exit__()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
