"""Leave out each rule of the table of defaults in turn, on tasks of two families.

A score is the final policy's mean over 30 episodes. Each is kept in benchmarks/runs/, so delete
that folder after changing an algorithm.
"""

import json
import multiprocessing
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import covey
from covey.algorithms import defaults, registry
from covey.envs.probing.probe import probe
from covey.envs.sources.factory import EnvFactory

import measuring
import problems

SCORES = measuring.HERE / "runs" / "ablations"
DISCRETE, CONTINUOUS = ["Stock", "LunarLander-v3"], ["Furnace", "LunarLanderContinuous-v3"]
# Each one's tasks and steps.
WORKS = {
    "ppo": (DISCRETE + CONTINUOUS, 200_000),
    "impala": (DISCRETE + CONTINUOUS, 400_000),
    "sac": (DISCRETE + CONTINUOUS, 30_000),
    "td3": (CONTINUOUS, 30_000),
    "apex": (DISCRETE, 200_000),
}


def variants(algorithm: str, task: str) -> dict[str, dict[str, Any]]:
    """The defaults, and what they become without each rule that makes a difference here."""
    spec = probe(EnvFactory(problems.PROBLEMS.get(task, task))).spaces.spec
    usual = registry.find(algorithm)().fitted(spec).model_dump()
    found = {"defaults": usual}
    for rule in defaults.RULES:
        with mock.patch.object(defaults, "RULES", [x for x in defaults.RULES if x is not rule]):
            other = registry.find(algorithm)().fitted(spec).model_dump()
        if changed := [f"{name} {value}" for name, value in other.items() if value != usual[name]]:
            found[", ".join(changed)] = other
    return found


def score(algorithm: str, task: str, options: dict[str, Any], seed: int) -> float:
    path = SCORES / f"{algorithm}-{task}-{zlib.crc32(repr(options).encode()):08x}-{seed}.json"
    if not path.exists():
        options = options | {"workers": 0, "actors": 1, "learner_threads": 1, "quiet": True}
        options |= {"steps": WORKS[algorithm][1], "eval_episodes": 0, "seed": seed}
        with measuring.scratch_run() as out:
            run = covey.train(algorithm, problems.PROBLEMS.get(task, task), out=out, **options)
            mean = covey.evaluate(run, episodes=30, seed=7000).mean
        SCORES.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(float(f"{mean:.5g}")))
    return json.loads(path.read_text())


def main() -> None:
    parser = measuring.parser_for(__doc__, WORKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=len(measuring.cores()))
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for algorithm in arguments.only:
            started = {
                f"{task}: {label}": [
                    pool.submit(score, algorithm, task, options, seed) for seed in arguments.seeds
                ]
                for task in WORKS[algorithm][0]
                for label, options in variants(algorithm, task).items()
            }
            found = {label: [x.result() for x in each] for label, each in started.items()}
            measuring.store(f"ablations-{algorithm}", {"seeds": arguments.seeds} | found)
            print(f"{algorithm}: {json.dumps(found, indent=1)}", flush=True)


if __name__ == "__main__":
    main()
