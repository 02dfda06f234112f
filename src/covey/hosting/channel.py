"""A worker's end of its pipes."""

import os
import pickle
import queue
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from covey.hosting import pipe

_SECONDS_TO_CLOSE = 3


class Channel:
    """Iterating gives the requests. Once the other end hangs up, the process has a few seconds."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._inbox, self._replies = queue.SimpleQueue[bytes | None](), replies
        self._sending, self.hung_up = threading.Lock(), threading.Event()
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        while not self.hung_up.is_set() and (message := self._inbox.get()) is not None:
            yield pickle.loads(message)

    def receive(self) -> Any:
        for request in self:
            return request
        raise BrokenPipeError

    def send(self, reply: Any) -> None:
        with self._sending:
            pipe.write(self._replies, pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))

    def _listen(self, requests: IO[bytes]) -> None:
        """Keep the pipe drained, so that the other end never blocks on it."""
        while (message := pipe.read(requests)) is not None:
            self._inbox.put(message)
        self.hung_up.set()
        self._inbox.put(None)
        time.sleep(_SECONDS_TO_CLOSE)  # time for the environments to close, unless one is stuck
        os._exit(0)
