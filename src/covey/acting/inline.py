"""Acting in the learner's own process."""

import functools
from collections import deque

from covey.acting.actor import Plan
from covey.acting.station import Reply, Request, Station
from covey.hosting.children import in_process
from covey.hosting.crew import Worker


class Inline:
    """A crew whose one worker is this thread. It works only while it is waited for."""

    node = ""

    def __init__(self, plan: Plan) -> None:
        self._station, self._requests = (
            Station(plan, functools.partial(in_process, building=True)),
            deque[Request](),
        )
        self.workers: list[Worker] = [self]

    def send(self, request: Request) -> None:
        self._requests.append(request)

    def receive(self) -> tuple[Worker, Reply]:
        with in_process():
            return self, self._station.answer(self._requests.popleft())

    def close(self) -> None:
        with in_process():
            self._station.close()
