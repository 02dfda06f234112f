"""Ctrl-C and SIGTERM, held back until the run's state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Interruptions:
    """Within this context a signal takes effect only inside `allowed`, or when it comes twice."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._allowed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """For waits that change nothing, so that a slow simulator does not delay the stop."""
        self._allowed = True
        try:
            self._raise_if_received()
            yield
        finally:
            self._allowed = False

    def _handle(self, number: int, _frame: object) -> None:
        # Launchers often pass on a signal that their whole group got, so only Ctrl-C can insist.
        insists = self._received == number == signal.SIGINT
        self._received = number
        if self._allowed or insists:
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._received is not None:
            raise SystemExit(128 + self._received)
