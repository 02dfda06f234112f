"""Train with the defaults on the problems of problems.py, and score the policy that is delivered.

A score is the share of the gap from the usual rule to the optimum, over 100 episodes. Each is kept
in benchmarks/runs/, so delete that folder after changing an algorithm.
"""

import functools
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import mean, median
from typing import Any

from gymnasium.spaces import Box, Discrete

import covey

import measuring
import problems

SCORES = measuring.HERE / "runs" / "everyday"
SEEDS = range(7000, 7100)
# Each one's algorithm, the kinds of action that it fits, and its options.
WORKS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "ppo": ("ppo", Box | Discrete, {"steps": 500_000}),
    "sac": ("sac", Box | Discrete, {"steps": 50_000}),
    "sac-narrow": ("sac", Box, {"steps": 50_000, "hidden": [128, 128]}),
    "td3": ("td3", Box, {"steps": 50_000}),
    "dqn": ("dqn", Discrete, {"steps": 100_000}),
    "preset": ("sac", Box, {"steps": 20_000, "preset": "sample-efficient"}),
    "ddpg": ("ddpg", Box, {"steps": 50_000}),
    "impala": ("impala", Box | Discrete, {"steps": 1_000_000}),
    "apex": ("apex", Discrete, {"steps": 500_000}),
}


def mean_return(make: Callable[[], Any], act: Callable[[list[Any]], Any]) -> float:
    """The episodes are played side by side, and all have one length."""
    envs, total, ended = [make() for _ in SEEDS], 0.0, [False]
    seen = [env.reset(seed=seed)[0] for env, seed in zip(envs, SEEDS, strict=True)]
    while not all(ended):
        steps = [env.step(action) for env, action in zip(envs, act(list(seen)), strict=True)]
        seen, rewards, _, ended, _ = zip(*steps, strict=True)
        total += sum(rewards)
    return total / len(envs)


@functools.cache
def rule_and_optimum(problem: str) -> tuple[float, float]:
    env = (kind := problems.PROBLEMS[problem])()
    rule, optimum = (mean_return(kind, functools.partial(map, f)) for f in (env.rule, env.optimum))
    return rule, optimum


def share(work: str, problem: str, seed: int, in_other_units: bool) -> tuple[float, float]:
    """And the seconds of one core that training took."""
    path = SCORES / f"{work}-{problem}-{seed}{'-other-units' * in_other_units}.json"
    if not path.exists():
        algorithm, _, options = WORKS[work]
        kind, arguments = problems.PROBLEMS[problem], {}
        if in_other_units:
            kind, arguments = problems.OtherUnits, {"name": problem}
        with measuring.scratch_run() as out:
            one_core = {"workers": 0, "actors": 1, "learner_threads": 1, "quiet": True}
            began = time.process_time()
            covey.train(
                algorithm, kind, env_arg=arguments, seed=seed, out=out, **options | one_core
            )
            seconds = round(time.process_time() - began)
            score = mean_return(functools.partial(kind, **arguments), covey.load(out).act_batch)
        score = kind(**arguments).in_own_units(score) if in_other_units else score
        rule, optimum = rule_and_optimum(problem)
        SCORES.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([round((score - rule) / (optimum - rule), 3), seconds]))
    return json.loads(path.read_text())


def main() -> None:
    parser = measuring.parser_for(__doc__, WORKS)
    parser.add_argument("--problems", nargs="+", default=list(problems.PROBLEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--other-units", action="store_true")
    parser.add_argument("--jobs", type=int, default=len(measuring.cores()))
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {
            work: {
                name: [
                    pool.submit(share, work, name, seed, arguments.other_units)
                    for seed in arguments.seeds
                ]
                for name in arguments.problems
                if isinstance(problems.PROBLEMS[name].action_space, WORKS[work][1])
            }
            for work in arguments.only
        }
        for work, futures in started.items():
            shares = {name: [x.result()[0] for x in seeds] for name, seeds in futures.items()}
            seconds = {name: [x.result()[1] for x in seeds] for name, seeds in futures.items()}
            medians = {name: round(median(each), 3) for name, each in shares.items()}
            result = {"mean": round(mean(medians.values()), 3), "medians": medians}
            result |= {"seeds": arguments.seeds, "shares": shares, "seconds": seconds}
            result |= WORKS[work][2]
            measuring.store(f"everyday-{work}{'-other-units' * arguments.other_units}", result)
            print(f"{work}: {result}", flush=True)


if __name__ == "__main__":
    main()
