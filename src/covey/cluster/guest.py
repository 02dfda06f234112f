"""The program that keeps a node without CPUs, since Ray's driver must run beside one.

It is a process of its own, so that the node ends however the driver does.
"""

import shutil

from covey.cluster import nodes
from covey.cluster.head import GUEST
from covey.processes.channel import Channel


def serve(channel: Channel) -> None:
    address, own_ip = channel.receive()
    node = nodes.launch(address, own_ip, 0, [f"--address={address}", f"--node-name={GUEST}"])
    try:
        nodes.ready(node, abandoned=channel.hung_up.is_set)
        channel.send(node.logs)
        channel.hung_up.wait()
    finally:
        node.stop(seconds=1.5)
    shutil.rmtree(node.logs, ignore_errors=True)
