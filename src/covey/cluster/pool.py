"""A pool of workers on a cluster, as the learner sees it."""

import functools
import logging
import math
import pickle
import queue
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from covey.cluster import packages, shipping
from covey.cluster.messages import (
    UPLOADS_KEPT,
    Connected,
    Gone,
    Message,
    Placed,
    Ready,
    Release,
    Spawn,
    Upload,
)
from covey.envs.sources.factory import EnvFactory
from covey.errors import CoveyError, RunError
from covey.processes.packing import Parcel, pack
from covey.processes.pool import Joined, Lost, Process, Worker

_SECONDS_TO_GATHER = 10  # or the first worker to start would build every environment
_SECONDS_TO_PLACE = 10  # after which the user is told what the run waits for

log = logging.getLogger("covey")


@dataclass(eq=False)
class _Remote:
    number: int
    node: str
    cluster: "Cluster"

    def send(self, request: Any, parcel: Parcel | None = None) -> None:
        self.cluster.forward(self.number, request, parcel)


class Cluster:
    """It connects in the background, and has no workers before `spawn`."""

    def __init__(self, address: str, ship: Iterable[str]) -> None:
        self.address, self.shipment = address, shipping.select(ship)
        self._connect()

    def _connect(self) -> None:
        self._uploads: dict[Parcel, int] = {}
        self._inbox = queue.SimpleQueue[bytes | None]()
        self._relay = Process("covey.cluster.relay", deliver=self._inbox.put)
        self._relay.write(pickle.dumps((self.address, self.shipment)))
        self._starting: dict[int, _Remote] = {}
        self._ready: dict[int, _Remote] = {}  # but not yet announced
        self._working: dict[int, _Remote] = {}
        self._lost_nodes: set[str] = set()
        self._announce_by = self._complain_at = math.inf

    @functools.cached_property
    def connected(self) -> Connected:
        """Waits for the connection, and raises what prevents it."""
        return self._next(None)

    @property
    def workers(self) -> list[Worker]:
        return list(self._working.values())

    def spawn(
        self,
        program: str,
        setup: object,
        count: int,
        label: str,
        factory: EnvFactory,
        on_gpus: bool = False,
    ) -> None:
        """Up to so many workers, as CPUs are free. Each first tries the environment's factory."""
        self._complain_at = time.monotonic() + _SECONDS_TO_PLACE * bool(self.connected.free_cpus)
        # A copy that has a number, or counts against a limit, is built only where it is needed.
        trial = pack(factory.find if factory.is_scarce else factory.try_out)
        check = pack(functools.partial(packages.vet, trial, packages.installed()))
        # Ray counts in ten thousandths, and rounding up would leave a worker without its share.
        share = 10_000 // math.ceil(count / self.connected.gpus) / 10_000 if on_gpus else 0
        start = (program, self.shipment.import_paths(), sys.argv, check, pack(setup))
        self._relay.write(pickle.dumps(Spawn(count, label, share, *start)))

    def receive(self) -> tuple[Worker, Any]:
        while True:
            now = time.monotonic()
            if self._ready and (self._working or not self._starting or now > self._announce_by):
                newcomers, self._ready, self._announce_by = self._ready, {}, math.inf
                self._working |= newcomers
                return next(iter(newcomers.values())), Joined()
            if now >= self._complain_at and not (self._working or self._ready or self._starting):
                self._complain_at = math.inf
                log.warning(
                    "Waiting for a free CPU on the cluster. `covey cluster status %s` shows what"
                    " has them, and `covey cluster join %s` adds a machine's.",
                    *[self.address] * 2,
                )
            if news := self._news(self._next(timeout=0.5)):
                return news

    def forward(self, worker: int, request: Any, parcel: Parcel | None) -> None:
        if parcel is not None and parcel not in self._uploads:
            number = self._uploads[parcel] = max(self._uploads.values(), default=0) + 1
            self._uploads = {k: n for k, n in self._uploads.items() if n > number - UPLOADS_KEPT}
            self._relay.write(pickle.dumps(Upload(number, parcel.content)))
        self._relay.write(
            pickle.dumps(Message(worker, pack(request), self._uploads[parcel] if parcel else None))
        )

    def reconnect(self) -> None:
        """End its workers, so that others can be spawned."""
        self.close()
        vars(self).pop("connected", None)
        self._connect()

    def release(self, worker: Worker) -> None:
        assert isinstance(worker, _Remote)
        del self._working[worker.number]
        self._relay.write(pickle.dumps(Release(worker.number)))

    def close(self) -> None:
        self._relay.end()

    def _news(self, message: Any) -> tuple[Worker, Any] | None:
        match message:
            case Placed(number, node):
                self._starting[number] = _Remote(number, node, self)
            case Ready(number):
                self._ready[number] = self._starting.pop(number)
                self._lost_nodes.discard(self._ready[number].node)
                self._announce_by = min(self._announce_by, time.monotonic() + _SECONDS_TO_GATHER)
            case Message(number, content, _):
                worker, reply = self._working[number], pickle.loads(content)
                if isinstance(reply, CoveyError):
                    raise type(reply)(f"On {worker.node}: {reply}")
                return worker, reply
            case Gone(number, ending):
                self._complain_at = time.monotonic() + _SECONDS_TO_PLACE
                self._starting.pop(number, None)
                if number in self._working:
                    return self._lose(self._working.pop(number), ending)
        return None

    def _lose(self, worker: _Remote, ending: str | None) -> tuple[Worker, Lost]:
        if ending is None and worker.node not in self._lost_nodes:
            self._lost_nodes.add(worker.node)
            log.warning("Lost the node %s. Its work goes to the others.", worker.node)
        return worker, Lost(f"{ending} on {worker.node}", crashed=ending is not None)

    def _next(self, timeout: float | None) -> Any:
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if message is None:
            raise RunError(
                f"Lost the connection to the cluster at {self.address}. Its head, or Ray's node on"
                " this machine, has stopped or is cut off."
            )
        if isinstance(reply := pickle.loads(message), CoveyError):
            raise reply
        return reply

    def __str__(self) -> str:
        return f"the cluster at {self.address}"
