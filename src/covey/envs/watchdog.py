"""`--env-timeout`: an alarm around each reset and step."""

import faulthandler
import signal
import threading
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from covey.errors import UsageError

_fatal = False


def make_fatal() -> None:
    """For a worker: the alarm shows where the environment is, and ends the process.

    The kernel does the ending, so it works on compiled code that never returns to Python.
    """
    global _fatal
    _fatal = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)


def is_hang(cause: str) -> bool:
    """Whether a worker that ended like this was ended by the alarm."""
    return cause.split()[:2] == ["signal", str(signal.SIGALRM.value)]


class Timed(gym.Wrapper):
    def __init__(self, env: gym.Env, seconds: float) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("--env-timeout uses a signal, so it needs the main thread.")
        super().__init__(env)
        self._seconds = seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._timed(lambda: self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._timed(lambda: self.env.step(action))

    def _timed(self, call: Callable[[], Any]) -> Any:
        previous = None if _fatal else signal.signal(signal.SIGALRM, self._interrupt)
        signal.setitimer(signal.ITIMER_REAL, self._seconds)
        try:
            return call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            if previous is not None:
                signal.signal(signal.SIGALRM, previous)

    def _interrupt(self, *_: object) -> None:
        raise TimeoutError(f"It hung for the {self._seconds:g} s of --env-timeout.")
