"""Train with the defaults, score each best policy on 20 new episodes, and store the curves.

Runs go side by side, one to a core, into benchmarks/runs/. An interrupted one is resumed, so
delete that folder after changing an algorithm.
"""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import measuring

RUNS = measuring.HERE / "runs"
EXAMPLES = measuring.HERE.parent / "examples"


class Task(NamedTuple):
    flags: str
    bar: float
    seeds: int = 3
    target: float | None = (
        None  # stop at an evaluation this good; above the bar, as one may be lucky
    )
    episodes: int = 20
    directory: Path | None = None


def grid(algorithm: str) -> Task:
    project = EXAMPLES / "power_grid"
    return Task(f"{algorithm} --config 14_buses.yaml", 88, episodes=7, directory=project)


TASKS = {
    "ppo-hopper": Task("ppo Hopper-v5 --steps 1e6", 3000),
    "ppo-halfcheetah": Task("ppo HalfCheetah-v5 --steps 1e6", 4000),
    "ppo-lunarlander": Task("ppo LunarLander-v3 --steps 1e6", 240),
    "ppo-pendulum": Task("ppo Pendulum-v1 --steps 1e6", -200),
    "ppo-cartpole": Task("ppo CartPole-v1 --steps 1e6", 500),
    "sac-hopper": Task("sac Hopper-v5 --steps 4e5", 3000, target=3200),
    "sac-hopper-long": Task("sac Hopper-v5 --steps 1e6", 3300, seeds=1, target=3350),
    "sac-halfcheetah": Task("sac HalfCheetah-v5 --steps 1e6", 9000, seeds=1, target=9100),
    "td3-hopper": Task("td3 Hopper-v5 --steps 1e6", 3100, seeds=1, target=3200),
    "ddpg-halfcheetah": Task("ddpg HalfCheetah-v5 --steps 1e6", 8000, seeds=1, target=8200),
    "sac-pendulum": Task("sac Pendulum-v1 --steps 3e4", -170),
    "td3-pendulum": Task("td3 Pendulum-v1 --steps 3e4", -170),
    "ddpg-pendulum": Task("ddpg Pendulum-v1 --steps 3e4", -170),
    "dqn-cartpole": Task("dqn CartPole-v1 --steps 1e5", 475),
    "dqn-lunarlander": Task("dqn LunarLander-v3 --steps 5e5", 200, target=250),
    "impala-cartpole": Task("impala CartPole-v1 --steps 5e5", 475, target=500),
    "impala-lunarlander": Task("impala LunarLander-v3 --steps 3e6", 200, target=250),
    "impala-hopper": Task("impala Hopper-v5 --steps 3e6", 1500, target=1800),
    "apex-cartpole": Task("apex CartPole-v1 --steps 5e5", 475, target=500),
    "apex-lunarlander": Task("apex LunarLander-v3 --steps 3e6", 200, target=250),
    "impala-pong": Task(
        "--config impala.yaml", 18, seeds=1, target=19, directory=EXAMPLES / "pong"
    ),
    "sac-grid": grid("sac"),
    "ddpg-grid": grid("ddpg"),
}


def learn(name: str, seed: int) -> dict[str, Any]:
    task, run = TASKS[name], RUNS / f"{name}-{seed}"
    out = shlex.quote(str(run))
    line = f"train {task.flags} --seed {seed} --actors 2 --learner-threads 1 --out {out}"
    line = f"resume {out}" if (run / "config.yaml").exists() else line
    line += "" if task.target is None else f" --target-return {task.target}"
    reached = [p for p in measuring.curve(run) if task.target and p["return"] >= task.target]
    if not reached:
        measuring.covey(f"{line} --workers 0 --quiet", cwd=task.directory)
    score = measuring.covey(f"eval {out} --episodes {task.episodes}", cwd=task.directory)["mean"]
    steps = measuring.records(run)[-1]["step"]
    points = [[point["step"], point["return"]] for point in measuring.curve(run)]
    return {"seed": seed, "steps": steps, "score": round(score, 1), "curve": points}


def main() -> None:
    parser = measuring.parser_for(__doc__, TASKS)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        started = {
            name: [pool.submit(learn, name, seed) for seed in range(TASKS[name].seeds)]
            for name in arguments.only
        }
        for name, futures in started.items():
            task, runs = TASKS[name], [future.result() for future in futures]
            scores = [run["score"] for run in runs]
            result = {"flags": task.flags, "median": median(scores), "runs": runs}
            measuring.store(f"learn-{name}", result)
            print(f"{name}: median {median(scores)} of {scores}; the bar is {task.bar}", flush=True)


if __name__ == "__main__":
    main()
