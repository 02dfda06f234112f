"""Making this process a driver of a Ray cluster, with the project shipped."""

import logging
import os
import pickle
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import psutil

from covey.cluster import shipping, switches
from covey.cluster.head import GUEST, Head
from covey.cluster.shipping import Shipment
from covey.errors import CoveyError, RunError, UsageError
from covey.processes.pool import Process

log = logging.getLogger("covey")

_guests: list[Process] = []  # held here, so that a caller may drop what `connect` returns


def connect(address: str, ship: Iterable[str] = ()) -> AbstractContextManager[object]:
    """Connect Ray to a cluster, for your own `@ray.remote` functions and classes.

    The working directory's Python files go to the workers, with what the patterns in `ship`
    match. The connection lasts until the process ends, or to the end of a `with` block.
    """
    shipment = shipping.select([ship] if isinstance(ship, str) else map(os.fspath, ship))
    connection = attach(Head(address), shipment)
    log.info("Shipped %s to the cluster at %s.", shipment, address)
    return connection


def attach(head: Head, shipment: Shipment) -> ExitStack:
    import ray

    if ray.is_initialized():
        raise UsageError("Ray is already connected in this process. Call ray.shutdown() first.")
    key, paths = switches.OWN_HOME, shipment.import_paths()

    def settle() -> None:
        """Run by each worker. It is defined here to travel by value, as a node may lack Covey."""
        import sys

        if key in os.environ:
            os.environ["HOME"] = os.environ.pop(key)
        sys.path[:0] = [str(Path(path).absolute()) for path in paths]

    with ExitStack() as stack, tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "project.zip")
        shipment.write(archive)
        own_ip, node_directory = _own_node(head) or (head.own_ip, _guest(head, stack))
        stack.callback(ray.shutdown)
        ray.init(
            head.address,
            runtime_env={"working_dir": str(archive), "worker_process_setup_hook": settle},
            logging_level=logging.ERROR,
            _node_ip_address=own_ip,
            _temp_dir=node_directory,
        )
        return stack.pop_all()


def _own_node(head: Head) -> tuple[str, str] | None:
    """The address and directory of a lasting node on this machine."""
    ours = {each.address for listed in psutil.net_if_addrs().values() for each in listed}
    for node in head.nodes():
        here = node.node_manager_address in ours and os.access(node.raylet_socket_name, os.W_OK)
        if here and node.node_name != GUEST:
            return node.node_manager_address, node.temp_dir
    return None


def _guest(head: Head, stack: ExitStack) -> str:
    process = Process("covey.cluster.guest")
    _guests.append(process)
    stack.callback(process.end)
    process.write(pickle.dumps((head.address, head.own_ip)))
    if (message := process.read()) is None:
        raise RunError(f"The process that starts Ray here ended with {process.end()}.")
    if isinstance(reply := pickle.loads(message), CoveyError):
        raise reply
    return reply
