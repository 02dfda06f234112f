"""Acting in the learner's own process."""

from collections import deque

from covey.acting.actor import Plan
from covey.acting.station import Collect, Reply, Request, Station
from covey.hosting.children import in_process
from covey.hosting.crew import Worker


class Inline:
    """A crew whose one worker is this thread. It works only while it is waited for."""

    node = ""

    def __init__(self, plan: Plan) -> None:
        self._station, self._requests = Station(plan), deque[Request]()
        self.workers: list[Worker] = [self]

    def send(self, request: Request) -> None:
        self._requests.append(request)

    def receive(self) -> tuple[Worker, Reply]:
        request = self._requests.popleft()
        task = request.task
        with in_process(building=not isinstance(task, Collect) or task.positions is not None):
            return self, self._station.answer(request)

    def close(self) -> None:
        with in_process():
            self._station.close()
