"""Time limits on an environment's calls: `--env-timeout`, and the one on `close`."""

import faulthandler
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from covey import shutdown

SECONDS_TO_CLOSE = 20
_SECONDS_AFTER_A_HANG = 3  # the other copies will most likely hang too

_fatal = False
_close_hung = False


def make_fatal() -> None:
    """For a worker: `--env-timeout` shows where the environment is, and ends the process.

    That needs no Python code to run, so it works on compiled code that never returns.
    """
    global _fatal
    _fatal = True
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)


def is_hang(cause: str) -> bool:
    """Whether a worker that ended like this was ended by the alarm."""
    return sys.platform != "win32" and cause.split()[:2] == ["signal", str(signal.SIGALRM.value)]


def can_interrupt() -> bool:
    """Whether a call in this thread can be cut short without ending the process."""
    return sys.platform != "win32" and threading.current_thread() is threading.main_thread()


def limit(seconds: float | None) -> AbstractContextManager[None]:
    if seconds is None:
        return nullcontext()
    return _ending(seconds) if _fatal else _raising(seconds, " of --env-timeout")


@contextmanager
def closing(timeout: float | None) -> Iterator[None]:
    global _close_hung
    seconds = _SECONDS_AFTER_A_HANG if _close_hung else max(timeout or 0, SECONDS_TO_CLOSE)
    shutdown.needs(seconds)
    try:
        with _raising(seconds, " that a close may take, which --env-timeout can raise"):
            yield
    except TimeoutError:
        _close_hung = True
        raise
    _close_hung = False


@contextmanager
def _ending(seconds: float) -> Iterator[None]:
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _raising(seconds: float, which: str) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TimeoutError(f"It hung for the {seconds:g} s{which}.")

    if not can_interrupt():
        yield
        return
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
