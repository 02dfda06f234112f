"""The peers' own Python environments, and running a job in one."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import measuring
from measuring import HERE

Job = dict[str, Any]

# It comes first and by itself, so that no other requirement pulls in a CUDA build.
TORCH = "torch==2.13.0"
NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
}
NO_NETWORK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


class Peer(NamedTuple):
    folder: str
    program: str
    requirements: tuple[str, ...]
    first: tuple[str, ...] = (TORCH,)


BASELINES = Peer(
    ".peers",
    "peer.py",
    (
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.*",
        "sbx-rl==0.28.0",
        "gymnasium[mujoco]",
        "ale-py",
        "opencv-python-headless",
    ),
)
PEERS = {
    "stable_baselines3": BASELINES,
    "sb3_contrib": BASELINES,
    "sbx": BASELINES,
    # It needs a C++ compiler, and Debian's libopenblas-dev for its other way to multiply.
    "rltools": Peer(
        ".peers-rltools", "rltools_peer.py", ("rltools[mkl]==2.2.1", "gymnasium[mujoco]"), ()
    ),
    "rllib": Peer(".peers-rllib", "rllib_peer.py", ("ray[rllib]==2.61.*",)),  # pins Gymnasium
    "agilerl": Peer(".peers-agilerl", "agilerl_peer.py", ("agilerl==2.58.0", "peft", TORCH)),
}


def installed(peer: Peer) -> Path:
    folder = HERE / peer.folder
    marker = folder / "installed"
    if not marker.exists() or marker.read_text() != repr(peer.requirements):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for group in filter(None, (peer.first, peer.requirements)):
            subprocess.run([folder / "bin/pip", "install", "--quiet", *group], check=True)
        marker.write_text(repr(peer.requirements))
    return folder / "bin/python"


def run(job: Job) -> dict[str, Any]:
    peer = PEERS[job["library"]]
    command = [installed(peer), HERE / peer.program, json.dumps({"seed": 0} | job)]
    with tempfile.TemporaryDirectory() as home:
        environ = measuring.ENVIRON
        if job["library"] == "rllib":
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # stops the metadata probes
            environ = environ | NO_REPORTS | {"HOME": home}
        if peer is not BASELINES:
            command = [*NO_NETWORK, *command]
        return json.loads(subprocess.check_output(command, env=environ).splitlines()[-1])
