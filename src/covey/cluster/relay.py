"""The program that is a run's Ray driver, and carries its requests to the workers.

Ray ends a driver without an exception when the head dies. So the driver is not the learner, which
then still has the time to save a checkpoint, and whose process Ray leaves untouched.
"""

import importlib.metadata
import itertools
import pickle
import queue
import threading
from contextlib import suppress
from typing import Any

from covey.cluster import host, packages
from covey.cluster.connection import attach
from covey.cluster.head import Head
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
from covey.errors import CoveyError, RunError, user_code
from covey.processes.channel import Channel
from covey.processes.pool import MAX_LOSSES


def serve(channel: Channel) -> None:
    address, shipment = channel.receive()
    with attach(Head(address), shipment):
        import ray

        ray.cloudpickle.register_pickle_by_value(host)
        whole, free = ray.cluster_resources(), ray.available_resources()
        counts = whole.get("CPU", 0), free.get("CPU", 0), whole.get("GPU", 0)
        channel.send(Connected(*map(int, counts)))
        relay = _Relay(channel, channel.receive())
        for message in channel:
            relay.forward(message)


def ending_by_ray(error: Exception) -> str | None:
    """How Ray itself ended a worker, for which its work may be to blame. None for a lost node."""
    words = ("OutOfMemoryError", "running low on memory", "memory pressure")
    return (
        "a kill by Ray for lack of memory"
        if any(w in repr(error) + str(error) for w in words)
        else None
    )


class _Relay:
    """Ray holds a `Host` back until a CPU is free, so a node that joins is used without asking."""

    def __init__(self, channel: Channel, spawn: Spawn) -> None:
        import ray

        self._ray, self._channel, self._hire = ray, channel, spawn
        needs: Any = {"num_cpus": 1, "num_gpus": spawn.gpu_share, "scheduling_strategy": "SPREAD"}
        self._kind: Any = ray.remote(**needs)(host.Host)
        self._versions = {name: importlib.metadata.version(name) for name in packages.CORE}
        self._numbers = itertools.count()
        self._hosts: dict[int, tuple[Any, queue.SimpleQueue[Any]]] = {}
        self._uploads: dict[int | None, Any] = {None: None}
        for _ in range(spawn.workers):
            threading.Thread(target=self._keep_filled, daemon=True).start()

    def forward(self, message: Message | Upload | Release) -> None:
        if isinstance(message, Upload):
            self._uploads[message.number] = self._ray.put(message.content)
            self._uploads.pop(message.number - UPLOADS_KEPT, None)
        elif found := self._hosts.get(message.worker):
            actor, replies = found
            if isinstance(message, Message):
                replies.put(actor.exchange.remote(message.content, self._uploads[message.parcel]))
            else:
                replies.put(None)

    def _keep_filled(self) -> None:
        """One place in the pool, with a new worker whenever the last one has gone."""
        failures = 0
        with suppress(BrokenPipeError):
            try:
                with user_code("Starting a worker"):
                    while (failures := self._employ(failures)) >= 0:
                        pass
            except CoveyError as error:
                self._channel.send(error)

    def _employ(self, failures: int) -> int:
        """Gives the failures to start that have come in a row, or -1 after a release."""
        ray, number, node = self._ray, next(self._numbers), "a node"
        actor = self._kind.options(name=f"{self._hire.label} #{number}").remote()
        replies, ending, cause = queue.SimpleQueue[Any](), None, ""
        try:
            node, versions = ray.get(actor.describe.remote(packages.CORE))
            packages.refuse_differences(versions, self._versions)
            self._channel.send(Placed(number, node))
            reply = ray.get(actor.start.remote(*self._hire[3:]))
            if isinstance(reply, bytes):
                if isinstance(error := pickle.loads(reply), CoveyError):
                    raise error
                self._hosts[number], failures = (actor, replies), -1
                self._channel.send(Ready(number))
            while isinstance(reply, bytes):
                if (pending := replies.get()) is None:
                    return -1
                if isinstance(reply := ray.get(pending), bytes):
                    self._channel.send(Message(number, reply))
            ending = cause = reply
        except CoveyError as error:
            raise type(error)(f"On {node}: {error}") from None
        except ray.exceptions.RayError as error:
            cause = str(error)
            ending = ending_by_ray(error)
        finally:
            self._hosts.pop(number, None)
            if not self._channel.hung_up.is_set():
                ray.kill(actor)
        if failures + 1 == MAX_LOSSES:
            raise RunError(f"A worker failed to start {MAX_LOSSES} times, last on {node}: {cause}")
        self._channel.send(Gone(number, ending))
        return failures + 1
