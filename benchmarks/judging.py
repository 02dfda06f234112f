"""Limits, starts from a controller, and verdicts, with the defaults and on 100 new episodes.

Each run's result is kept in benchmarks/runs/, so delete that folder after changing an algorithm.
The reactor, the junction and the car park need the packages that their files name.
"""

import functools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import everyday
import limited
import numpy as np

import covey

import measuring
import problems
import simulators

KEPT = measuring.HERE / "runs" / "judging"
REACTOR = measuring.HERE.parent / "examples" / "reactor" / "reactor.py"
ONE_CORE = {"workers": 0, "actors": 1, "learner_threads": 1, "quiet": True}
REACTORS: dict[str, dict[str, Any]] = {
    "clean": {},
    "varied": {"vary": {"transfer": "0.9:1.0"}},
    "wide": {"vary": {"transfer": "0.85:1.05"}},
    "varied-from-pi": {"vary": {"transfer": "0.9:1.0"}, "init_from": f"{REACTOR}:PI"},
}
NEW = {"episodes": 100, "seed": 7000, "workers": 0}


def facts(found: covey.Evaluation) -> dict[str, Any]:
    theirs = found.against and {
        key: found.against[key] for key in found.against.keys() - {"measures"}
    }
    return {"score": found.score, "step": found.step, "limits": found.limits, "against": theirs}


def verdict(algorithm: str, env: Any, seed: int, **options: Any) -> dict[str, Any]:
    """The run's own, which is on 100 new episodes if the run is long enough."""
    with measuring.scratch_run() as out:
        run = covey.train(algorithm, env, seed=seed, out=out, **options | ONE_CORE)
        own = run.verdict
        found = {"score": own["mean"]} | {key: own[key] for key in ("step", "limits", "against")}
        found = found if own["episodes"] == 100 else facts(covey.evaluate(run, **NEW))
        keys = ["step", "eval/return", *(f"eval/info/{key}:sum" for key in own["limits"])]
        curve = [[round(r[key], 2) for key in keys] for r in run.metrics if keys[1] in r]
        return found | {"seconds": round(run.seconds), "curve": curve}


def velocity(robot: str, seed: int, algorithm: str = "ppo", **options: Any) -> dict[str, Any]:
    task = {"env_arg": {"robot": robot}, "limit": {"cost": 25}, "steps": 1e6}
    return verdict(algorithm, limited.Velocity, seed, **task | options)


def two_limits(unit: str, seed: int) -> dict[str, Any]:
    kind, factor = limited.Irrigation, float(unit)
    limit = {"water": kind.BUDGETS[0], "power": kind.BUDGETS[1] * factor}
    options = {"env_arg": {"power_unit": factor}, "limit": limit, "against": kind.optimum}
    found = verdict("ppo", kind, seed, steps=5e5, **options)
    return found | {"share": found["score"] / found["against"]["mean"]}


def reactor(how: str, seed: int) -> dict[str, Any]:
    options: dict[str, Any] = {"against": f"{REACTOR}:PI", "limit": {"too_hot": 0.1}, "steps": 5e4}
    options |= REACTORS[how]
    with measuring.scratch_run() as out:
        run = covey.train("sac", f"{REACTOR}:Reactor", seed=seed, out=out, **options | ONE_CORE)
        clean, fouled = covey.evaluate(run, vary={"transfer": [1.0, 0.9]}, **NEW).scenarios
    return facts(clean) | {"fouled": facts(fouled)}


def from_rule(problem: str, seed: int, **options: Any) -> dict[str, Any]:
    """`lowest` is the worst share among ten policies along the way."""
    kind, (rule, optimum) = problems.PROBLEMS[problem], everyday.rule_and_optimum(problem)

    def share(checkpoint: Any) -> float:
        score = everyday.mean_return(kind, covey.load(out, checkpoint).act_batch)
        return round((score - rule) / (optimum - rule), 3)

    with measuring.scratch_run() as out:
        options |= {"init_from": kind().rule, "steps": 10_000, "keep_every": 1000}
        covey.train("sac", kind, seed=seed, out=out, **options | ONE_CORE)
        kept = [share(int(path.stem[5:])) for path in sorted((out / "policies").iterdir())]
        return {"score": share("best"), "lowest": min(kept), "curve": kept}


def equals(problem: str, seed: int) -> dict[str, Any]:
    """The share of 1000 verdicts, each on 10 episodes, that tell a noisy rule from itself."""
    env, rng = problems.PROBLEMS[problem](), np.random.default_rng(seed)
    env.action_space.seed(seed)

    def noisy(seen: Any) -> Any:
        return env.action_space.sample() if rng.random() < 0.2 else env.rule(seen)

    options = {"against": noisy, "max_episode_steps": 20}
    found = [covey.evaluate(noisy, env, seed=10 * i, **options).against for i in range(1000)]
    return {"score": sum(each["verdict"] != "unclear" for each in found) / len(found)}


def outside(name: str, seed: int) -> dict[str, Any]:
    """Their episodes are long, so the run's own verdict stands, on however many it has."""
    with measuring.scratch_run() as out:
        run = covey.train(seed=seed, out=out, **simulators.RUNS[name] | ONE_CORE)
    return run.verdict | {"score": run.verdict["mean"], "seconds": round(run.seconds)}


PRESET = functools.partial(velocity, algorithm="sac", preset="sample-efficient", steps=2e5)
# Each one's function of a case and a seed, its cases, and its seeds.
WORKS: dict[str, tuple[Callable[[str, int], dict[str, Any]], list[str], list[int]]] = {
    "velocity": (velocity, list(limited.SPEEDS), [0, 1, 2]),
    "velocity-preset": (PRESET, ["Hopper", "HalfCheetah"], [0]),
    "two-limits": (two_limits, ["1", "1000"], [0, 1, 2]),
    "reactor": (reactor, list(REACTORS), [0, 1, 2]),
    "from-rule": (from_rule, list(problems.PROBLEMS), [0, 1, 2]),
    "equals": (equals, ["Stock"], [0]),
    "outside": (outside, ["junction", "car-park"], [0]),
}


def result(work: str, case: str, seed: int) -> dict[str, Any]:
    if not (path := KEPT / f"{work}-{case}-{seed}.json").exists():
        found = WORKS[work][0](case, seed)
        KEPT.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def main() -> None:
    parser = measuring.parser_for(__doc__, WORKS)
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--jobs", type=int, default=len(measuring.cores()))
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for work in arguments.only:
            _, cases, seeds = WORKS[work]
            for each in [
                pool.submit(result, work, case, seed)
                for seed in arguments.seeds or seeds
                for case in arguments.cases or cases
            ]:
                each.result()
            runs = {
                case: {s: result(work, case, s) for s in done}
                for case in cases
                if (done := [s for s in seeds if (KEPT / f"{work}-{case}-{s}.json").exists()])
            }
            medians = {k: median(x["score"] for x in own.values()) for k, own in runs.items()}
            measuring.store(f"judging-{work}", {"medians": medians, "runs": runs})
            print(f"{work}: {medians}", flush=True)


if __name__ == "__main__":
    main()
