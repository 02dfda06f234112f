"""Routing, scheduling and packing with the default network for entities, on held-out instances."""

import functools
import importlib.resources
import shlex
import sys
from collections.abc import Callable, Iterable
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, Sequence

import covey

import measuring

EXAMPLES = measuring.HERE.parent / "examples"
sys.path += [str(EXAMPLES / name) for name in ("routing", "job_shop")]
HELD_OUT = range(10**9 + 10**8, 10**9 + 10**8 + 1000)  # beyond the seeds that a run begins with


def trained(line: str, folder: str, run: Any) -> float:
    """Gives its minutes."""
    found = measuring.covey(f"train {line} --quiet --out {run}", cwd=EXAMPLES / folder)
    return round(found["wall_seconds"] / 60, 1)


def played(env: gym.Env, act: Callable[[Any], Any], seed: int = 0) -> float:
    observation, total, is_over = env.reset(seed=seed)[0], 0.0, False
    while not is_over:
        observation, reward, is_over, *_ = env.step(act(observation))
        total += float(reward)
    return total


def taillard(number: int) -> str:
    return str(importlib.resources.files("JSSEnv") / f"envs/instances/ta{number:02d}")


def tours() -> dict[str, Any]:
    """The optimum is that of the heuristic LKH, which is exact or all but so at these sizes."""
    import elkai
    import tour

    def shortest(env: Any, seed: int) -> float:
        env.reset(seed=seed)
        legs = abs(env.points[:, None] - env.points[None])
        order = elkai.DistanceMatrix((1e6 * legs).round().astype(int).tolist()).solve_tsp(runs=2)
        return float(legs[order[:-1], order[1:]].sum())

    with measuring.scratch_run() as run:
        found: dict[str, Any] = {
            "minutes": trained("ppo tour.py:Tour --act-on cities", "routing", run)
        }
        policy = covey.load(run)
    for cities, seeds in {20: HELD_OUT, 50: HELD_OUT[:200]}.items():
        env = tour.Tour(cities)
        best = mean(shortest(env, seed) for seed in seeds)
        found[f"optimum_{cities}"] = round(best, 3)
        for name, act in {"policy": policy.act, "nearest": tour.nearest}.items():
            gap = -mean(played(env, act, seed) for seed in seeds) / best - 1
            found[f"{name}_{cities}"] = round(100 * gap, 2)
    return found


def shops() -> dict[str, Any]:
    import shop

    with measuring.scratch_run() as run:
        line = "ppo shop.py:Shop --entities jobs --act-on jobs"
        found: dict[str, Any] = {"minutes": trained(line, "job_shop", run)}
        policy = covey.load(run)
    for size, numbers in {
        "ta08-10": range(8, 11),
        "ta01-10": range(1, 11),
        "ta11-20": range(11, 21),
    }.items():
        for name, act in {"policy": policy.act, "rule": shop.most_work_remaining}.items():
            each = [-played(shop.Shop(instance=taillard(number)), act) for number in numbers]
            found[f"{name}_{size}"] = {"mean": round(mean(each), 1), "each": each}
    return found


def jssenv() -> dict[str, Any]:
    from JSSEnv.envs import JssEnv

    def makespans(numbers: Iterable[int]) -> list[int]:
        envs: Any = [covey.parts.old_gym(JssEnv({"instance_path": taillard(n)})) for n in numbers]
        for env in envs:
            played(env, policy.act)
        return [int(env.unwrapped.last_time_step) for env in envs]

    instances = ",".join(f"{{instance_path: {taillard(number)}}}" for number in range(1, 6))
    line = (
        "ppo JSSEnv.envs:JssEnv --wrapper covey.parts:old_gym --entities real_obs --act-on real_obs"
    )
    with measuring.scratch_run() as run:
        minutes = trained(
            f"{line} --vary {shlex.quote(f'env_config={instances}')} --steps 3e5", ".", run
        )
        policy = covey.load(run)
    return {
        "minutes": minutes,
        "ta08-10": makespans(range(8, 11)),
        "ta11-20": makespans(range(11, 21)),
    }


def knapsacks() -> dict[str, Any]:
    found = dict[str, list[float]](scores=[], minutes=[])
    for seed in range(3):
        with measuring.scratch_run() as run:
            line = "ppo knapsack.py:Knapsack --entities items --act-on items --steps 298k"
            line += f" --seed {seed}"
            found["minutes"].append(trained(line, "knapsack", run))
            score = measuring.covey(f"eval {run} --episodes 200", cwd=EXAMPLES / "knapsack")["mean"]
            found["scores"].append(round(score, 3))
    return found


class Crowd(gym.Env):
    """So many entities of eight numbers, and a step that costs next to nothing."""

    observation_space = Sequence(Box(-9, 9, (8,)), stack=True)

    def __init__(self, count: int, room: int) -> None:
        self.action_space = Discrete(room)
        self.rows = np.random.default_rng(0).standard_normal((count, 8), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.rows, {}

    def step(self, action: int) -> Any:
        return self.rows, float(self.rows[action, 0]), False, False, {}


def multiplications(count: int, width: int = 32, layers: int = 2) -> int:
    """Of one forward pass of the torso and the actor."""
    return (count + 1) * (
        8 * width + layers * (8 * width**2 + 2 * (count + 1) * width) + 64 * (width + 1)
    )


def sizes() -> dict[str, Any]:
    """The microseconds of a step of training, with its share of the updates."""

    @functools.cache
    def cost(count: int, room: int) -> float:
        line = (
            f"ppo entities:Crowd --act-on observation --env-arg count={count} --env-arg room={room}"
        )
        steps = 2048 * (12 if count < 100 else 3)
        return round(
            1e6
            / measuring.throughput(
                f"{line} --log-every 1", 2048, steps, ["env", f"PYTHONPATH={measuring.HERE}"]
            )
        )

    found: dict[str, Any] = {
        f"{count} in {room}": cost(count, room) for count, room in [(20, 20), (200, 200), (20, 200)]
    }
    return found | {
        "growth": round(cost(200, 200) / cost(20, 20), 1),
        "arithmetic": round(multiplications(200) / multiplications(20), 1),
    }


if __name__ == "__main__":
    works = {
        "tsp": tours,
        "job-shop": shops,
        "jssenv": jssenv,
        "knapsack": knapsacks,
        "sizes": sizes,
    }
    measuring.run_chosen(__doc__, works, "entities-")
