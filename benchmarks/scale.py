"""JAX environments against Rejax, a vector environment, and 1000 workers. Run nothing else."""

import functools
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import measuring
from measuring import HERE

UV = [sys.executable, "-m", "uv", "--quiet"]
TURNS = 3
EQUAL = "--envs 64 --rollout-length 128 --epochs 4 --batch-size 1024 --learning-rate 2e-3"
EQUAL += " --gamma 0.99 --horizon-steps 0 --entropy-bonus 0.01 --image-channels none"


def installed(name: str, *requirements: Any) -> Path:
    folder = HERE / f".peers-{name}"
    subprocess.run(
        [*UV, "venv", "--allow-existing", "--python", sys.executable, folder], check=True
    )
    subprocess.run([*UV, "pip", "install", "--python", folder, *requirements], check=True)
    return folder / "bin/python"


def output(*command: Any) -> dict[str, Any]:
    began = time.monotonic()
    printed = subprocess.check_output(list(map(str, command)), env=measuring.ENVIRON, cwd=HERE)
    return json.loads(printed.splitlines()[-1]) | {"wall_seconds": time.monotonic() - began}


@functools.cache
def pythons() -> tuple[Path, Path]:
    """Rejax needs an earlier gymnax, whose step gives five values."""
    ours = installed("gymnax", "--editable", HERE.parent, "gymnax>=1.1")
    return ours, installed("rejax", "rejax==0.1.3", "gymnax<1")


def with_gymnax(line: str, run: Path) -> dict[str, Any]:
    return output(
        pythons()[0],
        "-m",
        "covey",
        *f"train ppo gymnax:{line} {EQUAL} --quiet --json".split(),
        "--out",
        run,
    )


def against_rejax(env: str, steps: int) -> dict[str, Any]:
    """Covey logs and writes checkpoints as it always does. Neither evaluates."""
    rates: dict[str, list[float]] = {"covey": [], "rejax": []}
    for _ in range(TURNS):
        with measuring.scratch_run() as run:
            with_gymnax(f"{env} --steps {steps + 20_000} --eval-episodes 0", run)
            _, first, *_, last = measuring.records(run)
        rates["covey"].append((last["step"] - first["step"]) / (last["time"] - first["time"]))
        rates["rejax"].append(output(pythons()[1], "rejax_peer.py", env, steps)["rate"])
    return rates | {"ratio": median(rates["covey"]) / median(rates["rejax"])}


def seeds() -> dict[str, Any]:
    """From the command to the end of 16 seeds, with nothing compiled before."""
    found: dict[str, list[float]] = defaultdict(list)
    for _ in range(TURNS):
        for name, flags in {"covey": "", "covey, mapped": "--mapped-runs 8"}.items():
            with measuring.scratch_run() as run:
                line = f"CartPole-v1 --seeds 16 --steps 5e5 --eval-episodes 0 {flags}"
                found[name].append(with_gymnax(line, run)["wall_seconds"])
        theirs = output(pythons()[1], "rejax_peer.py", "CartPole-v1", 500_000, "inf", 16)
        found["rejax"].append(theirs["wall_seconds"])
        found["rejax without start-up"].append(16 * 500_000 / theirs["rate"])
    return dict(found) | {"ratio": median(found["rejax"]) / median(found["covey"])}


def race() -> dict[str, Any]:
    """From the command to a mean of 475, with an evaluation every two rounds."""
    found: dict[str, list[Any]] = {"covey": [], "rejax": []}
    for _ in range(TURNS):
        with measuring.scratch_run() as run:
            line = (
                "CartPole-v1 --steps 2e6 --target-return 475 --eval-every 16000 --eval-episodes 128"
            )
            found["covey"].append({k: v for k, v in with_gymnax(line, run).items() if k != "run"})
        found["rejax"].append(output(pythons()[1], "rejax_peer.py", "CartPole-v1", 2_000_000, 475))
    return found


def vector() -> dict[str, Any]:
    """With PPO's defaults, and with the lighter updates that are usual for many environments."""
    envs = {"separate": "CartPole-v1", "vector": "gymnasium:make_vec --env-arg id=CartPole-v1"}
    found = {}
    for name, flags in {"defaults": "--envs 64", "light": EQUAL}.items():
        rates: dict[str, list[float]] = {kind: [] for kind in envs}
        for _ in range(TURNS):
            for kind, env in envs.items():
                rates[kind].append(measuring.throughput(f"ppo {env} {flags}", 20_000, 300_000))
        found[name] = rates | {"ratio": median(rates["vector"]) / median(rates["separate"])}
    return found


def thousand() -> dict[str, Any]:
    return {
        f"{count}, {order} order": output(sys.executable, "thousand.py", count, order)
        for order in ("fixed", "arrival")
        for count in (100, 1000)
    }


if __name__ == "__main__":
    measures = {
        "cartpole": functools.partial(against_rejax, "CartPole-v1", 1_000_000),
        "breakout": functools.partial(against_rejax, "Breakout-MinAtar", 300_000),
    }
    measuring.run_chosen(
        __doc__, measures | {f.__name__: f for f in (seeds, race, vector, thousand)}, "scale-"
    )
