"""Inspect and briefly train on environments that other people wrote, as they are."""

import json
import shlex
import subprocess
import sys
from typing import Any

import measuring

VENV = measuring.HERE.parent / ".venv-third-party"
UV = [sys.executable, "-m", "uv", "--quiet"]
SHORT = "--steps 1000 --envs 2 --rollout-length 64 --eval-episodes 1 --max-episode-steps 100"

ENVS = {  # each package, with an algorithm and how the environment is named
    "highway-env": ("ppo", "highway_env:highway-fast-v0"),
    "gymnasium-robotics": ("sac", "gymnasium_robotics:PointMaze_UMaze-v3"),
    "minigrid": (
        "ppo",
        "minigrid:MiniGrid-Empty-5x5-v0 --wrapper minigrid.wrappers:FlatObsWrapper",
    ),
    "gym-anytrading": ("dqn", "gym_anytrading:stocks-v0"),
    "flappy-bird-gymnasium": ("ppo", "flappy_bird_gymnasium:FlappyBird-v0"),
    "gym-electric-motor": ("sac", "gym_electric_motor:Cont-CC-PermExDc-v0"),
    "popgym": ("ppo", "popgym:popgym-RepeatPreviousEasy-v0"),
    "minatar": ("ppo", "minatar.gym:BaseEnv --env-arg game=breakout"),
    "mo-gymnasium": (
        "ppo",
        "mo_gymnasium:deep-sea-treasure-v0 --wrapper mo_gymnasium.wrappers:LinearReward",
    ),
    "gym-pusht": ("sac", "gym_pusht:gym_pusht/PushT-v0"),
    "pettingzoo[sisl]": ("mappo", "pettingzoo.sisl.multiwalker.multiwalker:parallel_env"),
    "magent2": ("mappo", "magent2.environments.battle_v4 --env-arg map_size=12"),
}


def tried(package: str) -> dict[str, Any]:
    algorithm, env = ENVS[package]
    with measuring.scratch_run() as directory:

        def covey(line: str) -> tuple[dict[str, Any], str]:
            command = [VENV / "bin/covey", *shlex.split(line), "--json"]
            ended = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            return ({}, ended.stderr[-600:]) if ended.returncode else (json.loads(ended.stdout), "")

        found, fault = covey(f"inspect {env}")
        warm_up = " --warmup-steps 500" * (algorithm in ("sac", "dqn"))
        run, failure = covey(f"train {algorithm} {env} {SHORT}{warm_up} --quiet")
    result = {key: found.get(key) for key in ("repeatable", "warnings")}
    return {"env": env, "steps": run.get("steps")} | result | {"error": fault or failure or None}


def install() -> None:
    subprocess.run([*UV, "venv", "--allow-existing", "--python", sys.executable, VENV], check=True)
    wanted = ["--editable", f"{measuring.HERE.parent}[mujoco,box2d,mpe]", *ENVS]
    subprocess.run([*UV, "pip", "install", "--python", VENV, *wanted], check=True)


def main() -> None:
    names, found = measuring.parser_for(__doc__, ENVS).parse_args().only, {}
    install()
    for package in names:
        found[package] = tried(package)
        print(f"{package}: {found[package]}", flush=True)
    measuring.store("third_party", found)


if __name__ == "__main__":
    main()
