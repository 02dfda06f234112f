"""Where a `Process` begins. It talks on standard input and output."""

import importlib
import multiprocessing
import os
import pickle
import sys
from contextlib import suppress

from covey import shutdown
from covey.errors import CoveyError, user_code
from covey.hosting.channel import Channel
from covey.hosting.starting import importing_much
from covey.streams import lenient


def main() -> None:
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    # What an environment reads or prints must not touch the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = lenient(sys.stderr)
    shutdown.needs = channel.ask_for_time
    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            with user_code("A worker"):
                _serve(sys.argv[2], channel)
        except CoveyError as error:
            channel.send(error)
        finally:
            for child in multiprocessing.active_children():  # Python would wait for them
                child.kill()


def _serve(name: str, channel: Channel) -> None:
    # Imported once the channel listens, so that the learner need not wait, and before the user's
    # directories join the path, where a file of theirs could hide one of Python's.
    with importing_much():
        program = importlib.import_module(name)
    paths, sys.argv, check = channel.receive()
    sys.path[:0] = paths
    if check is not None:
        channel.send(pickle.loads(check)())
    program.serve(channel)
