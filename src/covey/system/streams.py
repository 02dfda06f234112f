"""Standard streams whose reader may go away, as with `| head` or a closed terminal."""

import errno
import os
import sys
from typing import Any, TextIO

_READER_GONE = (errno.EPIPE, errno.EIO, errno.EINVAL, errno.EBADF)  # Windows gives EINVAL


class Lenient:
    """Once nobody reads the stream, what is written to it is dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._drop(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._drop(error)

    def _drop(self, error: OSError) -> None:
        if error.errno not in _READER_GONE:
            raise error
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, self._stream.fileno())
        os.close(nowhere)


def lenient(stream: TextIO | None) -> Any:
    return stream if stream is None or isinstance(stream, Lenient) else Lenient(stream)


def make_lenient() -> None:
    """For a process of Covey's own. A closed stream's number must not go to some other file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = lenient(sys.stdout or os.fdopen(1, "w", closefd=False))
    sys.stderr = lenient(sys.stderr or os.fdopen(2, "w", closefd=False))
