"""Install the wheel as users do, into a clean environment for each extra, and use that extra.

CI runs this. The cluster's part needs root, for network namespaces.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.numpy

import lab as labs
import measuring

ROOT = measuring.HERE.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The longest come first, so that two at a time end together.
EXTRAS = sorted(
    PROJECT["optional-dependencies"].keys() - {"dev"},
    key=lambda x: (x not in ("cuda", "cluster"), x),
)
UV = [sys.executable, "-m", "uv", "--quiet"]

_SHORT = "--steps 64 --envs 2 --rollout-length 16 --max-episode-steps 20 --eval-episodes 1 --quiet"
_CARTPOLE = f"train ppo CartPole-v1 {_SHORT} --workers 1 --out run"
COMMANDS = {
    "bare": ["inspect CartPole-v1", _CARTPOLE, "resume run --steps 128 --quiet", "eval run"],
    "mujoco": [f"train ppo Hopper-v5 {_SHORT}"],
    "box2d": [f"train ppo LunarLander-v3 {_SHORT}"],
    "atari": [f"train ppo ALE/Pong-v5 {_SHORT}"],
    "mpe": [f"train mappo mpe/simple_push-v3 {_SHORT}"],
    "grid": [f"train ddpg --config 14_buses.yaml {_SHORT} --workers 0"],
    "video": [_CARTPOLE, "play run --video run.mp4", "play run --video run.gif"],
    "onnx": [_CARTPOLE, "export run --onnx run.onnx"],
    "fmu": [
        f"train ppo fmu:room.fmu {_SHORT} --env-arg step_size=60 --env-arg duration=1200"
        " --env-arg reward=energy"
    ],
    "report": [_CARTPOLE, "report run", "report run --out report.png"],
    "minari": [
        _CARTPOLE,
        "record run --episodes 2 --out data",
        f"train bc CartPole-v1 --dataset data {_SHORT}",
    ],
    "logs": [
        "import a.csv --observation x --action u --reward x --out data",
        "train iql --dataset data --updates 1 --quiet",
    ],
    "tune": [f"tune ppo CartPole-v1 {_SHORT} --trials 5 --leaders 1 --seeds 2 --workers 1"],
    "cuda": [_CARTPOLE],  # which must work where there is no GPU, too
    "all": [_CARTPOLE],
    "suites": [
        f"train ppo gymnax:CartPole-v1 {_SHORT}",
        f"train ppo brax:fast {_SHORT}",
        f"train ppo jumanji:Minesweeper-v0 {_SHORT}",
        f"train ippo pgx:tic_tac_toe {_SHORT} --self-play",
        f"train mappo jaxmarl:MPE_simple_spread_v3 {_SHORT}",
    ],
}
SUITES = ["gymnax>=1.1", "brax", "jumanji", "dm-tree", "pgx", "jaxmarl"]
LOWEST = ["mujoco", "atari", "mpe", "video", "onnx", "report", "minari", "tune"]


def check(name: str, wheel: Path, python: str, directory: Path) -> None:
    venv, extras = (
        directory / "venv",
        {"bare": [], "suites": [], "lowest": LOWEST}.get(name, [name]),
    )
    wanted = [f"{wheel}[{','.join(extras)}]" if extras else str(wheel)]
    wanted += SUITES * (name == "suites")
    if name == "lowest":  # only what is asked for by name counts as direct
        listed = (each for extra in extras for each in PROJECT["optional-dependencies"][extra])
        wanted += ["--resolution=lowest-direct", *PROJECT["dependencies"], *listed]
    subprocess.run([*UV, "venv", "--python", python, venv], check=True)
    if name == "bare":  # beside the newest JAX that this Python can have
        subprocess.run([*UV, "pip", "install", "--python", venv, "jax"], check=True)
        frozen = subprocess.check_output([*UV[:-1], "pip", "freeze", "--python", venv], text=True)
        wanted += [line for line in frozen.split() if line.startswith("jax==")]
    subprocess.run([*UV, "pip", "install", "--python", venv, *wanted], check=True)
    for part in ["bare", *LOWEST] if name == "lowest" else [name]:
        example = {"grid": "power_grid", "cluster": "ported_simulator", "fmu": "fmu"}.get(part)
        if example:
            shutil.copytree(ROOT / "examples" / example, directory / part)
        (directory / part).mkdir(exist_ok=True)
        if part == "cluster":
            kill_and_resume_on_a_cluster(venv / "bin/covey", directory / part)
            continue
        if part == "logs":
            rows = "".join(f"{i},{i % 3}\n" for i in range(30))
            (directory / part / "a.csv").write_text(f"x,u\n{rows}")
        if part == "cuda":
            subprocess.run([venv / "bin/python", measuring.HERE / "gpu_compile.py"], check=True)
        if part == "fmu":
            subprocess.run([venv / "bin/python", "room.py"], cwd=directory / part, check=True)
        for line in COMMANDS[part]:
            command = [venv / "bin/covey", *shlex.split(line), "--json"]
            json.loads(subprocess.check_output(command, cwd=directory / part))


def kill_and_resume_on_a_cluster(covey: Path, project: Path) -> None:
    """A simulator with a port, a child and a folder ends as its undisturbed local twin does."""
    train = "train ppo plant.py:Plant --env-index number --max-episode-steps 50 --steps 12000"
    train += " --envs 4 --actors 2 --rollout-length 32 --checkpoint-every 500 --learner-threads 1"
    with labs.opened() as lab:

        def begin(machine: labs.Machine, line: str) -> subprocess.Popen[str]:
            cwd = project if line.startswith(("train", "resume")) else None
            return machine.start([covey, *shlex.split(line), "--json"], cwd)

        started = labs.finished(begin(lab.machine(project), "cluster start --cpus 0"))
        node, laptop, there = lab.machine(project), lab.machine(), started["address"]
        labs.finished(begin(node, f"cluster join {there} --cpus 2"))
        labs.finished(begin(laptop, f"{train} --out twin --workers 0"))
        process = begin(laptop, f"{train} --out run --cluster {there}")
        _wait(lambda: len(measuring.records(project / "run")) > 20 or process.poll() is not None)
        assert process.poll() is None, process.communicate()
        assert _simulators(node) >= 4
        process.kill()
        _wait(lambda: not _simulators(node))
        process.communicate()
        assert (
            "exact" not in labs.finished(begin(laptop, f"resume run --cluster {there}"))["stderr"]
        )
        _wait(lambda: not _simulators(node))
    assert _state(project / "run") == _state(project / "twin")


def _simulators(machine: labs.Machine) -> int:
    listing = subprocess.run(["ps", "-o", "args=", *map(str, machine.pids())], capture_output=True)
    return listing.stdout.count(b"/server.py 23")


def _wait(condition: Callable[[], Any], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def _state(run: Path) -> dict[str, bytes]:
    arrays = safetensors.numpy.load_file(max(run.glob("checkpoints/*.safetensors")))
    return {name: array.tobytes() for name, array in arrays.items()}


def main() -> None:
    parser = measuring.parser_for(__doc__, ["suites", *EXTRAS, "bare", "lowest"])
    parser.add_argument("--python", help="another interpreter; the lowest versions are left out")
    arguments = parser.parse_args()
    names = [name for name in arguments.only if name != "lowest" or not arguments.python]
    os.environ.pop("PYTHONPATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command compiles JAX's source again
    with measuring.scratch_run() as built:
        subprocess.run([*UV, "build", "--wheel", "--out-dir", built, ROOT], check=True)

        def timed(name: str) -> None:
            began = time.monotonic()
            with measuring.scratch_run() as directory:
                check(
                    name, next(built.glob("*.whl")), arguments.python or sys.executable, directory
                )
            print(f"{name}: works, in {time.monotonic() - began:.0f} s", flush=True)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(timed, names))


if __name__ == "__main__":
    main()
