"""What a learner and its relay say to each other. Workers are known by number."""

from typing import NamedTuple


class Connected(NamedTuple):
    cpus: int
    free_cpus: int
    gpus: int


class Spawn(NamedTuple):
    workers: int
    label: str  # for `covey cluster status`
    gpu_share: float  # of each worker
    program: str
    paths: list[str]
    argv: list[str]
    check: bytes
    setup: bytes


class Placed(NamedTuple):
    """It has a CPU, and is starting."""

    worker: int
    node: str


class Ready(NamedTuple):
    worker: int


class Message(NamedTuple):
    """A request to a worker, or its reply."""

    worker: int
    content: bytes
    parcel: int | None = None  # the number of an upload that goes before the request


class Upload(NamedTuple):
    """A parcel, which Ray then sends once to each node. The latest few are kept."""

    number: int
    content: bytes


UPLOADS_KEPT = 8


class Release(NamedTuple):
    worker: int


class Gone(NamedTuple):
    worker: int
    ending: str | None  # of its process; None if the node went away
