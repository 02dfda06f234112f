"""How long a call has run, and on what."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

ACTIVITIES = ("environments", "learning", "evaluation")


class Clock:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self.spent = dict.fromkeys(ACTIVITIES, 0.0)
        self.acting = 0.0  # by a worker, on average, whether or not the learner was waiting

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.spent[activity] += time.monotonic() - began
