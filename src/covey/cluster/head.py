"""Reaching a cluster's head, and asking it about its nodes."""

import functools
import json
import os
import platform
import socket
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from covey.cluster import switches
from covey.errors import UsageError

PORT = 6379
GUEST = "covey-learner"  # the name of a node that only serves one learner or script

_SECONDS = 5


class Head:
    """Making one checks the address, the token and the versions, which Ray is slow to report."""

    def __init__(self, address: str) -> None:
        self.address, self.own_ip = _reached(address)
        os.environ.update(switches.for_ray())
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.exceptions import AuthenticationError, RayError

        try:
            self._client = GcsClient(self.address)
            about = self._client.internal_kv_get(b"CLUSTER_METADATA", b"cluster", _SECONDS)
        except AuthenticationError:
            if not switches.uses_token():
                raise UsageError(
                    f"The cluster at {address} wants a token. Unset RAY_AUTH_MODE."
                ) from None
            raise UsageError(
                f"The cluster at {address} refused the token in"
                f" {switches.token_file() or 'RAY_AUTH_TOKEN'}. Put the head's token there."
                " If the cluster uses none, set RAY_AUTH_MODE=disabled."
            ) from None
        except RayError:
            raise UsageError(f"What listens at {address} is not the head of a cluster.") from None
        _refuse_other_versions(json.loads(about), address)

    def nodes(self) -> list[Any]:
        """Ray's records of those that are alive, the head first."""
        found = self._client.get_all_node_info(_SECONDS).values()
        alive = [node for node in found if node.state == node.ALIVE]
        return sorted(alive, key=lambda node: (not node.is_head_node, node.start_time_ms))

    def status(self) -> dict[str, Any]:
        free, actors = self._state.available_resources_per_node(), self._state.actor_table(None)

        def labels(state: str, node: str | None = None) -> dict[str, int]:
            names = (
                actor["Name"].rpartition(" #")[0] or actor["ActorClassName"]
                for actor in actors.values()
                if actor["State"] == state and node in (None, actor["Address"]["NodeID"])
            )
            return dict(Counter(names))

        nodes = [
            {
                "address": node.node_manager_address,
                "host": node.node_manager_hostname,
                "role": "head" if node.is_head_node else _role(node.node_name),
                "cpus": round(node.resources_total.get("CPU", 0)),
                "free_cpus": int(free.get(node.node_id.hex(), {}).get("CPU", 0)),
                "running": labels("ALIVE", node.node_id.hex()),
            }
            for node in self.nodes()
        ]
        totals = {key: sum(node[key] for node in nodes) for key in ("cpus", "free_cpus")}
        waiting = labels("PENDING_CREATION")
        return {"address": self.address, **totals, "nodes": nodes, "waiting": waiting}

    @functools.cached_property
    def _state(self) -> Any:
        from ray._private.state import GlobalState
        from ray._raylet import GcsClientOptions  # type: ignore[attr-defined]

        state = GlobalState()
        state._initialize_global_state(GcsClientOptions.create(self.address, None, True, False))
        return state


def _role(name: str) -> str:
    return "learner" if name == GUEST else "worker"


def _reached(address: str) -> tuple[str, str]:
    """The address with its port, and this machine's own address as seen from there."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port or PORT
        if not host or parts.path:
            raise ValueError
        with socket.create_connection((host, port), _SECONDS) as connection:
            theirs, ours = connection.getpeername()[0], connection.getsockname()[0]
    except ValueError:
        raise UsageError(f"A cluster's address is HOST or HOST:PORT, not {address}.") from None
    except OSError as error:
        raise UsageError(
            f"No cluster answers at {address}: {error.strerror or error}. Use the address that"
            " `covey cluster start` printed, and see that no firewall is in the way."
        ) from None
    return (f"[{theirs}]:{port}" if ":" in theirs else f"{theirs}:{port}"), ours


def _refuse_other_versions(about: dict[str, str], address: str) -> None:
    import ray

    minor = [v.rpartition(".")[0] for v in (about["python_version"], platform.python_version())]
    for name, theirs, ours in [("Ray", about["ray_version"], ray.__version__), ("Python", *minor)]:
        if theirs != ours:
            raise UsageError(
                f"The head at {address} has {name} {theirs}, and this machine has {ours}."
                " Every machine needs the same."
            )
