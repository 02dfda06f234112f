"""The environment variables that Ray is run with. It reads most of them once, on import.

Several are undocumented, which is why the `cluster` extra holds Ray to one minor version.
"""

import importlib.util
import os
import secrets
import site
import sys
from pathlib import Path

from covey.errors import UsageError, missing_extra

OWN_HOME = "COVEY_HOME_OF_USER"

_REQUIRED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # or a head still reports that reporting is off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would refuse the shipment
}
_UNLESS_SET = {
    "RAY_AUTH_MODE": "token",  # a cluster without tokens rejects one, so it may be "disabled"
    # A worker should live to close its environments. Its guardian ends it if it does not.
    "RAY_kill_child_processes_on_worker_exit": "0",
    # A silent node is given up after about 10 s, not 65.
    "RAY_health_check_initial_delay_ms": "2000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",
    "RAY_py_gcs_connect_timeout_s": "5",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    "RAY_SCHEDULER_EVENTS": "0",  # a run says itself what it waits for
    # Workers that were started ahead would lack the shipment, and never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def for_ray() -> dict[str, str]:
    """What to add to this process's environment. Refuses if Ray or the token is missing."""
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("A cluster", "cluster")
    found = {name: os.environ.get(name, value) for name, value in _UNLESS_SET.items()} | _REQUIRED
    if sys.platform != "linux":
        found["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    if (path := token_file()) is None:
        return found
    if not path.is_file() or not path.read_bytes().strip():
        raise UsageError(
            f"This machine has no token for a cluster. Copy the head's token file to {path}."
            " For a cluster of your own that uses none, set RAY_AUTH_MODE=disabled."
        )
    return found | {"RAY_AUTH_TOKEN_PATH": str(path)}


def for_head(directory: Path) -> dict[str, str]:
    """A head asks the clouds' metadata addresses where it is, unless its home has this file."""
    home = directory / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(home), OWN_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}


def uses_token() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() != "disabled"


def token_file() -> Path | None:
    """None if the token itself is in the environment, or none is wanted."""
    if os.environ.get("RAY_AUTH_TOKEN") or not uses_token():
        return None
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser().absolute()


def make_token() -> None:
    """Unless there is one."""
    if (path := token_file()) is not None and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(secrets.token_hex(32))
