"""Messages on a byte stream, each after its length. An empty one hangs up."""

from typing import IO

MORE_TIME = b"+"  # begins a worker's request for so many seconds to close; no pickle does


def write(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8))
    stream.write(message)
    stream.flush()


def read(stream: IO[bytes]) -> bytes | None:
    """The next message, or None once the other end has hung up or gone."""
    size = int.from_bytes(stream.read(8))
    message = stream.read(size)
    return message if size and len(message) == size else None
