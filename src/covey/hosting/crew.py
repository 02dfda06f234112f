"""What the learner may expect of its workers, wherever they run."""

from typing import Any, NamedTuple, Protocol

MAX_LOSSES = 3  # of workers, on one piece of work


class Lost(NamedTuple):
    """A worker is gone, with whatever it had not yet sent."""

    cause: str
    crashed: bool = True  # its work may be the cause; otherwise its machine went away


class Joined:
    """The crew has more workers than before."""


class Worker(Protocol):
    node: str  # its machine; empty for this one

    def send(self, request: Any) -> None:
        """Queue a request without waiting for it."""


class Crew(Protocol):
    @property
    def workers(self) -> list[Worker]:
        """Those that are alive now. One that is lost is replaced as soon as may be."""

    def receive(self) -> tuple[Worker, Any]:
        """Wait for `Lost`, `Joined`, or a worker's reply to its oldest request that has none."""

    def close(self) -> None: ...
