"""Train with the defaults, score each best policy on 20 new episodes, and store the curves.

Runs go side by side, one to a core, into benchmarks/runs/. An interrupted one is resumed, so
delete that folder after changing an algorithm.
"""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import measuring

RUNS = measuring.HERE / "runs"


class Task(NamedTuple):
    flags: str
    bar: float
    seeds: int = 3


TASKS = {
    "ppo-hopper": Task("ppo Hopper-v5 --steps 1e6", 3000),
    "ppo-halfcheetah": Task("ppo HalfCheetah-v5 --steps 1e6", 4000),
    "ppo-lunarlander": Task("ppo LunarLander-v3 --steps 1e6", 240),
    "ppo-pendulum": Task("ppo Pendulum-v1 --steps 1e6", -200),
    "ppo-cartpole": Task("ppo CartPole-v1 --steps 1e6", 500),
}


def learn(name: str, seed: int) -> dict[str, Any]:
    run = RUNS / f"{name}-{seed}"
    out = shlex.quote(str(run))
    start = f"train {TASKS[name].flags} --seed {seed} --actors 2 --learner-threads 1 --out {out}"
    line = f"resume {out}" if (run / "config.yaml").exists() else start
    steps = measuring.covey(f"{line} --workers 0 --quiet")["steps"]
    score = measuring.covey(f"eval {out} --episodes 20")["mean"]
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
