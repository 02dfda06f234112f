"""The program of a local worker process. It talks on standard input and output."""

import os
import pickle
import queue
import sys
import threading
import time
from contextlib import closing, suppress
from typing import IO

from covey.acting import pipe
from covey.errors import CoveyError, user_code

_SECONDS_TO_CLOSE = 2
_Inbox = queue.SimpleQueue[bytes | None]


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What an environment reads or prints must not touch the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    inbox = _Inbox()
    hung_up = threading.Event()
    threading.Thread(target=_listen, args=(requests, inbox, hung_up), daemon=True).start()
    with suppress(BrokenPipeError):
        try:
            with user_code("A worker"):
                _serve(inbox, replies, hung_up)
        except CoveyError as error:
            pipe.write(replies, pickle.dumps(error))


def _serve(inbox: _Inbox, replies: IO[bytes], hung_up: threading.Event) -> None:
    # Imported once `_listen` runs, so that the learner need not wait, and before the user's
    # directories join the path, where a file of theirs could hide one of Python's.
    import jax

    from covey.acting.station import Station

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each action is needed at once
    messages = map(pickle.loads, iter(inbox.get, None))
    sys.path[:] = next(messages)
    with closing(Station(next(messages))) as station:
        for request in messages:
            if hung_up.is_set():
                break
            pipe.write(replies, pickle.dumps(station.answer(request), pickle.HIGHEST_PROTOCOL))


def _listen(requests: IO[bytes], inbox: _Inbox, hung_up: threading.Event) -> None:
    """Keep the pipe drained, so that the learner never blocks on it, and end with the learner."""
    while (message := pipe.read(requests)) is not None:
        inbox.put(message)
    hung_up.set()
    inbox.put(None)
    time.sleep(_SECONDS_TO_CLOSE)  # time for the environments to close, unless one is stuck
    os._exit(0)
