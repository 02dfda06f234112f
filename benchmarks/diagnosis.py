"""Does `covey diagnose` find planted mistakes, cure them, and spare healthy runs?

Each run and each result is kept in benchmarks/runs/diagnosis/, so delete that to measure afresh.
"""

import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import third_party

from covey.options import words

import measuring

KEPT = measuring.HERE / "runs" / "diagnosis"
ONE_CORE = "--workers 0 --actors 1 --learner-threads 1"
_EVERYDAY = ["Stock", "Pump", "Routing", "Battery", "Servers", "Reservoir", "Furnace", "Dosing"]
HEALTHY = {
    **{f"ppo-{name}": f"ppo problems:{name} --steps 2e5" for name in _EVERYDAY},
    **{f"sac-{name}": f"sac problems:{name} --steps 3e4" for name in ("Furnace", "Reservoir")},
    **{f"dqn-{name}": f"dqn problems:{name} --steps 5e4" for name in ("Pump", "Battery")},
    "cartpole": "ppo CartPole-v1 --steps 1e5",
    "acrobot": "dqn Acrobot-v1 --steps 5e4",
    "pendulum": "sac Pendulum-v1 --steps 2e4",
    "lander": "ppo LunarLander-v3 --steps 3e5",
    "taxi": "dqn Taxi-v4 --steps 1e5",
    "lake": "ppo FrozenLake-v1 --steps 1e5",
    "blackjack": "ppo Blackjack-v1 --steps 1e5",
    "pole": "ppo InvertedPendulum-v5 --steps 1e5",
    "hopper": "ppo Hopper-v5 --steps 2e5",
    "reacher": "ppo Reacher-v5 --steps 2e5",
    "minigrid": "ppo minigrid:MiniGrid-Empty-5x5-v0 --wrapper minigrid.wrappers:ImgObsWrapper"
    " --steps 3e4",
    "minatar": "ppo minatar.gym:BaseEnv --env-arg game=breakout --steps 1e5",
    "flappy": "ppo flappy_bird_gymnasium:FlappyBird-v0 --env-arg use_lidar=false"
    " --max-episode-steps 1000 --steps 2e5",
    "maze": "ppo gymnasium_robotics:PointMaze_UMazeDense-v3 --steps 1e5",
    "popgym": "ppo popgym:popgym-PositionOnlyCartPoleEasy-v0 --recurrent --steps 1e5",
    "invaders": "ppo minatar.gym:BaseEnv --env-arg game=space_invaders --steps 5e4",
    "fruit": "ppo mo_gymnasium:fruit-tree-v0 --wrapper mo_gymnasium.wrappers:LinearReward"
    " --steps 3e4",
    "spread": "mappo mpe/simple_spread-v4 --steps 1e5",
}


def covey(line: str) -> dict[str, Any]:
    began = time.monotonic()
    command = [third_party.VENV / "bin/covey", *shlex.split(line), "--json"]
    ended = subprocess.run(
        command, cwd=measuring.HERE, capture_output=True, text=True, env=measuring.WARM
    )
    if ended.returncode:
        raise RuntimeError(f"covey {line} failed: {ended.stderr[-2000:]}")
    return json.loads(ended.stdout) | {"wall_seconds": time.monotonic() - began}


def kept(name: str, line: str) -> dict[str, Any]:
    if not (path := KEPT / f"{name}.json").exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(covey(line)))
    return json.loads(path.read_text())


def trained(name: str, line: str) -> dict[str, Any]:
    if not (KEPT / f"{name}.json").exists():
        shutil.rmtree(KEPT / name, ignore_errors=True)
    return kept(name, f"train {line} {ONE_CORE} --out {shlex.quote(str(KEPT / name))}")


def diagnosed(name: str, line: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    run = trained(name, line)
    found = kept(f"{name}-diagnosis", f"diagnose {shlex.quote(str(KEPT / name))}")
    result = {
        "kinds": [each["kind"] for each in found["findings"]],
        "share_of_steps": round(found["steps"] / run["steps"], 3),
        "seconds": round(found["wall_seconds"], 1),
        "closing_share": round(run["verdict"]["baseline_steps"] / run["steps"], 4),
        "closing": [each["verdict"] for each in run["verdict"]["baselines"] or ()],
    }
    return result, found["findings"]


def cured(case: Any, command: str) -> float:
    """The case's measure after that command, which is run as it was printed."""
    verb, _, rest = command.removeprefix("covey ").partition(" ")
    name, run = f"{case.name}-cured", Path(KEPT / f"{case.name}-cured")
    if verb == "train":
        trained(name, rest)
    elif verb == "resume" and not (KEPT / f"{name}.json").exists():
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(KEPT / case.name, run)
        kept(name, shlex.join(["resume", str(run), *shlex.split(rest)[1:], "--workers", "0"]))
    played = rest if verb == "eval" else shlex.quote(str(run))
    return kept(
        f"{name}-score",
        f"eval {played} --episodes 100 --seed 5000 --workers 0 --maximize {case.measure}",
    )["score"]


def planted() -> dict[str, Any]:
    import mistakes

    found = {}
    for case in mistakes.CASES:
        flags = [word for name, value in case.settings.items() for word in words(name, value)]
        result, findings = diagnosed(case.name, shlex.join([case.algorithm, case.env, *flags]))
        right = next((each for each in findings[:3] if each["kind"] == case.kind), None)
        result |= {"planted": case.kind, "is_found": bool(right)}
        if right and right["command"]:
            score = cured(case, right["command"])
            result |= {
                "score": round(score, 3),
                "learned": case.learned,
                "is_cured": score >= case.learned,
            }
        print(case.name, found.setdefault(case.name, result), flush=True)
    cures = [each["is_cured"] for each in found.values() if "is_cured" in each]
    count = sum(each["is_found"] for each in found.values())
    return {"found": count, "cured": sum(cures), "commands": len(cures)} | _costs(found) | found


def healthy() -> dict[str, Any]:
    found = {}
    for name, line in HEALTHY.items():
        print(name, found.setdefault(name, diagnosed(name, line)[0]), flush=True)
    alarms = [name for name, each in found.items() if set(each["kinds"]) - {"still-improving"}]
    return {"alarms": alarms} | _costs(found) | found


def _costs(found: dict[str, Any]) -> dict[str, float]:
    return {
        f"most_{key}": max(each[key] for each in found.values())
        for key in ("seconds", "closing_share")
    }


if __name__ == "__main__":
    third_party.install()
    measuring.run_chosen(__doc__, {"planted": planted, "healthy": healthy}, "diagnosis-")
